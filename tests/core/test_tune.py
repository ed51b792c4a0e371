"""`kitchen tune`, and the table that it leaves. The kernels run in the simulator, on a scripted clock."""

import dataclasses
import json

import pytest
import torch

import kitchen_core as ck
from core.scripted import ClockedCard
from kitchen_core import _cli
from kitchen_core._base.problem import Problem
from kitchen_core._cli import tune
from kitchen_core._cli.benchmark import measure
from kitchen_core._cli.tuner import cases, problems
from kitchen_core._engine import tuning
from kitchen_core._engine.declaration import declared
from kitchen_core._engine.recorder import recording
from kitchen_core._machine import discovery
from measures import same_bits

LINEAR = Problem("int8_gemm", (64, 32), (16,))
HALF = Problem("fp16_linear", (64, 32, "float16"), (16,))


@pytest.fixture
def machine(request, monkeypatch, tmp_path):
    if "gfx1201" not in request.config.getoption("--backends"):
        pytest.skip("gfx1201 is not being simulated")
    import simulator

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KITCHEN_TUNING", str(tmp_path / "tuning.json"))
    monkeypatch.setattr(measure, "_MOST_SETS", 1)
    with simulator.simulate("gfx1201") as machine:
        yield machine


@pytest.fixture
def table(tmp_path):
    return tmp_path / "tuning.json"


def restart():
    tuning.current.table = tuning.Table()


@pytest.fixture
def run_tune(machine, monkeypatch, tmp_path):
    """PyTorch takes `torch_ms`, kernels that end in `quick` `quick_ms`, and the rest 100."""

    def run(problem, quick="_1", quick_ms=50.0, torch_ms=200.0):
        def cost(kernels):
            return torch_ms if not kernels else quick_ms if kernels[-1].endswith(quick) else 100.0

        monkeypatch.setattr(tune, "Card", lambda _: ClockedCard(machine, cost))
        (tmp_path / "run.jsonl").write_text(json.dumps(problem._asdict()))
        status = _cli.main(["tune", "run.jsonl", "--rounds", "1"])
        restart()
        return status

    return run


def layer(rows=16, k=64):
    return (
        torch.randn(rows, k).bfloat16(),
        torch.randint(-127, 128, (32, k), dtype=torch.int8),
        torch.rand(32),
    )


def last_kernel(machine, args):
    ck.int8_linear(*args)
    return machine.launches[-1].kernel


def test_the_winner_is_followed_by_dispatch_and_replay_at_sizes_like_its_own(machine, run_tune, capsys):
    args = layer()
    before, default = ck.int8_linear(*args), last_kernel(machine, args)
    assert not default.endswith("_1")
    assert run_tune(LINEAR) == 0
    assert "[1/1] int8_gemm 64 32 ~16" in capsys.readouterr().out
    assert all(last_kernel(machine, each).endswith("_1") for each in (args, args, layer(rows=18)))
    assert {last_kernel(machine, each) for each in (layer(rows=24), layer(k=80))} == {default}
    assert same_bits(ck.int8_linear(*args), before)
    assert "the tuning table chose tile 1" in str(ck.explain(ck.int8_linear, *args))


def test_the_default_stays_within_three_percent(machine, run_tune):
    run_tune(LINEAR, quick_ms=98.0)
    assert "the tuning table chose the default" in str(ck.explain(ck.int8_linear, *layer()))


def test_a_variant_with_other_bits_is_not_admitted(machine, run_tune, capsys):
    plugin, kernel = discovery.kernels["int8_gemm"]

    def run(gpu, out, *args, **variant):
        kernel.run(gpu, out, *args, **variant)
        out.view(torch.int16)[0, 0] ^= variant == {"tile": 1}

    discovery.kernels["int8_gemm"] = plugin, dataclasses.replace(kernel, run=run)
    run_tune(LINEAR)
    assert "without tile 1: it gives other bits" in capsys.readouterr().out
    assert not last_kernel(machine, layer()).endswith("_1")


@pytest.mark.parametrize(("torch_ms", "winner"), [(48.0, "eager"), (49.0, "hip")])
def test_a_call_goes_to_pytorch_where_we_lose_by_over_three_percent(machine, run_tune, torch_ms, winner):
    run_tune(HALF, torch_ms=torch_ms)
    args = torch.randn(16, 64).half(), torch.randn(32, 64).half()
    (step,) = ck.explain(ck.fp16_linear, *args).steps
    assert (step.backend, step.fallback, "tuning table" in step.reason) == (winner, False, True)
    with ck.use_backend("hip"):
        assert ck.explain(ck.fp16_linear, *args).backend == "hip"


