"""The trained VAE and DDPM: the example on the references, and both models on the kernels.

KITCHEN_TEST_SIDE=32 gives the DDPM its whole picture, and the VAE a larger one. -s prints the decibels.
"""

import copy
import os
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import kitchen_models as km

EXAMPLE = Path(__file__).parents[2] / "examples" / "images.py"
SIDE = int(os.environ.get("KITCHEN_TEST_SIDE", "8"))

pytestmark = pytest.mark.skipif(
    not os.environ.get("KITCHEN_TEST_ALL"), reason="it downloads 480 MB: set KITCHEN_TEST_ALL=1"
)


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


@pytest.fixture(scope="module")
@torch.no_grad()
def trained(example):
    """By name: the float32 result, the model in float16, and a function that runs it."""
    vae = example.AutoencoderKL.from_pretrained(example.VAE)
    unet = example.UNet2DModel.from_pretrained(example.DDPM)
    # The middle of the photograph. Shrunk to this size it would be nearly noise.
    middle = slice(256 - 2 * SIDE, 256 + 2 * SIDE)
    latents = vae.encode(example.load_picture(None, 512)[..., middle, middle]).latent_dist.mode()
    picture = example.load_picture(None, SIDE)
    noise, time = torch.randn(picture.shape, generator=torch.Generator().manual_seed(0)), torch.tensor(400)
    noisy = example.DDIMScheduler.from_pretrained(example.DDPM).add_noise(picture, noise, time)
    runs = {
        "vae": (vae, lambda model: model.decode(latents.to(model.device, model.dtype)).sample),
        "unet": (unet, lambda model: model(noisy.to(model.device, model.dtype), time).sample),
    }
    return {name: (run(model), model.half(), run) for name, (model, run) in runs.items()}


@pytest.mark.parametrize(
    ("name", "switch", "least"), [("vae", True, 40), ("vae", "int8", 42), ("unet", True, 40)]
)
@torch.no_grad()
def test_trained_models_on_the_kernels(kernel_backend, example, trained, name, switch, least):
    expected, model, run = trained[name]
    model = copy.deepcopy(model).to(kernel_backend.device)
    km.optimize(model, **{name: switch})
    with kernel_backend.running() as calls:
        decibels = example.psnr(run(model).float().cpu(), expected)
    print(f"\n{kernel_backend.name} {name}={switch}: {decibels:.1f} dB")
    assert least < decibels < 100
    ops = {call.op.name for call in calls}
    assert {"fp16_conv3d", "attention"} <= ops
    assert ("int8_conv2d" in ops) == (switch == "int8")


def test_the_example_saves_its_picture(example, monkeypatch, capsys, tmp_path):
    output = tmp_path / "images.jpg"
    monkeypatch.setattr(sys, "argv", ["images.py", "--side=64", "--steps=2", f"--output={output}"])
    example.main()
    rows = re.findall(r"^Kitchen.* ([\d.]+) dB +([\d.]+)%$", capsys.readouterr().out, re.MULTILINE)
    assert len(rows) == 4
    assert all(40 < float(decibels) < 100 and float(left) < 10 for decibels, left in rows)
    assert output.stat().st_size > 10_000
    with pytest.raises(SystemExit):
        example.main()
