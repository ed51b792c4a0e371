"""ComfyUI's VAEs, with no edit to a workflow."""

import copy
import importlib
import json
import os
import weakref

import pytest
import torch
from safetensors.torch import load_file

from kitchen_core._engine.recorder import recording
from kitchen_models import comfyui
from kitchen_models.comfyui import _tally, _vae, _vae_families
from measures import nrmse
from models.tiny import op_counts


@pytest.mark.parametrize("name", _vae_families.FAMILIES)
def test_each_family_runs_on_the_kernels_and_without_them_again(simulated, comfy, harness, name, monkeypatch):
    home, make, run = _vae_families.FAMILIES[name].args
    model, randn = harness.randomized(make(importlib.import_module(home))).eval(), torch.randn

    def result(model, dtype):
        monkeypatch.setattr(
            torch,
            "randn",
            lambda *shape, **_: randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype),
        )
        return run(model).float()

    expected = result(model, torch.float32)
    monkeypatch.undo()
    comfyui.install()
    _vae._put_on_kernels(model)
    with recording() as calls, harness.TorchWork() as counter:
        assert nrmse(result(copy.deepcopy(model).half(), torch.half), expected) < 0.01
    assert not counter.work.total()
    assert {call.choice.backend for call in calls} == {"hip"}
    assert any("norm" in op for op in op_counts(calls))
    comfyui.uninstall()
    assert nrmse(result(model, torch.float32), expected) < 1e-5


@pytest.mark.skipif(
    not os.environ.get("KITCHEN_TEST_ALL"), reason="it downloads 335 MB: set KITCHEN_TEST_ALL=1"
)
def test_the_trained_vae(simulated, comfy, harness, monkeypatch):
    from huggingface_hub import hf_hub_download
    from skimage import data

    state = load_file(hf_hub_download("stabilityai/sd-vae-ft-mse", "diffusion_pytorch_model.safetensors"))
    # As on RDNA2.
    monkeypatch.setattr(comfy.model_management, "should_use_bf16", lambda *_, **__: False)
    stock = comfy.sd.VAE(dict(state))
    latents = stock.encode(torch.from_numpy(data.astronaut()[96:128, 208:240])[None] / 255)
    expected = stock.decode(latents)
    comfyui.install()
    vae = comfy.sd.VAE(dict(state))
    assert (stock.vae_dtype, vae.vae_dtype) == (torch.float32, torch.bfloat16)
    _tally.work.clear()
    with harness.TorchWork() as counter:
        decibels = -10 * (vae.decode(latents) - expected).square().mean().log10()
    print(f"\n{simulated.name}: {decibels:.1f} dB")
    assert 40 < decibels < 100
    assert not counter.work.total()
    assert _tally.summary() == "Kitchen ran 100% of attention; 100% of convolutions"
    monkeypatch.setattr(comfy.cli_args.args, "fp32_vae", True)
    assert comfy.sd.VAE(dict(state)).vae_dtype == torch.float32


def peak_bytes(call, trace):
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    profile.export_chrome_trace(str(trace))
    changes = [e["args"] for e in json.loads(trace.read_text())["traceEvents"] if e["name"] == "[memory]"]
    return max(change["Total Allocated"] for change in changes) - changes[0]["Total Allocated"]


@pytest.mark.parametrize(
    "shape", [(1, 4, 48, 48), (1, 16, 1, 32, 32), (1, 16, 9, 16, 16)], ids=["image", "qwen", "wan"]
)
def test_the_estimate_covers_a_decodes_peak(simulated, comfy, harness, shape, tmp_path, monkeypatch):
    """At the real widths. The kernels are not run: only their results and workspace are allocated."""
    comfyui.install()
    if len(shape) == 4:
        sizes = {"ch": 128, "out_ch": 3, "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": []}
        sizes |= {"double_z": True, "z_channels": 4, "resolution": 256, "in_channels": 3}
        model = comfy.ldm.models.autoencoder.AutoencoderKL(ddconfig=sizes, embed_dim=4)
    else:
        model = comfy.ldm.wan.vae.WanVAE(dim=96, z_dim=16, temperal_downsample=[False, True, True])
    vae = comfy.sd.VAE(model.state_dict())
    latents = torch.zeros(shape)
    monkeypatch.setattr(simulated.machine, "launch", lambda *_: None)
    peak = peak_bytes(lambda: vae.decode(latents), tmp_path / "trace.json")
    estimate = vae.memory_used_decode(shape, vae.vae_dtype)
    print(f"\n{shape}: peak {peak / 2**20:.0f} MiB, estimate {estimate / 2**20:.0f}")
    elements = _vae._elements_needed(vae.first_stage_model.decoder, shape, 8)
    assert 0.6 * 2 * elements < peak <= 2 * elements
    large = (*shape[:-2], 128, 128)
    ours = vae.memory_used_decode(large, vae.vae_dtype)
    comfyui.uninstall()
    assert ours < 0.7 * vae.memory_used_decode(large, vae.vae_dtype)


def test_a_dropped_vae_is_freed_at_once(simulated, comfy):
    comfyui.install()
    model = _vae_families._image(importlib.import_module(_vae.IMAGE))
    _vae._put_on_kernels(model)
    alive = weakref.WeakSet(model.modules())
    del model
    assert not alive


def test_wans_block_leaves_a_skipped_norm_to_comfyui(simulated, comfy, harness, monkeypatch):
    home, make, _ = _vae_families.FAMILIES["Wan 2.1 and Qwen-Image VAE"].args
    model = harness.randomized(make(importlib.import_module(home))).eval().half()
    comfyui.install()
    _vae._put_on_kernels(model)
    monkeypatch.setenv("KITCHEN_COMFYUI_SKIP", "*norm_silu*")
    comfyui.install()
    with recording() as calls:
        model.decode(torch.randn(1, 4, 2, 2, 2).half())
    assert op_counts(calls)["fp16_conv3d"]
    assert not any("norm" in op for op in op_counts(calls))
