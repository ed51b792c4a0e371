"""A benchmark case, and what is found out about it."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

KITCHEN, PEER, PORTABLE = "kitchen", "peer", "portable"


@dataclass(frozen=True)
class Case:
    # "wheel/op". Geometric means are taken over a group.
    group: str
    label: str
    # Makes a fresh tuple of inputs. The GPU is the default device, and ops run on their references.
    inputs: Callable[[], tuple[Any, ...]]
    # call(library, *inputs), where `library` is kitchen_core or the peer, comfy_kitchen.
    call: Callable[..., Any]
    # More contenders by name, each called with the inputs: PyTorch's ways of doing the same.
    others: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    # Stands in for `call` where the peer spells it differently. False if the peer has no such op.
    peer: Callable[..., Any] | bool = True
    # The least traffic, or the arithmetic (2mnk), to set against the card's copy or matmul rate.
    bytes_moved: int = 0
    operations: int = 0
    # Time the host's share of a call instead of the GPU's.
    host: bool = False
    show_memory: bool = False

    @property
    def name(self) -> str:
        return f"{self.group}/{self.label}"


@dataclass
class Timing:
    """One contender in one case."""

    rounds_ms: list[float]
    # Above what the inputs take.
    peak_bytes: int
    # ||first output - Kitchen's|| / ||Kitchen's|| over a sample, where the two have one shape.
    difference: float | None = None
    # The GPU had to wait for the host, so the times hold some of the host's.
    waited: bool = False

    @property
    def ms(self) -> float:
        return statistics.median(self.rounds_ms)


@dataclass
class Result:
    case: Case
    timings: dict[str, Timing] = field(default_factory=dict)
    # The reason, by contender.
    skipped: dict[str, str] = field(default_factory=dict)
    # Each of Kitchen's ops that ran, and its backend.
    backends: dict[str, str] = field(default_factory=dict)
    # One of Kitchen's ops raised.
    failed: bool = False

    def speedups(self) -> dict[str, float]:
        """Each other contender's time over Kitchen's."""
        ours = self.timings.get(KITCHEN)
        return {
            name: timing.ms / ours.ms for name, timing in self.timings.items() if ours and name != KITCHEN
        }


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Random data: a GPU runs faster on zeros."""
    return torch.randn(shape, dtype=dtype)
