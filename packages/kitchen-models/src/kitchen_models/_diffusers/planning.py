"""Plans the changes to a model's modules, with the fusions that hold for the diffusers that is installed."""

import importlib
from collections.abc import Iterable, Mapping

from torch import nn

from kitchen_core._sdk import checks
from kitchen_models._diffusers import convolution, routing, twins
from kitchen_models._diffusers.families import FAMILIES
from kitchen_models._diffusers.override import Change, Fusion, Options, has_foreign_forward
from kitchen_models._steps import convolve

_OP = "optimize"


def fusions_for(models: Iterable[nn.Module], kept: dict[str, str]) -> dict[type, Fusion]:
    """Those of each family that the models call for. One that fails its check gets a line in `kept`."""
    homes = {type(module).__module__ for model in models for module in model.modules()}
    fusions: dict[type, Fusion] = {}
    for name, ends in FAMILIES.items():
        if any(home.startswith("diffusers.") and home.endswith(ends) for home in homes):
            try:
                fusions |= _checked(name)
            except Exception as error:  # Another release may differ in any way.
                kept[f"({name} family)"] = (
                    f"not fused, as this diffusers differs: {type(error).__name__}: {error}"
                )
    return fusions


def _checked(name: str) -> Mapping[type, Fusion]:
    family = importlib.import_module(f"kitchen_models._diffusers.families.{name}")

    def fuse(model: nn.Module) -> None:
        for change in plan("", model, family.FUSIONS, Options(set(model.modules())), {}).values():
            change.make()

    with twins.apart():
        for twin in family.twins():
            if twins.differs(twin, fuse):
                raise ValueError(f"a fused {type(twin.model).__name__} gives another result")
    return family.FUSIONS


def plan(
    prefix: str, model: nn.Module, fusions: Mapping[type, Fusion], options: Options, kept: dict[str, str]
) -> dict[str, Change]:
    """By module name. Parents come first, so a module's change is known when it is reached."""
    fused: dict[nn.Module, Change] = {}
    changes = {}
    for name, module in model.named_modules(prefix=prefix):
        try:
            for planned in fusions[type(module)](module, options) if type(module) in fusions else ():
                fused.setdefault(planned.module, planned)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            came = f"a {type(module).__name__} with other parts than diffusers gave it ({error})"
            checks.refuse(_OP, name or "the model", came, "altered only after optimize")
        change = fused.get(module)
        if change and change.reason:
            kept[name] = change.reason
        if options.convolutions and isinstance(module, convolution.KINDS):
            change = change or next(convolution.plan(module, contiguous=True), None)
            if reason := convolve.obstacle(module) or convolution.delay(module, change):
                kept[name] = reason
        if routing.attends(module):
            change = routing.routed(module, change, options.router)
        if (change or module is not model) and has_foreign_forward(module):
            checks.refuse(
                _OP, name or "the model", "patched by other code", "running its class's own forward"
            )
        if change:
            changes[name] = change
    if options.int8 and all(change.note != convolution.INT8_NOTE for change in changes.values()):
        kept.setdefault(prefix, "not in INT8, which is for the residual blocks of image models")
    return changes
