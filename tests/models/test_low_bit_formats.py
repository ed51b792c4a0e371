"""Layers in the low-bit formats: to and from comfy-kitchen, in files, in fused blocks and under adapters."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import kitchen_core as ck
import kitchen_models as km
from kitchen_core._cli import main
from kitchen_models._formats import concatenate, pick_rows
from kitchen_models._linear import weight_of
from measures import nrmse, same_bits
from models.denoisers import DENOISERS, cast
from models.low_bit_files import FORMATS, WRITTEN, descriptor, state_in, stored
from models.tiny import denoise, diffusers, offload, op_counts

peer = pytest.importorskip("comfy_kitchen.tensor")

# The layout, and its settings for quantizing.
LAYOUTS = {
    **{
        f"w{bits}a8": ("AsymW4A8Int8Layout", {"bits": bits, "group_size": 32 if bits == 6 else 16})
        for bits in (3, 4, 5, 6)
    },
    "w4a4": ("TensorCoreConvRotW4A4Layout", {}),
    "nvfp4": ("TensorCoreNVFP4Layout", {}),
    "mxfp8": ("TensorCoreMXFP8Layout", {}),
}
LABELS = {"w4a8": "asym_w4a8_int8", "w4a4": "convrot_w4a4", "nvfp4": "nvfp4", "mxfp8": "mxfp8"}


def loaded(tmp_path, tensors, n, k, bias=False, **options):
    save_file({f"0.{part}": t.contiguous() for part, t in tensors.items()}, tmp_path / "layer")
    model = nn.Sequential(nn.Linear(k, n, bias=bias))
    km.load(model, tmp_path / "layer", **options)
    assert isinstance(model[0], km.QuantizedLinear)
    return model[0]


def as_the_peer_stores(name, values, **settings):
    layout, defaults = LAYOUTS[name]
    tensor = peer.QuantizedTensor.from_float(values, layout, **defaults | settings)
    fields = {"format": LABELS.get(name, f"{name}_int8"), "group_size": defaults.get("group_size")}
    return tensor, tensor.state_dict("weight") | {"comfy_quant": descriptor(**fields)}


@pytest.mark.parametrize("name", WRITTEN)
def test_the_peers_files_open(name, tmp_path):
    tensor, tensors = as_the_peer_stores(name, torch.randn(40, 256))
    assert nrmse(loaded(tmp_path, tensors, 40, 256).dequantize(), tensor.dequantize()) < 1e-6


def test_a_correction_is_read(tmp_path, backend):
    tensor, tensors = as_the_peer_stores("w4a8", torch.randn(8, 256) + 1, symmetric=False)
    layer, x = loaded(tmp_path, tensors, 8, 256), torch.randn(3, 256)
    assert nrmse(layer.dequantize(), tensor.dequantize()) < 1e-6
    assert nrmse(backend.run(layer.to(backend.device), x), x @ tensor.dequantize().T) < 0.03


@pytest.mark.parametrize("name", WRITTEN)
def test_the_peer_opens_our_files(name, tmp_path):
    values = torch.randn(64, 256)
    save_file({"fc.weight": values}, tmp_path / "floats")
    (layer,) = km.convert_checkpoint(tmp_path / "floats", tmp_path / "ours", name)
    ours = load_file(tmp_path / "ours")
    tensor, theirs = as_the_peer_stores(name, values)
    fields, wanted = (
        json.loads(bytes(text)) for text in (ours.pop("fc.comfy_quant"), theirs.pop("comfy_quant"))
    )
    assert fields.items() >= {(key, value) for key, value in wanted.items() if value}
    assert ours.keys() == {f"fc.{part}" for part in theirs}
    # Those are the peer's own tensors, so this puts our bytes into its layout.
    for part, own in theirs.items():
        assert (ours[f"fc.{part}"].shape, ours[f"fc.{part}"].itemsize) == (own.shape, own.itemsize)
        own.reshape(-1).view(torch.uint8).zero_()
    assert not tensor.dequantize().nan_to_num().any()
    for part, own in theirs.items():
        own.copy_(ours[f"fc.{part}"].view(own.dtype))
    assert nrmse(tensor.dequantize(), values) == pytest.approx(layer.error, rel=1e-3)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize("recode", [False, True])
def test_a_padded_weight_takes_its_shape_from_the_model(name, recode, tmp_path, backend):
    tensor, tensors = as_the_peer_stores(name, torch.randn(21, 70))
    layer = loaded(tmp_path, tensors | {"bias": torch.ones(21)}, 21, 70, bias=True, recode=recode)
    layer.load_state_dict(layer.state_dict())
    assert nrmse(layer.dequantize(), tensor.dequantize()) < 1e-6
    for x in (torch.randn(2, 70), torch.randn(9, 70)):
        assert (
            nrmse(backend.run(layer.to(backend.device, torch.half), x.half()), x @ tensor.dequantize().T + 1)
            < 0.015
        )


@pytest.mark.parametrize("name", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize("shape", [(31, 64), (32, 63), (32, 64)])
def test_a_padded_weight_still_fits_its_model_after_convert(name, shape, tmp_path):
    tensor, tensors = as_the_peer_stores(name, torch.randn(shape))
    loaded(tmp_path, tensors, *shape)
    (layer,) = km.convert_checkpoint(tmp_path / "layer", tmp_path / "wide", "bf16")
    assert layer.after == ("bfloat16" if shape == (32, 64) else name)
    model, x = nn.Sequential(nn.Linear(*shape[::-1], bias=False)), torch.randn(9, shape[1])
    km.load(model, tmp_path / "wide")
    assert nrmse(model(x), x @ tensor.dequantize().T) < 0.005


def test_nvfp4s_column_scales_multiply_the_input(tmp_path):
    tensor, tensors = as_the_peer_stores("nvfp4", torch.randn(16, 64))
    x, columns = torch.randn(9, 64), torch.rand(64) + 0.5
    layer = loaded(tmp_path, tensors | {"pre_quant_scale": columns}, 16, 64)
    assert nrmse(layer(x), (x * columns) @ tensor.dequantize().T) < 1e-6


@pytest.mark.parametrize("unsigned", [False, True])
@pytest.mark.parametrize("tiled", [False, True])
def test_svdquant_is_the_layer_that_its_ops_define(unsigned, tiled, tmp_path):
    n, k = 128, 192
    tensors, bias = stored("svdquant", torch.randn(n, k) / 9), torch.randn(n)
    x = nn.functional.gelu(torch.randn(64, k))
    # Without its 4-bit rounding.
    main_part = ck.prepare_int4_weight_for_int8_linear(tensors["weight"]) * tensors[
        "weight_scale"
    ].T.repeat_interleave(64, 1)
    expected = (x + 0.171875 * unsigned) / tensors["smooth_factor"] @ main_part.T
    expected += x @ tensors["proj_down"] @ tensors["proj_up"].T + bias
    if tiled:
        tensors["weight"] = (
            tensors["weight"].view(1, 32, 4, 3, 32).permute(0, 3, 1, 2, 4).reshape(1, 3, 32, 128)
        )
        tensors["weight_scale"], tensors["weight_proj_up"] = (
            tensors["weight_scale"][None],
            tensors.pop("proj_up").T[None],
        )
    tensors |= {"bias": bias, "comfy_quant": descriptor(format="svdquant_w4a4", act_unsigned=unsigned)}
    layer = loaded(tmp_path, tensors, n, k, bias=True)
    assert nrmse(layer(x[:8]), expected[:8]) < 1e-5 < nrmse(layer(x), expected) < 0.015
    km.convert_checkpoint(tmp_path / "layer", tmp_path / "floats", "bf16")
    floats = load_file(tmp_path / "floats")
    assert nrmse(x @ floats["0.weight"].float().T + floats["0.bias"], expected) < 3e-3


@pytest.mark.parametrize("name", FORMATS)
def test_rows_are_picked_and_joined_unchanged(name, tmp_path):
    weight = weight_of(loaded(tmp_path, stored(name, torch.randn(160, 128)), 160, 128))
    rows = torch.randperm(160)
    parts = [pick_rows(weight, rows[:130]), pick_rows(weight, rows[130:])]
    assert nrmse(concatenate(parts).dequantize(), weight.dequantize()[rows]) < 1e-6
    other = weight_of(loaded(tmp_path, stored(name, torch.randn(160, 128)), 160, 128))
    joined = concatenate([weight, other])
    assert (joined is None) == (name in ("nvfp4", "svdquant"))


def mixed_flux(tmp_path, **options):
    """Every format in one file, and the float model that it stands for."""
    model, inputs = DENOISERS["flux"]()
    turns = iter(FORMATS * 9)
    save_file(state_in(model, lambda name: "blocks" in name and next(turns)), tmp_path / "mixed")
    report = km.load(model, tmp_path / "mixed", **options)
    assert {layer.weight_format for layer in model.modules() if isinstance(layer, km.QuantizedLinear)} == set(
        FORMATS
    )
    floats = copy.deepcopy(model)
    km.restore(floats)
    return model, floats, inputs, report


@pytest.mark.parametrize("recode", [False, True])
def test_a_mixed_file_runs_fused_on_the_kernels(recode, tmp_path, backend):
    model, floats, inputs, report = mixed_flux(tmp_path, recode=recode)
    assert any("recoded" in note for note in report.changed.values()) == recode
    assert "fused block" in km.optimize(model, recode=recode).changed.values()
    model.to(backend.device, torch.float16)
    with backend.running() as calls:
        found = denoise(model, cast(inputs, backend.device, torch.float16))
    assert nrmse(found.cpu(), denoise(floats, inputs)) < 0.04
    assert op_counts(calls).keys() >= {
        "expand_packed",
        "recode_packed",
        "packed_gemv",
        "int4_gemm",
        "int8_gemm",
    }
    assert ("fp16_linear" in op_counts(calls)) != recode


@pytest.mark.parametrize("kind", ["sequential", "leaf_level"])
def test_offloading_changes_no_bit(kind, tmp_path):
    model, _, inputs, _ = mixed_flux(tmp_path)
    km.optimize(model)
    expected = denoise(model, inputs)
    offload(model, kind, torch.device("cpu"), tmp_path / "disk")
    assert same_bits(denoise(model, inputs), expected)


def test_an_adapter_acts_unmerged_and_merged_and_comes_off_whole(tmp_path):
    peft = pytest.importorskip("peft")
    model, floats, inputs, _ = mixed_flux(tmp_path)
    km.optimize(model, linears=None)
    before, plain = copy.deepcopy(model.state_dict()), denoise(floats, inputs)
    names = [name for name, layer in model.named_modules() if isinstance(layer, km.QuantizedLinear)]
    for target in (floats, model):
        torch.manual_seed(0)
        target.add_adapter(peft.LoraConfig(r=4, target_modules=names, init_lora_weights=False))
    expected = denoise(floats, inputs)
    effect = nrmse(plain, expected)
    assert nrmse(denoise(model, inputs), expected) < effect / 4
    model.fuse_lora()
    assert nrmse(denoise(model, inputs), expected) < effect / 2
    model.unfuse_lora()
    model.unload_lora()
    after = model.state_dict()
    assert after.keys() == before.keys()
    assert all(same_bits(after[key], before[key]) for key in before)


def test_fluxs_lora_loader_sees_the_true_shapes(tmp_path):
    pytest.importorskip("peft")
    model, floats, inputs, _ = mixed_flux(tmp_path)
    layers = {name: m for name, m in model.named_modules() if isinstance(m, km.QuantizedLinear)}
    lora = {}
    for name, layer in layers.items():
        lora[f"transformer.{name}.lora_A.weight"] = torch.randn(2, layer.in_features) / 20
        lora[f"transformer.{name}.lora_B.weight"] = torch.randn(layer.out_features, 2) / 4
    plain = denoise(floats, inputs)
    for target in (floats, model):
        pipe = diffusers.FluxPipeline(*[None] * 6, transformer=target)
        for adapter in ("first", "second"):
            pipe.load_lora_weights(dict(lora), adapter_name=adapter)
    assert all(model.get_submodule(name).base_layer is layer for name, layer in layers.items())
    expected = denoise(floats, inputs)
    assert nrmse(denoise(model, inputs), expected) < nrmse(plain, expected) / 4


@pytest.mark.parametrize("k", [70, 71, 256])
def test_a_merge_takes_any_width_and_keeps_float_activations(k, tmp_path):
    peft = pytest.importorskip("peft")
    tensors = as_the_peer_stores("nvfp4", torch.randn(21, k))[1]
    tensors["comfy_quant"] = descriptor(format="nvfp4", full_precision_matrix_mult=True)
    layer, x = loaded(tmp_path, tensors, 21, k), torch.randn(9, k)
    config = peft.LoraConfig(r=4, lora_alpha=40, target_modules=["0"], init_lora_weights=False)
    wrapper = peft.inject_adapter_in_model(config, nn.Sequential(layer))[0]
    expected = wrapper(x)
    wrapper.merge()
    assert layer.full_precision
    assert nrmse(wrapper(x), expected) < 0.015


@pytest.mark.parametrize("name", ["gguf", "nvfp4", "awq", "w4a8"])
@torch.no_grad()
def test_t5_does_not_cast_its_activations_to_unsigned_codes(name, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.UMT5Config(vocab_size=8, d_model=64, d_kv=32, d_ff=64, num_layers=1, num_heads=2)
    model, tokens = transformers.UMT5EncoderModel(config).eval(), torch.arange(8)[None]
    expected = model(tokens)[0]
    state = state_in(model, lambda layer: "Dense" in layer and name)
    save_file(
        {key: (t.view(torch.uint8) if t.dtype == torch.int8 else t).clone() for key, t in state.items()},
        tmp_path / "t5",
    )
    kept = [layer.rpartition(".")[2] for layer in km.load(model, tmp_path / "t5").kept]
    assert kept == (["wo"] if name in ("gguf", "nvfp4") else [])
    assert nrmse(model(tokens)[0], expected) < 0.15


@pytest.mark.parametrize("name", ["nvfp4", "mxfp8"])
def test_a_run_of_rows_unswizzles_only_its_own_scales(name, tmp_path, monkeypatch):
    weight, seen = weight_of(loaded(tmp_path, stored(name, torch.randn(608, 64)), 608, 64)), []
    stock = ck.from_blocked
    monkeypatch.setattr(ck, "from_blocked", lambda t, *shape: seen.append(len(t)) or stock(t, *shape))
    for rows in (slice(0, 5), slice(250, 260), slice(600, 700)):
        assert torch.equal(pick_rows(weight, rows).dequantize(), weight.dequantize()[rows])
    assert seen == [128, 256, 128]


def test_a_mixed_model_is_saved_inspected_and_converted(tmp_path, capsys):
    model, floats, inputs, _ = mixed_flux(tmp_path)
    model.save_pretrained(tmp_path / "folder")
    assert same_bits(
        denoise(type(model).from_pretrained(tmp_path / "folder"), inputs), denoise(model, inputs)
    )
    assert main(["inspect", str(tmp_path / "mixed")]) == 0
    printed = capsys.readouterr().out
    assert all(name in printed for name in FORMATS)
    km.convert_checkpoint(tmp_path / "mixed", tmp_path / "int8")
    km.load(model, tmp_path / "int8")
    assert nrmse(denoise(model, inputs), denoise(floats, inputs)) < 0.03


@pytest.mark.parametrize("name", WRITTEN)
def test_quantize_makes_what_convert_writes(name, tmp_path):
    model = nn.Sequential(nn.Linear(128, 64), nn.Linear(64, 32))
    save_file(model.state_dict(), tmp_path / "floats")
    km.convert_checkpoint(tmp_path / "floats", tmp_path / "converted", name)
    assert len(km.quantize(model, name).changed) == 2
    written = load_file(tmp_path / "converted")
    assert written.keys() == model.state_dict().keys()
    assert all(same_bits(tensor, written[key]) for key, tensor in model.state_dict().items())


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("w4a8", {"weight_s_rel": torch.ones(32, 5)}, r"weight_s_rel has shape \(32, 5\)"),
        ("w4a8", {"weight_s_channel": torch.ones(31)}, r"weight_s_channel has shape \(31,\)"),
        ("w4a8", {"scale_weight": torch.ones(1)}, "scale_weight, which is no part of asym_w4a8_int8"),
        ("w3a8", {"weight_codebook": None}, "it has no weight_codebook"),
        ("w6a8", {"weight_codebook": torch.ones(64)}, "which 6 bits do not take"),
        ("w4a4", {"weight_scale": torch.full((32,), torch.nan)}, "fc.weight_scale holds a NaN"),
        ("w4a4", {"weight_zeros": torch.ones(32)}, "weight_zeros, which is no part of convrot_w4a4"),
        ("nvfp4", {"weight_scale": torch.ones(32, 8, dtype=torch.uint8)}, r"it must be \(128, 8\)"),
        ("nvfp4", {"weight_scale_2": None}, "it has no weight_scale_2"),
        (
            "mxfp8",
            {"weight_scale": torch.full((128, 4), 255, dtype=torch.uint8)},
            "fc.weight_scale holds a NaN",
        ),
        ("awq", {"weight_zeros": torch.ones(32, 2)}, r"weight_zeros has shape \(32, 2\)"),
        ("svdquant", {"smooth_factor": torch.zeros(128)}, "smooth_factor holds a zero"),
        ("svdquant", {"comfy_quant": descriptor(format="svdquant_w4a4", act_unsigned=True)}, "needs a bias"),
        ("gguf", {"comfy_quant": descriptor(format="gguf", ggml_type=7, shape=[32, 2**40])}, "does not fit"),
    ],
)
def test_scales_that_do_not_fit_their_codes(name, changes, message, tmp_path):
    tensors = stored(name, torch.randn(32, 128)) | changes
    save_file({f"fc.{part}": t for part, t in tensors.items() if t is not None}, tmp_path / "file")
    with (
        pytest.raises(km.CheckpointError, match=message) as refusal,
        km.Checkpoint(tmp_path / "file") as file,
    ):
        dict(file)
    assert "fc" in str(refusal.value)
