"""Time and peak memory of Wan 2.1 1.3B in diffusers, before and after `kitchen_models.optimize`.

    pip install diffusers
    python examples/wan.py

The weights are random, so nothing is downloaded. The default, 81 frames of 832 x 480, is 32760 tokens.
How much Sol-Attn skips depends on the data: with trained weights both its time and its error will differ.
The error is relative: to the stock transformer, and to the VAE in float32.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from torch import Tensor, nn

import kitchen_models as km

VAES: dict[str, Callable[[Any], object]] = {
    "diffusers": lambda _: None,
    "diffusers, channels last": lambda vae: [
        conv.to(memory_format=torch.channels_last_3d) for conv in vae.modules() if isinstance(conv, nn.Conv3d)
    ],
    "Kitchen": km.optimize,
}


def transformers(tokens: int) -> dict[str, Callable[[Any], object]]:
    """A short video lowers the thresholds, so that each row runs the attention that it names."""
    usual = km.Attention()
    dense = km.Attention(int8_from=min(tokens, 1024))
    sparse = replace(dense, tau=1.3, sparse_from=min(tokens, usual.sparse_from))
    return {
        "diffusers": lambda _: None,
        "fused norms and RoPE": lambda model: km.optimize(model, linears=None, attention=None),
        "  + FP8 linears": lambda model: km.optimize(model, linears="fp8", attention=None),
        "  + INT8 linears": lambda model: km.optimize(model, attention=None),
        "    + INT8 attention": lambda model: km.optimize(model, attention=dense),
        "    + Sol-Attn, tau 1.3": lambda model: km.optimize(model, attention=sparse),
    }


def measure(run: Callable[[Any], Tensor], model: nn.Module, repeats: int) -> tuple[Tensor, float, float]:
    """The result, the median seconds after one warm-up, and the peak GiB allocated, weights included."""
    on_gpu, times = next(model.parameters()).is_cuda, []
    result = run(model).cpu()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    for _ in range(repeats):
        began = time.perf_counter()
        run(model)
        if on_gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return (
        result,
        statistics.median(times),
        torch.cuda.max_memory_allocated() / 2**30 if on_gpu else torch.nan,
    )


def compare(
    title: str,
    build: Callable[[], nn.Module],
    variants: Mapping[str, Callable[[Any], object]],
    run: Callable[[Any], Tensor],
    repeats: int,
    expected: Tensor | None = None,
) -> None:
    """The error is the relative distance from `expected`, or else from the first variant's result."""
    print(f"\n{title:<34}{'ms':>9}{'speed-up':>10}{'peak GiB':>10}{'error':>9}")
    stock_seconds = 0.0
    for label, change in variants.items():
        gc.collect()
        model = build()
        change(model)
        result, seconds, peak = measure(run, model, repeats)
        del model
        stock_seconds = stock_seconds or seconds
        row = f"{label:<34}{seconds * 1e3:9.1f}{stock_seconds / seconds:9.2f}x{peak:10.2f}"
        if expected is None:
            expected = result.float()
        else:
            row += f"{(result - expected).square().sum().sqrt() / expected.square().sum().sqrt():9.3%}"
        print(row, flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", choices=["transformer", "vae"])
    sizes = {"frames": 81, "height": 480, "width": 832, "blocks": 30, "heads": 12, "repeats": 3}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    arguments = parser.parse_args()
    if min(getattr(arguments, name) for name in sizes) < 1:
        parser.error("every number must be at least 1")
    if arguments.frames % 4 != 1 or arguments.height % 16 or arguments.width % 16:
        parser.error("--frames must be 4n + 1, and --height and --width multiples of 16")
    return arguments


@torch.inference_mode()
def main() -> None:
    arguments = parse_arguments()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = getattr(torch, arguments.dtype)
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}, {dtype}")
    torch.manual_seed(0)
    shape = (1, 16, arguments.frames // 4 + 1, arguments.height // 8, arguments.width // 8)
    latents, text = torch.randn(shape).to(device, dtype), torch.randn(1, 512, 4096).to(device, dtype)
    timestep = torch.tensor([500], device=device)

    def build(model_class: Any, dtype: torch.dtype, **config: int) -> Any:
        torch.manual_seed(0)
        with device:
            model = model_class(**config).eval()
        for name, parameter in model.named_parameters():
            # As from_pretrained does.
            if not set(name.split(".")) & set(model._keep_in_fp32_modules or ()):
                parameter.data = parameter.data.to(dtype)
        return model

    if arguments.only != "vae":
        tokens = latents[0, 0].numel() // 4
        compare(
            f"transformer, {tokens} tokens",
            lambda: build(
                WanTransformer3DModel,
                dtype,
                num_attention_heads=arguments.heads,
                ffn_dim=256 * (35 * arguments.heads // 12),
                num_layers=arguments.blocks,
            ),
            transformers(tokens),
            lambda model: model(latents, timestep, text).sample,
            arguments.repeats,
        )
    if arguments.only != "transformer":
        compare(
            f"VAE decode, {arguments.frames} x {arguments.width} x {arguments.height}",
            lambda: build(AutoencoderKLWan, dtype),
            VAES,
            lambda vae: vae.decode(latents).sample,
            arguments.repeats,
            build(AutoencoderKLWan, torch.float32).decode(latents.float()).sample.cpu(),
        )


if __name__ == "__main__":
    main()