def test_a_second_run_adds_to_the_table(machine, run_tune, table):
    run_tune(LINEAR)
    run_tune(HALF)
    ((entries,),) = (card.values() for card in json.loads(table.read_text())["cards"].values())
    assert set(entries) == {LINEAR.key, HALF.key}


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (discovery.VERSION, "0.0.1", "not made with Kitchen"),
        ("no driver", "an older driver", "not made with .*no driver"),
        ('"format": 1', '"format": 2', "its format is 2"),
        ('"cards": {', '"cards": [', "line"),
        ('"ms"', '"us"', "not a tuning table"),
        ("50.0", "-1", "it holds the times"),
        ('"tile": 1', '"tile": 99', "a variant that the kernel lacks"),
    ],
)
def test_a_stale_or_damaged_table_costs_one_warning(machine, run_tune, table, old, new, reason):
    run_tune(LINEAR)
    table.write_text(table.read_text().replace(old, new))
    with pytest.warns(ck.FallbackWarning, match=f"ignores .*tuning.json: .*{reason}") as caught:
        assert not any(last_kernel(machine, layer(rows)).endswith("_1") for rows in (16, 17))
    assert len(caught) == 1


def test_another_cards_table_is_passed_over_in_silence(machine, run_tune, table, recwarn):
    run_tune(LINEAR)
    table.write_text(table.read_text().replace("gfx1201", "gfx1200"))
    assert not last_kernel(machine, layer()).endswith("_1")
    assert not recwarn


def test_no_file_is_lost(machine, run_tune, table, capsys):
    newer = '{"format": 2}'
    table.write_text(newer)
    assert run_tune(LINEAR) == 0
    assert "cannot be kept" in capsys.readouterr().err
    assert table.read_text() == newer
    table.write_text("something else")
    run_tune(LINEAR)
    assert table.with_name("tuning.json.damaged").read_text() == "something else"
    assert last_kernel(machine, layer()).endswith("_1")


def test_an_unwritable_table_costs_one_warning(machine, run_tune, monkeypatch, capsys):
    monkeypatch.setenv("KITCHEN_TUNING", "run.jsonl/tuning.json")
    assert run_tune(LINEAR) == 0
    out, err = capsys.readouterr()
    assert ("our quickest: tile 1" in out, len(err.splitlines())) == (True, 1)


def test_a_recorded_run_gives_each_problem_once(machine, monkeypatch):
    monkeypatch.setenv("KITCHEN_RECORD", "run.jsonl")
    monkeypatch.setattr(tuning, "_recorded", set())
    for rows in (16, 16, 17, 40):
        ck.int8_linear(*layer(rows))
    assert problems.problems_of("run.jsonl", None, torch.float16) == [LINEAR, LINEAR._replace(amounts=(40,))]


@pytest.mark.parametrize("name", [name for name, op in declared.items() if op.problem])
def test_the_tuner_rebuilds_the_problem_that_a_call_has(name):
    op, tried = declared[name], 0
    for problem in EXAMPLES:
        if problem.op == name:
            case = cases.case_of(problem, torch.float16)
            inputs = case.inputs()
            with recording(dry=True) as calls:
                case.call(ck, *inputs)
            assert [op.problem_of(call.args) for call in calls if call.op is op] == [problem]
            tried += 1
    assert tried


EXAMPLES = [
    LINEAR,
    HALF,
    Problem("scaled_mm_fp8", (64, 32), (16,)),
    Problem("fp16_conv3d", (16, 8, 1, 3, 3, "float16"), (2, 5, 7)),
    Problem("attention", (64, "bfloat16"), (2, 5, 7)),
    Problem("int8_attention", (64, "float16"), (2, 5, 7)),
]


def test_a_named_model():
    found = problems.problems_of("Flux", 1024, torch.bfloat16)
    assert Problem("int8_gemm", (12288, 3072), (1024,)) in found
    assert Problem("int8_attention", (128, "bfloat16"), (24, 1024, 1024)) in found


@pytest.mark.parametrize(
    "line",
    [
        "[]",
        "{",
        '{"op": "adaln", "sizes": [], "amounts": []}',
        '{"op": "int8_gemm", "sizes": [-1, 1], "amounts": [1]}',
    ],
)
def test_bad_sources_are_refused(machine, tmp_path, line):
    (tmp_path / "bad.jsonl").write_text(f"\n{line}")
    with pytest.raises(SystemExit, match=r"MODEL is 'bad\.jsonl': line 2 is not one"):
        _cli.main(["tune", "bad.jsonl"])
    with pytest.raises(SystemExit, match="neither a file nor one of flux, "):
        _cli.main(["tune", "flax"])


def test_on_a_real_card(gpu, monkeypatch, table):
    monkeypatch.setenv("KITCHEN_TUNING", str(table))
    args = gpu.place((torch.randn(1024, 1536).bfloat16(), *ck.quantize_int8_rowwise(torch.randn(8960, 1536))))
    before = ck.int8_linear(*args)
    assert _cli.main(["tune", "wan-1.3b", "--tokens", "1024", "--rounds", "3"]) == 0
    restart()
    assert "the tuning table chose" in str(ck.explain(ck.int8_linear, *args))
    assert same_bits(ck.int8_linear(*args).cpu(), before.cpu())
