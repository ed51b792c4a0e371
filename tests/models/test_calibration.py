"""`calibrate`, its file, and the model that follows it; and LTX's decoder."""

import copy
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import kitchen_core as ck
import kitchen_models as km
from kitchen_core._engine.recorder import recording
from measures import nrmse, same_bits
from models.denoisers import DENOISERS
from models.tiny import denoise, diffusers, op_counts, wan, wan_inputs

TOKENS, SHORT = 768, km.Attention(sparse_from=512)
LTX_DECODER = {
    "latent_channels": 4,
    "patch_size": 1,
    "decoder_head_dim": 16,
    "decoder_stage_channels": (32, 16, 16, 16, 16),
    "decoder_stage_depths": (1, 1, 1, 1, 1),
    "decoder_stage_kernels": ((3, 3, 3),) * 4,
    "decoder_upsample_strides": ((1, 2, 2), (2, 1, 1), (1, 1, 1), (1, 1, 1)),
    "decoder_upsample_channel_reductions": (2, 1, 1, 1),
    "decoder_stage5_kernel": (3, 5, 5),
    "decoder_t_emb_dim": 16,
    "spatial_compression_ratio": 2,
    "temporal_compression_ratio": 2,
}


class Layer(nn.Module):
    """With a `reach`, a query's weight lies on the keys near it. Without, on a few that are anywhere."""

    def __init__(self, reach):
        super().__init__()
        self.reach = reach

    def forward(self, x, time):
        places = torch.arange(TOKENS)[:, None] * torch.linspace(0.2, 1, 16) / 60
        local = 2.5 * torch.cat((places.cos(), places.sin()), 1).to(x) + x[0] / 9
        q = local if self.reach and time < 700 else 1.5 * x[0]
        keys = q if self.reach else q[:, :, torch.arange(TOKENS) * 67 % TOKENS]
        return functional.scaled_dot_product_attention(q, keys, x[1])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Layer(True), Layer(False)])

    def forward(self, x, timestep):
        return [layer(x, timestep) for layer in self.layers]


def generation(model, x):
    return [out for time in (900, 800, 500, 400) for out in model(x, time)]


def inputs(backend=None):
    x = torch.randn(2, 1, 1, TOKENS, 32)
    return backend.place(x.half()) if backend else x


