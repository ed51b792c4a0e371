"""QuantizedLinear and quantize()."""

import copy
import json
import pickle
from dataclasses import replace

import pytest
import torch
from torch import nn

import kitchen_core as ck
import kitchen_models as km
from kitchen_models import _quantize
from measures import VIEWS, nrmse, same_bits

# Two roundings of Gaussian data: 0.7% each in INT8 and 2.7% in e4m3.
ERROR = {"int8-convrot": 0.015, "fp8": 0.05}
formats = pytest.mark.parametrize("to", ERROR)


def mlp(dtype=torch.float32):
    return nn.Sequential(nn.Linear(256, 192), nn.GELU(), nn.Linear(192, 48, bias=False)).to(dtype)


def quantized(to, dtype=torch.float32):
    model = mlp(dtype)
    km.quantize(model, to)
    return model


def weight_in(kind, weight):
    row_scale = weight.abs().amax(1, keepdim=True) / 448
    scale = row_scale.max()
    e4m3 = ck.quantize_per_tensor_fp8(weight, scale)
    return km.QuantizedWeight(
        *{
            "convrot": (*ck.quantize_int8_convrot_weight(weight, 64), 64),
            "int8-rows": ck.quantize_int8_rowwise(weight),
            "int8-scalar": ck.quantize_int8_tensorwise(weight),
            "int8-float": (*ck.quantize_int8_convrot_weight(weight, 16), 16, None, True),
            "e4m3": (e4m3, scale),
            "e4m3-input-scale": (e4m3, scale, None, torch.tensor(8.0)),
            "e4m3-rows": ((weight / row_scale).to(torch.float8_e4m3fn), row_scale),
            "e4m3-float": (e4m3, scale, None, None, True),
            "e5m2": (ck.quantize_per_tensor_fp8(weight, scale, torch.float8_e5m2), scale),
        }[kind]
    )


@pytest.mark.parametrize(
    ("kind", "error"),
    {
        "convrot": 0.008, "int8-rows": 0.008, "int8-scalar": 0.008, "int8-float": 1e-6, "e4m3": 0.033,
        "e4m3-input-scale": 0.033, "e4m3-rows": 0.033, "e4m3-float": 1e-6, "e5m2": 0.033,
    }.items(),
)  # fmt: skip
def test_every_format_adds_only_the_rounding_of_its_input(backend, kind, error):
    weight, bias = weight_in(kind, torch.randn(64, 64) * torch.rand(64, 1)), torch.randn(64)
    # Without its scale, this input would saturate.
    x = torch.randn(2, 5, 64) * (500 if kind == "e4m3-input-scale" else 1)
    layer = km.QuantizedLinear(weight, bias, torch.float32).to(backend.device)
    out = backend.run(layer, x)
    assert out.shape == (2, 5, 64)
    assert nrmse(out, x @ weight.dequantize().T + bias) < error

    twin = km.QuantizedLinear(weight_in(kind, torch.randn(64, 64)), torch.zeros(64), torch.float32)
    twin.load_state_dict(layer.state_dict())
    assert same_bits(backend.run(twin.to(backend.device), x), out)


@formats
def test_quantize_works_in_place_and_reports(to):
    model, x = mlp(), torch.randn(7, 256)
    first, seen, expected = model[0], [], model(x)
    first.register_forward_hook(lambda *_: seen.append(1))
    report = km.quantize(model, to)
    assert model[0] is first
    assert isinstance(first, km.QuantizedLinear)
    assert 0 < nrmse(model(x), expected) < ERROR[to] * 1.5
    assert seen == [1]
    notes = {"int8-convrot": ["int8, ConvRot 256", "int8, ConvRot 64"], "fp8": ["float8_e4m3fn"] * 2}[to]
    assert report.changed == dict(zip("02", notes, strict=True))
    assert report.bytes_before == 4 * (256 * 192 + 192 + 192 * 48)
    assert report.bytes_after == 256 * 192 + 192 * 48 + 4 * (192 + (2 if to == "fp8" else 192 + 48))
    assert notes[1] in str(report)
    assert km.quantize(model, to).kept == dict.fromkeys("02", "already quantized")


