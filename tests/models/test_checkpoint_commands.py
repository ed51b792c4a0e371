"""`kitchen convert` and `kitchen inspect`."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from kitchen_core._cli import main
from kitchen_models import Checkpoint, CheckpointError, QuantizedWeight, convert_checkpoint, save_checkpoint
from kitchen_models._checkpoint import policy
from kitchen_models._formats import values
from measures import nrmse, same_bits

PREFIX = "model.diffusion_model."
WIDTHS = {"blocks.0.attn.q": 512, "blocks.0.ffn.0": 320, "blocks.10.ffn.0": 48, "blocks.2.odd": 250}
SENSITIVE = ["blocks.0.adaLN_modulation.1", "text_embedding.0", "img_in"]


@pytest.fixture
def source(tmp_path):
    widths = WIDTHS | dict.fromkeys(SENSITIVE, 64)
    state = {f"{PREFIX}{name}.weight": torch.randn(24, width).half() for name, width in widths.items()}
    state |= {
        f"{PREFIX}blocks.0.attn.q.bias": torch.randn(24),
        f"{PREFIX}blocks.0.attn.comfy_attention.config": torch.tensor(list(b'{"tau": 1}'), dtype=torch.uint8),
        f"{PREFIX}blocks.0.conv.weight": torch.randn(4, 16, 3).half(),
        "unknown": torch.arange(5),
    }
    save_file(state, tmp_path / "in.safetensors", {"title": "modèle"})
    return tmp_path / "in.safetensors"


def converted(source, to, **options):
    target = source.with_name(f"{source.stem}-{to}.safetensors")
    report = convert_checkpoint(source, target, to, overwrite=True, **options)
    return target, {layer.name.removeprefix(PREFIX): layer for layer in report}


def changed(report):
    return {name for name, layer in report.items() if layer.reason is None}


@pytest.mark.parametrize(
    ("to", "formats", "bound"),
    [
        ("int8-convrot", ["int8-convrot-256", "int8-convrot-64", "int8-convrot-16", "float16"], 0.01),
        ("fp8", ["fp8-e4m3"] * 4, 0.03),
        ("bf16", ["bfloat16"] * 4, 0.002),
    ],
)
def test_convert_changes_the_linears_and_nothing_else(source, to, formats, bound):
    target, report = converted(source, to)
    assert [report[name].after for name in WIDTHS] == formats
    assert changed(report) == {name for name in WIDTHS if report[name].after != "float16"}
    before = load_file(source)
    with Checkpoint(target) as after:
        assert after.keys() == before.keys()
        assert after.metadata == {"title": "modèle"}
        for key, old in before.items():
            name, new = key.removeprefix(PREFIX).removesuffix(".weight"), after[key]
            if name in changed(report):
                error = nrmse(new.dequantize() if isinstance(new, QuantizedWeight) else new, old)
                assert 0 < error < bound
                assert report[name].error == pytest.approx(error)
            else:
                assert same_bits(new, old)


def test_working_in_runs_of_rows_changes_nothing(source, monkeypatch):
    target, report = converted(source, "int8-convrot")
    whole = target.read_bytes()
    monkeypatch.setattr(values, "_ELEMENTS_AT_ONCE", 5 * 512)
    target, in_runs = converted(source, "int8-convrot")
    assert target.read_bytes() == whole
    assert [layer.error for layer in in_runs.values()] == pytest.approx([x.error for x in report.values()])


def test_patterns_override_the_rule(source):
    _, report = converted(source, "int8-convrot", include=["*"], exclude=["blocks.1?", "attn"])
    assert changed(report) == {"blocks.0.ffn.0", *SENSITIVE}
    _, report = converted(source, "fp8", include="img_in.weight", exclude=["blocks.0"])
    assert changed(report) == {"img_in", "blocks.10.ffn.0", "blocks.2.odd"}
    with pytest.raises(CheckpointError, match=r"'blocks\.1' matches no linear layer"):
        converted(source, "fp8", exclude=["blocks.1"])


def test_the_rule_on_the_names_of_real_models():
    quantized = """
        double_blocks.0.img_attn.qkv single_blocks.3.linear1 blocks.0.self_attn.q blocks.7.ffn.net.0.proj
        transformer_blocks.1.attn.to_out.0 input_blocks.4.1.transformer_blocks.0.attn2.to_k
        encoder.layer.2.mlp.fc1 model.layers.0.mlp.gate_proj encoder.block.1.layer.0.SelfAttention.q
    """.split()  # noqa: SIM905
    alone = """
        img_in time_in.in_layer double_blocks.0.img_mod.lin single_blocks.3.modulation.lin final_layer.linear
        transformer_blocks.1.norm1.linear text_embedding.2 time_projection.1 head.head proj_out shared
        input_blocks.1.0.emb_layers.1 down_blocks.0.resnets.0.time_emb_proj model.embed_tokens lm_head
        encoder.block.0.layer.0.SelfAttention.relative_attention_bias blocks.0.moe.gate blocks.0.q.lora_A
        vae.decoder.blocks.0.attn.to_qkv text_encoders.t5xxl.encoder.block.1.layer.0.SelfAttention.q
    """.split()  # noqa: SIM905
    for prefix in ("", PREFIX):
        names = [prefix + name for name in quantized] + alone
        assert list(policy.left_alone(names)) == alone
    others = ["text_encoder_2", "text_encoder_3", "image_encoder", "model.vae", "_orig_mod.conditioner"]
    alone += [f"{other}.layers.0.fc" for other in others]
    compiled = [f"_orig_mod.{name}".replace(".0.", ".0._orig_mod.") for name in quantized]
    assert list(policy.left_alone(compiled + alone)) == alone
    assert policy.matches("blocks.0._orig_mod.fc", "blocks.0.fc")
    assert policy.left_alone(["fc1", "fc2"]) == {}


def test_bf16_undoes_the_rotation_in_every_layer(source):
    quantized, _ = converted(source, "int8-convrot", include=["*"])
    restored = load_file(converted(quantized, "bf16")[0])
    original = load_file(source)
    assert restored.keys() == original.keys()
    assert all(nrmse(restored[key], tensor) < 0.01 for key, tensor in original.items())


@pytest.mark.parametrize("to", ["int8-convrot", "fp8", "bf16"])
def test_converting_twice_changes_nothing(source, to):
    once, _ = converted(source, to)
    twice, report = converted(once, to)
    assert not changed(report)
    assert twice.read_bytes() == once.read_bytes()


def test_old_spellings_are_rewritten_and_leave_nothing_stale(tmp_path):
    codes = torch.randn(8, 64).to(torch.float8_e4m3fn)
    state = {"a.weight": codes, "a.scale_weight": torch.tensor([2.0]), "cast.bias": codes[0].clone()}
    state |= {
        "b.weight": codes.float().to(torch.int8),
        "b.weight_scale": torch.ones(8),
        "scaled_fp8": torch.ones(0),
    }
    layers = {"layers": {"b": {"quarot": True, "quarot_groupsize": 16}}}
    save_file(
        state, tmp_path / "old", {"_quantization_metadata": json.dumps(layers), "int8_quantized": "true"}
    )

    target, report = converted(tmp_path / "old", "int8-convrot")
    assert (report["a"].before, report["a"].after) == ("fp8-e4m3", "int8-convrot-64")
    with safe_open(target, "pt") as file:
        assert file.metadata() == {"int8_quantized": "true"}
        parts = {f"{name}.{part}" for name in "ab" for part in ("weight", "weight_scale", "comfy_quant")}
        assert set(file.keys()) == {*parts, "cast.bias"}
        descriptor = json.loads(bytes(file.get_tensor("b.comfy_quant").tolist()))
        assert descriptor == {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 16}
        assert torch.equal(file.get_tensor("b.weight"), state["b.weight"])
    with safe_open(converted(tmp_path / "old", "bf16")[0], "pt") as file:
        assert file.metadata() is None
        assert same_bits(file.get_tensor("a.weight"), codes.bfloat16() * 2)
        assert same_bits(file.get_tensor("cast.bias"), codes[0].bfloat16())


@pytest.mark.parametrize("to", ["int8-convrot", "fp8"])
def test_zero_and_non_finite_weights(tmp_path, to):
    state = {
        "zero.weight": torch.zeros(2, 16),
        "bad.weight": torch.ones(2, 16),
        "no.weight": torch.ones(0, 16),
    }
    state["bad.weight"][1, 3] = torch.nan
    save_file(state, tmp_path / "in")
    with pytest.raises(CheckpointError, match=r"bad\.weight holds a NaN"):
        converted(tmp_path / "in", to)
    target, report = converted(tmp_path / "in", to, exclude=["bad"])
    assert (report["zero"].error, report["no"].reason) == (0, "empty")
    with Checkpoint(target) as checkpoint:
        assert torch.equal(checkpoint["zero.weight"].dequantize(), state["zero.weight"])


@pytest.mark.parametrize("to", ["int8-convrot", "fp8", "bf16"])
@pytest.mark.parametrize(
    ("key", "value", "dtype", "message"),
    [
        ("head.weight", torch.nan, torch.bfloat16, "a NaN"),
        ("head.weight", torch.nan, torch.float8_e4m3fn, "a NaN"),
        ("head.weight", torch.nan, torch.float8_e4m3fnuz, "a NaN"),
        ("head.weight", -torch.inf, torch.float8_e5m2, "an infinity"),
        ("blocks.0.fc.bias", torch.inf, torch.float16, "an infinity"),
        ("blocks.0.table", torch.nan, torch.float32, "a NaN"),
        ("blocks.1.fc.weight", -3.4e38, torch.float32, r"-3\.4e\+38"),
        ("blocks.1.fc.weight", 1e300, torch.float64, r"1e\+300"),
    ],
)
def test_a_bad_value_in_any_tensor_stops_the_conversion(tmp_path, to, key, value, dtype, message):
    bad = torch.randn(4, 16, dtype=torch.float64)
    bad[2, 5] = value
    mask = torch.full((4, 4), -torch.inf).triu(1)
    save_file({"blocks.0.fc.weight": torch.ones(4, 16), "mask": mask, key: bad.to(dtype)}, tmp_path / "in")
    with pytest.raises(CheckpointError, match=f"{key} holds {message}"):
        converted(tmp_path / "in", to)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
    assert same_bits(load_file(converted(tmp_path / "in", to, exclude=key)[0])[key], bad.to(dtype))


def test_a_calibrated_input_scale_stays_with_fp8(tmp_path):
    codes = torch.randn(4, 16).to(torch.float8_e5m2)
    save_checkpoint(
        {"a.weight": QuantizedWeight(codes, torch.rand(4, 1), None, torch.tensor(9.0))}, tmp_path / "in"
    )
    target, report = converted(tmp_path / "in", "fp8")
    assert (report["a"].after, load_file(target)["a.input_scale"]) == ("fp8-e4m3", 9)
    assert "a.input_scale" not in load_file(converted(tmp_path / "in", "int8-convrot")[0])


def test_only_hashes_of_the_old_file_are_dropped(tmp_path):
    true = {"ss_sd_model_hash": "1", "modelspec.title": "2"}
    stale = {"modelspec.hash_sha256": "3", "sshs_model_hash": "4", "SHA256": "5"}
    save_file({"fc.weight": torch.ones(4, 16)}, tmp_path / "in", true | stale)
    with Checkpoint(converted(tmp_path / "in", "fp8")[0]) as checkpoint:
        assert checkpoint.metadata == true


def test_a_closed_pipe_is_no_error(source, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert main(["convert", str(source), f"{source}.out", "--to", "fp8"]) == 0


def test_shards_convert_to_the_same_file(source):
    folder = source.with_name("sharded")
    folder.mkdir()
    items = list(load_file(source).items())
    for number in (1, 2):
        shard = folder / f"m-{number:05}-of-00002.safetensors"
        save_file(dict(items[number - 1 :: 2]), shard, {"title": "modèle"})
    assert converted(folder, "fp8")[0].read_bytes() == converted(source, "fp8")[0].read_bytes()


PEAKS = """
import pathlib, sys
import kitchen_models, torch
torch.set_num_threads(1)
for source in sys.argv[1:]:
    kitchen_models.convert_checkpoint(source, source + ".int8")
    print(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_memory_follows_the_largest_tensor_and_not_the_file(tmp_path):
    weight = torch.randn(512, 1024)
    paths = {count: tmp_path / str(count) for count in (8, 80)}
    for count, path in paths.items():
        save_file({f"blocks.{index}.fc.weight": weight.clone() for index in range(count)}, path)
    done = subprocess.run([sys.executable, "-c", PEAKS, *paths.values()], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    small, large = (int(kilobytes) * 1024 for kilobytes in done.stdout.split())
    # Keeping even the codes of the 72 further layers would take 18 weights' worth.
    assert large - small < 8 * weight.nbytes
    for path in tmp_path.iterdir():
        path.unlink()


def test_convert_prints_progress_and_each_layer(source, capsys):
    assert main(["convert", str(source), f"{source}.out", "--to", "int8-convrot", "--exclude", "ffn"]) == 0
    printed = capsys.readouterr()
    assert "%|" in printed.err
    assert re.search(r"blocks\.0\.attn\.q +24x512 +float16 +int8-convrot-256 +0\.\d\d%", printed.out)
    assert re.search(
        r"blocks\.2\.odd .* left alone: K = 250 is not a multiple of 16\n.*blocks\.10\.", printed.out
    )
    assert "1 layer converted, 6 left alone" in printed.out


def test_inspect_says_what_would_run(source, backend, capsys):
    mixed, _ = converted(converted(source, "int8-convrot")[0], "fp8", exclude=["attn", "blocks.10"])
    assert main(["inspect", str(mixed), "--layers"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"attn\.q +24x512 +int8-convrot-256 +12\.5 kB", printed)
    runs = "Kitchen's .* kernels" if backend.is_kernel else "the slower references|Kitchen's cuda"
    assert re.search(rf"int8-convrot-256 +1 +12\.5 kB +({runs})", printed)
    assert re.search(rf"fp8-e4m3 +2 +13\.7 kB +({runs})", printed)


def test_inspect_lists_every_cause_and_convert_refuses(tmp_path, capsys):
    state = {"fine.weight": torch.ones(2, 2), "nan.weight_scale": torch.tensor(torch.nan)}
    state |= {f"{name}.weight": torch.ones(2, 2, dtype=torch.int8) for name in ("a", "b", "nan", "\x1b[2J")}
    layers = {"layers": dict.fromkeys("ab", "hqq")}
    save_file(state, tmp_path / "in", {"_quantization_metadata": json.dumps(layers)})
    assert main(["inspect", str(tmp_path / "in")]) == 1
    printed = capsys.readouterr().out
    for text in (
        "float32",
        "4 layers",
        "a and 1 more: its format is 'hqq'",
        "holds a NaN",
        r"\x1b[2J: its",
    ):
        assert text in printed
    assert main(["convert", str(tmp_path / "in"), str(tmp_path / "out"), "--to", "bf16"]) == 1
    assert "and 2 more: see `kitchen inspect`" in capsys.readouterr().err
    assert main(["inspect", str(tmp_path / "absent")]) == 1
    assert "absent does not exist" in capsys.readouterr().err
