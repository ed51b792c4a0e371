"""Loading files into a model, and into diffusers."""

import copy
import re

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import kitchen_core as ck
import kitchen_models as km
from kitchen_models import _load
from measures import cosine, nrmse, same_bits
from models.tiny import denoise, diffusers, h3_transformer, wan, wan_inputs

PREFIX = "model.diffusion_model."


def network():
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)) for _ in range(2)))
    return nn.Sequential(nn.Embedding(10, 64), blocks, nn.Linear(64, 10, bias=False))


def prefixed(state, prefix=PREFIX):
    return {prefix + key: value for key, value in state.items()}


def convrot(weight):
    return km.QuantizedWeight(*ck.quantize_int8_convrot_weight(weight, 16), 16)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("to", ["int8-convrot", "fp8"])
@pytest.mark.parametrize("prefix", ["", PREFIX])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_saved_state_dict_loads_into_a_float_model(path, to, prefix, device):
    source, tokens = network(), torch.arange(10)
    expected = km.quantize(source, to)
    save_file(prefixed(source.state_dict(), prefix), path)
    model = network().to(device)
    assert km.load(model, path).changed == expected.changed
    assert same_bits(model(tokens), source(tokens))


def test_a_float_file_undoes_quantization(path):
    source, model = network(), network()
    save_file(source.state_dict(), path)
    km.quantize(model)
    km.load(model, path)
    assert {type(module) for module in model.modules()} == {type(module) for module in source.modules()}
    assert same_bits(model(torch.arange(10)), source(torch.arange(10)))


def test_tied_and_embedded_weights_are_dequantized(path):
    state = network().state_dict()
    state["0.weight"] = weight = convrot(state["0.weight"])
    del state["2.weight"]
    km.save_checkpoint(state, path)
    model = network().half()
    model[2].weight = model[0].weight
    assert km.load(model, path).kept == {"0": "dequantized: its class is Embedding"}
    assert model[2].weight is model[0].weight
    assert same_bits(model[0].weight, weight.dequantize(torch.float16))


@pytest.mark.parametrize(
    ("edit", "message", "tolerated"),
    [
        (lambda state: state.pop("1.1.0.bias"), "lacks 1.1.0.bias", True),
        (lambda state: state.update(extra=torch.ones(1)), "has no place in the model for extra", True),
        (
            lambda state: state.update({"2.weight": torch.ones(3, 3)}),
            r"wrong shape for 2.weight \(\(3, 3\)",
            False,
        ),
        (lambda state: (state.clear(), state.update(other=torch.ones(1))), "lacks 0.weight", False),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(path, edit, message, tolerated):
    state, model = network().state_dict(), network()
    edit(state)
    save_file(state, path)
    before = copy.deepcopy(model.state_dict())
    for strict in [True] if tolerated else [True, False]:
        with pytest.raises(km.CheckpointError, match=message):
            km.load(model, path, strict=strict)
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    if tolerated:
        km.load(model, path, strict=False)
        assert torch.equal(model[0].weight, state["0.weight"])


def test_a_lenient_load_reports_both_sides(path):
    state = network().state_dict()
    state["\x1b[2J"] = state.pop("1.1.0.bias")
    save_file(state, path)
    report = km.load(network(), path, strict=False)
    assert (list(report.missing), list(report.unused)) == (["1.1.0.bias"], ["\x1b[2J"])
    assert re.search(r"missing: 1\n.*1\.1\.0\.bias.*\nunused: 1\n.*\\x1b", str(report))


def test_a_buffer_that_stays_on_the_meta_device_is_named(path):
    save_file(network().state_dict(), path)
    model = network()
    model.register_buffer("angles", torch.ones(4), persistent=False)
    with pytest.warns(UserWarning, match="angles"):
        assert list(km.load(model.to("meta"), path).missing) == ["angles"]


def with_value(tensor, value):
    spoilt = tensor.to(torch.float32, copy=True)
    spoilt.view(-1)[-1] = value
    return spoilt.to(tensor.dtype)


BAD_VALUES = {
    "1.1.0.weight_scale holds a NaN": ("int8-convrot", "1.1.0.weight_scale", torch.nan),
    "1.1.0.weight holds .* overflows the model's torch.float16": ("int8-convrot", "1.1.0.weight_scale", 1e4),
    "1.1.0.weight holds .* overflows": ("fp8", "1.1.0.weight_scale", 1e3),
    "1.1.0.weight holds a NaN": ("fp8", "1.1.0.weight", torch.nan),
    "1.1.0.bias holds an infinity": ("fp8", "1.1.0.bias", torch.inf),
    "1.1.1.weight holds -65520, which overflows": ("fp8", "1.1.1.weight", -65520),
}


@pytest.mark.parametrize("room", [0, 1 << 20])
@pytest.mark.parametrize("message", BAD_VALUES)
def test_a_bad_value_changes_nothing(path, monkeypatch, message, room):
    monkeypatch.setattr(_load, "WAITING_BYTES", room)
    to, key, value = BAD_VALUES[message]
    source, model = network(), network().half()
    km.quantize(source, to)
    state, before = source.state_dict(), list(model.parameters())
    save_file(state | {key: with_value(state[key], value)}, path)
    with pytest.raises(km.CheckpointError, match=message):
        km.load(model, path)
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))
    save_file(state, path)
    km.load(model, path)
    assert same_bits(model[2].weight, source[2].weight)