def test_each_layer_and_phase_gets_what_it_can_bear_and_other_inputs_stay_within_the_budget(backend, capsys):
    if backend.name in ("gfx1030", "gfx1100"):
        pytest.skip("one family shows that it runs on the kernels")
    model, seen, unseen = Model(), inputs(backend), inputs(backend)
    with backend.running():
        attention = km.calibrate(model, lambda: generation(model, seen), 0.05, phases=2, attention=SHORT)
    assert attention.times == (900, 650, 400)
    assert list(attention.layers) == ["layers.0", "layers.1"]
    assert isinstance(attention.layers["layers.0"][1], float)
    assert set(attention.layers["layers.1"]) == {"dense"}
    assert "# chosen" in capsys.readouterr().err

    expected = generation(model, unseen.float())
    km.optimize(model, linears=None, attention=attention)
    with recording() as calls:
        found = generation(model, unseen)
    assert 1e-3 < math.sqrt(sum(nrmse(a, b) ** 2 for a, b in zip(found, expected, strict=True)) / 8) < 0.05
    planned = [attention.layers[f"layers.{index % 2}"][index // 4] for index in range(8)]
    assert [call.args[3] for call in calls if call.op.name == "sol_attn"] == [
        tau for tau in planned if tau != "dense"
    ]


def test_a_budget_below_int8s_error_makes_layers_exact():
    model, x = Model(), inputs()
    attention = km.calibrate(
        model, lambda: model(x, 900), 1e-5, attention=km.Attention(sparse_from=0, int8_from=0), progress=False
    )
    assert (attention.times, set(attention.layers.values())) == ((), {("exact",)})
    km.optimize(model, linears=None, attention=attention)
    with recording() as calls:
        model(x, 900)
    assert not calls


def quietly(model, run):
    return km.calibrate(model, run, 0.05, phases=2, attention=SHORT, progress=False)


def test_time_keeps_its_direction_when_a_later_generation_starts_earlier():
    model, x = Model(), inputs()
    times = quietly(model, lambda: [model(x, time) for time in (951, 501, 1, 981, 501, 1)]).times
    assert times == (981, 726, 1)


def test_a_layer_that_raises_is_not_charged_for_later_calls_and_no_hook_stays():
    model, x = Model(), inputs()

    def recovers():
        with pytest.raises(IndexError):
            model(x[:1], 900)
        functional.scaled_dot_product_attention(x[0], x[0], x[1])

    with pytest.raises(ck.ArgumentError, match="no self-attention call"):
        quietly(model, recovers)
    with pytest.raises(IndexError):
        quietly(model, lambda: model(x[:1], 900))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_a_compiled_model_gives_the_same_calibration():
    model, x = Model(), inputs()
    compiled = torch.compile(model, backend="eager")
    expected = quietly(model, lambda: [model(x, time) for time in (900, 400)])
    assert quietly(compiled, lambda: [compiled(x, time) for time in (900, 400)]) == expected


def test_a_timestep_of_another_name_that_rises_has_phases():
    model, given = DENOISERS["z-image"]()
    steps = [given | {"t": torch.full((2,), time)} for time in (0.25, 0.75)]
    settings = km.Attention(sparse_from=8)
    attention = km.calibrate(
        model, lambda: [denoise(model, step) for step in steps], 0.1, attention=settings, progress=False
    )
    assert attention.times == (0.25, 0.5, 0.75)
    layers = {"layers.0.attention": ("dense", 1.0)}
    km.optimize(model, linears=None, attention=replace(attention, layers=layers))
    for sparse, step in enumerate(steps):
        with recording() as calls:
            denoise(model, step)
        assert op_counts(calls)["sol_attn"] == sparse


def test_a_fused_model_is_calibrated_unchanged_and_follows_the_file(tmp_path):
    model, given = wan(), wan_inputs(frames=2, side=24)
    km.optimize(model, linears=None)
    expected, hooks = (
        denoise(model, given),
        [len(m._forward_pre_hooks) + len(m._forward_hooks) for m in model.modules()],
    )
    settings = km.Attention(tau=0.0, sparse_from=100, exact_tokens=slice(-3, None))
    attention = km.calibrate(model, lambda: denoise(model, given), 0.5, attention=settings, progress=False)
    assert list(attention.layers) == ["blocks.0.attn1", "blocks.1.attn1"]
    assert same_bits(denoise(model, given), expected)
    assert hooks == [len(m._forward_pre_hooks) + len(m._forward_hooks) for m in model.modules()]

    attention.save(tmp_path / "wan.json")
    assert km.Attention.load(tmp_path / "wan.json") == attention
    with pytest.raises(km.CheckpointError, match="exists"):
        attention.save(tmp_path / "wan.json")
    assert (
        km.optimize(model, linears=None, attention=str(tmp_path / "wan.json")).changed["blocks.0"]
        == "fused block"
    )
    with recording() as calls:
        denoise(copy.deepcopy(model), given)
    assert op_counts(calls)["sol_attn"] == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_layers_keep_their_order_when_another_tool_sorts_the_keys(encoding, tmp_path):
    attention, path = km.Attention(layers={f"blocks.{n}": [n / 2] for n in range(12)}), tmp_path / "a.json"
    attention.save(path)
    path.write_text(json.dumps(json.loads(path.read_bytes()), sort_keys=True), encoding=encoding)
    assert list(km.Attention.load(path).layers.items()) == list(attention.layers.items())


def test_token_aug_may_be_a_numpy_integer(tmp_path):
    km.Attention(tau=1, token_aug=np.int64(64)).save(tmp_path / "a.json")
    assert km.Attention.load(tmp_path / "a.json").token_aug == 64


def test_format_1_opens(tmp_path):
    stored = {
        "format": 1,
        "exact_tokens": [None, 512],
        "layers": {"transformer.blocks.1.attn1": [1.5, "dense"]},
        "times": [1000, 600, 0],
    }
    (tmp_path / "a.json").write_text(json.dumps(stored | {"sparse_from": 0}), encoding="utf-8-sig")
    model = wan()
    km.optimize(model, linears=None, attention=tmp_path / "a.json")
    for time, sparse in ((900.0, 1), (300.0, 0)):
        with recording() as calls:
            denoise(model, wan_inputs() | {"timestep": torch.tensor([time])})
        assert op_counts(calls)["sol_attn"] == sparse


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Expecting value"),
        ('{"format": 2}', "its format is 2, and this Kitchen reads 1"),
        ('{"format": 1, "layers": {"a": [1, 2]}}', "it must be 1 choices"),
        ('{"format": 1, "layers": {"a": [NaN]}}', "a tau of layers"),
        ('{"format": 1, "times": [1, 3, 2]}', "timesteps in order"),
        ('{"format": 1, "\\u001b[2J": 1}', r"\\x1b"),
        ("[" * 100_000, "recursion"),
        ("[1]", "not a JSON object"),
        ('{"format": 1, "taus": 1}', "a field is 'taus'; it must be 'tau', "),
        ('{"format": 1, "tau": 1, "exact_tokens": 512}', r"exact_tokens is 512; it must be \[start, stop\]"),
        ('{"format": 1, "tau": 1, "token_aug": 64.0}', "token_aug is 64.0"),
        ('{"format": 1, "layers": [["a", ["Dense"]]]}', "a finite number, 'dense' or 'exact'"),
        ('{"format": 1, "layers": [["a", [true]]]}', "is True"),
        ('{"format": 1, "layers": [["a", [1]], ["a", [2]]]}', "a name of its own"),
    ],
    ids=range(14),
)
def test_a_bad_file_gets_one_error(text, message, tmp_path):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(km.CheckpointError, match=f"a.json is no calibration.*{message}"):
        km.Attention.load(tmp_path / "a.json")


