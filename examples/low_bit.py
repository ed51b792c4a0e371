"""What each weight format costs DINOv2, with all of its linears converted.

    pip install transformers scikit-image gguf
    python examples/low_bit.py [--ggml libggml-base.so]

Prints the bits of a weight, its error, and the cosine of the features to the float model's on four
photographs. Kitchen reads GGUF, AWQ and SVDQuant and does not write them, so plain quantizers for those are
here. Calibrated files should do better. GGUF's K types need llama.cpp's own library.
"""

import argparse
import copy
import ctypes
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from skimage import data
from torch import Tensor, nn
from transformers import AutoModel

import kitchen_models as km

WRITTEN = ("int8-convrot", "fp8", "mxfp8", "w6a8", "w5a8", "w4a8", "nvfp4", "w4a4", "w3a8")
# ImageNet's, with which the model was trained.
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
Stored = dict[str, Tensor]


def described(tensors: Stored, **descriptor: object) -> Stored:
    return tensors | {"comfy_quant": torch.tensor(list(json.dumps(descriptor).encode()), dtype=torch.uint8)}


def nibbles(codes: Tensor) -> Tensor:
    codes = codes.flatten(1).to(torch.int8) & 15
    return codes[:, 0::2] | codes[:, 1::2] << 4


def awq(layer: nn.Linear) -> Stored:
    """From the least to the greatest of each 64 columns."""
    groups = layer.weight.unflatten(1, (-1, 64))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scale = (high - low) / 15
    tensors = {"weight_scale": scale[..., 0].T, "weight_zeros": (low + 8 * scale)[..., 0].T}
    halves = {name: tensor.half().contiguous() for name, tensor in tensors.items()}
    return described({"weight": nibbles(((groups - low) / scale).round()), **halves}, format="awq_w4a16")


def input_peaks(model: nn.Module, pixels: Tensor) -> dict[nn.Module, Tensor]:
    """The largest magnitude in each column of each linear's input."""
    peaks = {}
    with ExitStack() as hooks:
        for layer in linears(model).values():
            hooks.enter_context(
                layer.register_forward_pre_hook(lambda own, x: peaks.update({own: x[0].abs().amax((0, 1))}))
            )
        model(pixel_values=pixels)
    return peaks


def svdquant(peaks: dict[nn.Module, Tensor], layer: nn.Linear, rank: int = 32) -> Stored:
    """Smoothing shares each column's range equally between the input and the weight."""
    weight = layer.weight
    # Some columns never fire.
    smooth = (peaks[layer].clamp_min(0.01) / weight.abs().amax(0)).sqrt()
    smooth = (smooth / smooth.mean()).half().float()
    u, s, v = torch.linalg.svd(weight * smooth, full_matrices=False)
    up, down = u[:, :rank] * s[:rank], v[:rank] / smooth
    groups = ((weight - up @ down) * smooth).unflatten(1, (-1, 64))
    scale = groups.abs().amax(-1, keepdim=True) / 7
    tensors = {"weight_scale": scale[..., 0].T, "proj_down": down.T, "proj_up": up, "smooth_factor": smooth}
    halves = {name: tensor.half().contiguous() for name, tensor in tensors.items()}
    return described({"weight": nibbles((groups / scale).round()), **halves}, format="svdquant_w4a4")


def gguf_blocks(name: str, library: ctypes.CDLL | None, layer: nn.Linear) -> Stored:
    kind, weight = gguf.GGMLQuantizationType[name], layer.weight.detach()
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    rows = weight.reshape(len(weight) if weight.shape[1] % elements == 0 else weight.numel() // elements, -1)
    if library is None:
        blocks = torch.from_numpy(gguf.quantize(rows.numpy(), kind))
    else:
        blocks = torch.empty(len(rows), rows.shape[1] // elements * size, dtype=torch.uint8)
        addresses = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (rows, blocks)]
        library.ggml_quantize_chunk(int(kind), *addresses, *map(ctypes.c_int64, (0, *rows.shape)), None)
    return described({"weight": blocks}, format="gguf", ggml_type=int(kind), shape=list(weight.shape))


def linears(model: nn.Module) -> dict[str, nn.Linear]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}


def converted(model: nn.Module, how: str | Callable[[nn.Linear], Stored]) -> nn.Module:
    new = copy.deepcopy(model)
    if isinstance(how, str):
        km.quantize(new, how, include="*")
        return new
    state = {
        f"{name}.{part}": tensor
        for name, layer in linears(model).items()
        for part, tensor in how(layer).items()
    }
    with tempfile.TemporaryDirectory() as folder:
        save_file(state, Path(folder, "layers.safetensors"))
        km.load(new, Path(folder, "layers.safetensors"), strict=False)
    return new


def formats(
    library: ctypes.CDLL | None, peaks: dict[nn.Module, Tensor]
) -> Iterator[tuple[str, str | Callable[[nn.Linear], Stored]]]:
    yield from ((name, name) for name in WRITTEN)
    yield from (("awq", awq), ("svdquant", partial(svdquant, peaks)))
    yield from ((name, partial(gguf_blocks, name, None)) for name in ("Q8_0", "Q4_0"))
    for name in ("Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K") if library else ():
        yield name, partial(gguf_blocks, name, library)


def photographs(*loaders: Callable[[], Any], side: int = 224) -> Tensor:
    pictures = [Image.fromarray(load()) for load in loaders]
    pixels = np.stack([picture.resize((side, side), Image.Resampling.BICUBIC) for picture in pictures])
    return ((torch.from_numpy(pixels) / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("formats", nargs="*", help="default: all")
    parser.add_argument("--ggml", type=ctypes.CDLL, metavar="LIBRARY", help="llama.cpp's libggml-base")
    arguments = parser.parse_args()
    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    pixels = photographs(data.astronaut, data.coffee, data.chelsea, data.rocket)
    expected = model(pixel_values=pixels).last_hidden_state.flatten().double()
    peaks = input_peaks(model, photographs(data.immunohistochemistry, data.hubble_deep_field))
    weights = [layer.weight for layer in linears(model).values()]

    def cosine(new: nn.Module) -> str:
        features = new(pixel_values=pixels).last_hidden_state.flatten().double()
        return f"{torch.cosine_similarity(features, expected, 0):9.4f}"

    print(f"{'format':<14}{'bits':>6}{'error':>8}{'cosine':>9}{'recoded':>9}")
    for name, how in formats(arguments.ggml, peaks):
        if name not in (arguments.formats or [name]):
            continue
        new = converted(model, how)
        layers = list(linears(new).values())
        stored = sum(tensor.nbytes for layer in layers for tensor in (layer.weight, *layer.buffers()))
        errors = [
            (layer.dequantize() - old).norm() / old.norm() for layer, old in zip(layers, weights, strict=True)
        ]
        line = (
            f"{name:<14}{8 * stored / sum(map(torch.numel, weights)):6.2f}{np.mean(errors):8.1%}{cosine(new)}"
        )
        recodes = any(
            "recoded" in note
            for note in km.optimize(new, attention=None, unet=False, recode=True).changed.values()
        )
        print(line + (cosine(new) if recodes else ""), flush=True)


if __name__ == "__main__":
    main()