def test_values_at_the_edge_of_the_range_and_masks_load(path):
    model = nn.Linear(16, 1, bias=False).half()
    model.register_buffer("mask", torch.zeros(2).half())
    mask = torch.tensor([-torch.inf, torch.finfo(torch.float32).min])
    save_file({"weight": torch.full((1, 16), 65519.0), "mask": mask}, path)
    km.load(model, path)
    assert (model.weight == 65504).all()
    assert model.mask.isneginf().all()


def test_integers_are_not_taken_for_a_float_weight(path):
    save_file({"weight": torch.ones(4, 4, dtype=torch.int32)}, path)
    with pytest.raises(km.CheckpointError, match=r"weight is torch\.int32 in the file"):
        km.load(nn.Linear(4, 4, bias=False), path)


def test_old_weights_are_freed_as_new_ones_are_read(path, monkeypatch):
    monkeypatch.setattr(_load, "WAITING_BYTES", 0)
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(6)))
    save_file(model.state_dict(), path)
    storages = [StorageWeakRef(layer.weight.untyped_storage()) for layer in model]
    stock, alive = km.Checkpoint.__getitem__, []

    def counting(checkpoint, key):
        entry = stock(checkpoint, key)
        storages.append(StorageWeakRef(entry.untyped_storage()))
        alive.append(sum(not storage.expired() for storage in storages))
        return entry

    monkeypatch.setattr(km.Checkpoint, "__getitem__", counting)
    km.load(model, path)
    assert max(alive) == 7


@pytest.mark.parametrize("where", ["file", "model", "both"])
def test_torch_compiles_names_are_ignored(path, where):
    def compiled(model):
        model[1][0] = torch.compile(model[1][0], backend="eager")
        return torch.compile(model, backend="eager")

    source, model = network(), network()
    km.quantize(source)
    save_file((source if where == "model" else compiled(copy.deepcopy(source))).state_dict(), path)
    assert len(km.load(model if where == "file" else compiled(model), path).changed) == 3
    with torch.compiler.set_stance("force_eager"):
        assert same_bits(model(torch.arange(10)), source(torch.arange(10)))


def test_scales_follow_a_renamed_weight(path):
    source, model = network(), network()
    km.quantize(source)
    save_file({key.replace("1.0.0.", "old."): value for key, value in source.state_dict().items()}, path)
    km.load(model, path, rename=lambda key: key.replace("old.", "1.0.0."))
    assert same_bits(model(torch.arange(10)), source(torch.arange(10)))
    with pytest.raises(km.CheckpointError, match="rename gives both"):
        km.load(model, path, rename=lambda key: "same")


def test_two_places_that_fit_are_refused(path):
    save_file(prefixed(network().state_dict(), "a.") | prefixed(network().state_dict(), "b."), path)
    with pytest.raises(km.CheckpointError, match="fits under both"):
        km.load(network(), path)


def renamed(state, rules):
    def rename(key):
        return next((re.sub(old, new, key) for old, new in rules.items() if re.search(old, key)), key)

    return {rename(key): value for key, value in state.items()}


def in_wan_names(state):
    rules = {
        r"attn1\.": "self_attn.", r"attn2\.": "cross_attn.", r"ffn\.net\.0\.proj": "ffn.0",
        r"ffn\.net\.2": "ffn.2", "norm2": "norm3", "^scale_shift_table": "head.modulation",
        "scale_shift_table": "modulation",
        "^proj_out": "head.head", r"condition_embedder\.time_proj": "time_projection.1",
        r"condition_embedder\.(\w+)_embedder\.linear_1": r"\1_embedding.0",
        r"condition_embedder\.(\w+)_embedder\.linear_2": r"\1_embedding.2",
    }  # fmt: skip
    return renamed(renamed(state, rules), {r"to_out\.0": "o", r"to_([qkv])": r"\1"})


