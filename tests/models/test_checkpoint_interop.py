"""Our files in comfy-kitchen, convert_to_quant's files in our reader, and real weights through both ways."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

import kitchen_core as ck
from kitchen_models import (
    Checkpoint,
    CheckpointError,
    QuantizedLinear,
    QuantizedWeight,
    convert_checkpoint,
    load,
)
from measures import cosine, nrmse


@pytest.fixture
def floats(tmp_path):
    state = {}
    for index, width in enumerate((512, 256)):
        state[f"blocks.{index}.fc.weight"] = torch.randn(128, width).bfloat16()
        state[f"blocks.{index}.fc.bias"] = torch.randn(128).bfloat16()
    save_file(state, tmp_path / "float.safetensors")
    return tmp_path / "float.safetensors"


def peer_linear(stored, name, x):
    """The layer as comfy-kitchen computes it, from the file's raw tensors."""
    tensor = pytest.importorskip("comfy_kitchen.tensor")
    descriptor = json.loads(bytes(stored[f"{name}.comfy_quant"].tolist()))
    codes = stored[f"{name}.weight"]
    fields = {
        "scale": stored[f"{name}.weight_scale"],
        "orig_dtype": x.dtype,
        "orig_shape": tuple(codes.shape),
    }
    layout = {"int8_tensorwise": "TensorWiseINT8Layout", "float8_e4m3fn": "TensorCoreFP8Layout"}[
        descriptor.pop("format")
    ]
    weight = tensor.QuantizedTensor(codes, layout, getattr(tensor, layout).Params(**fields, **descriptor))
    return torch.nn.functional.linear(x, weight, stored[f"{name}.bias"].to(x.dtype))


def our_linear(checkpoint, name, x):
    weight, bias = checkpoint[f"{name}.weight"], checkpoint[f"{name}.bias"].to(x.dtype)
    if weight.group_size:
        return ck.int8_linear(x, weight.codes, weight.scale, bias, x.dtype, True, weight.group_size)
    return torch.nn.functional.linear(x, weight.dequantize(x.dtype), bias)


def assert_the_peer_agrees(path):
    stored = load_file(path)
    with Checkpoint(path) as checkpoint:
        names = [key.removesuffix(".comfy_quant") for key in stored if key.endswith(".comfy_quant")]
        for name in names:
            x = torch.randn(5, checkpoint.shape(f"{name}.weight")[1])
            # The two may round an activation at a tie to different codes.
            assert nrmse(peer_linear(stored, name, x), our_linear(checkpoint, name, x)) < 1e-3
    return len(names)


@pytest.mark.parametrize("to", ["int8-convrot", "fp8"])
def test_the_peer_computes_the_same_layers_from_our_file(floats, tmp_path, to):
    convert_checkpoint(floats, tmp_path / "ours", to)
    assert assert_the_peer_agrees(tmp_path / "ours") == 2


def convert_to_quant(source, **options):
    converter = pytest.importorskip("convert_to_quant")
    target = source.with_name("theirs.safetensors")
    converter.quantize(str(source), str(target), simple=True, device="cpu", manual_seed=0, **options)
    return target


# Its unrotated INT8 needs Triton, and so a GPU build of torch.
ROW_INT8 = {"int8": True, "scaling_mode": "row", "comfy_quant": True}


@pytest.mark.parametrize(
    ("options", "groups", "bound"),
    [
        (ROW_INT8 | {"convrot": True}, [256, 256], 0.01),
        (ROW_INT8 | {"convrot": True, "convrot_group_size": 64, "save_quant_metadata": True}, [64, 64], 0.01),
        ({"comfy_quant": True}, [None, None], 0.03),
        ({"comfy_quant": True, "scaling_mode": "row"}, [None, None], 0.03),
        ({}, [None, None], 0.03),
    ],
    ids=["convrot", "header", "fp8", "fp8-rowwise", "legacy"],
)
def test_we_read_what_convert_to_quant_writes(floats, options, groups, bound):
    original = load_file(floats)
    with Checkpoint(convert_to_quant(floats, **options)) as checkpoint:
        assert checkpoint.keys() == original.keys()
        for index, group in enumerate(groups):
            key = f"blocks.{index}.fc.weight"
            assert isinstance(checkpoint[key], QuantizedWeight)
            assert checkpoint[key].group_size == group
            assert nrmse(checkpoint[key].dequantize(), original[key]) < bound


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (ROW_INT8 | {"convrot": True, "convrot_group_size": 128}, "not a power of 4"),
        (ROW_INT8 | {"scaling_mode": "block", "block_size": 64}, "int8_blockwise"),
    ],
)
def test_we_refuse_the_rest_of_what_it_writes(floats, options, cause):
    with pytest.raises(CheckpointError, match=rf"blocks\.\d\.fc: .*{cause}"):
        Checkpoint(convert_to_quant(floats, **options))


@pytest.mark.skipif(
    not os.environ.get("KITCHEN_TEST_ALL"), reason="it downloads 88 MB: set KITCHEN_TEST_ALL=1"
)
@torch.inference_mode()
def test_dinov2_through_convert_and_back(tmp_path):
    from skimage import data
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    photograph = torch.from_numpy(data.astronaut()).permute(2, 0, 1)[None] / 255
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    pixels = (
        torch.nn.functional.interpolate(photograph, 336, mode="bicubic", antialias=True) - mean
    ) / deviation
    expected = model(pixel_values=pixels).last_hidden_state

    int8, bf16 = tmp_path / "int8.safetensors", tmp_path / "bf16.safetensors"
    # Under the model's own names: transformers renames the Hub's as it loads them.
    save_file(model.state_dict(), tmp_path / "float.safetensors")
    report = convert_checkpoint(tmp_path / "float.safetensors", int8, "int8-convrot")
    assert [layer.reason for layer in report] == [None] * 72
    assert assert_the_peer_agrees(int8) == 72
    convert_checkpoint(int8, bf16, "bf16")
    for path, quantized in ((int8, 72), (bf16, 0)):
        model = AutoModel.from_config(model.config).eval()
        load(model, path)
        assert sum(isinstance(module, QuantizedLinear) for module in model.modules()) == quantized
        similarity = cosine(model(pixel_values=pixels).last_hidden_state, expected)
        print(f"{path.name}: cosine {similarity:.5f}")
        assert 0.999 <= similarity < 1
