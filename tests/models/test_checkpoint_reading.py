"""Every spelling of a quantized layer gives the same weight, or a refusal that names the layer."""

import json
import pickle
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from cases.quant_formulas import rotated
from kitchen_models import Checkpoint, CheckpointError, QuantizedWeight
from measures import nrmse

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
PREFIX = "model.diffusion_model."
INT8 = {"format": "int8_tensorwise"}
ROTATED = INT8 | {"convrot": True}

_generator = torch.Generator().manual_seed(0)
# Square, so that a flat scale would fit the columns too.
CODES = torch.randint(-127, 128, (256, 256), dtype=torch.int8, generator=_generator)
FP8 = torch.randn(256, 256, generator=_generator)
# Exact in bf16 and fp16.
ROWS = torch.randint(1, 128, (256, 1), generator=_generator) / 1024
SCALAR = torch.tensor(3 / 64)


def decoded(codes, scale, group=None):
    values = codes.double() * scale.double()
    return rotated(values, group) if group else values


def encoded(descriptor):
    text = descriptor if isinstance(descriptor, bytes) else json.dumps(descriptor).encode()
    return torch.tensor(list(text), dtype=torch.uint8)


def layer(descriptor=None, name="fc", **parts):
    parts = {"weight": CODES, "weight_scale": ROWS} | parts
    if descriptor is not None:
        parts["comfy_quant"] = encoded(descriptor)
    return {f"{name}.{part}": tensor.clone() for part, tensor in parts.items() if tensor is not None}


def fp8_layer(descriptor=None, dtype=E4M3, **parts):
    return layer(descriptor, **{"weight": FP8.to(dtype), "weight_scale": SCALAR} | parts)


def legacy(dtype=E4M3, marker=0, prefix="", **parts):
    tensors = fp8_layer(None, dtype, name=f"{prefix}fc", weight_scale=None, scale_weight=SCALAR, **parts)
    return tensors | ({} if marker is None else {f"{prefix}scaled_fp8": torch.zeros(marker).to(dtype)})


def header(layers, version="1.0"):
    return {"_quantization_metadata": json.dumps({"format_version": version, "layers": layers})}


@pytest.fixture
def saved(tmp_path):
    def save(tensors, metadata=None, name="model.safetensors"):
        save_file(tensors, tmp_path / name, metadata)
        return tmp_path / name

    return save


def load(path):
    with Checkpoint(path) as checkpoint:
        return dict(checkpoint)


BY_ROWS, BY_SCALAR = decoded(CODES, ROWS), decoded(CODES, SCALAR)
GROUP_256, GROUP_64 = decoded(CODES, ROWS, 256), decoded(CODES, ROWS, 64)
AS_E4M3, AS_E5M2 = decoded(FP8.to(E4M3), SCALAR), decoded(FP8.to(E5M2), SCALAR)
SIXTY_FOUR = ROTATED | {"convrot_groupsize": 64}

