"""A weight in any format, as a file holds it."""

import json

import pytest
import torch

from kitchen_models._formats import TARGETS, stored_tensors

gguf = pytest.importorskip("gguf")

WRITTEN = ["w3a8", "w4a8", "w5a8", "w6a8", "w4a4", "nvfp4", "mxfp8"]
FORMATS = [*WRITTEN, "awq", "svdquant", "gguf"]


def descriptor(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def nibbles(codes):
    codes = codes.flatten(1).to(torch.int8) & 15
    return codes[:, 0::2] | codes[:, 1::2] << 4


def stored(name, values):
    values = values.detach().float()
    if name in WRITTEN:
        return stored_tensors(TARGETS[name].quantize(values))
    if name == "gguf":
        blocks = torch.from_numpy(gguf.quantize(values.numpy(), gguf.GGMLQuantizationType.Q5_1))
        return {
            "weight": blocks,
            "comfy_quant": descriptor(format=name, ggml_type=7, shape=list(values.shape)),
        }
    n, k = values.shape
    up, down, smooth = torch.randn(n, 8) * values.std(), torch.randn(k, 8) / 9, torch.rand(k) / 4 + 1
    groups = (values if name == "awq" else (values - up @ down.T) * smooth).view(n, -1, 64)
    scale = groups.abs().amax(-1, keepdim=True) / 7
    codes, scales = (groups / scale).round(), scale[..., 0].T.contiguous()
    if name == "awq":
        tensors = {"weight": nibbles(codes + 7), "weight_zeros": scales.clone()}
    else:
        tensors = {"weight": nibbles(codes), "proj_down": down, "proj_up": up, "smooth_factor": smooth}
    label = "awq_w4a16" if name == "awq" else "svdquant_w4a4"
    return tensors | {"weight_scale": scales, "comfy_quant": descriptor(format=label)}


def state_in(model, choose):
    """The model's state dict, with each linear in the format that choose(its name) gives, if any."""
    state = dict(model.state_dict())
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and layer.in_features % 64 == 0 and (format := choose(name)):
            state |= {f"{name}.{part}": tensor for part, tensor in stored(format, layer.weight).items()}
    return state


def write_gguf(path, tensors, true_shapes=None):
    """With the gguf package. A tensor may be (values, type's name)."""
    writer = gguf.GGUFWriter(path, "test")
    writer.add_array("tokenizer.ggml.tokens", ["a", "b"])
    for name, shape in (true_shapes or {}).items():
        writer.add_array(f"comfy.gguf.orig_shape.{name}", list(shape))
    for name, value in tensors.items():
        values, kind = value if isinstance(value, tuple) else (value, "F32")
        kind = gguf.GGMLQuantizationType[kind]
        data = values.numpy() if values.dtype == torch.uint8 else gguf.quantize(values.detach().numpy(), kind)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
