"""The benchmark's logic, on a card whose clock the test moves. Nothing here is really timed."""

import json
import math

import pytest
import torch

import kitchen_core
from kitchen_core import _cli
from kitchen_core._cli import benchmark
from kitchen_core._cli.benchmark import Case
from kitchen_core._cli.benchmark.card import Lap
from kitchen_core._cli.benchmark.runner import run_on
from kitchen_core._engine.dispatch import Choice
from kitchen_core._engine.recorder import Call
from kitchen_core._engine.recorder import current as _recorder
from kitchen_core._machine import discovery, platform
from kitchen_core._machine.plugin import portable_loops


class ScriptedCard:
    device = platform.Device("hip", 0, "Scripted", "gfx1201", 32, 2**34)
    torch_device = torch.device("cpu")
    copy_bytes_per_s = 1e12
    matmul_per_s = 1e14

    def __init__(self):
        self.gpu_ms = self.host_ms = 0.0
        self.log = []

    def contender(self, name, gpu_ms, host_ms=0.01, kernel="a kernel"):
        def call(*inputs):
            if name == "kitchen" and _recorder.calls is not None:
                _recorder.calls.append(
                    Call(Case("an", "op", None, None), (), Choice("hip", "no", kernel=kernel))
                )
            self.gpu_ms += gpu_ms
            self.host_ms += host_ms
            self.log.append((name, inputs[-1].data_ptr()))
            return inputs[-1] * (1.0 if name == "kitchen" else 1.25)

        return call

    def time(self, work, head_start_ms=0.0):
        self.gpu_ms = self.host_ms = 0.0
        work()
        return Lap(max(self.gpu_ms, self.host_ms - head_start_ms), self.host_ms, self.host_ms > head_start_ms)

    def peak_bytes(self, work):
        work()
        return 0

    def release_memory(self):
        pass


@pytest.fixture
def card():
    return ScriptedCard()


def case(call, label="a", **fields):
    return Case("group", label, lambda: (torch.randn(8),), call, **fields)


def run(card, *cases, rounds=3):
    return run_on(card, cases, rounds, without=["peer"])


def raising(error):
    def call(*_):
        raise error

    return call


def test_ratios_shares_and_geometric_means(card, capsys):
    report = run(
        card,
        case(card.contender("kitchen", 2), others={"torch": card.contender("torch", 4)}, bytes_moved=10**9),
        case(
            card.contender("kitchen", 1), "b", others={"torch": card.contender("torch", 8)}, operations=10**10
        ),
    )
    written = json.loads(json.dumps(report.as_json()))
    first, second = written["cases"]
    assert first["speedups"] == {"torch": 2}
    assert first["timings"]["kitchen"]["shares"] == {"copy": 0.5}
    assert first["timings"]["torch"]["difference"] == pytest.approx(0.25)
    assert second["timings"]["kitchen"]["shares"] == {"16-bit matmul": pytest.approx(0.1)}
    assert written["geometric_means"] == {"group": {"torch": {"speedup": pytest.approx(4), "cases": 2}}}
    assert "4.00x torch (2)" in capsys.readouterr().out
    assert not report.failed


def test_contenders_that_work_in_place_are_compared_on_equal_inputs(card):
    ours = card.contender("kitchen", 50)
    report = run(card, case(lambda _, x: ours(x.neg_()), others={"torch": lambda x: ours(x.neg_())}))
    assert report.results[0].timings["torch"].difference == 0


def test_contenders_take_turns_at_going_first(card):
    run(card, case(card.contender("kitchen", 50), others={"torch": card.contender("torch", 50)}))
    assert [name[0] for name, _ in card.log[-6:]] == list("kttkkt")


