"""Adapters on quantized layers: in the GEMM, merged, and taken out again."""

import copy

import pytest
import torch
from torch import nn

import kitchen_models as km
from kitchen_core._engine.recorder import recording
from measures import nrmse, same_bits
from models.denoisers import DENOISERS, cast
from models.tiny import denoise, offload, op_counts, wan, wan_inputs

peft = pytest.importorskip("peft")
TARGETS = ["to_q", "to_v", "to_out.0", "net.0.proj", "net.2"]


def add_lora(model, name="default", targets=TARGETS, **options):
    torch.manual_seed(len(name))
    config = {"r": 4, "lora_alpha": 4, "target_modules": targets, "init_lora_weights": False} | options
    model.add_adapter(peft.LoraConfig(**config), name)
    model.eval()


def low_rank_products(calls):
    return sum(call.op.name == "int8_gemm" and call.args[-1] is not None for call in calls)


def codes(model):
    layers = [module for module in model.modules() if isinstance(module, km.QuantizedLinear)]
    return [tensor.clone() for layer in layers for tensor in (layer.weight, layer.weight_scale, layer.bias)]


def test_adapters_join_the_gemm_and_the_block_stays_fused(backend):
    stock, inputs = DENOISERS["flux"]()
    model, base = copy.deepcopy(stock), denoise(stock, inputs)
    km.quantize(model)
    km.optimize(model)
    for each in (stock, model):
        add_lora(each, targets=[*TARGETS, "proj_mlp", "proj_out"], r=8)
        add_lora(each, "other", ["to_q"], r=3, lora_alpha=9)
        each.set_adapters(["default", "other"], [2.0, 0.7])
    model.to(backend.device, torch.float16)
    with backend.running() as calls:
        found = denoise(model, cast(inputs, backend.device, torch.float16)).cpu()
    assert nrmse(found - base, denoise(stock, inputs) - base) < 0.03
    assert low_rank_products(calls) == 7 + 2 * 4
    assert not op_counts(calls)["adaln"]


@pytest.mark.parametrize(
    ("linears", "first", "options"),
    [
        ("int8-convrot", False, {}),
        ("int8-convrot", True, {}),
        ("int8-convrot", False, {"use_dora": True}),
        ("int8-convrot", False, {"lora_bias": True}),
        ("fp8", False, {}),
    ],
)
def test_unmerged_merged_and_taken_out_again(linears, first, options):
    stock, inputs = wan(), wan_inputs()
    model, base = copy.deepcopy(stock), denoise(stock, inputs)
    add_lora(stock, **options)
    effect, error = denoise(stock, inputs) - base, 0.15 if linears == "fp8" else 0.03
    steps = [lambda: km.optimize(model, linears=linears), lambda: add_lora(model, **options)]
    for step in steps[::-1] if first else steps:
        step()
    before, adapted = codes(model), denoise(model, inputs)
    assert nrmse(adapted - base, effect) < error
    for safe in (False, True):
        model.fuse_lora(safe_fusing=safe)
        with recording() as calls:
            # Rounding again, stochastically, triples the variance of the weights' error.
            assert nrmse(denoise(model, inputs) - base, effect) < 3**0.5 * error
        assert not low_rank_products(calls)
        model.unfuse_lora()
        assert all(map(same_bits, codes(model), before))
    assert same_bits(denoise(model, inputs), adapted)
    model.disable_adapters()
    assert nrmse(denoise(model, inputs), base) < 0.03


@pytest.mark.parametrize("linears", ["int8-convrot", "fp8"])
@pytest.mark.parametrize("safe", [False, True])
def test_an_update_far_below_one_step_survives_a_merge(linears, safe):
    model = nn.Sequential(nn.Linear(512, 512))
    km.quantize(model, linears)
    before = model[0].dequantize()
    wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], init_lora_weights=False))
    # A twentieth of an INT8 step.
    model[0].scaling["default"] *= 0.002 * before.std() / model[0].get_delta_weight("default").std()
    update = model[0].get_delta_weight("default")
    layer = wrapped.merge_and_unload(safe_merge=safe)[0]
    assert type(layer) is km.QuantizedLinear
    assert 0.85 < ((layer.dequantize() - before) * update).sum() / update.square().sum() < 1.15


def test_a_refused_merge_leaves_the_layer_as_it_was():
    model, inputs = wan(num_layers=1), wan_inputs(side=4)
    km.optimize(model)
    add_lora(model, targets=["to_q"])
    before, weight = codes(model), model.blocks[0].attn1.to_q.lora_A["default"].weight
    weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="NaNs detected"):
        model.fuse_lora(safe_fusing=True)
    assert all(map(same_bits, codes(model), before))
    weight.data[0, 0] = 0
    expected = denoise(model, inputs)
    offload(model, "sequential", torch.device("cpu"))
    with pytest.raises(ValueError, match="merge before offloading"):
        model.fuse_lora()
    assert nrmse(denoise(model, inputs), expected) < 0.01


def test_no_hook_watches_the_making_of_every_module():
    km.quantize(nn.Sequential(nn.Linear(16, 16)))
    assert not nn.modules.module._global_module_registration_hooks