def test_quantize_says_why_it_keeps_a_layer():
    block = nn.ModuleDict({name: nn.Linear(16, 16) for name in ["mlp", "adaln", "tied", "skipped"]})
    block.update(
        {"odd": nn.Linear(10, 16), "attn": nn.MultiheadAttention(16, 2), "table": nn.Embedding(16, 16)}
    )
    block.tied.weight = block.table.weight
    model = nn.ModuleDict(
        {"blocks": nn.ModuleList([block]), "stem": nn.Linear(16, 16), "head": nn.Linear(16, 4)}
    )
    report = km.quantize(model, include="head", exclude=["skip*"])
    assert list(report.changed) == ["blocks.0.mlp", "head"]
    assert report.kept == {
        "blocks.0.adaln": "modulation or a norm",
        "blocks.0.tied": "its weight is shared",
        "blocks.0.skipped": "excluded",
        "blocks.0.odd": "K = 10 is not a multiple of 16",
        "blocks.0.attn.out_proj": "its class is NonDynamicallyQuantizableLinear",
        "stem": "outside the repeated blocks",
    }


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: km.quantize(model, "int4"), "to is 'int4'"),
        (lambda model: km.quantize(model, exclude="typo"), "exclude is 'typo'"),
        (lambda model: km.quantize(model.state_dict()), "model is of type OrderedDict"),
        (lambda model: (model[2].to("meta"), km.quantize(model)), "2 is on the meta device"),
    ],
)
def test_a_refusal_changes_nothing(call, message):
    model = mlp()
    with pytest.raises(ck.ArgumentError, match=f"quantize: {message}"):
        call(model)
    assert type(model[0]) is nn.Linear


@formats
def test_awkward_inputs(to):
    layer, x = quantized(to)[0], torch.randn(3, 4, 256)
    expected = layer(x)
    for view in VIEWS.values():
        assert same_bits(layer(view(x)), expected)
    torch.testing.assert_close(layer(x[0, 0]), expected[0, 0])
    assert layer(x[:0]).shape == (0, 4, 192)
    assert not expected.requires_grad
    with torch.autocast("cpu", torch.bfloat16):
        assert same_bits(layer(x), expected.bfloat16())
    for bad in (torch.randn(4, 128), x.to(torch.int8)):
        with pytest.raises(ck.ArgumentError, match="QuantizedLinear: input is"):
            layer(bad)


@formats
def test_a_zero_weight_gives_the_bias(to):
    layer = nn.Linear(16, 4)
    nn.init.zeros_(layer.weight)
    km.quantize(layer, to)
    assert torch.equal(layer(torch.randn(16)), layer.bias)


def test_state_dict_is_comfyui_layout():
    state = quantized("int8-convrot").state_dict()
    assert {key: (value.dtype, value.shape) for key, value in state.items() if "comfy" not in key} == {
        "0.weight": (torch.int8, (192, 256)),
        "0.weight_scale": (torch.float32, (192, 1)),
        "0.bias": (torch.float32, (192,)),
        "2.weight": (torch.int8, (48, 192)),
        "2.weight_scale": (torch.float32, (48, 1)),
    }
    descriptor = json.loads(bytes(state["2.comfy_quant"].tolist()))
    assert descriptor == {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 64}


def test_load_state_dict_refuses_another_format():
    model = quantized("int8-convrot")
    unrotated = {key: value for key, value in model.state_dict().items() if "comfy" not in key}
    for state, came in [
        (mlp().state_dict(), "torch.float32"),
        (quantized("fp8").state_dict(), "float8_e4m3fn"),
        (unrotated, "int8, row scales"),
    ]:
        before = model[0].weight.clone()
        with pytest.raises(RuntimeError, match=f"0.weight is {came}, and the layer is int8, ConvRot 256"):
            model.load_state_dict(state, strict=False)
        assert torch.equal(model[0].weight, before)


@formats
@pytest.mark.parametrize(
    "cast", [nn.Module.half, lambda m: m.to("cpu", torch.float16), lambda m: m.type(torch.float16)]
)
def test_a_cast_leaves_codes_and_scales_alone(to, cast):
    model, x = quantized(to), torch.randn(3, 256)
    before, expected = copy.deepcopy(model.state_dict()), model(x)
    after = cast(model).state_dict()
    assert [key for key in before if not same_bits(before[key], after[key])] == ["0.bias"]
    assert model(x.half()).dtype == torch.float16
    assert nrmse(model(x.half()), expected) < ERROR[to]


@formats
def test_copies_and_a_trip_through_the_meta_device(to):
    model, x = quantized(to), torch.randn(3, 256)
    emptied = copy.deepcopy(model).to("meta")
    assert emptied(x.to("meta")).shape == (3, 48)
    emptied.to_empty(device="cpu").load_state_dict(model.state_dict())
    assigned = copy.deepcopy(model).to("meta")
    assigned.load_state_dict(model.state_dict(), assign=True)
    twins = [emptied, assigned, copy.deepcopy(model)]
    # torch cannot pickle FP8 but through its own torch.save.
    for twin in twins if to == "fp8" else [*twins, pickle.loads(pickle.dumps(model))]:
        assert same_bits(twin(x), model(x))


