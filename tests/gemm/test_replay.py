"""A repeated call skips its checks and planning, and must be the same call all the same.

These tests call the op directly: `Backend.run` records, and a recorded call is never replayed.
"""

import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kitchen_core as ck
from cases.gemm import codes
from kitchen_core._engine import dispatch, replay
from kitchen_core._machine import platform
from measures import VIEWS, same_bits


def layer(backend, k=256):
    return backend.place(
        {
            "x": torch.randn(2, 3, k).bfloat16(),
            "weight": codes(16, k),
            "weight_scale": torch.rand(16, 1),
            "bias": torch.randn(16),
            "residual": torch.randn(2, 3, 16).bfloat16(),
            "residual_scale": torch.randn(16),
        }
    )


def learn(arguments):
    """The first call may be spent on the first-use check."""
    for _ in range(2):
        ck.int8_linear(**arguments)


def assert_right(backend, arguments):
    assert same_bits(ck.int8_linear(**arguments).cpu(), backend.run(ck.int8_linear, **arguments))


def test_a_replay_reads_the_new_tensors(kernel_backend, monkeypatch):
    learn(layer(kernel_backend))
    fresh = layer(kernel_backend)
    expected = kernel_backend.run(ck.int8_linear, **fresh)
    monkeypatch.delattr(dispatch, "choose")
    first, second = ck.int8_linear(**fresh), ck.int8_linear(**fresh)
    assert same_bits(first.cpu(), expected)
    assert first.data_ptr() != second.data_ptr()


@pytest.mark.parametrize("view", VIEWS)
def test_other_strides_or_alignment_are_another_call(view, kernel_backend):
    learn(layer(kernel_backend))
    for name in layer(kernel_backend):
        for _ in range(2):
            arguments = layer(kernel_backend)
            assert_right(kernel_backend, arguments | {name: VIEWS[view](arguments[name])})


def test_a_call_that_copies_is_not_replayed(kernel_backend):
    learn(layer(kernel_backend, k=250))
    assert not any(replay._scripts.values())
    assert_right(kernel_backend, layer(kernel_backend, k=250))


def test_scales_that_no_kernel_wrote_are_not_left_to_a_replay(kernel_backend):
    learn(layer(kernel_backend, k=0))
    assert not any(replay._scripts.values())
    assert_right(kernel_backend, layer(kernel_backend, k=0))


def test_one_tensor_in_two_places_teaches_nothing(kernel_backend):
    arguments = layer(kernel_backend)
    learn(arguments | {"residual_scale": arguments["bias"]})
    assert_right(kernel_backend, arguments)


def test_selection_and_autograd_still_apply(kernel_backend):
    arguments = layer(kernel_backend)
    learn(arguments)
    assert ck.int8_linear(**arguments | {"x": arguments["x"].clone().requires_grad_()}).requires_grad
    ck.set_backend_priority([])
    with pytest.raises(ck.NoCapableBackendError):
        ck.int8_linear(**arguments)


@pytest.mark.parametrize("name", ["x", "bias", "residual_scale"])
def test_another_dtype_of_the_same_size_is_another_call(name, kernel_backend):
    arguments = layer(kernel_backend)
    learn(arguments | {name: arguments[name].bfloat16()})
    assert_right(kernel_backend, arguments | {name: arguments[name].half()})


def _disabled():
    for name in ("hip", "cuda"):
        ck.disable_backend(name)
    return nullcontext()


@pytest.mark.parametrize(
    "select",
    [lambda: ck.use_backend("eager"), lambda: nullcontext(ck.set_backend_priority(["eager"])), _disabled],
    ids=["override", "priority", "disabled"],
)
def test_another_selection_is_another_call(select, kernel_backend, monkeypatch):
    arguments = layer(kernel_backend)
    learn(arguments)
    monkeypatch.setattr(platform.current, "launch", None)
    with pytest.raises(TypeError, match="not callable"):
        ck.int8_linear(**arguments)
    with select():
        assert ck.int8_linear(**arguments).isfinite().all()


def test_torchs_modes_see_a_call_that_was_learnt_without_them(kernel_backend):
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    arguments, seen = layer(kernel_backend), []
    learn(arguments)
    with Watcher():
        ck.int8_linear(**arguments)
    assert torch.ops.kitchen.int8_gemm.default in seen


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.device("meta"), lambda: torch.autocast("cpu")]
)
def test_a_call_learnt_under_a_mode_is_right_outside_it_and_the_reverse(mode, kernel_backend):
    arguments = layer(kernel_backend)
    with mode():
        learn(arguments)
        inside = ck.int8_linear(**arguments)
    assert same_bits(inside.cpu(), kernel_backend.run(ck.int8_linear, **arguments))
    assert_right(kernel_backend, arguments)
    assert not ck.int8_linear(**arguments).is_inference()


def test_an_equal_value_of_another_type_is_checked(kernel_backend):
    arguments = layer(kernel_backend) | {"convrot": True}
    learn(arguments)
    with pytest.raises(ck.ArgumentError, match=r"convrot_groupsize is 256\.0"):
        ck.int8_linear(**arguments, convrot_groupsize=256.0)


def test_no_tensor_is_kept(kernel_backend):
    arguments = layer(kernel_backend)
    learn(arguments)
    assert any(replay._scripts.values())
    references = [weakref.ref(tensor) for tensor in arguments.values()]
    del arguments
    gc.collect()
    assert not any(reference() is not None for reference in references)
