"""Tiny models of seven families, through ComfyUI's own loaders and samplers. -s prints the figures."""

import functools

import pytest
import torch
from safetensors.torch import load_file

import kitchen_models as km
from kitchen_core._engine.recorder import recording
from kitchen_models import comfyui
from kitchen_models.comfyui import _tally
from measures import nrmse, same_bits
from models.tiny import op_counts

NAMES = ("flux", "qwen-image", "z-image", "sdxl", "wan", "ltx", "h3")


@functools.cache
def in_floats(harness, name, has_lora):
    """Without Kitchen: the result, and the operations of a resident model's sampling."""
    state = harness.weights(name)
    model = harness.comfy.sd.load_diffusion_model_state_dict(
        dict(state), {"dtype": torch.float32}, {"tiny": name}
    )
    with harness.TorchWork() as counter:
        expected = harness.sample(model, name)
    if has_lora:
        plain, expected = expected, harness.sample(harness.with_lora(model, harness.lora(state)), name)
        assert nrmse(plain, expected) > 0.04, "the LoRA is too weak to show"
    return expected, counter.work.total()


def loaded(harness, folder, name, state=None):
    harness.save(state or harness.weights(name), name, folder / f"{name}.safetensors")
    return comfyui.KitchenDiffusionModelLoader().load(f"{name}.safetensors")[0]


def test_every_hook_fits(simulated, comfy):
    assert "Left out" not in (line := comfyui.install())
    assert "hooks" in line


@pytest.mark.parametrize("offloaded", [False, True], ids=["resident", "offloaded"])
@pytest.mark.parametrize("has_lora", [False, True], ids=["plain", "lora"])
@pytest.mark.parametrize("name", NAMES)
def test_a_bf16_file_samples_on_the_kernels(simulated, comfy, harness, folder, name, has_lora, offloaded):
    expected, work = in_floats(harness, name, has_lora)
    comfyui.install()
    model = loaded(harness, folder, name)
    if has_lora:
        model = harness.with_lora(model, harness.lora(harness.weights(name)))
    with harness.offloading(offloaded), harness.TorchWork() as counter, recording() as calls:
        found = harness.sample(model, name)
    share, error = 1 - counter.work.total() / work, nrmse(found, expected)
    print(f"\n{simulated.name} {name} lora={has_lora} offloaded={offloaded}: {share:.1%}, error {error:.2%}")
    assert {call.choice.backend for call in calls} == {"hip"}
    assert share >= 0.9
    assert error < 0.02
    assert any("dequantize" in op for op in op_counts(calls)) == (has_lora and not offloaded)


def test_the_setting_quantizes_an_unscaled_fp8_file_for_the_stock_loader(
    simulated, comfy, harness, folder, monkeypatch
):
    path = harness.save(harness.weights("flux", torch.float8_e4m3fn), "flux", folder / "fp8.safetensors")
    expected = harness.sample(comfy.sd.load_diffusion_model(str(path), {"dtype": torch.float32}), "flux")
    for setting, is_int8 in (("0", False), ("1", True)):
        monkeypatch.setenv("KITCHEN_COMFYUI_QUANTIZE", setting)
        comfyui.install()
        model = comfy.sd.load_diffusion_model(str(path), {"dtype": torch.float8_e4m3fn})
        assert nrmse(harness.sample(model, "flux"), expected) < 0.02
        assert ("the rest: float weights" in _tally.summary(), _tally.work["linears"][None] > 0) == (
            True,
            is_int8,
        )


def test_a_model_is_quantized_again_when_comfyui_reloads_it(simulated, comfy, harness, folder):
    comfyui.install()
    model = loaded(harness, folder, "wan")
    load, args = model.cached_patcher_init
    assert same_bits(harness.sample(load(*args), "wan"), harness.sample(model, "wan"))


@pytest.mark.parametrize("format", ["int8-convrot", "fp8", "w4a8", "w4a4", "nvfp4", "mxfp8"])
def test_a_quantized_file_keeps_its_format_and_its_lora(simulated, comfy, harness, folder, format):
    state = harness.weights("wan")
    km.convert_checkpoint(harness.save(state, "wan", folder / "float"), folder / "small", format)
    km.convert_checkpoint(folder / "small", folder / "decoded", "bf16")
    decoded = comfy.sd.load_diffusion_model_state_dict(
        load_file(folder / "decoded"), {"dtype": torch.float32}, {"tiny": "wan"}
    )
    expected = harness.sample(harness.with_lora(decoded, harness.lora(state)), "wan")
    comfyui.install()
    model = harness.with_lora(
        loaded(harness, folder, "wan", load_file(folder / "small")), harness.lora(state)
    )
    with harness.offloading(True), recording() as calls:
        assert nrmse(harness.sample(model, "wan"), expected) < (0.1 if format == "w4a4" else 0.02)
    assert {call.choice.backend for call in calls} == {"hip"}
    decodes = format in ("fp8", "nvfp4", "mxfp8")
    assert (_tally.work["linears"][None] > 0.9 * _tally.work["linears"].total()) != decodes
    if decodes:
        assert {"dequantize_per_tensor_fp8", "expand_packed"} & set(op_counts(calls))


