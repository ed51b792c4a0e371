"""Quantizes a model's linear layers in place."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from kitchen_core._sdk import FLOATS, Problem, checks, torch_always_wins
from kitchen_models._checkpoint.policy import left_alone, matches, patterns
from kitchen_models._formats import TARGETS, Format, QuantizedWeight, describe, moved
from kitchen_models._formats.values import QUANTIZABLE, fault
from kitchen_models._linear import QuantizedLinear, set_weight
from kitchen_models._projections import adapt_fusing
from kitchen_models._readers import Readers
from kitchen_models._report import Report, size_bytes

Patterns = str | Iterable[str]
# New weights that may wait in the host's memory while the old ones are still there. All of them would not
# fit beside a large model, so the rest are made as the old ones go.
WAITING_BYTES = 1 << 28
# Below this, quantizing the input takes longer than the INT8 product saves.
_SMALL_WEIGHTS = 512 * 512


def quantize(
    model: nn.Module, to: str = "int8-convrot", *, include: Patterns = (), exclude: Patterns = ()
) -> Report:
    """Turn the model's `nn.Linear` layers into `QuantizedLinear`, in place and on their own device.

    `to` is a format, as for `kitchen convert`. Embedders, modulation and output layers stay as they are, by
    its rule. `include` and `exclude` override it, with shell-style patterns of names.
    A refusal leaves the model as it was.
    """
    check_model("quantize", model)
    checks.one_of("quantize", "to", to, TARGETS)
    before = size_bytes([model])
    plan = prepare("quantize", {"": model}, to, include, exclude)
    return Report(plan.commit(), plan.kept, before, size_bytes([model]))


@dataclass
class Plan:
    """Layers that have passed every check, and are not yet changed."""

    models: list[nn.Module]
    format: Format
    layers: dict[str, nn.Linear] = field(default_factory=dict)
    # The reason, for each of the other linear layers.
    kept: dict[str, str] = field(default_factory=dict)
    ready: dict[str, QuantizedWeight] = field(default_factory=dict)

    @torch.no_grad()
    def commit(self) -> dict[str, str]:
        """Says what each layer now runs. Each old weight is freed as its successor arrives."""
        changed = {}
        try:
            for name, layer in self.layers.items():
                weight = self.ready.pop(name, None) or self.format.quantize(layer.weight)
                set_weight(layer, moved(weight, layer.weight.device), layer.weight.dtype)
                changed[name] = describe(weight)
        finally:
            for model in self.models:
                adapt_fusing(model)
        return changed


def choose_layers(
    op: str,
    models: Mapping[str, nn.Module],
    to: str,
    include: Patterns,
    exclude: Patterns,
    only_gains: bool = False,
) -> Plan:
    """`models` are by the prefix of their layers' names. `only_gains` leaves out any that would lose time."""
    include, exclude = patterns(op, "include", include), patterns(op, "exclude", exclude)
    plan = Plan(list(models.values()), TARGETS[to])
    # Components may share weights, or whole layers.
    together = nn.ModuleList(plan.models)
    owners, readers, seen = count_owners(together), Readers(together), set()
    for prefix, model in models.items():
        check_blocks_not_offloaded(op, prefix, model)
        layers = {name: m for name, m in model.named_modules(prefix=prefix) if isinstance(m, nn.Linear)}
        reasons = left_alone(layers, include, exclude, f"{prefix}.")
        if only_gains:
            chosen = {name: layer for name, layer in layers.items() if name not in reasons}
            slower = _slower(chosen, plan.format).items()
            reasons |= {name: why for name, why in slower if not any(matches(name, p) for p in include)}
        for name, layer in layers.items():
            reason = _obstacle(layer, owners, plan.format) or reasons.get(name)
            if reason := reason or readers.obstacle(layer, plan.format):
                plan.kept[name] = reason
            elif layer.weight.is_meta:
                checks.refuse(op, name or "the model", "on the meta device", "loaded first")
            elif layer not in seen:
                seen.add(layer)
                plan.layers[name] = layer
    for argument, listed in (("include", include), ("exclude", exclude)):
        for pattern in listed:
            if not any(matches(name, pattern) for name in (*plan.layers, *plan.kept)):
                checks.refuse(op, argument, repr(pattern), "a pattern that matches a linear layer's name")
    return plan


