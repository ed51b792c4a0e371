"""ComfyUI's own server, on loopback and in the simulator: serve.py COMFYUI FOLDER PORT TARGET

FOLDER gets the node, and tiny models under the names in its examples. The text encoders are stand-ins.
"""

import logging
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

ROOT = Path(__file__).parents[2]


def image_vae(harness, channels):
    sizes = {"ch": 128, "out_ch": 3, "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": []}
    sizes |= {"double_z": True, "z_channels": channels, "resolution": 256, "in_channels": 3}
    model = harness.comfy.ldm.models.autoencoder.AutoencoderKL(ddconfig=sizes, embed_dim=channels)
    return harness.randomized(model).bfloat16().state_dict()


def write_models(harness, models):
    def path(kind, name):
        (models / kind).mkdir(parents=True, exist_ok=True)
        return models / kind / f"{name}.safetensors"

    parts = {"model.diffusion_model": harness.weights("sdxl"), "first_stage_model": image_vae(harness, 4)}
    whole = {f"{prefix}.{key}": tensor for prefix, part in parts.items() for key, tensor in part.items()}
    whole["conditioner.embedders.0.transformer.text_model.stand_in"] = torch.zeros(1)
    harness.save(whole, "sdxl", path("checkpoints", "sd_xl_base_1.0"))
    harness.save(harness.weights("flux"), "flux", path("diffusion_models", "flux1-dev"))
    harness.save(harness.weights("wan"), "wan", path("diffusion_models", "wan2.1_t2v_1.3B_fp16"))
    save_file(harness.lora(harness.weights("flux")), path("loras", "your_lora"))
    save_file(image_vae(harness, 16), path("vae", "ae"))
    wan = harness.comfy.ldm.wan.vae.WanVAE(dim=16, z_dim=16, temperal_downsample=[False, True, True])
    save_file(harness.randomized(wan).state_dict(), path("vae", "wan_2.1_vae"))
    for name in ("clip_l", "t5xxl_fp16", "umt5_xxl_fp8_e4m3fn_scaled"):
        path("text_encoders", name).touch()


def main(comfyui, folder, port, target):
    sys.path[:1] = [comfyui, str(ROOT / "tests")]
    sys.argv[1:] = ["--cpu", "--listen=127.0.0.1", f"--port={port}", f"--base-directory={folder}"]
    sys.argv += ["--disable-api-nodes", "--database-url=sqlite:///:memory:"]
    os.environ["KITCHEN_FIRST_USE_CHECK"] = "0"
    import comfy.options

    comfy.options.enable_args_parsing()
    import simulator
    from in_comfyui.starting import start

    harness = start(comfyui)
    Path(folder, "custom_nodes").mkdir()
    Path(folder, "custom_nodes", "kitchen").symlink_to(ROOT / "comfyui")
    write_models(harness, Path(folder, "models"))
    encoder = SimpleNamespace(tokenize=str, encode_from_tokens_scheduled=lambda _: harness.conditioning())
    harness.comfy.sd.load_clip = harness.comfy.sd.CLIP = lambda *_, **__: encoder
    # Those imports have logged, and main.py adds a handler of its own.
    logging.getLogger().handlers.clear()
    with simulator.simulate(target):
        runpy.run_path(str(Path(comfyui, "main.py")), run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
