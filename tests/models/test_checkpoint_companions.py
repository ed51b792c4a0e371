"""Other tools' codes are refused, and the harmless leftovers of ordinary files are not."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import kitchen_models as km
from measures import same_bits

VALUES = torch.linspace(-1, 1, 256).view(16, 16)
FP8, INT8, ROWS = VALUES.to(torch.float8_e4m3fn), (VALUES * 100).to(torch.int8), torch.full((16, 1), 0.5)


def text(value):
    return torch.tensor(list(value if isinstance(value, bytes) else json.dumps(value).encode())).byte()


@pytest.fixture
def saved(tmp_path):
    def save(tensors, name="in", metadata=None):
        save_file({key: tensor.clone() for key, tensor in tensors.items()}, tmp_path / name, metadata)
        return tmp_path / name

    return save


DESCRIBED = {"weight": INT8, "weight_scale": ROWS, "comfy_quant": text({"format": "int8_tensorwise"})}
FOREIGN = [
    *({"weight": FP8, name: ROWS} for name in (
        "scale", "scales", "w_scale", "weight_scale_inv", "scale_w", "alpha", "s", "output_scale",
        "weight.scale", "weight_quantizer._amax", "quant.multiplier",
    )),
    {"weight": FP8, "scale": ROWS.to(torch.float8_e8m0fnu)},
    {"weight": FP8, "scale": FP8},
    {"weight": FP8[0], "scale": ROWS},
    {"weight": VALUES.to(torch.float8_e4m3fnuz), "scale": ROWS},
    {"weight": FP8, "weight_scale": ROWS, "svd_up": VALUES},
    {"weight": INT8, "weight_scale": ROWS, "unheard_of": ROWS},
    {"weight": INT8, "SCB": ROWS},
    {"weight": INT8.byte().view(-1), "scale": ROWS},
    {"weight": INT8.int().view(torch.uint32), "scales": ROWS, "biases": ROWS},
    {"weight._data": FP8, "weight._scale": ROWS},
    {"weight._data": INT8, "weight._scale": ROWS},
    {"weight._data._data": INT8.byte(), "weight._scale": ROWS, "weight._shift": ROWS},
    {"_weight_qdata": FP8, "_weight_scale": ROWS},
    {"qweight": INT8.int(), "qzeros": INT8.int(), "scales": ROWS},
    {"qweight": INT8, "wscales": ROWS},
    {"weight_packed": INT8.int(), "weight_scale": ROWS},
    {"W_q": INT8.byte(), "scale": ROWS, "zero": ROWS},
    {"in_proj_weight": FP8, "in_proj_weight_scale": ROWS},
    {"up_proj_blocks": INT8.byte(), "up_proj_scales": INT8.byte()},
    *(DESCRIBED | {name: ROWS} for name in ("zero_point", "weight_offset", "smooth_factor", "svd_down")),
]  # fmt: skip


@pytest.mark.parametrize("parts", FOREIGN, ids="+".join)
def test_codes_with_a_tensor_that_we_do_not_understand_are_refused(saved, parts):
    path = saved({f"blocks.0.fc.{part}": tensor for part, tensor in parts.items()})
    with pytest.raises(km.CheckpointError, match=r"cannot read layer blocks\.0\.fc"):
        km.convert_checkpoint(path, path.with_name("out"), "bf16")


@pytest.mark.parametrize("key", ["blocks.0.fc_scale", "scales.blocks.0.fc", "model.blocks.0.fc.weight_scale"])
def test_a_scale_that_is_filed_elsewhere(saved, key):
    with pytest.raises(km.CheckpointError, match=rf"layer blocks\.0\.fc: .*{key}"):
        km.Checkpoint(saved({"blocks.0.fc.weight": FP8, key: ROWS}))


def test_a_model_that_was_cast_to_fp8_is_ordinary(saved):
    names = [
        "scale_shift_table",
        "modulation",
        "q.weight",
        "q.lora.weight",
        "q_scale.weight",
        "in_proj_weight",
    ]
    state = {f"blocks.0.{name}": FP8 for name in names} | {"blocks.0.q.bias": VALUES[0]}
    state |= {"blocks.0.norm.scale": FP8[0], "blocks.0.layer_scale": VALUES[0], "logit_scale": VALUES[0, 0]}
    path = saved(state)
    km.convert_checkpoint(path, path.with_name("out"), "bf16")
    written = load_file(path.with_name("out"))
    assert all(torch.equal(written[key].float(), tensor.float()) for key, tensor in state.items())


def test_a_float_weight_beside_an_unknown_scale_is_left_alone(saved):
    path = saved({"fc.weight": VALUES, "fc.scale": ROWS})
    (layer,) = km.convert_checkpoint(path, path.with_name("out"))
    assert layer.reason == "it has a scale of unknown meaning"


LEFTOVERS = {
    "empty descriptor": {"1.comfy_quant": text(b"")},
    "empty float descriptor": {"1.comfy_quant": torch.empty(0)},
    "descriptor of NULs": {"1.comfy_quant": text(bytes(9))},
    "descriptor of spaces": {"1.comfy_quant": text(b" \r\n")},
    "descriptor of nothing": {"1.comfy_quant": text({})},
    "null descriptor": {"1.comfy_quant": text(None)},
    "float format": {"1.comfy_quant": text({"format": "bfloat16"})},
    "only a hint": {"1.comfy_quant": text({"full_precision_matrix_mult": True})},
    "blank descriptor of no weight": {"2.comfy_quant": text(b"")},
    "input scale": {"1.input_scale": torch.tensor(0.3)},
    "legacy input scale": {"1.scale_input": torch.ones(1)},
    "scale of one": {"1.scale_weight": torch.ones(1)},
    "row scales of one": {"1.weight_scale": torch.ones(16, 1)},
    "scales of no weight": {"2.weight_scale": ROWS, "2.input_scale": torch.tensor(0.3)},
    "cache scales": {"0.k_scale": torch.tensor(0.3), "0.output_scale": torch.ones(1)},
    "markers": {"__x0__": torch.zeros(1), "v_pred": torch.empty(0), "scaled_fp8": torch.zeros(2)},
    "tokenizer": {"spiece_model": text(b"pieces")},
}


@pytest.mark.parametrize("kind", LEFTOVERS)
def test_leftovers_give_the_result_of_a_clean_file(saved, kind):
    def network():
        return nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))

    def results(path):
        km.convert_checkpoint(path, path.with_suffix(".fp8"), "fp8")
        for file in (path, path.with_suffix(".fp8")):
            model = network()
            yield km.load(model, file), model(VALUES)

    source = network()
    km.quantize(source, exclude="1")
    clean, awkward = saved(source.state_dict(), "clean"), saved(source.state_dict() | LEFTOVERS[kind])
    for (report, out), (clean_report, clean_out) in zip(results(awkward), results(clean), strict=True):
        assert report == clean_report
        assert same_bits(out, clean_out)


def test_a_file_that_would_not_read_back_is_not_written(saved, tmp_path):
    source = saved({"fc.weight": VALUES, "fc.table": INT8.int()})
    with pytest.raises(km.CheckpointError, match="exclude layer fc"):
        km.convert_checkpoint(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    km.convert_checkpoint(source, tmp_path / "out", exclude="fc")
    assert same_bits(load_file(tmp_path / "out")["fc.weight"], VALUES)
