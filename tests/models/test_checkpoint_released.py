"""What a release wrote opens whole. released/make.py made these files with 0.1.0, and they never change."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import kitchen_models as km
from measures import nrmse, same_bits
from models.released.make import METADATA, network

FOLDER = Path(__file__).with_name("released")
EXPECTED = load_file(FOLDER / "expected.safetensors")
# The metadata, and how many layers are quantized.
FILES = {
    "convert-int8-convrot": (METADATA, 3),
    "convert-fp8": (METADATA, 4),
    "state-dict-int8-convrot": ({}, 3),
    "state-dict-fp8": ({}, 4),
    "save-checkpoint": ({"title": "saved"}, 5),
}
files = pytest.mark.parametrize("name", FILES)


@files
def test_every_tensor_descriptor_and_note_is_read(name, tmp_path):
    path = FOLDER / f"{name}.safetensors"
    stored, quantized = load_file(path), 0
    with km.Checkpoint(path) as checkpoint:
        for key, entry in checkpoint.items():
            if not isinstance(entry, km.QuantizedWeight):
                assert same_bits(entry, stored.pop(key))
                continue
            quantized += 1
            layer = key.removesuffix("weight")
            descriptor = json.loads(bytes(stored.pop(f"{layer}comfy_quant").tolist()))
            assert same_bits(entry.codes, stored.pop(key))
            assert same_bits(entry.scale.flatten(), stored.pop(f"{layer}weight_scale").flatten())
            assert entry.input_scale == stored.pop(f"{layer}input_scale", None)
            assert entry.group_size == descriptor.get("convrot_groupsize")
            assert entry.full_precision == descriptor.get("full_precision_matrix_mult", False)
            assert same_bits(entry.dequantize(), EXPECTED[f"{name}/{key}"])
        assert not stored
        assert (checkpoint.metadata, quantized) == FILES[name]
        km.save_checkpoint(checkpoint, tmp_path / "again", checkpoint.metadata)
    with safe_open(path, "pt") as old, safe_open(tmp_path / "again", "pt") as new:
        assert (new.keys(), new.metadata()) == (old.keys(), old.metadata())
        assert all(same_bits(new.get_tensor(key), old.get_tensor(key)) for key in old.offset_keys())


@files
def test_the_model_loads_and_runs(name):
    model = network()
    report = km.load(model, FOLDER / f"{name}.safetensors")
    assert len(report.changed) + len(report.kept) == FILES[name][1]
    # 0.1.0 cast activations to FP8 unscaled, so four layers round theirs in another way: 2.7% each time.
    assert nrmse(model(torch.arange(4)), EXPECTED[f"{name}/output"]) < (0.05 if "fp8" in name else 1e-5)


@pytest.mark.parametrize("to", ["int8-convrot", "fp8"])
def test_a_state_dict_loads_into_a_quantized_model(to):
    model, state = network(), load_file(FOLDER / f"state-dict-{to}.safetensors")
    km.quantize(model, to)
    model.load_state_dict(state)
    assert model.state_dict().keys() == state.keys()
    assert all(same_bits(tensor, state[key]) for key, tensor in model.state_dict().items())
