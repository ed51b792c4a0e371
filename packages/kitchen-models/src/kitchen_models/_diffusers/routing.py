"""Finds a model's attention modules and sends their calls to a router, which it tells of each step."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kitchen_core._sdk import checks, torch_private, warn_once
from kitchen_models._attention import Router, Routing
from kitchen_models._attention_settings import Attention, Choice
from kitchen_models._diffusers.override import Change

_CALLS = {"scaled_dot_product_attention", "dispatch_attention_fn", "ALL_ATTENTION_FUNCTIONS"}
# diffusers calls this on each model of a pipeline when a generation ends.
_AT_END = "_reset_stateful_cache"
# And this on the pipeline before the first step, which also covers a generation that was interrupted.
_AT_START = "progress_bar"
# Most models use the first name. The others are HiDream's, Stable Cascade's and Z-Image's.
_TIMESTEPS = ("timestep", "timesteps", "timestep_ratio", "t")


def attends(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return hasattr(module, "processor") or not _CALLS.isdisjoint(code.co_names if code else ())


def routed(module: nn.Module, fused: Change | None, router: Router | None) -> Change:
    """The module's forward, fused or not, with its attention given to the router if there is one."""
    if router is None or (fused and fused.has_own_attention):
        return fused or Change(module, None)
    # Looked up now: diffusers hides its Attention class from the compiler, which then cannot find the method.
    inner = fused or Change(module, type(module).forward)
    settings = router.settings
    note = "exact attention"
    if settings.int8_from == "auto":
        note = "attention in INT8 where that is quicker"
    elif settings.int8_from is not None:
        note = f"attention in INT8 from {settings.int8_from} keys"
    if settings.tau is not None or module in router.schedule:
        note += f", sparse from {settings.sparse_from}"
    return Change(module, _attend, (router, inner.function, inner.settings), note)


def _attend(
    module: nn.Module,
    router: Router,
    forward: Callable[..., Any],
    settings: tuple[Any, ...],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    mode = Routing(router, module)
    if torch_private.under_function_mode():
        # Perturbed-attention guidance is a mode that answers for the attention, so it must be asked first.
        return torch_private.call_beneath_modes(mode, lambda: forward(module, *settings, *args, **kwargs))
    with mode:
        out = forward(module, *settings, *args, **kwargs)
    if not torch.compiler.is_compiling() and not mode.reached:
        name = type(getattr(module, "processor", module)).__name__
        warn_once(
            f"{name} does not use Kitchen's attention, since it never reached PyTorch's own "
            "scaled_dot_product_attention: a processor, an attention backend or a patch has taken its place"
        )
    return out


class Timestep(NamedTuple):
    """Which of a model's arguments it is."""

    name: str
    position: int

    def read(self, args: Any, kwargs: Any) -> float:
        time = args[self.position] if self.position < len(args) else kwargs.get(self.name)
        # Conditioning tokens may have a fixed time of their own, at either end of the range.
        return float(sum(time.float().aminmax()) / 2 if isinstance(time, Tensor) else time or 0)


def timestep_of(model: nn.Module) -> Timestep | None:
    names = list(inspect.signature(type(model).forward).parameters)[1:]
    return next((Timestep(name, names.index(name)) for name in _TIMESTEPS if name in names), None)


def count_steps(target: Any, denoisers: Iterable[nn.Module], router: Router | None) -> None:
    """In place of any count that an earlier call set up."""
    counts = router is not None and (router.settings.dense_steps > 0 or router.settings.phases > 1)
    for owner, method in _boundaries(target, denoisers):
        if getattr(vars(owner).get(method), "func", None) is _restart:
            del vars(owner)[method]
        if counts and router:
            vars(owner)[method] = partial(_restart, owner, method, router)
    for model in denoisers:
        for key, hook in list(model._forward_pre_hooks.items()):
            if isinstance(hook, _StepCounter):
                del model._forward_pre_hooks[key], model._forward_pre_hooks_with_kwargs[key]
        if router and counts and (timestep := timestep_of(model)):
            model.register_forward_pre_hook(_StepCounter(router, timestep), with_kwargs=True)


def _boundaries(target: Any, denoisers: Iterable[nn.Module]) -> Iterator[tuple[Any, str]]:
    yield from ((model, _AT_END) for model in denoisers)
    if hasattr(type(target), _AT_START):
        yield target, _AT_START


def _restart(owner: Any, method: str, router: Router, /, *args: Any, **kwargs: Any) -> Any:
    router.restart()
    stock = getattr(type(owner), method, None)
    return stock and stock(owner, *args, **kwargs)


class _StepCounter:
    """A hook that reads each call's timestep. That waits for the GPU, once for each run of the model."""

    def __init__(self, router: Router, timestep: Timestep) -> None:
        self.router, self.timestep = router, timestep

    @torch_private.never_compiled
    def __call__(self, _model: nn.Module, args: Any, kwargs: Any) -> None:
        self.router.note_timestep(self.timestep.read(args, kwargs))


def schedule_for(
    op: str, settings: Attention, denoisers: Mapping[str, nn.Module]
) -> dict[Hashable, Sequence[Choice]]:
    """A calibration of a pipeline serves its one denoiser alone, and the other way round."""
    schedule: dict[Hashable, Sequence[Choice]] = {}
    modules = {
        name: m for prefix, model in denoisers.items() for name, m in model.named_modules(prefix=prefix)
    }
    own = dict(next(iter(denoisers.values())).named_modules()) if len(denoisers) == 1 else {}
    for name, choices in settings.layers.items():
        found = (modules.get(name), own.get(name), own.get(name.partition(".")[2]))
        module = next((module for module in found if module is not None and attends(module)), None)
        if module is None or module in schedule:
            checks.refuse(
                op, "attention", f"calibrated for a layer {name!r:.200}", "calibrated for this model"
            )
        schedule[module] = choices
    return schedule
