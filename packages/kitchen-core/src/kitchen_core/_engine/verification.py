"""Checks kernels against their references, on the ops' samples."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kitchen_core._base.torch_private import tree_map_only
from kitchen_core._engine.declaration import Declaration, Sample
from kitchen_core._machine import platform
from kitchen_core._machine.plugin import Gpu, Kernel, describe_variant


class Finding(NamedTuple):
    op: str
    sample: str
    # The largest ||kernel - reference|| / ||reference|| over the outputs.
    error: float
    tolerance: float
    # What the kernel raised instead of running.
    raised: str | None = None

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        outcome = f"raised {self.raised}" if self.raised else f"is off by {self.error:.2g}"
        return f"{self.op} ({self.sample}) {outcome}" + (
            "" if self.raised else f"; {self.tolerance:g} is allowed"
        )


def check(op: Declaration, kernel: Kernel, gpu: Gpu) -> list[Finding]:
    """One finding for each sample that the kernel takes, and each variant. The reference runs on the CPU."""
    findings = []
    device = platform.current.torch_device(gpu.device)
    for sample in op.samples(torch.Generator().manual_seed(0)):
        args = _copies(sample.args, device)
        if not (kernel.declines and kernel.declines(gpu, *args)):
            findings.append(_compare(op, kernel.run, gpu, sample, args))
            for variant in kernel.variants(gpu) if kernel.variants else ():
                forced = sample._replace(label=f"{sample.label}, {describe_variant(variant)}")
                run = partial(kernel.run, **variant)
                findings.append(_compare(op, run, gpu, forced, _copies(sample.args, device)))
    return findings


def _compare(
    op: Declaration, run: Callable[..., None], gpu: Gpu, sample: Sample, args: Sequence[Any]
) -> Finding:
    cpu_args = _copies(sample.args, torch.device("cpu"))
    expected = _poisoned_outputs(op, cpu_args)
    op.run_reference(expected, cpu_args)
    outputs = _poisoned_outputs(op, args)
    try:
        run(gpu, outputs, *args)
        results = [result.cpu() for result in op.results(outputs, args)]
    except torch.OutOfMemoryError:  # That says nothing about the kernel.
        raise
    except Exception as error:  # A damaged code object can fail in the reading, the loading or the launch.
        return Finding(op.name, sample.label, math.inf, sample.tolerance, summary(error))
    worst = max(map(_distance, results, op.results(expected, cpu_args)))
    return Finding(op.name, sample.label, worst, sample.tolerance)


def summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _copies(args: Sequence[Any], device: torch.device) -> list[Any]:
    """Strides and offsets are kept: a sample may reach a kernel only by being a view."""

    def copy(tensor: Tensor) -> Tensor:
        raw = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).to(device, copy=True)
        view = torch.empty(0, dtype=tensor.dtype, device=device)
        return view.set_(raw.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())

    return tree_map_only(Tensor, copy, list(args))


def _poisoned_outputs(op: Declaration, args: Sequence[Any]) -> Any:
    """Recycled memory could hold the right answer from the reference or from an earlier check."""
    outputs = op.outputs(*args)
    for output in outputs if type(outputs) is tuple else (outputs,):
        if output is not None:
            torch.empty(0, dtype=torch.uint8, device=output.device).set_(output.untyped_storage()).fill_(0xFF)
    return outputs


def _distance(actual: Tensor, expected: Tensor) -> float:
    actual, expected = actual.double(), expected.double()
    agree = (actual == expected) | (actual.isnan() & expected.isnan())
    error = (actual - expected).masked_fill(agree, 0).norm().item()
    size = expected.nan_to_num(0, 0, 0).norm().item()
    return math.inf if math.isnan(error) else error / max(size, 1e-300)
