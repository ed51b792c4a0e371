"""What happens when a kernel cannot take a call: the warning, `explain`, strict mode, and their reasons."""

import pytest
import torch

import kitchen_core as ck
from kitchen_core._machine import discovery, platform

X, SCALE = torch.arange(8.0).half(), torch.tensor(0.5)
CODES = X.to(torch.float8_e4m3fn)


def test_a_declined_call_warns_once_at_the_callers_line(machine, wheel, recwarn):
    for _ in range(3):
        ck.quantize_per_tensor_fp8(X.float(), SCALE)
    (warning,) = recwarn
    assert warning.category is ck.FallbackWarning
    assert str(warning.message) == "quantize_per_tensor_fp8 runs on its slower reference: no fp32"
    assert warning.filename == __file__
    assert not wheel.calls


def test_strict_mode_raises_instead(machine, wheel, monkeypatch):
    monkeypatch.setenv("KITCHEN_STRICT", "1")
    ck.quantize_per_tensor_fp8(X, SCALE)
    with pytest.raises(ck.NoCapableBackendError, match="hip: no fp32; eager: KITCHEN_STRICT is set"):
        ck.quantize_per_tensor_fp8(X.float(), SCALE)
    with ck.use_backend("eager"):
        ck.quantize_per_tensor_fp8(X.float(), SCALE)


def test_the_cpu_neither_warns_nor_raises(wheel, monkeypatch, recwarn):
    monkeypatch.setattr(platform, "current", platform.Platform())
    monkeypatch.setenv("KITCHEN_STRICT", "1")
    ck.quantize_per_tensor_fp8(X, SCALE)
    assert not recwarn
    assert not ck.explain("quantize_per_tensor_fp8", X, SCALE).fallback


def test_explain_runs_nothing_and_never_warns_or_raises(machine, wheel, monkeypatch, recwarn):
    monkeypatch.setenv("KITCHEN_STRICT", "1")
    taken = ck.explain(ck.quantize_per_tensor_fp8, X, scale=SCALE)
    assert (taken.backend, taken.fallback) == ("hip", False)
    assert str(taken) == "quantize_per_tensor_fp8: hip (kitchen-quant, built for gfx1201)"
    declined = ck.explain("quantize_per_tensor_fp8", X.float(), SCALE)
    assert declined.steps == (ck.Step("quantize_per_tensor_fp8", "eager", "no fp32", True),)
    assert not wheel.calls
    assert not recwarn


def test_explain_works_on_inputs_that_require_grad(machine, wheel):
    assert ck.explain(ck.dequantize_per_tensor_fp8, CODES, SCALE.clone().requires_grad_()).backend == "hip"


def test_explain_refuses_bad_input(machine, wheel):
    with pytest.raises(ck.ArgumentError, match="explain: op is 'nothing'"):
        ck.explain("nothing")
    with pytest.raises(ck.ArgumentError, match="quantize_per_tensor_fp8: x is"):
        ck.explain("quantize_per_tensor_fp8", X.int(), SCALE)


def test_either_wheel_speeds_up_its_half_of_a_linear(machine, wheel):
    wheel.install(wheel.kernel("quantize_int8_activation"))
    explanation = ck.explain(ck.int8_linear, X[None], torch.ones(4, 8, dtype=torch.int8), SCALE)
    assert explanation.backend == "hip+eager"
    assert "kitchen-gemm is not installed (fix: " in explanation.steps[1].reason


@pytest.mark.parametrize(
    ("target", "wave_size", "reason"),
    [
        ("gfx1103", 32, r"not for gfx1103 \(fix: .*KITCHEN_ARCHS=gfx1030,gfx1100,gfx1201,sm_90,gfx1103\b"),
        ("gfx1209", 32, "Kitchen has no kernels for gfx1209$"),
        (
            "gfx1030",
            32,
            r"fp8 kernel for gfx10.3 \(gfx1030\), which does not multiply f16",
        ),
        ("gfx1201", 64, "built for waves of 32 lanes, and Fake runs 64"),
    ],
)
def test_a_device_without_the_kernel_gets_its_reason(machine_of, wheel, target, wave_size, reason):
    machine_of(target, wave_size=wave_size)
    with pytest.warns(ck.FallbackWarning, match=reason):
        result = ck.dequantize_per_tensor_fp8(CODES, SCALE, torch.float16)
    assert torch.equal(result, X / 2)
    assert not wheel.calls


def test_a_skipped_wheel_gives_its_reason(machine):
    discovery.skipped["kitchen-quant"] = "it is version 9"
    with pytest.warns(ck.FallbackWarning, match="skipped: it is version 9.*--force-reinstall"):
        ck.quantize_per_tensor_fp8(X, SCALE)


def test_a_kernels_error_is_not_retried_on_the_reference(machine, wheel):
    wheel.fault = lambda _: 1 / 0
    with pytest.raises(ZeroDivisionError):
        ck.quantize_per_tensor_fp8(X, SCALE)


def test_bad_input_raises_the_same_on_every_backend(machine, wheel):
    messages = set()
    for backend in ["hip", "eager"]:
        with ck.use_backend(backend), pytest.raises(ck.ArgumentError) as caught:
            ck.quantize_per_tensor_fp8(X, torch.ones(2))
        messages.add(str(caught.value))
    assert len(messages) == 1


def test_operands_on_two_devices_are_refused():
    with pytest.raises(ck.ArgumentError, match="b is on meta; it must be on cpu"):
        ck.mm_int8(torch.ones(2, 2, dtype=torch.int8), torch.ones(2, 2, dtype=torch.int8, device="meta"))


def test_a_backward_pass_raises():
    x = torch.randn(2, 8, requires_grad=True)
    result = ck.adaln(x, torch.ones(8), torch.ones(8))
    with pytest.raises(RuntimeError, match="adaln has no backward pass"):
        result.sum().backward()
