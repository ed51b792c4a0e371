"""What is known of an op without calling it: its schema, argument checks, outputs, reference and samples."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kitchen_core._base import torch_private
from kitchen_core._base.problem import Described, Problem

LIBRARY = torch.library.Library("kitchen", "DEF")

declared: dict[str, "Declaration"] = {}


class Sample(NamedTuple):
    """A tiny call, on CPU tensors, for checking a kernel against the reference on the user's card."""

    label: str
    args: tuple[Any, ...]
    # The largest ||kernel - reference|| / ||reference|| over each output, and each argument written to.
    tolerance: float


@dataclass(eq=False)
class Declaration:
    """Defines `torch.ops.kitchen.<name>`. All arguments are positional, and the first is a tensor."""

    schema: str
    # The wheel that holds its kernel.
    wheel: str
    # check(name, *args) raises ArgumentError. `name` is that of the function which the user called.
    check: Callable[..., None]
    # outputs(*args) allocates the result: a tensor, a tuple of them, or None if the op works in place.
    outputs: Callable[..., Any]
    # reference(outputs, *args) fills them, with plain PyTorch, on any device and in bounded memory.
    reference: Callable[..., None]
    # samples(generator) draws from that generator alone, and does not depend on torch's default dtype.
    samples: Callable[[torch.Generator], Iterable[Sample]]
    # problem(*args) describes the call to the tuner.
    problem: Callable[..., Described] | None = None

    def __post_init__(self) -> None:
        self.name = self.schema.partition("(")[0]
        LIBRARY.define(self.schema)
        self.overload = getattr(torch.ops.kitchen, self.name).default
        parameters = torch_private.schema_parameters(self.overload)
        # The positions of the arguments that are tensors, and of those that it writes to.
        self.tensors = [i for i, parameter in enumerate(parameters) if "Tensor" in str(parameter.type)]
        self.written = [i for i in self.tensors if (alias := parameters[i].alias_info) and alias.is_write]
        declared[self.name] = self

    def problem_of(self, args: Sequence[Any]) -> Problem | None:
        described = self.problem and self.problem(*args)
        return described and Problem(self.name, *described)

    def run_reference(self, outputs: Any, args: Sequence[Any]) -> None:
        # Autocast would round the reference's fp32 arithmetic to 16 bits.
        with torch.no_grad(), torch_private.without_autocast():
            self.reference(outputs, *args)

    def results(self, outputs: Any, args: Sequence[Any]) -> list[Tensor]:
        """Every tensor that a call writes."""
        returned = outputs if type(outputs) is tuple else (outputs,)
        return [t for t in (*returned, *(args[index] for index in self.written)) if t is not None]
