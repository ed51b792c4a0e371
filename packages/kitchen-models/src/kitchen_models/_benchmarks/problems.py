"""The products that a checkpoint's linear layers would run."""

from collections.abc import Iterator
from pathlib import Path

from kitchen_core._sdk import Problem
from kitchen_models._checkpoint.policy import left_alone
from kitchen_models._checkpoint.reader import Contents
from kitchen_models._formats import QuantizedWeight, format_of


def problems_in(path: Path, tokens: int) -> Iterator[Problem]:
    """A float layer counts as the INT8 one that `optimize` would make. Raises CheckpointError."""
    with Contents(path) as contents:
        contents.require_readable()
        keys = {key.removesuffix(".weight"): key for key in contents.entries if key.endswith(".weight")}
        layers = {name: contents.outline(key) for name, key in keys.items()}
    layers = {name: weight for name, weight in layers.items() if len(weight.shape) == 2}
    kept = left_alone(layers)
    for name, weight in layers.items():
        if name not in kept:
            op = format_of(weight).product if isinstance(weight, QuantizedWeight) else "int8_gemm"
            yield Problem(op, tuple(weight.shape[::-1]), (tokens,))
