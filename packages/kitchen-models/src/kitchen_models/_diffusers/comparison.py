"""What quantizing would cost each layer, on the user's own inputs."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kitchen_core._sdk import checks
from kitchen_models._diffusers.components import components_of
from kitchen_models._errors import printable
from kitchen_models._formats import TARGETS, Format
from kitchen_models._linear import QuantizedLinear
from kitchen_models._quantize import Patterns, choose_layers

_OP = "compare"
# Of each call, evenly spread.
_MOST_ROWS = 1024
_PRINTED = 10


@dataclass(frozen=True)
class Comparison:
    """`errors` is ||quantized - float|| / ||float|| of each layer's result, the largest first. Print it."""

    errors: dict[str, float]
    limit: float

    @property
    def exclude(self) -> list[str]:
        """The layers above the limit, for `optimize` or `quantize`."""
        return [name for name, error in self.errors.items() if not error <= self.limit]

    def __str__(self) -> str:
        rows = list(self.errors.items())[: max(_PRINTED, len(self.exclude))]
        lines = [f"{error:8.2%}  {printable(name)}" for name, error in rows]
        return "\n".join(
            [*lines, f"{len(self.exclude)} of {len(self.errors)} layers are above {self.limit:.1%}"]
        )


def compare(
    target: Any,
    run: Callable[[], Any],
    *,
    linears: str = "int8-convrot",
    limit: float = 0.05,
    include: Patterns = (),
    exclude: Patterns = (),
) -> Comparison:
    """Call `run`, and measure each linear of the float denoisers beside its quantized form. Nothing changes.

    Every layer sees the float model's activations, so its error is its own.
    """
    checks.one_of(_OP, "linears", linears, TARGETS)
    checks.finite(_OP, "limit", limit, at_least=0)
    if not callable(run):
        checks.refuse(_OP, "run", f"of type {type(run).__name__}", "a function that runs the model")
    parts = components_of(_OP, target)
    layers = choose_layers(_OP, parts.denoisers | parts.controlnets, linears, include, exclude).layers
    if not layers:
        checks.refuse(_OP, "target", "without a linear layer to quantize", "a model that is still in floats")
    sums: dict[str, Tensor] = {}
    with ExitStack() as hooks, torch.no_grad():
        for name, layer in layers.items():
            hook = partial(_measure, sums, name, TARGETS[linears])
            hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
        run()
    if not sums:
        checks.refuse(_OP, "run", "a function that reached no layer", "one that runs the model")
    errors = {name: float((own[0] / own[1]).sqrt()) if own[0] else 0.0 for name, own in sums.items()}
    order = sorted(errors, key=lambda name: -math.inf if math.isnan(errors[name]) else -errors[name])
    return Comparison({name: errors[name] for name in order}, limit)


def _measure(
    sums: dict[str, Tensor], name: str, format: Format, layer: nn.Linear, args: Any, kwargs: Any, out: Tensor
) -> None:
    """The codes are made anew each time: kept, they would add half to the model's memory."""
    x = (args[0] if args else kwargs["input"]).reshape(-1, layer.in_features)
    step = max(1, math.ceil(len(x) / _MOST_ROWS))
    expected = out.reshape(-1, layer.out_features)[::step].float()
    found = QuantizedLinear(format.quantize(layer.weight), layer.bias, torch.float32)(x[::step])
    own = torch.stack(((found - expected).square().sum(), expected.square().sum())).double()
    sums[name] = sums[name] + own if name in sums else own
