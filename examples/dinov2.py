"""DINOv2 on a photograph, with its linears in ConvRot INT8 and its attention through Sol-Attn.

    pip install transformers scikit-image
    python examples/dinov2.py [PICTURE]

Prints the cosine of `last_hidden_state` to the float model's, and the time of a forward pass.
"""

import argparse
import copy
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from skimage import data
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModel

import kitchen_core as ck
import kitchen_models as km

PATCH = 14
# ImageNet's, with which the model was trained.
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# The class token gathers the whole picture, so its block attends, and is attended, exactly.
CLASS_BLOCK = (0, 1)


def sol_attention(
    _module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_mask: Any, tau: float, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return ck.sol_attn(q, k, v, tau, scaling, sink_blocks=CLASS_BLOCK, sink_q=CLASS_BLOCK), None


def load_picture(path: Path | None, side: int) -> Tensor:
    picture = Image.open(path).convert("RGB") if path else Image.fromarray(data.astronaut())
    pixels = torch.from_numpy(np.array(picture.resize((side, side), Image.Resampling.BICUBIC))) / 255
    return ((pixels - torch.tensor(MEAN)) / torch.tensor(STD)).permute(2, 0, 1)[None].contiguous()


def forward(model: nn.Module, pixels: Tensor) -> tuple[Tensor, float]:
    """The flattened `last_hidden_state`, and the median time in milliseconds."""
    times = []
    for _ in range(9 if pixels.is_cuda else 1):
        began = time.perf_counter()
        features = model(pixel_values=pixels).last_hidden_state
        if pixels.is_cuda:
            torch.cuda.synchronize(pixels.device)
        times.append(time.perf_counter() - began)
    return features.flatten().double(), statistics.median(times) * 1e3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("picture", nargs="?", type=Path, help="default: scikit-image's astronaut")
    parser.add_argument("--model", default="facebook/dinov2-small", help="a name on the Hub, or a folder")
    parser.add_argument("--side", type=int, default=896, help="in pixels; the default gives 4097 tokens")
    parser.add_argument("--tau", type=float, nargs="*", default=[-1.0, 0.0, 0.5, 1.0, 1.5])
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--dtype", choices=["float16", "bfloat16", "float32"], help="default: float16 on a GPU"
    )
    arguments = parser.parse_args()
    if arguments.side < PATCH or arguments.side % PATCH:
        parser.error(f"--side is {arguments.side}; it must be a positive multiple of {PATCH}")
    if arguments.picture and not arguments.picture.is_file():
        parser.error(f"there is no file {arguments.picture}")
    return arguments


@torch.inference_mode()
def main() -> None:
    arguments = parse_arguments()
    device = arguments.device
    dtype = getattr(torch, arguments.dtype or ("float32" if device.type == "cpu" else "float16"))
    pixels = load_picture(arguments.picture, arguments.side).to(device, dtype)
    model = AutoModel.from_pretrained(arguments.model).to(device, dtype).eval()
    quantized = copy.deepcopy(model)
    print(km.quantize(quantized))

    tokens = (arguments.side // PATCH) ** 2 + 1
    print(f"{tokens} tokens, {dtype}, on {torch.cuda.get_device_name(device) if pixels.is_cuda else device}")
    x = pixels.new_empty(1, tokens, model.config.hidden_size)
    heads = x.unflatten(-1, (model.config.num_attention_heads, -1))
    print(
        ck.explain(next(layer for layer in quantized.modules() if isinstance(layer, km.QuantizedLinear)), x)
    )
    print(ck.explain(ck.sol_attn, heads, heads, heads))

    expected, float_ms = forward(model, pixels)
    print(f"\n{'linears':<9}{'attention':<20}{'cosine':>9}{'ms':>10}")
    print(f"{'float':<9}{'dense':<20}{'':9}{float_ms:10.1f}")

    def report(attention: str) -> None:
        features, ms = forward(quantized, pixels)
        print(
            f"{'INT8':<9}{attention:<20}{torch.cosine_similarity(features, expected, 0):9.5f}{ms:10.1f}",
            flush=True,
        )

    report("dense")
    for tau in arguments.tau:
        AttentionInterface.register("sol", partial(sol_attention, tau=tau))
        quantized.set_attn_implementation("sol")
        report(f"Sol-Attn, tau {tau:g}")


if __name__ == "__main__":
    main()
