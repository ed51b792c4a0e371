"""A trained DDPM and Stable Diffusion's VAE, before and after `kitchen_models.optimize`, side by side.

    pip install diffusers accelerate matplotlib scikit-image
    python examples/images.py [PICTURE]

It samples the DDPM, sends a photograph through the VAE and back, and saves the pictures with their PSNR
against the float32 model's. It also prints the share of multiplications left outside Kitchen's ops.
The first run downloads 480 MB. Without a GPU the ops run on their references, which takes a few minutes.
"""

import argparse
import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKL, DDIMScheduler, UNet2DModel
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from skimage import data
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import kitchen_models as km

VAE, DDPM = "stabilityai/sd-vae-ft-mse", "google/ddpm-cifar10-32"
VARIANTS: dict[str, Callable[[Any], object]] = {
    "diffusers": lambda _: None,
    "Kitchen": km.optimize,
    "Kitchen, INT8": lambda model: km.optimize(model, vae="int8", unet="int8"),
}


class QuickOnCpu(TorchFunctionMode):
    """PyTorch's 16-bit convolution takes hours on many CPUs. This sums in float32, as a GPU does."""

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d and args[0].is_cpu:
            wide = [x.float() if isinstance(x, Tensor) else x for x in args]
            return func(*wide, **kwargs or {}).to(args[0].dtype)
        return func(*args, **kwargs or {})


def load_picture(path: Path | None, side: int) -> Tensor:
    picture = Image.open(path).convert("RGB") if path else Image.fromarray(data.astronaut())
    pixels = torch.from_numpy(np.array(ImageOps.fit(picture, (side, side))))
    return (pixels / 127.5 - 1).permute(2, 0, 1)[None].contiguous()


def round_trip(vae: Any, picture: Tensor) -> Tensor:
    return vae.decode(vae.encode(picture.to(vae.device, vae.dtype)).latent_dist.mode()).sample


def sample(unet: Any, scheduler: Any, noise: Tensor, steps: int) -> Tensor:
    """Four pictures, as a square."""
    x = noise.to(unet.device)
    scheduler.set_timesteps(steps)
    for time in scheduler.timesteps:
        x = scheduler.step(unet(x.to(unet.dtype), time).sample.float(), time, x).prev_sample
    return x.unflatten(0, (2, 2)).permute(2, 0, 3, 1, 4).reshape(1, 3, 2 * x.shape[2], -1)


def psnr(found: Tensor, wanted: Tensor) -> float:
    """In decibels, for pictures from -1 to 1."""
    return float(10 * torch.log10(4 / (found - wanted).square().mean()))


def counted(run: Callable[[Any], Tensor], model: Any) -> tuple[Tensor, int]:
    """The picture, and the arithmetic of PyTorch's own products. Its counter misses fused CPU attention."""
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        picture = run(model)
    return picture.float().clamp(-1, 1).cpu(), counter.get_total_flops()


def compare(title: str, model: Any, run: Callable[[Any], Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """Pictures by their captions."""
    expected, total = counted(run, model)
    pictures = {f"{title}, float32": expected}
    print(f"\n{title:<16}{'PSNR':>10}{'with PyTorch':>14}")
    for label, change in VARIANTS.items():
        variant = torch.nn.Module.to(copy.deepcopy(model), dtype)
        change(variant)
        with QuickOnCpu():
            picture, left = counted(run, variant)
        decibels = psnr(picture, expected)
        print(f"{label:<16}{decibels:7.1f} dB{left / total:14.1%}", flush=True)
        pictures[f"{label}: {decibels:.1f} dB"] = picture
    return pictures


def save(rows: list[dict[str, Tensor]], path: Path) -> None:
    figure = Figure(figsize=(9, 5), layout="constrained")
    for row, places in zip(rows, figure.subplots(len(rows), len(rows[0])), strict=True):
        for (caption, picture), place in zip(row.items(), places, strict=True):
            place.imshow(picture[0].permute(1, 2, 0) / 2 + 0.5)
            place.set_title(caption, fontsize=11)
            place.set_axis_off()
    figure.savefig(path, dpi=100)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("picture", nargs="?", type=Path, help="default: scikit-image's astronaut")
    parser.add_argument("--side", type=int, default=256, help="the photograph's, in pixels")
    parser.add_argument("--steps", type=int, default=20, help="of the DDPM's sampler, DDIM")
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="float16")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, default=Path("images.jpg"), help="a new file")
    arguments = parser.parse_args()
    if arguments.side < 8 or arguments.side % 8:
        parser.error(f"--side is {arguments.side}; it must be a positive multiple of 8")
    if not 1 <= arguments.steps <= 1000:
        parser.error(f"--steps is {arguments.steps}; it must be from 1 to 1000")
    if arguments.picture and not arguments.picture.is_file():
        parser.error(f"there is no file {arguments.picture}")
    output = arguments.output
    if output.exists() or not output.parent.is_dir() or output.suffix not in (".jpg", ".png"):
        parser.error(f"--output is {output}; it must be a new .jpg or .png file in a folder that exists")
    return arguments


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    device, dtype = arguments.device, getattr(torch, arguments.dtype)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}, {dtype}")
    # Otherwise an NVIDIA GPU's float32 would be no more exact than float16.
    torch.backends.cudnn.allow_tf32 = False
    picture = load_picture(arguments.picture, arguments.side)
    noise = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    vae, unet = AutoencoderKL.from_pretrained(VAE).to(device), UNet2DModel.from_pretrained(DDPM).to(device)
    scheduler = DDIMScheduler.from_pretrained(DDPM)
    rows = [
        compare("VAE", vae, lambda model: round_trip(model, picture), dtype),
        compare("DDPM", unet, lambda model: sample(model, scheduler, noise, arguments.steps), dtype),
    ]
    save(rows, arguments.output)
    print(f"\nsaved {arguments.output}")


if __name__ == "__main__":
    main()
