"""The one call that speeds up a diffusers pipeline or model."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kitchen_core._sdk import checks, torch_private
from kitchen_models._attention import Attention, Router, Routing
from kitchen_models._diffusers import transformer
from kitchen_models._diffusers import vae as vae_modules
from kitchen_models._diffusers.override import has_foreign_forward, override, restore, stock_forward
from kitchen_models._quantize import (
    FORMATS,
    Patterns,
    check_blocks_not_offloaded,
    choose_layers,
    convert_layers,
)
from kitchen_models._report import Report, size_bytes

_OP = "optimize"
_DENSE = Attention()
# The fused blocks depend on the insides of diffusers' modules, and are tested against these releases.
TESTED_RELEASES = ("0.43",)


def optimize(
    target: Any,
    *,
    linears: str | None = "int8-convrot",
    attention: Attention | None = _DENSE,
    vae: bool = True,
    include: Patterns = (),
    exclude: Patterns = (),
) -> Report:
    """Put a diffusers pipeline, denoiser or VAE on Kitchen's kernels, in place.

    `linears`, `include` and `exclude` are as for `quantize`. None, or False for `vae`, leaves that part as it
    is. Call it before you enable offloading, and again whenever you want another `attention`.
    """
    import diffusers

    checks.one_of(_OP, "linears", linears, (*FORMATS, None))
    checks.one_of(_OP, "vae", vae, (True, False))
    if not linears and (include or exclude):
        checks.refuse(_OP, "include or exclude", "given", "left out when linears is None")
    if attention is not None and not isinstance(attention, Attention):
        checks.refuse(_OP, "attention", repr(attention), "a kitchen_models.Attention, or None")
    denoisers, vaes = _models_of(target)
    vaes = vaes if vae else {}
    models = denoisers | vaes
    for prefix, model in models.items():
        _check_untouched(prefix, model)
    if attention and attention.dense_steps:
        for prefix, model in denoisers.items():
            if _timestep_position(model) is None:
                allowed = f"0, since {prefix or type(model).__name__} takes no `timestep` to count"
                checks.refuse(_OP, "attention.dense_steps", attention.dense_steps, allowed)

    before = size_bytes(models.values())
    changed: dict[str, str] = {}
    kept: dict[str, str] = {}
    if linears:
        layers, kept = choose_layers(_OP, denoisers, linears, include, exclude)
        changed = convert_layers(denoisers.values(), layers, linears)
    router = Router(attention) if attention else None
    for prefix, model in denoisers.items():
        changed.update(_route_attention(prefix, model, router))
    if ".".join(diffusers.__version__.split(".")[:2]) in TESTED_RELEASES:
        for prefix, model in denoisers.items():
            notes = {name: transformer.fuse(module) for name, module in model.named_modules(prefix=prefix)}
            changed.update({name: note for name, note in notes.items() if note})
        for prefix, model in vaes.items():
            changed.update(_fuse_vae(prefix, model, kept))
    else:
        reason = f"no fused blocks or VAE kernels: they are tested on diffusers {', '.join(TESTED_RELEASES)}"
        kept.update(dict.fromkeys(models, reason))
    return Report(changed, kept, before, size_bytes(models.values()))


def _models_of(target: Any) -> tuple[dict[str, nn.Module], dict[str, nn.Module]]:
    """The denoisers and the VAEs, by their names in the pipeline. Text encoders are neither."""
    if isinstance(target, nn.Module):
        return ({}, {"": target}) if hasattr(target, "decode") else ({"": target}, {})
    components = getattr(target, "components", None)
    if not isinstance(components, dict):
        checks.refuse(_OP, "target", f"of type {type(target).__name__}", "a diffusers pipeline or model")
    modules = {name: module for name, module in components.items() if isinstance(module, nn.Module)}
    denoisers = {name: m for name, m in modules.items() if "transformer" in name or "unet" in name}
    return denoisers, {name: m for name, m in modules.items() if name.endswith("vae")}


def _check_untouched(prefix: str, model: nn.Module) -> None:
    if hasattr(model, "_orig_mod"):
        checks.refuse(_OP, prefix or "the model", "compiled", "optimized first and compiled afterwards")
    check_blocks_not_offloaded(_OP, prefix, model)
    for name, module in model.named_modules(prefix=prefix):
        if module is not model and has_foreign_forward(module):
            checks.refuse(_OP, name, "patched by other code", "running its class's own forward")


def _fuse_vae(prefix: str, model: nn.Module, kept: dict[str, str]) -> dict[str, str]:
    changed = dict(vae_modules.fuse(model, prefix))
    if not changed:
        kept[prefix] = f"no kernels for {type(model).__name__}"
    for name in list(changed):
        conv = model.get_submodule(name.removeprefix(prefix).lstrip("."))
        if isinstance(conv, (nn.Conv2d, nn.Conv3d)) and conv.weight.dtype == torch.float32:
            del changed[name]
            kept[name] = "float32: its kernel runs once the VAE is float16 or bfloat16"
    return changed


def _route_attention(prefix: str, model: nn.Module, router: Router | None) -> Iterator[tuple[str, str]]:
    for key, hook in list(model._forward_pre_hooks.items()):
        if isinstance(hook, _StepCounter):
            del model._forward_pre_hooks[key], model._forward_pre_hooks_with_kwargs[key]
    if router and router.settings.dense_steps:
        model.register_forward_pre_hook(_StepCounter(router, _timestep_position(model)), with_kwargs=True)
    for name, module in model.named_modules(prefix=prefix):
        if not hasattr(module, "processor"):
            continue
        if router is None:
            restore(module)
            continue
        override(module, _attend, router)
        settings = router.settings
        sparse = f", sparse from {settings.sparse_from}" if settings.tau is not None else ""
        yield name, f"attention in INT8 from {settings.int8_from} keys{sparse}"


def _attend(module: nn.Module, router: Router, /, *args: Any, **kwargs: Any) -> Any:
    with Routing(router):
        return stock_forward(module, *args, **kwargs)


def _timestep_position(model: nn.Module) -> int | None:
    names = list(inspect.signature(type(model).forward).parameters)[1:]
    return names.index("timestep") if "timestep" in names else None


class _StepCounter:
    """A hook that reads each call's timestep. That waits for the GPU, once for each run of the model."""

    def __init__(self, router: Router, position: int | None) -> None:
        self.router, self.position = router, position

    # torch.compiler.disable, but without importing the compiler along with this module.
    @torch_private.never_compiled
    def __call__(self, _model: nn.Module, args: Any, kwargs: Any) -> None:
        time = kwargs["timestep"] if "timestep" in kwargs else args[self.position]
        # Conditioning tokens may have a fixed time of their own, at either end of the range.
        self.router.note_timestep(float(sum(time.float().aminmax()) if isinstance(time, Tensor) else time))
