"""The places where an op can run, behind one interface that asserts which of them did run it."""

import os
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

import kitchen_core
from kitchen_core._engine.recorder import recording


@contextmanager
def poisoned_allocations():
    """Fill what torch.empty returns with NaN or the largest integer, so that an unwritten output shows."""
    # The public switch also imports and configures the compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


class Backend:
    """`name` is "eager", "gpu" (the first real one) or a simulated RDNA target."""

    def __init__(self, name, machine=None):
        self.name = name
        self.machine = machine
        self.device = torch.device("cuda" if name == "gpu" else "cpu")
        self.is_kernel = name != "eager"
        self.is_simulated = machine is not None

    def place(self, tree):
        """Move tensors to the device. Strides, offsets and shared storage are kept, so a view stays one."""
        if self.device.type == "cpu":
            return tree
        storages = {}

        def move(tensor):
            if tensor.is_cuda:
                return tensor
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in storages:
                storages[storage.data_ptr()] = storage.cuda()
            empty = torch.empty(0, dtype=tensor.dtype, device=self.device)
            return empty.set_(
                storages[storage.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride()
            )

        return tree_map_only(torch.Tensor, move, tree)

    @contextmanager
    def running(self):
        """Force this backend, and assert afterwards that it ran every op. Gives the list of calls."""
        expected = "eager" if not self.is_kernel else "hip" if self.machine or torch.version.hip else "cuda"
        launches = len(self.machine.launches) if self.machine else 0
        with (
            mock.patch.dict(os.environ, KITCHEN_STRICT="1"),
            kitchen_core.use_backend(expected),
            poisoned_allocations() if self.is_kernel else nullcontext(),
            recording() as calls,
        ):
            yield calls
        assert calls, "no op was called"
        assert {call.choice.backend for call in calls} == {expected}
        if self.machine and all(call.args[0].numel() for call in calls) and _writes_something(calls[-1]):
            assert len(self.machine.launches) > launches, "no kernel was launched"

    def run(self, function, *args, **kwargs):
        """Call `function` here, on CPU tensors, and return its results as CPU tensors."""
        args, kwargs = self.place((args, kwargs))
        with self.running():
            result = function(*args, **kwargs)
        return to_cpu(result)


def _writes_something(call):
    return any(result.numel() for result in call.op.results(call.op.outputs(*call.args), call.args))


def to_cpu(tree):
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, tree)