VARIANTS = {
    "column scale": (layer(INT8), None, BY_ROWS),
    "flat scale": (layer(INT8, weight_scale=ROWS.flatten()), None, BY_ROWS),
    "bf16 scale": (layer(INT8, weight_scale=ROWS.bfloat16()), None, BY_ROWS),
    "scalar scale": (layer(INT8, weight_scale=SCALAR), None, BY_SCALAR),
    "scale of one element": (layer(INT8, weight_scale=SCALAR[None]), None, BY_SCALAR),
    "int8 with an input scale": (layer(INT8, input_scale=SCALAR), None, BY_ROWS),
    "no descriptor": (layer(), None, BY_ROWS),
    "default group": (layer(ROTATED), None, GROUP_256),
    "group 64": (layer(SIXTY_FOUR), None, GROUP_64),
    "rotated, flat scale": (layer(SIXTY_FOUR, weight_scale=ROWS.flatten()), None, GROUP_64),
    "rotated, scalar scale": (layer(SIXTY_FOUR, weight_scale=SCALAR), None, decoded(CODES, SCALAR, 64)),
    "a group and no rotation": (layer(SIXTY_FOUR | {"convrot": False}), None, BY_ROWS),
    "params": (layer(INT8 | {"params": {"convrot": True, "convrot_groupsize": 64}}), None, GROUP_64),
    "top level over params": (layer(SIXTY_FOUR | {"params": {"convrot_groupsize": 16}}), None, GROUP_64),
    "hints": (layer(ROTATED | {"per_row": True, "orig_dtype": "torch.bfloat16"}), None, GROUP_256),
    "quarot": (layer({"quarot": True}), None, GROUP_256),
    "quarot with a group": (layer({"quarot": True, "quarot_groupsize": 64}), None, GROUP_64),
    "convrot and no format": (layer({"convrot": True}), None, GROUP_256),
    "padded descriptor": (layer(b"\xef\xbb\xbf" + json.dumps(ROTATED).encode() + b"\r\n\0"), None, GROUP_256),
    "header": (layer(), header({"fc": SIXTY_FOUR}), GROUP_64),
    "header over descriptor": (layer(ROTATED), header({"fc": SIXTY_FOUR}), GROUP_64),
    "header over a broken descriptor": (layer(b"{"), header({"fc": SIXTY_FOUR}), GROUP_64),
    "header about other layers": (layer(SIXTY_FOUR), header({"gone": INT8}), GROUP_64),
    "prefix on keys": (layer(name=PREFIX + "fc"), header({"fc": SIXTY_FOUR}), GROUP_64),
    "prefix in header": (layer(), header({PREFIX + "fc": SIXTY_FOUR}), GROUP_64),
    "prefix on both": (layer(name=PREFIX + "fc"), header({PREFIX + "fc": SIXTY_FOUR}), GROUP_64),
    "e4m3": (fp8_layer({"format": "float8_e4m3fn"}), None, AS_E4M3),
    "e5m2": (fp8_layer({"format": "float8_e5m2"}, E5M2), None, AS_E5M2),
    "e5m2 labelled e4m3": (fp8_layer({"format": "float8_e4m3fn"}, E5M2), None, AS_E5M2),
    "header of bare formats": (fp8_layer(), header({"fc": "float8_e4m3fn"}), AS_E4M3),
    "fp8 by rows": (
        fp8_layer({"format": "float8_e4m3fn_rowwise"}, weight_scale=ROWS.flatten()),
        None,
        decoded(FP8.to(E4M3), ROWS),
    ),
    "legacy": (legacy(), None, AS_E4M3),
    "legacy e5m2": (legacy(E5M2), None, AS_E5M2),
    "legacy with a prefix": (legacy(prefix=PREFIX), None, AS_E4M3),
    "legacy with no marker": (legacy(marker=None), None, AS_E4M3),
    "blank header": (layer(SIXTY_FOUR), {"_quantization_metadata": " "}, GROUP_64),
    "empty header": (layer(SIXTY_FOUR), {"_quantization_metadata": "{}"}, GROUP_64),
    "empty header entry": (layer(SIXTY_FOUR), header({"fc": {}}), GROUP_64),
    "fp8 with a blank descriptor": (fp8_layer(bytes(8)), None, AS_E4M3),
    "marker and weight_scale": (fp8_layer() | {"scaled_fp8": torch.zeros(0)}, None, AS_E4M3),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_gives_the_clean_weight(saved, name):
    tensors, metadata, expected = VARIANTS[name]
    ((key, weight),) = load(saved(tensors, metadata)).items()
    assert key in tensors
    assert key.endswith("fc.weight")
    assert nrmse(weight.dequantize(), expected) < 1e-7
    assert (weight.input_scale, weight.full_precision) == (None, False)


def test_mixed_formats_beside_ordinary_tensors(saved):
    ordinary = {
        "a.bias": torch.ones(256),
        "cast.weight": FP8.to(E4M3),
        "attn.comfy_attention.config": encoded({}),
    }
    tensors = layer(ROTATED, "a") | layer(name="b") | fp8_layer({"format": "float8_e5m2"}, E5M2) | ordinary
    with Checkpoint(saved(tensors, {"title": "mixed"} | header({"b": SIXTY_FOUR}))) as checkpoint:
        assert set(checkpoint) == {"a.weight", "b.weight", "fc.weight", *ordinary}
        assert checkpoint.metadata == {"title": "mixed"}
        assert checkpoint.shape("a.weight") == (256, 256)
        for name, expected in (("a", GROUP_256), ("b", GROUP_64), ("fc", AS_E5M2)):
            assert nrmse(checkpoint[f"{name}.weight"].dequantize(), expected) < 1e-7
        for key, tensor in ordinary.items():
            assert torch.equal(checkpoint[key].float(), tensor.float())


def test_the_prefix_that_fits_most_entries_places_a_header(saved):
    names = [PREFIX + "a", PREFIX + "b", PREFIX + "refiner.a"]
    tensors = {key: tensor for name in names for key, tensor in layer(name=name).items()}
    weights = load(saved(tensors, header({"a": SIXTY_FOUR, "b": INT8, "refiner.a": ROTATED})))
    assert [weights[f"{name}.weight"].group_size for name in names] == [64, None, 256]


@pytest.mark.parametrize(
    ("tensors", "metadata", "input_scale", "full_precision"),
    [
        (fp8_layer({"format": "float8_e4m3fn"}, input_scale=torch.tensor([0.5])), None, 0.5, False),
        (layer(INT8 | {"full_precision_matrix_mult": True}), None, None, True),
        (legacy(scale_input=torch.tensor(0.25)), None, 0.25, False),
        (legacy(scale_input=torch.tensor(1.0)), None, None, False),
        (legacy(marker=2), None, None, True),
        (legacy(marker=2, prefix=PREFIX), None, None, True),
        (legacy(marker=2), header({}), None, False),
        (legacy(marker=None) | {"text_encoder.scaled_fp8": torch.zeros(2)}, None, None, False),
    ],
)
def test_activation_settings(saved, tensors, metadata, input_scale, full_precision):
    (weight,) = load(saved(tensors, metadata)).values()
    assert (weight.input_scale, weight.full_precision) == (input_scale, full_precision)


REFUSED = {
    "'hybrid_mxfp8'": layer({"format": "hybrid_mxfp8"}, weight=CODES.view(torch.uint8)),
    "'int8_blockwise'": layer({"format": "int8_blockwise"}, weight_scale=torch.ones(2, 2)),
    "linear_dtype": layer({"convrot": True, "linear_dtype": "int4"}),
    "group is 128, not a power of 4": layer(ROTATED | {"convrot_groupsize": 128}),
    "group is '64'": layer(ROTATED | {"convrot_groupsize": "64"}),
    "256 .the default.* K = 192": layer(ROTATED, weight=CODES[:, :192].contiguous()),
    "flags disagree": layer({"convrot": False, "quarot": True}),
    "groupsize disagree": layer(SIXTY_FOUR | {"quarot_groupsize": 256}),
    "convrot is 'false'": layer(INT8 | {"convrot": "false"}),
    "defined for INT8": fp8_layer({"format": "float8_e4m3fn", "convrot": True}),
    r"shape \(1, 256\)": layer(INT8, weight_scale=ROWS.T.contiguous()),
    r"shape \(256, 2, 1\)": fp8_layer({"format": "float8_e4m3fn"}, weight_scale=torch.ones(256, 2, 1)),
    "input_scale has shape": fp8_layer(input_scale=torch.ones(2)),
    "no weight_scale": layer(INT8, weight_scale=None),
    "int8, and it has no weight_scale": layer(weight_scale=None),
    "no weight$": layer(INT8, weight=None),
    "both weight_scale and scale_weight": layer(scale_weight=ROWS),
    "weight_scale is torch.uint8": fp8_layer(weight_scale=torch.ones(1, dtype=torch.uint8)),
    "weight_scale_inv": fp8_layer(weight_scale=None, weight_scale_inv=torch.ones(2, 2)),
    "weight_zero_point": layer(weight_zero_point=torch.ones(())),
    "weight is torch.float32": layer(INT8, weight=FP8),
    "weight is torch.uint8": layer({"format": "float8_e4m3fn"}, weight=CODES.view(torch.uint8)),
    "weight is torch.float8_e4m3fnuz": fp8_layer({"format": "float8_e4m3fn"}, torch.float8_e4m3fnuz),
    "blank, so its rotation is unknown": layer(bytes(40)),
    "float32; a scaled or rotated": layer(weight=FP8),
    "bfloat16; a scaled or rotated": layer({"convrot": True}, weight=FP8.bfloat16(), weight_scale=None),
    "not JSON": layer(b'{"format": "int8_ten'),
    "JSON objects": layer([1]),
    "uint8 vector": layer(comfy_quant=encoded(ROTATED).bfloat16()),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refusal_names_the_layer_and_the_cause(saved, cause):
    with pytest.raises(CheckpointError, match=f"layer fc: .*{cause}"):
        Checkpoint(saved(REFUSED[cause]))


@pytest.mark.parametrize("entry", ["fc", "renamed"])
def test_a_header_entry_that_fits_no_single_layer_leaves_the_rotation_unknown(saved, entry):
    with pytest.raises(CheckpointError, match=r"layer [ab]\.fc: .*rotation is unknown"):
        Checkpoint(saved(layer(name="a.fc") | layer(name="b.fc"), header({entry: ROTATED})))


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        (layer(weight_scale=ROWS / 0), None, "fc.weight_scale holds a NaN"),
        (fp8_layer(input_scale=torch.tensor(0.0)), None, "fc.input_scale is 0"),
        (layer(), {"_quantization_metadata": "{"}, "is not JSON"),
        (layer(), header([]), "is not JSON of the form"),
        (layer(), header({"fc": INT8}, "2.0"), "format_version 2.0"),
    ],
)
def test_bad_values(saved, tensors, metadata, message):
    with pytest.raises(CheckpointError, match=message):
        load(saved(tensors, metadata))


