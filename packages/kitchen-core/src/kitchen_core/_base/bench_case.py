"""A case for `kitchen bench`. Any wheel may declare some."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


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
    # A whole model: made once, run with the default backends, and timed with its host's share.
    whole: bool = False
    show_memory: bool = False

    @property
    def name(self) -> str:
        return f"{self.group}/{self.label}"


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Random data: a GPU runs faster on zeros."""
    return torch.randn(shape, dtype=dtype)