def test_refusals():
    model = wan()
    with pytest.raises(ck.ArgumentError, match="no self-attention call of 12288 keys"):
        km.calibrate(model, lambda: denoise(model, wan_inputs()), 0.1, progress=False)
    with pytest.raises(ck.ArgumentError, match=r"calibrated for a layer 'blocks\.7\.attn1'"):
        km.optimize(model, attention=km.Attention(layers={"blocks.7.attn1": [1.0]}))
    assert not any(isinstance(module, km.QuantizedLinear) for module in model.modules())


@pytest.mark.filterwarnings("ignore:flex_attention")
def test_ltxs_decoder_runs_on_neighbourhood_attention_and_builds_no_mask(backend, monkeypatch):
    from diffusers.models.autoencoders import ltx2_diffusion_decoder as stock

    model = diffusers.LTX2VideoDiffusionDecoderModel(**LTX_DECODER).eval()
    latents = torch.randn(1, 4, 3, 3, 3)

    def decode(x):
        with torch.no_grad():
            return model.decode(x, generator=torch.Generator().manual_seed(0)).sample

    expected = decode(latents)
    report = km.optimize(model)
    attending = [name for name, note in report.changed.items() if note == "neighbourhood attention"]
    model.to(backend.device)
    with (
        monkeypatch.context() as patch,
        backend.running() as calls,
        torch.autocast(backend.device.type, torch.half),
    ):
        patch.delattr(stock, "_neighborhood_block_mask")
        found = decode(backend.place(latents))
    assert nrmse(found.cpu(), expected) < 5e-3
    assert op_counts(calls)["window_attention"] >= len(attending) > 0
    km.restore(model.cpu())
    assert same_bits(decode(latents), expected)
