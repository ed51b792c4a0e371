"""The one call that speeds up a diffusers pipeline or model. It plans every change before it makes any."""

import os
from typing import Any

import torch
from torch import nn

from kitchen_core._sdk import checks
from kitchen_models._attention import Router
from kitchen_models._attention_settings import Attention
from kitchen_models._diffusers import graphs, packed_layers, planning, routing
from kitchen_models._diffusers.components import components_of
from kitchen_models._diffusers.override import Change, Options, has_foreign_forward
from kitchen_models._formats import TARGETS
from kitchen_models._quantize import Patterns, check_blocks_not_offloaded, prepare
from kitchen_models._report import Report, size_bytes

_OP = "optimize"
_DENSE, _EXACT = Attention(), Attention(int8_from=None)
_SWITCH = (True, False, "int8")


def optimize(
    target: Any,
    *,
    linears: str | None = "int8-convrot",
    attention: Attention | str | os.PathLike[str] | None = _DENSE,
    vae: bool | str = True,
    include: Patterns = (),
    exclude: Patterns = (),
    unet: bool | str = True,
    text_encoders: bool = False,
    recode: bool = False,
    graph: bool = False,
) -> Report:
    """Put a diffusers pipeline, denoiser or VAE on Kitchen's kernels, in place. An error changes nothing.

    `linears`, `include` and `exclude` are as for `quantize`. `vae` and `unet` are for the convolutions and
    norms of the VAE and of the denoiser: True, or "int8" for INT8 convolutions. None or False leaves a part
    out. `text_encoders` quantizes their linears too. `recode` runs layers in GGUF, NVFP4, MXFP8 or AWQ as
    ConvRot INT8, which quantizes their inputs. `graph` replays each denoiser's launches as one graph.
    Call it before you enable offloading, and again whenever you want other settings.
    """
    checks.one_of(_OP, "linears", linears, (*TARGETS, None))
    checks.one_of(_OP, "vae", vae, _SWITCH)
    checks.one_of(_OP, "unet", unet, _SWITCH)
    if not linears and (include or exclude):
        checks.refuse(_OP, "include or exclude", "given", "left out when linears is None")
    if isinstance(attention, os.PathLike) or (isinstance(attention, str) and attention.endswith(".json")):
        attention = Attention.load(attention)
    if attention is not None and not isinstance(attention, Attention):
        checks.refuse(
            _OP, "attention", repr(attention), "a kitchen_models.Attention, its .json file, or None"
        )
    checks.one_of(_OP, "text_encoders", text_encoders, (False, True) if linears else (False,))
    checks.one_of(_OP, "recode", recode, (False, True) if linears else (False,))
    checks.one_of(_OP, "graph", graph, (False, True))
    counts_steps = attention is not None and (attention.dense_steps > 0 or attention.phases > 1)
    if graph and counts_steps:
        checks.refuse(_OP, "graph", "True", "False where the attention changes from step to step")
    parts = components_of(_OP, target)
    denoisers, vaes = parts.denoisers | parts.controlnets, parts.vaes if vae else {}
    encoders = parts.text_encoders if text_encoders else {}
    kept = dict.fromkeys(parts.others, "neither a denoiser nor a VAE: quantize takes it")
    kept |= dict.fromkeys(
        parts.text_encoders.keys() - encoders, "a text encoder: text_encoders=True quantizes it"
    )
    models = denoisers | vaes | encoders
    for prefix, model in models.items():
        _check_untouched(prefix, model)
    if attention and counts_steps:
        for prefix, model in parts.denoisers.items():
            if routing.timestep_of(model) is None:
                allowed = f"left out, since {prefix or type(model).__name__} takes no `timestep` to count"
                name = "dense_steps" if attention.dense_steps else "times"
                checks.refuse(_OP, f"attention.{name}", getattr(attention, name), allowed)

    layers: dict[str, nn.Linear] = {}
    quantizing = (
        prepare(_OP, denoisers | encoders, linears, include, exclude, only_gains=True) if linears else None
    )
    if quantizing:
        layers = quantizing.layers
        kept |= quantizing.kept
    fusions = planning.fusions_for((denoisers | vaes).values(), kept)
    router = Router(attention) if attention else None
    if router:
        router.schedule = routing.schedule_for(_OP, router.settings, parts.denoisers)
    plan: dict[str, Change] = {}
    for prefix, model in denoisers.items():
        options = Options(set(layers.values()), convolutions=bool(unet), int8=unet == "int8", router=router)
        plan |= planning.plan(prefix, model, fusions, options, kept)
        if graph and (has_foreign_forward(model) or any(own.module is model for own in plan.values())):
            kept[prefix] = "no graph: its forward has been replaced"
        elif replay := graphs.plan(model, graph):
            plan[prefix] = replay
    for prefix, model in vaes.items():
        plan |= planning.plan(
            prefix, model, fusions, Options(int8=vae == "int8", router=Router(_EXACT)), kept
        )
        if _is_upcast(target, model):
            kept[prefix] = (
                "the pipeline runs it in float32 (force_upcast), where no 16-bit kernel runs: use bfloat16"
            )

    before = size_bytes(models.values())
    changed = quantizing.commit() if quantizing else {}
    for name, note in packed_layers.adopt(denoisers | encoders, recode) if linears else ():
        changed[name] = note
        kept.pop(name, None)
    routing.count_steps(target, parts.denoisers.values(), router)
    for name, change in plan.items():
        change.make()
        if change.note and name not in kept:
            changed[name] = change.note
    return Report(changed, kept, before, size_bytes(models.values()))


def _check_untouched(prefix: str, model: nn.Module) -> None:
    if hasattr(model, "_orig_mod"):
        checks.refuse(_OP, prefix or "the model", "compiled", "optimized first and compiled afterwards")
    check_blocks_not_offloaded(_OP, prefix, model)


def _is_upcast(pipeline: Any, vae: Any) -> bool:
    """As SDXL's pipelines do, since that VAE overflows in fp16."""
    return hasattr(pipeline, "upcast_vae") and vae.dtype == torch.float16 and vae.config.get("force_upcast")
