"""Counts a prompt's multiply-adds, for one line in the log on what ran where."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch

from kitchen_models.comfyui._hooking import Site

LINEARS, ATTENTION, CONVOLUTIONS = "linears", "attention", "convolutions"
_LOG = logging.getLogger("kitchen")

# By kind, and by the reason why Kitchen did not do them. None is for those that it did.
work: dict[str, Counter[str | None]] = defaultdict(Counter)


class Peer:
    """What came of the calls that were offered through comfy-kitchen."""

    products = 0
    last_refusal: str | None = None


def count(kind: str, multiply_adds: int, reason: str | None = None) -> None:
    if not torch.compiler.is_compiling():
        work[kind][reason] += multiply_adds


def summary() -> str | None:
    parts = []
    for kind in (LINEARS, ATTENTION, CONVOLUTIONS):
        if total := work[kind].total():
            rest = [reason for reason, _ in work[kind].most_common() if reason]
            # Rounded down, so that 100% means all.
            share = math.floor(100 * work[kind][None] / total)
            parts.append(f"{share}% of {kind}" + (f" (the rest: {rest[0]})" if rest else ""))
    return f"Kitchen ran {'; '.join(parts)}" if parts else None


def hook(site: Site) -> None:
    @site.wrapping("execution:PromptExecutor.execute", "self", "prompt")
    def execute(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        work.clear()
        try:
            return stock(*args, **kwargs)
        finally:
            if line := summary():
                _LOG.info(line)
