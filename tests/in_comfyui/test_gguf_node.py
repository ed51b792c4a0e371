"""The ComfyUI-GGUF node, where that ComfyUI has it in custom_nodes."""

import asyncio
import importlib
from pathlib import Path

import gguf
import pytest
import torch

from kitchen_core._engine.recorder import recording
from kitchen_models import comfyui
from kitchen_models.comfyui import _tally
from measures import nrmse
from models.tiny import op_counts


@pytest.fixture
def loader(comfy, folder):
    nodes = importlib.import_module("nodes")
    homes = list(Path(nodes.__file__).parent.glob("custom_nodes/*GGUF"))
    if not homes:
        pytest.skip("that ComfyUI has no ComfyUI-GGUF")
    assert asyncio.run(nodes.load_custom_node(str(homes[0])))
    return lambda name: nodes.NODE_CLASS_MAPPINGS["UnetLoaderGGUF"]().load_unet(name)[0]


def write(state, path):
    writer = gguf.GGUFWriter(path, "flux")
    for key, tensor in state.items():
        kind = gguf.GGMLQuantizationType["Q5_1" if tensor.ndim == 2 and "blocks" in key else "F32"]
        writer.add_tensor(key, gguf.quantize(tensor.float().numpy(), kind), raw_dtype=kind)
    for step in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        step()


@pytest.mark.parametrize("adapter", ["none", "lora", "difference", "recoded"])
def test_its_layers_run_on_the_kernels(simulated, harness, folder, loader, adapter, monkeypatch):
    state = harness.weights("flux")
    write(state, folder / "flux.gguf")
    difference = {"diffusion_model.single_blocks.0.linear2.diff": torch.randn(256, 1280) / 50}
    patches = difference if adapter == "difference" else harness.lora(state) if adapter == "lora" else {}
    expected = harness.sample(harness.with_lora(loader("flux.gguf"), patches), "flux")
    monkeypatch.setenv("KITCHEN_COMFYUI_QUANTIZE", str(int(adapter == "recoded")))
    comfyui.install()
    with recording() as calls:
        assert nrmse(harness.sample(harness.with_lora(loader("flux.gguf"), patches), "flux"), expected) < 0.02
    # The dispatcher leaves a plain 16-bit product to PyTorch where that is faster.
    assert {call.choice.backend for call in calls if call.op.name != "fp16_linear"} == {"hip"}
    assert any("int8" in op for op in op_counts(calls)) == (adapter == "recoded")
    assert any("no plain LoRA" in str(why) for why in _tally.work["linears"]) == (adapter == "difference")
    if adapter == "recoded":
        assert _tally.work["linears"][None] > 0.9 * _tally.work["linears"].total()
    else:
        # Six layers have more than 8 rows, in each of two steps.
        assert op_counts(calls)["expand_packed"] == 12
