"""The check before a family's first call, and `kitchen selftest`, on kernels with chosen faults."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import kitchen_core as ck
from kitchen_core import _cli
from kitchen_core._engine import verification
from kitchen_core._engine.declaration import declared
from kitchen_core._engine.recorder import recording
from kitchen_core._machine import discovery
from measures import same_bits

X, SCALE = torch.arange(8.0).half(), torch.tensor(0.5)
CODES = (X * 2).to(torch.float8_e4m3fn)


@pytest.fixture(autouse=True)
def _switched_on(monkeypatch):
    monkeypatch.delenv("KITCHEN_FIRST_USE_CHECK")


def quantize():
    return ck.quantize_per_tensor_fp8(X, SCALE)


def is_right(codes):
    return torch.equal(codes.float(), CODES.float())


def zeroed(outputs):
    outputs.view(torch.uint8).zero_()


def one_nan(outputs):
    outputs.view(-1)[0] = torch.nan


def failed_launch(outputs):
    raise RuntimeError("launching failed")


def test_the_whole_family_is_checked_once(machine, wheel, recwarn):
    assert is_right(quantize())
    assert {op for op, _ in wheel.calls} == {"quantize_per_tensor_fp8", "dequantize_per_tensor_fp8"}
    wheel.calls.clear()
    quantize()
    ck.dequantize_per_tensor_fp8(CODES, SCALE)
    assert len(wheel.calls) == 2
    assert not recwarn


@pytest.mark.parametrize("fault", [zeroed, one_nan, failed_launch])
def test_a_faulty_family_is_disabled_with_one_warning(machine, wheel, fault, recwarn):
    wheel.fault = fault
    assert is_right(quantize())
    wheel.calls.clear()
    assert torch.equal(ck.dequantize_per_tensor_fp8(CODES, SCALE, X.dtype), X)
    assert not wheel.calls
    (warning,) = recwarn
    assert "the fake kernels of kitchen-quant failed their check on Fake (gfx1201)" in str(warning.message)
    assert ck.explain(quantize).fallback
    assert "failed their check" in ck.list_backends()["hip"]["unavailable_reason"]


def test_a_kernel_that_writes_nothing_fails(machine, wheel):
    kernel = wheel.kernel("quantize_per_tensor_fp8")
    wheel.install(type(kernel)(op=kernel.op, family="idle", run=lambda *_: None))
    with pytest.warns(ck.FallbackWarning, match="idle kernels"):
        assert is_right(quantize())


def test_strict_mode_raises_for_a_disabled_family(machine, wheel, monkeypatch):
    monkeypatch.setenv("KITCHEN_STRICT", "1")
    wheel.fault = zeroed
    with (
        pytest.warns(ck.FallbackWarning),
        pytest.raises(ck.NoCapableBackendError, match="failed their check"),
    ):
        quantize()


def test_other_families_and_devices_keep_their_kernels(machine_of, wheel):
    machine = machine_of("gfx1100", "gfx1201")
    wheel.install(
        wheel.kernel("quantize_per_tensor_fp8", "a"), wheel.kernel("dequantize_per_tensor_fp8", "b")
    )
    wheel.fault = zeroed
    with pytest.warns(ck.FallbackWarning):
        quantize()
    wheel.fault = None
    with recording() as calls:
        quantize()
        ck.dequantize_per_tensor_fp8(CODES, SCALE)
        machine.current = 1
        quantize()
    assert [call.choice.backend for call in calls] == ["eager", "hip", "hip"]


def test_it_can_be_switched_off(machine, wheel, monkeypatch):
    monkeypatch.setenv("KITCHEN_FIRST_USE_CHECK", "0")
    quantize()
    assert len(wheel.calls) == 1


def test_nvidia_is_checked_too(machine_of, wheel):
    machine_of("sm_90")
    wheel.fault = zeroed
    with pytest.warns(ck.FallbackWarning, match="failed their check"):
        assert is_right(quantize())


def test_an_unchecked_kernel_stays_out_of_a_captured_graph(machine, wheel):
    machine.in_capture = True
    assert ck.explain(quantize).fallback
    with pytest.warns(ck.FallbackWarning, match="call it once beforehand"):
        assert is_right(quantize())
    assert not wheel.calls
    machine.in_capture = False
    quantize()
    machine.in_capture = True
    wheel.calls.clear()
    quantize()
    assert len(wheel.calls) == 1


def test_it_runs_after_the_main_thread_has_ended(machine, wheel, monkeypatch):
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    assert is_right(quantize())
    assert len(wheel.calls) > 1


def test_the_default_dtype_is_left_to_other_threads(machine, wheel, recwarn):
    seen = []

    def load_a_model(_outputs):
        seen.append(torch.get_default_dtype())
        torch.set_default_dtype(torch.float16)

    wheel.fault = load_a_model
    torch.set_default_dtype(torch.bfloat16)
    try:
        quantize()
        assert (seen[0], torch.get_default_dtype()) == (torch.bfloat16, torch.float16)
    finally:
        torch.set_default_dtype(torch.float32)
    assert not recwarn


def test_explain_does_not_start_it(machine, wheel):
    assert ck.explain(quantize).backend == "hip"
    assert not wheel.calls


def test_running_out_of_memory_gives_no_verdict(machine, wheel):
    def full(_):
        raise torch.OutOfMemoryError

    wheel.fault = full
    with pytest.raises(torch.OutOfMemoryError):
        quantize()
    wheel.fault = zeroed
    with pytest.warns(ck.FallbackWarning, match="is off by"):
        quantize()


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "state",
    [
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
        lambda: default_dtype(torch.bfloat16),
        Passing,
    ],
    ids=["inference", "autocast", "default-device", "default-dtype", "dispatch-mode"],
)
def test_it_neither_feels_nor_disturbs_the_callers_state(machine, wheel, state, recwarn):
    random_state = torch.get_rng_state()
    with state(), recording() as calls:
        quantize()
    assert [call.choice.backend for call in calls] == ["hip"]
    assert len(wheel.calls) > 1
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not recwarn


def test_it_guards_a_compiled_graph(machine, wheel):
    wheel.fault = zeroed
    torch.compiler.reset()
    with pytest.warns(ck.FallbackWarning, match="failed their check"):
        assert is_right(torch.compile(quantize, fullgraph=True, backend="eager")())


def test_no_thread_slips_past_it(machine, wheel):
    wheel.fault = zeroed
    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(4) as pool:
        warnings.simplefilter("always")
        assert all(is_right(call.result()) for call in [pool.submit(quantize) for _ in range(16)])
    assert sum(each.category is ck.FallbackWarning for each in caught) == 1


@pytest.mark.parametrize("name", declared)
def test_samples_are_valid_and_leave_the_random_state_alone(name):
    random_state = torch.get_rng_state()
    with recording() as calls:
        samples = list(declared[name].samples(torch.Generator().manual_seed(0)))
        for sample in samples:
            declared[name].check(name, *sample.args)
            declared[name].run_reference(declared[name].outputs(*sample.args), sample.args)
    assert samples
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not calls, "the check must not depend on another op's kernel, or on the backend selection"


@pytest.mark.parametrize("name", declared)
def test_samples_and_references_ignore_the_default_dtype(name):
    def tensors():
        op = declared[name]
        for sample in op.samples(torch.Generator().manual_seed(0)):
            outputs = verification._poisoned_outputs(op, sample.args)
            op.run_reference(outputs, sample.args)
            yield from (
                leaf for leaf in tree_leaves((sample.args, outputs)) if isinstance(leaf, torch.Tensor)
            )

    expected = list(tensors())
    with default_dtype(torch.bfloat16):
        assert all(same_bits(*pair) for pair in zip(tensors(), expected, strict=True))


@pytest.mark.parametrize("name", declared)
def test_every_tensor_of_a_sample_is_moved_to_the_device(name, machine, wheel, monkeypatch):
    """The simulator cannot tell: its device is the CPU. A real card would fault on a host address."""
    moved = []

    def declines(_gpu, *args):
        moved.extend(leaf.is_meta for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
        return "it only looks"

    monkeypatch.setattr(machine, "torch_device", lambda _: torch.device("meta"))
    gpu = discovery.plugins["kitchen-quant"].gpu(machine.cards[0])
    verification.check(declared[name], wheel.kernel(name, declines=declines), gpu)
    assert set(moved) == {True}


def test_selftest_reports_a_device_that_has_become_unusable(machine, wheel, monkeypatch, capsys):
    monkeypatch.setattr(verification, "_copies", lambda args, _: failed_launch(args))
    assert _cli.main(["selftest"]) == 1
    assert "FAILED to start: RuntimeError" in capsys.readouterr().out


def test_selftest_passes_and_fails(machine_of, wheel, capsys):
    machine_of("gfx1201", "gfx90c")
    assert _cli.main(["selftest"]) == 0
    report = capsys.readouterr().out
    assert "Failed: 0." in report
    assert "not checked: Kitchen has no kernels for gfx90c" in report
    wheel.fault = failed_launch
    assert _cli.main(["selftest"]) == 1
    assert "raised RuntimeError: launching failed" in capsys.readouterr().out


def test_selftest_fails_if_a_gpu_has_nothing_to_check(machine, capsys):
    assert _cli.main(["selftest"]) == 1
    assert "No kernel could be checked" in capsys.readouterr().out