def test_a_bypass_lora_reaches_the_layer_after_an_activation(simulated, comfy, harness, folder):
    expected, _ = in_floats(harness, "wan", True)
    comfyui.install()
    adapters = harness.lora(harness.weights("wan"))
    model, _ = comfy.sd.load_bypass_lora_for_models(loaded(harness, folder, "wan"), None, adapters, 1.0, 0)
    assert nrmse(harness.sample(model, "wan"), expected) < 0.02


def attention_calls(harness, model, name, **conditions):
    with recording() as calls:
        harness.sample(model, name, **conditions)
    return [call for call in calls if call.op.name.endswith(("attention", "attn"))]


def sol(model, **inputs):
    return comfyui.KitchenAttention().patch(model, "sol", dense_fraction=0, sparse_from=64, **inputs)[0]


def test_sol_survives_a_later_stock_node_and_a_padded_mask(simulated, comfy, harness, folder):
    comfyui.install()
    model = sol(loaded(harness, folder, "qwen-image")).clone()
    model.set_model_optimized_attention(comfy.ldm.modules.attention.attention_pytorch)
    calls = attention_calls(harness, model, "qwen-image", attention_mask=torch.tensor([[1] * 5 + [0] * 3]))
    assert op_counts(calls)["sol_attn"] >= 2
    assert len(calls) == 4


def test_h3s_conditioning_stays_exact(simulated, comfy, harness, folder):
    comfyui.install()
    calls = attention_calls(harness, sol(loaded(harness, folder, "h3")), "h3")
    sinks = {str(call.args[5:7]) for call in calls if call.op.name == "sol_attn"}
    assert len(sinks) == 1
    assert "0, 1" in sinks.pop()


def test_the_node_follows_a_calibration(simulated, comfy, harness, folder, monkeypatch):
    monkeypatch.setattr("folder_paths.models_dir", str(folder))
    (folder / "kitchen").mkdir()
    layers = {"blocks.0.attn1": (0.5, "dense"), "blocks.1.attn1": ("exact", 1.5)}
    km.Attention(layers=layers, times=(1000, 950, 0), sparse_from=64).save(folder / "kitchen" / "wan.json")
    comfyui.install()
    model = sol(loaded(harness, folder, "wan"), calibration="wan.json", int8_from=64)
    found = [
        call.args[3] if call.op.name == "sol_attn" else call.op.name
        for call in attention_calls(harness, model, "wan")[::2]
    ]
    assert found == [0.5, "attention", "int8_attention", 1.5]


def test_one_setting_selects_int8_attention(simulated, comfy, harness, monkeypatch):
    monkeypatch.setenv("KITCHEN_COMFYUI_INT8_ATTENTION", "1")
    comfyui.install()
    q, k = torch.randn(1, 8, 64).bfloat16(), torch.randn(1, 1024, 64).bfloat16()
    with recording() as calls:
        for options in ({}, None):
            comfy.ldm.wan.model.optimized_attention(q, k, k, 1, transformer_options=options)
    assert [call.op.name for call in calls] == ["int8_attention", "attention"]


def test_layers_that_a_model_keeps_in_fp32_stay_so(simulated, comfy, harness, folder):
    comfyui.install()
    path = harness.save(harness.weights("h3", torch.float32), "h3", folder / "wide.safetensors")
    stock, ours = (
        comfy.sd.load_diffusion_model(str(path), {"dtype": torch.bfloat16}),
        comfyui.KitchenDiffusionModelLoader().load(path.name)[0],
    )
    wide = {key: x for key, x in stock.model.diffusion_model.state_dict().items() if x.dtype == torch.float32}
    assert len(wide) >= 8
    assert all(same_bits(ours.model.diffusion_model.state_dict()[key], x) for key, x in wide.items())


def test_a_control_lora_gets_the_values_of_quantized_layers(simulated, comfy, harness, folder):
    comfyui.install()
    model, name = loaded(harness, folder, "sdxl").model, "input_blocks.3.1.proj_in"
    control = comfy.controlnet.ControlLora({"input_hint_block.0.weight": torch.zeros(16, 3, 3, 3)})
    control.pre_run(model, model.model_sampling.percent_to_sigma)
    assert (
        nrmse(control.control_model.get_submodule(name).weight, harness.weights("sdxl")[f"{name}.weight"])
        < 0.02
    )


def test_a_quantized_model_is_merged_and_refuses_a_hook_lora(simulated, comfy, harness, folder):
    expected, _ = in_floats(harness, "sdxl", False)
    comfyui.install()
    merged, other = (loaded(harness, folder, "sdxl") for _ in range(2))
    merged.add_patches(other.get_key_patches("diffusion_model."), 0.5, 0.5)
    assert nrmse(harness.sample(merged, "sdxl"), expected) < 0.02
    group, difference = comfy.hooks.HookGroup(), ("diff", (torch.zeros(128, 128),))
    group.add(hook := comfy.hooks.WeightHook())
    other.add_hook_patches(hook, {"diffusion_model.input_blocks.3.1.proj_in.weight": difference})
    with pytest.raises(ValueError, match="hook LoRA: the model is quantized"):
        other.patch_hooks(group)