@formats
def test_moves_to_the_gpu_and_back(gpu, to):
    model, x = quantized(to), torch.randn(3, 256)
    state, expected = copy.deepcopy(model.state_dict()), model(x)
    assert nrmse(gpu.run(model.to("cuda", torch.float16), x.half()), expected) < ERROR[to]
    after = model.to("cpu", torch.float32).state_dict()
    assert all(same_bits(state[key], after[key]) for key in state if key != "0.bias")


@formats
def test_compiles_as_one_graph(to):
    model, x = quantized(to), torch.randn(3, 256)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
    for rows in (x, x[:2]):
        assert same_bits(compiled(rows), model(rows))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("placeholder", [False, True])
def test_fp8_scales_each_token_by_its_own_size(backend, tmp_path, dtype, placeholder):
    if backend.name.startswith("gfx10"):
        pytest.skip("RDNA2 has no FP8 product")
    weight = weight_in("e4m3", torch.randn(16, 64) / 16)
    stored = replace(weight, input_scale=torch.tensor(1.0)) if placeholder else weight
    km.save_checkpoint({"weight": stored}, tmp_path / "file")
    layer = nn.Linear(64, 16, bias=False, dtype=dtype)
    km.load(layer, tmp_path / "file")
    sizes = [1e-3, 1, 8000] if dtype == torch.float16 else [1e-20, 1, 1e20]
    x = (torch.randn(6, 64) * torch.tensor([*sizes, 0, 1, 1])[:, None]).to(dtype)
    x[4, 3], x[5, 3] = torch.inf, torch.nan
    out = backend.run(layer.to(backend.device), x)
    expected = x.double() @ weight.dequantize().double().T
    assert all(nrmse(out[row], expected[row]) < 0.06 for row in range(3))
    assert not out[3].any()
    assert not out[4:].isfinite().any()


def test_a_calibrated_scale_is_the_one_used():
    weight, x = weight_in("e4m3-input-scale", torch.randn(16, 64)), torch.randn(3, 64) * 100
    codes = ck.quantize_per_tensor_fp8(x, weight.input_scale)
    expected = ck.scaled_mm_fp8(codes, weight.codes.T, weight.input_scale, weight.scale)
    assert same_bits(km.QuantizedLinear(weight)(x), expected)


@formats
def test_a_cast_to_fp8_and_back_changes_nothing(to):
    layer, x = quantized(to)[0], torch.randn(3, 256)
    expected = layer(x)
    assert same_bits(layer.to(torch.float8_e4m3fn)(x), expected)
    assert same_bits(layer.to(torch.float32)(x), expected)


@formats
@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("weight", torch.nan, "a NaN"),
        ("weight", -torch.inf, "an infinity"),
        ("weight", 3e38, r"3e\+38"),
        ("bias", torch.nan, "a NaN"),
    ],
)
def test_a_bad_value_in_the_last_layer_changes_nothing(to, part, value, message):
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    getattr(model[1], part).data.view(-1)[5] = value
    with pytest.raises(ck.ArgumentError, match=f"quantize: 1.{part} is a tensor that holds {message}"):
        km.quantize(model, to)
    assert type(model[0]) is nn.Linear
    assert list(km.quantize(model, to, exclude="1").changed) == ["0"]


@pytest.mark.parametrize("room", [0, 256 * 192, 1 << 20])
def test_a_layer_that_fails_to_quantize_changes_nothing(monkeypatch, room):
    model, stock = mlp(), ck.quantize_per_tensor_fp8
    twin = copy.deepcopy(model)
    km.quantize(twin, "fp8")
    monkeypatch.setattr(_quantize, "WAITING_BYTES", room)

    def out_of_memory(x, scale):
        if len(x) == 48:
            raise torch.OutOfMemoryError
        return stock(x, scale)

    with monkeypatch.context() as patch:
        patch.setattr(ck, "quantize_per_tensor_fp8", out_of_memory)
        with pytest.raises(torch.OutOfMemoryError):
            km.quantize(model, "fp8")
    assert type(model[0]) is nn.Linear
    plan = _quantize.prepare("quantize", {"": model}, "fp8", (), ())
    assert sum(weight.codes.nbytes for weight in plan.ready.values()) <= room
    plan.commit()
    assert all(same_bits(value, twin.state_dict()[key]) for key, value in model.state_dict().items())


def test_a_compiled_model_is_quantized():
    model, x = mlp(), torch.randn(3, 256)
    compiled = torch.compile(model, backend="eager")
    compiled(x)
    assert len(km.quantize(compiled).changed) == 2
    assert same_bits(compiled(x), model(x))
