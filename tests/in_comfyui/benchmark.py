"""ComfyUI's own model code with Kitchen, against comfy-kitchen alone: benchmark.py COMFYUI [--tiny]

Real widths, cut depth and random weights. It prints the median times, how far the results differ, and the
share of Kitchen's GPU time that is outside its kernels. --tiny only shows that it runs, with no GPU.
"""

import argparse
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import torch

FULL = {
    "flux": ({"hidden_size": 3072, "num_heads": 24, "depth": 2, "depth_single_blocks": 4}, (1, 16, 128, 128)),
    "wan": ({"dim": 1536, "ffn_dim": 8960, "num_heads": 12, "num_layers": 4}, (1, 16, 21, 60, 104)),
}
ROUNDS, STEPS = 3, 4


def denoiser(harness, name, state, adapters):
    """A function that takes some steps."""
    comfy = harness.comfy
    model = comfy.sd.load_diffusion_model_state_dict(dict(state), metadata={"tiny": name})
    model = harness.with_lora(model, adapters) if adapters else model
    with harness.offloading(bool(adapters)):
        comfy.model_management.load_models_gpu([model])
    device = model.load_device
    x, sigma = torch.randn(harness.MODELS[name][2][0], device=device), torch.full((1,), 0.5, device=device)
    given = {"c_crossattn": torch.randn(1, 512, harness.TEXT, device=device)}
    if name == "flux":
        given |= {"y": torch.randn(1, 768, device=device), "guidance": torch.full((1,), 4.0, device=device)}
    return lambda: model.model.apply_model(x, sigma, **given)


def decoder(harness, state, shape):
    vae, latents = harness.comfy.sd.VAE(dict(state)), torch.randn(shape)
    vae.decode(latents)
    latents = latents.to(vae.device, vae.vae_dtype)
    return lambda: vae.first_stage_model.decode(latents)


def cases(harness, is_tiny):
    from in_comfyui.serve import image_vae
    from kitchen_models.comfyui._loaders import quantize

    for name, (sizes, shape) in FULL.items():
        if not is_tiny:
            kind, small, _ = harness.MODELS[name]
            harness.MODELS[name] = kind, small | sizes, [shape]
        state = harness.weights(name)
        adapters = harness.lora(state, 32)
        layers = [key.removesuffix(".weight") for key, tensor in state.items() if tensor.ndim == 2]
        quantize(state, layers, harness.comfy.model_management.get_torch_device())
        yield f"{name} step", partial(denoiser, harness, name, state, None)
        yield f"{name} step, offloaded with a LoRA", partial(denoiser, harness, name, state, adapters)
    wan = harness.comfy.ldm.wan.vae.WanVAE(
        dim=8 if is_tiny else 96, z_dim=16, temperal_downsample=[False, True, True]
    )
    yield (
        "image decode",
        partial(decoder, harness, image_vae(harness, 16), (1, 16, *[2 if is_tiny else 128] * 2)),
    )
    shape = (1, 16, 2, 2, 2) if is_tiny else (1, 16, 5, 60, 104)
    yield "Wan decode", partial(decoder, harness, harness.randomized(wan).state_dict(), shape)


def milliseconds(run):
    run()
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(STEPS):
        run()
    wait()
    return 1000 * (time.perf_counter() - start) / STEPS


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("comfyui")
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    sys.path[0] = str(Path(__file__).parents[1])
    from in_comfyui.starting import start
    from kitchen_core._cli.benchmark.profile import profile
    from kitchen_core._machine import platform
    from kitchen_models import comfyui

    harness = start(arguments.comfyui, on_cpu=arguments.tiny)
    for name, make in cases(harness, arguments.tiny):
        times, results = {comfyui.uninstall: [], comfyui.install: []}, {}
        for _ in range(ROUNDS):
            for switch, own in times.items():
                harness.comfy.model_management.unload_all_models()
                switch()
                torch.manual_seed(0)
                own.append(milliseconds(run := make()))
                results[switch] = run().float()
        theirs, own = results.values()
        apart = f"{(own - theirs).norm() / theirs.norm():.1%} apart"
        peer, ours = map(statistics.median, times.values())
        found = None if arguments.tiny else profile(run, platform.current.devices()[0])
        outside = f", {found.outside:.0%} outside our kernels" if found else ""
        print(f"{name}: {peer:.1f} ms without and {ours:.1f} with, {peer / ours:.2f}x, {apart}{outside}")


if __name__ == "__main__":
    main()
