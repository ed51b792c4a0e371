"""Made the files in this folder, with Kitchen 0.1.0 (commit fc8be5e) installed. They never change.

Another release's files go into a folder of their own: `python make.py FOLDER`.
"""

import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import kitchen_core as ck
import kitchen_models as km
from kitchen_core._cli import main

PREFIX = "model.diffusion_model."
METADATA = {"format": "pt", "title": "modèle", "modelspec.hash_sha256": "0xabc"}


def network():
    """Its widths get each of the three groups, and none."""
    widths = [256, 16, 64, 10, 16]
    blocks = nn.Sequential(*(nn.Linear(k, n, bias=n != 64) for k, n in zip(widths, widths[1:])))  # noqa: B905, RUF007
    net = nn.Sequential()
    net.embedding, net.blocks, net.norm = nn.Embedding(4, 256), nn.Sequential(blocks), nn.LayerNorm(16)
    net.head = nn.Linear(16, 4)
    return net


def every_setting(state):
    """What only `save_checkpoint` writes."""
    first, second, third, fourth = (state[f"blocks.0.{index}.weight"] for index in range(4))
    rows, scale = second.abs().amax(1, keepdim=True) / 448, fourth.abs().max() / 57344
    table = ck.quantize_int8_tensorwise(state["embedding.weight"])
    weights = {
        "embedding": km.QuantizedWeight(*table),
        "blocks.0.0": km.QuantizedWeight(*ck.quantize_int8_rowwise(first)),
        "blocks.0.1": km.QuantizedWeight(
            (second / rows).to(torch.float8_e4m3fn), rows, None, torch.tensor(0.02)
        ),
        "blocks.0.2": km.QuantizedWeight(*ck.quantize_int8_convrot_weight(third, 4), 4, None, True),
        "blocks.0.3": km.QuantizedWeight((fourth / scale).to(torch.float8_e5m2), scale, None, None, True),
    }
    return state | {f"{name}.weight": weight for name, weight in weights.items()}


@torch.no_grad()
def make(folder, scratch):
    torch.manual_seed(0)
    state = network().state_dict()
    others = {
        f"{PREFIX}blocks.0.comfy_attention.config": torch.tensor(list(b'{"tau": 1}'), dtype=torch.uint8),
        "vae.conv.weight": torch.randn(2, 2, 3).to(torch.float8_e4m3fn),
        "vae.conv.input_scale": torch.tensor(0.5),
        "steps": torch.arange(3),
        "__marker__": torch.empty(0),
    }
    save_file({PREFIX + key: value.bfloat16() for key, value in state.items()} | others, scratch, METADATA)
    for to in ("int8-convrot", "fp8"):
        assert main(["convert", str(scratch), str(folder / f"convert-{to}.safetensors"), "--to", to]) == 0
        model = network()
        km.quantize(model, to)
        save_file(model.state_dict(), folder / f"state-dict-{to}.safetensors")
    km.save_checkpoint(every_setting(state), folder / "save-checkpoint.safetensors", {"title": "saved"})

    expected = {}
    for path in sorted(folder.glob("*-*.safetensors")):
        with km.Checkpoint(path) as checkpoint:
            for key, entry in checkpoint.items():
                if isinstance(entry, km.QuantizedWeight):
                    expected[f"{path.stem}/{key}"] = entry.dequantize()
        model = network()
        km.load(model, path)
        expected[f"{path.stem}/output"] = model(torch.arange(4))
    save_file(expected, folder / "expected.safetensors")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        make(Path(sys.argv[1]), Path(temporary, "float.safetensors"))