def prepare(
    op: str,
    models: Mapping[str, nn.Module],
    to: str,
    include: Patterns,
    exclude: Patterns,
    only_gains: bool = False,
) -> Plan:
    """Raises every refusal, and changes nothing."""
    plan = choose_layers(op, models, to, include, exclude, only_gains)
    for name, layer in plan.layers.items():
        for part, tensor in layer.named_parameters(name, recurse=False):
            if found := fault(tensor, QUANTIZABLE):
                allowed = f"finite and below {QUANTIZABLE:g}, or its layer excluded"
                checks.refuse(op, part, f"a tensor that holds {found}", allowed)
    _rehearse(plan)
    return plan


def _slower(layers: Mapping[str, nn.Linear], format: Format) -> dict[str, str]:
    """A model with none but small layers is a toy, and is quantized all the same."""
    small = {
        name for name, layer in layers.items() if layer.in_features * layer.out_features < _SMALL_WEIGHTS
    }
    reasons = dict.fromkeys(small if len(small) < len(layers) else (), "too small to gain")
    for name, layer in layers.items():
        if torch_always_wins(
            Problem(format.product, (layer.in_features, layer.out_features), ()).layer, layer.weight
        ):
            reasons[name] = "the tuning table has PyTorch faster"
    return reasons


@torch.no_grad()
def _rehearse(plan: Plan) -> None:
    """Quantizes a layer of each kind, so that a missing kernel or a lack of memory shows at once."""
    room, kinds = WAITING_BYTES, set()
    for name, layer in plan.layers.items():
        old = layer.weight
        kind = (old.shape, old.stride(), old.dtype, old.device)
        if old.numel() <= room:
            plan.ready[name] = moved(plan.format.quantize(old), torch.device("cpu"))
            room -= old.numel()
        elif kind not in kinds:
            plan.format.quantize(old)
        kinds.add(kind)


def check_model(op: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        checks.refuse(op, "model", f"of type {type(model).__name__}", "a torch.nn.Module")


def check_not_offloaded(op: str, name: str, module: nn.Module) -> None:
    """Offloading hooks hold on to a layer's old weights and its old `forward`."""
    if hasattr(module, "_hf_hook") or getattr(getattr(module, "_diffusers_hook", None), "hooks", None):
        allowed = f"without them: call {op} before you enable offloading, caching or parallelism"
        checks.refuse(op, name or "the model", "under hooks of accelerate or diffusers", allowed)


def check_blocks_not_offloaded(op: str, prefix: str, model: nn.Module) -> None:
    """A hook on the model itself is harmless: it moves whatever the model holds."""
    for name, module in model.named_modules(prefix=prefix):
        if module is not model or isinstance(module, nn.Linear):
            check_not_offloaded(op, name, module)


def count_owners(model: nn.Module) -> Counter[nn.Parameter]:
    return Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))


def structural_obstacle(layer: nn.Module, owners: Counter[nn.Parameter]) -> str | None:
    """Why a module cannot be a QuantizedLinear."""
    if not isinstance(layer, nn.Linear) or type(layer) not in (nn.Linear, QuantizedLinear):
        return f"its class is {type(layer).__name__}"
    if not isinstance(layer.weight, nn.Parameter) or type(layer.weight) is not nn.Parameter:
        return "its weight is not a plain parameter"
    if owners[layer.weight] > 1:
        return "its weight is shared"
    if type(layer) is nn.Linear and any(hasattr(layer, name) for name in ("weight_scale", "input_scale")):
        return "it has a scale of its own"
    return None if layer.weight.numel() else "it is empty"


def _obstacle(layer: nn.Linear, owners: Counter[nn.Parameter], format: Format) -> str | None:
    if isinstance(layer, QuantizedLinear):
        return "already quantized"
    if obstacle := structural_obstacle(layer, owners):
        return obstacle
    if layer.weight.dtype not in FLOATS:
        return f"its weight is {layer.weight.dtype}"
    return format.obstacle(tuple(layer.weight.shape))