@pytest.mark.parametrize("to", ["int8-convrot", "fp8"])
def test_wan_from_a_comfyui_file(tmp_path, path, to):
    source, inputs = wan(), wan_inputs()
    source.save_config(tmp_path / "transformer")
    save_file(prefixed(in_wan_names(source.state_dict())) | {"vae.weight": torch.ones(1)}, tmp_path / "float")
    km.convert_checkpoint(tmp_path / "float", path, to)
    model = km.from_single_file(type(source), path, tmp_path, subfolder="transformer", dtype=torch.float32)
    out = denoise(model, inputs)
    assert cosine(out, denoise(source, inputs)) > 0.999
    assert len(km.quantize(source, to).changed) == 20
    assert same_bits(out, denoise(source, inputs))


def test_a_wholly_quantized_file_keeps_the_dtypes_of_from_pretrained(tmp_path, path):
    source = wan()
    source.save_pretrained(tmp_path)
    stock = type(source).from_pretrained(tmp_path, torch_dtype=torch.bfloat16)
    km.quantize(source, "fp8", include="*")
    source.save_pretrained(tmp_path / "quantized")
    model = km.from_single_file(type(source), tmp_path / "quantized", source.config)
    dtypes = {key: value.dtype for key, value in model.state_dict().items()}
    unlike = {key for key, value in stock.state_dict().items() if value.dtype != dtypes[key]}
    assert len(unlike) == 20
    assert all(re.fullmatch(r"blocks.*weight", key) for key in unlike)
    inputs = wan_inputs(torch.bfloat16)
    assert nrmse(denoise(model, inputs), denoise(stock, inputs)) < 0.08


@pytest.mark.parametrize("qkv_layout", ["stacked", "interleaved"])
def test_scales_follow_their_rows_through_splits_and_swaps(path, qkv_layout):
    source = h3_transformer()
    state, expected = source.state_dict(), {}
    for block in ("transformer_blocks.0", "token_refiner.refiner_blocks.0"):
        names = [f"{block}.{part}" for part in ("attn.to_q", "attn.to_k", "attn.to_v", "ff.net.0.proj")]
        q, k, v, up = weights = [state.pop(f"{name}.weight") for name in names]
        expected |= {name: convrot(weight) for name, weight in zip(names, weights, strict=True)}
        qkv = torch.stack([x.view(2, 32, 48) for x in (q, k, v)], int(qkv_layout == "interleaved"))
        state[f"{block}.attn.qkv_proj.weight"] = convrot(qkv.view(-1, 48))
        state[f"{block}.mlp.fc1.weight"] = convrot(up.roll(64, 0))
    km.save_checkpoint(renamed(state, {"transformer_blocks|refiner_blocks": "blocks"}), path)
    model = km.from_single_file(type(source), path, source.config, qkv_layout=qkv_layout)
    for name, weight in expected.items():
        layer = model.get_submodule(name)
        assert torch.equal(layer.weight, weight.codes)
        assert torch.equal(layer.weight_scale, weight.scale)
        assert layer.group_size == 16


def test_a_conversion_that_mixes_columns_is_refused(path, monkeypatch):
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    def transposing(checkpoint, **_):
        return {key: value.T for key, value in checkpoint.items()}

    monkeypatch.setitem(
        SINGLE_FILE_LOADABLE_CLASSES["WanTransformer3DModel"], "checkpoint_mapping_fn", transposing
    )
    km.save_checkpoint({"q.weight": convrot(torch.randn(16, 16))}, path)
    with pytest.raises(km.CheckpointError, match="more than picking rows"):
        km.from_single_file(diffusers.WanTransformer3DModel, path, wan().config)


def test_a_file_for_another_config_is_refused(path):
    save_file(in_wan_names(wan().state_dict()), path)
    with pytest.raises(km.CheckpointError, match=r"lacks blocks\.2\."):
        km.from_single_file(diffusers.WanTransformer3DModel, path, wan(num_layers=3).config)


def test_an_unknown_keyword_is_refused(path):
    with pytest.raises(ck.ArgumentError, match="'torch_dtype'; it must be 'subfolder' or 'dtype'"):
        km.from_single_file(diffusers.WanTransformer3DModel, path, {}, torch_dtype=torch.float16)
