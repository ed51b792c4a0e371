"""What `optimize` takes and leaves, `restore`, and `compare`."""

import copy

import pytest
import torch
from torch import nn

import kitchen_core as ck
import kitchen_models as km
from kitchen_core._base.problem import Problem
from kitchen_core._cli.tuner.problems import problems_of
from kitchen_core._engine import tuning
from kitchen_core._engine.recorder import recording
from kitchen_core._engine.tuning_file import Tuned
from kitchen_models._attention import Router
from measures import nrmse, same_bits
from models.denoisers import DENOISERS
from models.tiny import denoise, wan


def mixed():
    return nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 1024), nn.Linear(1024, 256))


def test_small_linears_stay_unless_they_are_named():
    assert km.optimize(mixed()).kept == {"0": "too small to gain"}
    assert not km.optimize(mixed(), include="0").kept
    assert not km.quantize(mixed()).kept


def test_a_layer_that_the_table_has_slower_stays(simulated):
    key = Problem("int8_gemm", (256, 1024), (64,)).key
    table = tuning.trial(simulated.machine.devices()[0], {key: Tuned({}, {"kitchen": 1.1, "torch": 1.0})})
    with tuning.following(table):
        report = km.optimize(mixed())
    assert list(report.changed) == ["2"]
    assert "tuning table" in report.kept["1"]


@pytest.mark.parametrize(
    ("int8", "exact", "torch_ms", "ops"),
    [(1, 2, 3, ["int8_attention"]), (2, 1, 3, ["attention"]), (2, 3, 1, [])],
)
def test_the_table_chooses_the_attention(simulated, int8, exact, torch_ms, ops):
    q = torch.randn(1, 1, 16, 64).half()
    entries = {
        Problem(op, (64, "float16"), (1, 16, 16)).key: Tuned({}, {"kitchen": ms, "torch": torch_ms})
        for op, ms in (("int8_attention", int8), ("attention", exact))
    }
    with (
        tuning.following(tuning.trial(simulated.machine.devices()[0], entries)),
        recording(dry=True) as calls,
    ):
        Router(km.Attention()).attend(q, q, q)
    assert [call.op.name for call in calls] == ops


def test_by_default_attention_is_int8_from_the_familys_length(simulated):
    from families import FAMILIES, ISA

    least = FAMILIES[ISA[simulated.name]]["int8_attention_from"]["128"]
    for keys, op in (
        [(least - 1, "attention"), (least, "int8_attention")] if least else [(1 << 16, "attention")]
    ):
        k = torch.empty(1, 1, keys, 128, dtype=torch.float16)
        with recording(dry=True) as calls:
            Router(km.Attention()).attend(k, k, k)
        assert [call.op.name for call in calls] == [op]


def test_tune_reads_a_checkpoints_layers(tmp_path):
    model = wan(num_layers=1)
    km.quantize(model, "fp8", exclude="attn*")
    km.save_checkpoint(model.state_dict(), tmp_path / "wan.safetensors")
    assert set(problems_of(str(tmp_path / "wan.safetensors"), 99, torch.bfloat16)) == {
        Problem("int8_gemm", (128, 128), (99,)),
        Problem("scaled_mm_fp8", (128, 256), (99,)),
        Problem("scaled_mm_fp8", (256, 128), (99,)),
    }


@pytest.mark.parametrize("name", ["flux", "sdxl"])
def test_restore(name):
    model, inputs = DENOISERS[name]()
    expected, keys = denoise(model, inputs), model.state_dict().keys()
    km.optimize(model, linears=None, attention=km.Attention(tau=1, dense_steps=1))
    km.restore(model)
    assert same_bits(denoise(model, inputs), expected)
    km.optimize(model)
    km.restore(model, linears=False)
    assert any(isinstance(module, km.QuantizedLinear) for module in model.modules())
    report = km.restore(model)
    with recording() as calls:
        assert 0 < nrmse(denoise(model, inputs), expected) < 0.01
    assert not calls
    assert not model._forward_pre_hooks
    assert model.state_dict().keys() == keys
    assert report.bytes_after > report.bytes_before


def test_compare_names_the_layer_to_exclude():
    model, inputs = DENOISERS["flux"]()
    name = "transformer_blocks.0.ff.net.2"
    # One huge channel that its weights ignore sets every row's scale.
    model.transformer_blocks[0].ff.net[0].proj.bias.data[0] = 1e3
    model.get_submodule(name).weight.data[:, 0] = 0
    expected = denoise(model, inputs)
    comparison = km.compare(model, lambda: denoise(model, inputs))
    assert comparison.exclude == [name]
    assert str(comparison).splitlines()[0].endswith(name)
    assert all(0 < error < 0.02 for layer, error in comparison.errors.items() if layer != name)
    assert same_bits(denoise(model, inputs), expected)
    errors = []
    for exclude in ((), comparison.exclude):
        copied = copy.deepcopy(model)
        km.optimize(copied, exclude=exclude)
        errors.append(nrmse(denoise(copied, inputs), expected))
    assert errors[1] < errors[0] / 3


def test_compare_refuses_what_it_cannot_measure():
    model = mixed()
    with pytest.raises(ck.ArgumentError, match="reached no layer"):
        km.compare(model, lambda: None)
    km.quantize(model)
    with pytest.raises(ck.ArgumentError, match="still in floats"):
        km.compare(model, lambda: model(torch.ones(256)))
