"""What the hooks need to know of ComfyUI's layers, whose weights may be offloaded, narrower or patched."""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

import kitchen_core as ck
from kitchen_core._sdk import public_functions, worth_calling
from kitchen_models._linear import is_watched
from kitchen_models._steps.convolve import HALVES
from kitchen_models.comfyui._hooking import MisfitError, Site, find
from kitchen_models.comfyui._offer import devices_with_kernel

_TWIN_ERROR = 1e-4
_STOCK = "_kitchen_stock"


class _State:
    """Layers keep their hooks for life, so they ask here whether Kitchen is still installed."""

    site: Site | None = None
    # By public function.
    devices: dict[str, tuple[torch.device, ...]]
    ops: dict[str, str]
    # Any tensor is taken, while a twin runs on the references.
    is_checking = False


def attach(site: Site) -> None:
    _State.site, _State.devices = site, {op: devices_with_kernel(op) for op in site.served}
    _State.ops = {name: function.op.name for name, function in public_functions.items() if function.op}
    site.undo.callback(setattr, _State, "site", None)


def has_kernel(op: str, device: torch.device) -> bool:
    site = _State.site
    if site is None or device not in _State.devices.get(op, ()) or not site.is_enabled():
        return False
    return torch.compiler.is_compiling() or worth_calling(_State.ops[op], device)


def obstacle(op: str, x: Tensor, dtypes: tuple[torch.dtype, ...] = HALVES) -> str | None:
    """Why a layer with this input is not for that op's kernel."""
    if _State.is_checking:
        return None
    if torch.is_grad_enabled() and x.requires_grad:
        return "it needs gradients"
    if not has_kernel(op, x.device):
        return f"no kernel on {x.device}"
    return None if x.dtype in dtypes else f"it runs in {x.dtype}"


def is_bare(layer: nn.Module) -> bool:
    """Whether it is one of ComfyUI's own classes, and calling it would run nothing else."""
    return type(layer).__module__ == "comfy.ops" and not is_overridden(layer)


def is_overridden(layer: nn.Module) -> bool:
    # A bypass LoRA that was removed leaves the class's own method behind.
    own = (vars(layer)[name] for name in ("forward", "_conv_forward") if name in vars(layer))
    return any(getattr(method, "__func__", None) is not type(layer).forward for method in own) or is_watched(
        layer
    )


@cache
def _variant(kind: type, function: Callable[..., Any], settings: tuple[Hashable, ...]) -> type:
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return function(module, *settings, *args, **kwargs)

    return type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__, _STOCK: kind})


def give_forward(module: nn.Module, function: Callable[..., Any], *settings: Hashable) -> None:
    """Through a subclass: an attribute would be a cycle, and keep a dropped VAE's weights on the GPU."""
    kind: Any = getattr(module, _STOCK, type(module))
    module.__class__ = _variant(kind, function, settings)


def stock_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(module, _STOCK).forward(module, *args, **kwargs)


def is_trained(layer: nn.Module) -> bool:
    """ComfyUI trains a LoRA through a layer's weight functions."""
    return torch.is_grad_enabled() and (
        any(tensor.requires_grad for tensor in layer.parameters())
        or any(
            getattr(part, name, None)
            for part in layer.modules()
            for name in ("weight_function", "bias_function")
        )
    )


@contextmanager
def weights(layer: Any, x: Tensor, dtype: torch.dtype | None = None) -> Iterator[tuple[Any, Any]]:
    """Its weight and bias beside x, with their patches. The weight is in `dtype`, or else in x's."""
    ops = sys.modules["comfy.ops"]
    ops.run_every_op()
    cast = ops.cast_bias_weight(
        layer, dtype=dtype or x.dtype, device=x.device, bias_dtype=x.dtype, offloadable=True
    )
    try:
        yield cast[:2]
    finally:
        ops.uncast_bias_weight(layer, *cast)


def require_casts() -> None:
    for name in ("run_every_op", "cast_bias_weight", "uncast_bias_weight"):
        find(f"comfy.ops:{name}")


def check_twin(
    make: Callable[[], nn.Module], run: Callable[[Any], Tensor], change: Callable[[Any], Any]
) -> None:
    """A tiny model of ComfyUI's must give the same result with Kitchen's wiring, and `change`, as without."""
    with ExitStack() as stack:
        for context in (
            torch.random.fork_rng([]),
            torch.no_grad(),
            torch.device("cpu"),
            ck.use_backend("eager"),
        ):
            stack.enter_context(context)
        model = make().float().eval()
        torch.default_generator.manual_seed(0)
        for tensor in model.parameters():
            is_filter = tensor.ndim > 1 and tensor[0].numel() > 1
            tensor.normal_(0, tensor[0].numel() ** -0.5) if is_filter else tensor.normal_(1, 0.3)
        state = torch.get_rng_state()
        expected = run(model)
        change(model)
        torch.set_rng_state(state)
        _State.is_checking = True
        stack.callback(setattr, _State, "is_checking", False)
        found = run(model)
    if found.shape != expected.shape or not (found - expected).norm() <= _TWIN_ERROR * expected.norm():
        raise MisfitError(f"a tiny {type(model).__name__} gives another result with it")