def test_the_portable_contender_alone_is_kept_from_hoppers_loops(card, machine_of, wheel):
    hopper, radeon = machine_of("sm_90", "gfx1201").cards
    gpu_of = discovery.plugins["kitchen-quant"].gpu
    quick, slow = card.contender("kitchen", 20), card.contender("kitchen", 30)
    cases = [case(lambda _, x: quick(x) if gpu_of(hopper).hopper else slow(x))]
    assert run_on(card, cases, 3, ["peer"], portable=True).results[0].speedups() == {"portable": 1.5}
    assert gpu_of(hopper).hopper
    assert not gpu_of(radeon).hopper
    with pytest.raises(SystemExit, match="--portable is for Hopper; gfx1201 has no other loops"):
        _cli.main(["bench", "--portable", "--device", "1"])


def test_a_gpu_first_used_under_portable_loops_gets_its_own_back(machine_of, wheel):
    (hopper,) = machine_of("sm_90").cards
    with portable_loops():
        gpu = discovery.plugins["kitchen-quant"].gpu(hopper)
        with portable_loops():
            pass
        assert not gpu.hopper
    assert gpu.hopper


def test_small_inputs_rotate_and_exclude_the_host(card):
    report = run(card, case(card.contender("kitchen", 0.01, host_ms=0.05), bytes_moved=128 * 2**20))
    timing = report.results[0].timings["kitchen"]
    assert timing.ms == pytest.approx(0.01)
    assert not timing.waited
    assert len({address for _, address in card.log[-4:]}) == 4


def test_a_contender_that_the_host_holds_up_is_marked(card):
    report = run(card, case(card.contender("kitchen", 0.01, host_ms=50)))
    assert report.results[0].timings["kitchen"].waited


def test_host_cases_use_the_hosts_clock(card):
    report = run(card, case(card.contender("kitchen", 3, host_ms=0.02), host=True))
    assert report.results[0].timings["kitchen"].ms == pytest.approx(0.02)


def test_a_reference_is_never_timed_as_a_kernel(card):
    report = run(
        card, case(card.contender("kitchen", 1, kernel=None), others={"torch": card.contender("torch", 1)})
    )
    assert list(report.results[0].timings) == ["torch"]
    assert report.results[0].skipped == {"kitchen": "an/op: no"}
    assert report.failed


def test_a_kernel_that_fails_its_first_use_check_is_not_timed(card):
    planned, refused = card.contender("kitchen", 1), card.contender("kitchen", 1, kernel=None)
    report = run(card, case(lambda *inputs: (planned if _recorder.dry else refused)(*inputs)))
    assert report.results[0].skipped == {"kitchen": "an/op: no"}


def test_what_cannot_run_is_skipped_with_its_reason(card):
    others = {"big": raising(torch.OutOfMemoryError()), "odd": raising(ValueError("no such size"))}
    report = run(card, case(card.contender("kitchen", 1), others=others))
    assert report.results[0].skipped == {
        "big": "it does not fit in the card's memory",
        "odd": "ValueError: no such size",
    }
    assert not report.failed


def test_an_error_of_ours_fails_the_run(card):
    assert run(card, case(card.contender("kitchen", 1)), case(raising(RuntimeError("launch")), "b")).failed


@pytest.mark.parametrize(
    "case", [case for case in benchmark.select() if "untiled" not in case.name], ids=lambda case: case.name
)
def test_every_case_is_a_valid_call(case):
    with torch.device("meta"):
        inputs = case.inputs()
        if case.whole:  # A model without weights cannot be optimized.
            assert inputs[0].run() is not None
            return
        ours = case.call(kitchen_core, *inputs)
        if "torch" in case.others and isinstance(ours, torch.Tensor):
            assert math.prod(case.others["torch"](*inputs).shape) == ours.numel()
    assert ours is not None


def test_names_are_unique_and_filter(capsys):
    names = [case.name for case in benchmark.select()]
    assert len(set(names)) == len(names)
    assert _cli.main(["bench", "--list", "gemm/int8_linear/*x5376x"]) == 0
    assert capsys.readouterr().out.split()[:2] == [f"gemm/int8_linear/38339x5376x{n}" for n in (21504, 28672)]
    with pytest.raises(SystemExit, match="no case matches 'nothing'"):
        _cli.main(["bench", "nothing"])


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setattr(platform.current, "devices", list)
    with pytest.raises(SystemExit, match="needs a GPU"):
        _cli.main(["bench"])
