"""The one call that speeds up a diffusers pipeline or model. It plans every change before it makes any."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from kitchen_core._sdk import checks
from kitchen_models import _peft
from kitchen_models._attention import Attention, Router
from kitchen_models._diffusers import convolution, routing
from kitchen_models._diffusers.override import Change, Fusion, Options, has_foreign_forward
from kitchen_models._formats import TARGETS
from kitchen_models._linear import QuantizedLinear
from kitchen_models._quantize import Patterns, check_blocks_not_offloaded, prepare
from kitchen_models._report import Report, size_bytes

_OP = "optimize"
_DENSE, _EXACT = Attention(), Attention(int8_from=None)
_SWITCH = (True, False, "int8")
# The fused blocks depend on the insides of diffusers' modules, and are tested against these releases.
TESTED_RELEASES = ("0.43",)
Models = dict[str, nn.Module]


def optimize(
    target: Any,
    *,
    linears: str | None = "int8-convrot",
    attention: Attention | None = _DENSE,
    vae: bool | str = True,
    include: Patterns = (),
    exclude: Patterns = (),
    unet: bool | str = True,
) -> Report:
    """Put a diffusers pipeline, denoiser or VAE on Kitchen's kernels, in place. An error changes nothing.

    `linears`, `include` and `exclude` are as for `quantize`. `vae` and `unet` are for the convolutions and
    norms of the VAE and of the denoiser: True, or "int8" for INT8 convolutions. None or False leaves a part
    out. Call it before you enable offloading, and again whenever you want other settings.
    """
    checks.one_of(_OP, "linears", linears, (*TARGETS, None))
    checks.one_of(_OP, "vae", vae, _SWITCH)
    checks.one_of(_OP, "unet", unet, _SWITCH)
    if not linears and (include or exclude):
        checks.refuse(_OP, "include or exclude", "given", "left out when linears is None")
    if attention is not None and not isinstance(attention, Attention):
        checks.refuse(_OP, "attention", repr(attention), "a kitchen_models.Attention, or None")
    denoisers, vaes, kept = _models_of(target)
    vaes = vaes if vae else {}
    models = denoisers | vaes
    for prefix, model in models.items():
        _check_untouched(prefix, model)
    if attention and attention.dense_steps:
        for prefix, model in denoisers.items():
            if routing.timestep_position(model) is None:
                allowed = f"0, since {prefix or type(model).__name__} takes no `timestep` to count"
                checks.refuse(_OP, "attention.dense_steps", attention.dense_steps, allowed)

    layers: dict[str, nn.Linear] = {}
    quantizing = prepare(_OP, denoisers, linears, include, exclude) if linears else None
    if quantizing:
        layers = quantizing.layers
        kept |= quantizing.kept
    fusions = _fusions()
    if not fusions:
        reason = f"no fused blocks: they are tested on diffusers {', '.join(TESTED_RELEASES)}"
        kept |= dict.fromkeys(models, reason)
    router = Router(attention) if attention else None
    plan: dict[str, Change] = {}
    for prefix, model in denoisers.items():
        options = Options(set(layers.values()), convolutions=bool(unet), int8=unet == "int8")
        plan |= _plan(prefix, model, fusions, options, router, kept)
    for prefix, model in vaes.items():
        plan |= _plan(prefix, model, fusions, Options(int8=vae == "int8"), Router(_EXACT), kept)
        if _is_upcast(target, model):
            kept[prefix] = (
                "the pipeline runs it in float32 (force_upcast), where no 16-bit kernel runs: use bfloat16"
            )

    before = size_bytes(models.values())
    changed = quantizing.commit() if quantizing else {}
    routing.count_steps(target, denoisers.values(), router)
    if linears and not isinstance(target, nn.Module):
        _peft.guard(target, QuantizedLinear)
    for name, change in plan.items():
        change.make()
        if change.note and name not in kept:
            changed[name] = change.note
    return Report(changed, kept, before, size_bytes(models.values()))


def _models_of(target: Any) -> tuple[Models, Models, dict[str, str]]:
    """The denoisers and the VAEs, by their names in the pipeline, and what to say of its other models."""
    if isinstance(target, nn.Module):
        return ({}, {"": target}, {}) if hasattr(target, "decode") else ({"": target}, {}, {})
    components = getattr(target, "components", None)
    if not isinstance(components, dict):
        checks.refuse(_OP, "target", f"of type {type(target).__name__}", "a diffusers pipeline or model")
    denoisers, vaes, others = {}, {}, {}
    for name, model in components.items():
        if not isinstance(model, nn.Module):
            continue
        if (
            "transformer" in name
            or "unet" in name
            or type(model).__module__.startswith("diffusers.models.unets")
        ):
            denoisers[name] = model
        elif name.endswith("vae") or hasattr(model, "decode"):
            vaes[name] = model
        elif "controlnet" in name:
            others[name] = "a ControlNet: give it to optimize by itself"
        else:
            others[name] = "neither a denoiser nor a VAE: quantize takes it"
    return denoisers, vaes, others


def _check_untouched(prefix: str, model: nn.Module) -> None:
    if hasattr(model, "_orig_mod"):
        checks.refuse(_OP, prefix or "the model", "compiled", "optimized first and compiled afterwards")
    check_blocks_not_offloaded(_OP, prefix, model)


def _is_upcast(pipeline: Any, vae: Any) -> bool:
    """As SDXL's pipelines do, since that VAE overflows in fp16."""
    return hasattr(pipeline, "upcast_vae") and vae.dtype == torch.float16 and vae.config.get("force_upcast")


def _fusions() -> Mapping[type, Fusion]:
    import diffusers

    if ".".join(diffusers.__version__.split(".")[:2]) not in TESTED_RELEASES:
        return {}
    from kitchen_models._diffusers.families import FUSIONS

    return FUSIONS


def _plan(
    prefix: str,
    model: nn.Module,
    fusions: Mapping[type, Fusion],
    options: Options,
    router: Router | None,
    kept: dict[str, str],
) -> dict[str, Change]:
    """By module name. Parents come first, so a module's change is known when it is reached."""
    fused: dict[nn.Module, Change] = {}
    plan = {}
    for name, module in model.named_modules(prefix=prefix):
        try:
            for planned in fusions[type(module)](module, options) if type(module) in fusions else ():
                fused.setdefault(planned.module, planned)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            came = f"a {type(module).__name__} with other parts than diffusers gave it ({error})"
            checks.refuse(_OP, name or "the model", came, "altered only after optimize")
        change = fused.get(module)
        if options.convolutions and isinstance(module, convolution.KINDS):
            change = change or next(convolution.plan(module, contiguous=True), None)
            if reason := convolution.obstacle(module) or convolution.delay(module, change):
                kept[name] = reason
        if routing.attends(module):
            change = routing.routed(module, change, router)
        if (change or module is not model) and has_foreign_forward(module):
            checks.refuse(
                _OP, name or "the model", "patched by other code", "running its class's own forward"
            )
        if change:
            plan[name] = change
    if options.int8 and all(change.note != convolution.INT8_NOTE for change in plan.values()):
        kept.setdefault(prefix, "not in INT8, which is for the residual blocks of image models")
    return plan