def with_header(text, data=b""):
    return len(text).to_bytes(8, "little") + text + data


def empty(key, shape):
    return json.dumps({key: {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}).encode()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:40], "truncated: its header needs"),
        (lambda data: data[:-1], "truncated: its tensors need"),
        (lambda data: data + bytes(19), "too long: .* has 19 more bytes"),
        (lambda data: (1 << 62).to_bytes(8, "little") + data[8:], "the limit is 100000000"),
        (lambda data: data.replace(b'"I8"', b'"I9"'), "malformed"),
        (lambda data: data.replace(b"[256,256]", b"[256,999]"), "malformed"),
        (lambda data: with_header(b'{"a":' + b"[" * 100_000), "malformed"),
        (
            lambda data: with_header(b'{"a":{"dtype":"F4","shape":[2],"data_offsets":[0,1]}}', b"1"),
            "a is of dtype F4",
        ),
        (lambda data: with_header(empty("a", [0, 2**63 + 5])), "impossible shape"),
        (lambda data: with_header(empty("a", [2**40, 0])), "impossible shape"),
        (lambda data: with_header(empty("a", [0] * 33)), "33 dimensions; the limit is 32"),
        (lambda data: with_header(empty("a." * 512 + "b", [0])), "1025 characters; the limit is 1024"),
        (lambda data: b"GGUF" + data, "a GGUF file"),
        (lambda data: b"GGUF\3\0\0\0{" + bytes(99), "a GGUF file"),
        (lambda data: b"version https://git-lfs.example/spec/v1\n", "git lfs pull"),
        (lambda data: b"<!DOCTYPE html><html></html>", "a web page"),
        (lambda data: b"some other text", "not a safetensors file"),
    ],
)
def test_damaged_file(saved, damage, message):
    path = saved(layer(INT8))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CheckpointError, match=f"model.safetensors.*{message}"):
        Checkpoint(path)


