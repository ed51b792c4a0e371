"""`kitchen demo`."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

import kitchen_core
from kitchen_core._base.rounding import ceil_div
from kitchen_core._cli import options
from kitchen_core._cli.benchmark.baseline import AttentionWatch, about_attention
from kitchen_core._cli.benchmark.card import quickest_float
from kitchen_core._cli.block import H3, Block, Widths
from kitchen_core._engine.recorder import recording
from kitchen_core._machine import platform
from kitchen_core._machine.device_option import Subparsers, add_device, chosen_device
from kitchen_core._machine.platform import Device

_SMALL = Widths(hidden=512, heads=4, head_dim=128, mlp=1024)
_SMALL_TOKENS = 1024
_TAU = 1.0
# Keeps each of PyTorch's own launches well under a display driver's watchdog.
_TOKENS_PER_MULTIPROCESSOR = 512
_MOST_TOKENS = 32768


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("demo", help="run a quantized transformer block against plain PyTorch")
    parser.add_argument("--tokens", type=options.positive, help="default: as many as fit, up to 32768")
    add_device(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    device = chosen_device(arguments.device)
    place = platform.current.torch_device(device) if device else torch.device("cpu")
    widths, tokens, dtype = _SMALL, _SMALL_TOKENS, torch.float32
    if device is None:
        print("There is no GPU, so this is a small block on the references, and its times mean little.")
    else:
        print(f"On {device.name} ({device.target}).")
        dtype = quickest_float(device)
    if device and place.type == "cuda":
        fitting = tokens_that_fit(device, torch.cuda.mem_get_info(place)[0])
        if fitting:
            widths, tokens = H3, fitting
        else:
            print("Its free memory is too small for MiniMax H3's widths.")
    elif device:
        widths, tokens = Widths(hidden=256, heads=2, head_dim=128, mlp=256), 256  # It is simulated.
    tokens = arguments.tokens or tokens
    print(
        f"Block{' of MiniMax H3' if widths == H3 else ''}: width {widths.hidden}, {widths.heads} heads of "
        f"{widths.head_dim}, gated MLP of {widths.mlp}; {tokens} tokens; {dtype}; "
        "synthetic weights and data.",
        flush=True,
    )
    try:
        with torch.inference_mode():
            _compare(widths, tokens, dtype, place)
    except torch.OutOfMemoryError:
        raise SystemExit(
            f"kitchen demo: {tokens} tokens do not fit in memory; give fewer with --tokens"
        ) from None
    return 0


def tokens_that_fit(device: Device, free_bytes: int) -> int:
    inner = H3.heads * H3.head_dim
    # The weights in 16 and in 8 bits, and as much again while they are made.
    weight_bytes = 6 * H3.hidden * (4 * inner + 3 * H3.mlp)
    # At the peak, in 16 bits: the MLP's two halves, their activation and product, and copies of x and y.
    token_bytes = 2 * (4 * H3.mlp + inner + 6 * H3.hidden)
    fitting = int(0.8 * free_bytes - weight_bytes) // token_bytes
    return max(
        0, min(fitting, _MOST_TOKENS, _TOKENS_PER_MULTIPROCESSOR * device.multiprocessors) // 1024 * 1024
    )


def _compare(widths: Widths, tokens: int, dtype: torch.dtype, place: torch.device) -> None:
    torch.manual_seed(0)
    with place:
        block = Block.random(widths, dtype, local_attention=True)
        x = _video_like(tokens, widths.hidden).to(dtype)
    with AttentionWatch() as watch:
        expected = block.plain(x)
    with recording() as calls:
        actual = block.quantized(kitchen_core, x, _TAU)
    ran = {call.op.name: call.choice for call in calls}
    del calls
    print()
    for name, choice in ran.items():
        print(f"  {name:<26}{choice.backend:<7}{choice.reason}")
    error = (actual - expected).norm(dtype=torch.float32) / expected.norm(dtype=torch.float32)
    del actual, expected
    print(f"\nRelative error against plain PyTorch: {error:.4f}", flush=True)
    plain_ms = _median_ms(lambda: block.plain(x), place)
    kitchen_ms = _median_ms(lambda: block.quantized(kitchen_core, x, _TAU), place)
    print(f"Plain PyTorch, dense attention:       {plain_ms:.1f} ms ({about_attention(str(watch.backend))})")
    print(f"Kitchen, ConvRot INT8 and Sol-Attn:   {kitchen_ms:.1f} ms ({plain_ms / kitchen_ms:.2f}x)")


def _video_like(tokens: int, width: int) -> Tensor:
    """Runs of 256 tokens resemble each other, as a video's patches do. Noise has no sparsity to find."""
    scenes = torch.randn(ceil_div(tokens, 256), width).repeat_interleave(256, dim=0)[:tokens]
    return (0.8 * scenes + 0.6 * torch.randn(tokens, width))[None]


def _median_ms(work: Callable[[], Tensor], place: torch.device) -> float:
    times = []
    for _ in range(3):
        began = time.perf_counter()
        work()
        if place.type == "cuda":
            torch.cuda.synchronize(place)
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e3