@given(st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), min_size=1, max_size=3))
def test_changed_bytes_raise_nothing_else(tmp_path, edits):
    path = tmp_path / "model.safetensors"
    save_file(layer(ROTATED | {"convrot_groupsize": 4}, weight=CODES[:4, :4], weight_scale=ROWS[:4]), path)
    data = bytearray(path.read_bytes())
    for position, value in edits:
        data[position % len(data)] = value
    path.write_bytes(data)
    try:
        entries = load(path)
    except CheckpointError:
        return
    assert all(w.dequantize().shape == (4, 4) for w in entries.values() if isinstance(w, QuantizedWeight))


@pytest.mark.parametrize("write", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))])
def test_pickle_is_never_loaded(tmp_path, write):
    witness = tmp_path / "unpickled"

    class Witness:
        def __reduce__(self):
            return witness.touch, ()

    write(Witness(), tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match="pickle"):
        Checkpoint(tmp_path / "model.safetensors")
    assert not witness.exists()


def test_long_names_take_memory_in_proportion(saved):
    names = [f"{index}.{'a.' * 500}fc" for index in range(200)]
    state = {f"{name}.weight": torch.ones(0) for name in names}
    path = saved(state, header({"a." * depth + "fc": None for depth in range(500)}))
    tracemalloc.start()
    try:
        Checkpoint(path).close()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20 * path.stat().st_size


def test_a_refusal_shows_no_control_character(saved):
    with pytest.raises(CheckpointError, match=r"layer \\x1b\[2J\\n: "):
        Checkpoint(saved(layer(name="\x1b[2J\n", weight_scale=None)))
