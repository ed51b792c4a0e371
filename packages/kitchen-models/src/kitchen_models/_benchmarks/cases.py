"""Whole models with default settings, against diffusers as it is and compiled."""

import copy
import importlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from kitchen_core._sdk import Case
from kitchen_models._benchmarks import models
from kitchen_models._diffusers.optimize import optimize

Step = Callable[[Any], object]


class _Copies:
    """One model, and a copy of it for each contender, made when it is first run."""

    def __init__(self, build: Callable[[Any], models.Built]) -> None:
        model, self._run = build(importlib.import_module("diffusers"))
        self._made: dict[tuple[Step, ...], Any] = {(): nn.Module.to(model.eval(), torch.bfloat16)}

    def run(self, *steps: Step) -> Any:
        if steps not in self._made:
            self._made[steps] = copy.deepcopy(self._made[()])
            for step in steps:
                step(self._made[steps])
        return self._run(self._made[steps])


def _compile(model: Any) -> None:
    model.compile_repeated_blocks()


def _add_lora(model: Any) -> None:
    from peft import LoraConfig

    linears = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    torch.manual_seed(0)  # Each contender gets the same adapter.
    model.add_adapter(LoraConfig(r=32, lora_alpha=32, target_modules=linears, init_lora_weights=False))
    model.eval()


def _case(
    name: str, build: Callable[[Any], models.Built], others: Mapping[str, tuple[Step, ...]], *ours: Step
) -> Case:
    def running(steps: tuple[Step, ...]) -> Callable[[_Copies], Any]:
        return lambda copies: copies.run(*steps)

    group, label = name.rsplit("/", 1)
    return Case(
        group,
        label,
        inputs=lambda: (_Copies(build),),
        call=lambda _, copies: copies.run(*ours or (optimize,)),
        others={name: running(steps) for name, steps in others.items()},
        peer=False,
        whole=True,
        show_memory=True,
    )


_RIVALS: dict[str, tuple[Step, ...]] = {"torch": (), "compiled": (_compile,), "both": (optimize, _compile)}
_TRANSFORMERS = (
    models.flux,
    models.flux2,
    models.qwen_image,
    models.z_image,
    models.wan,
    models.h3,
    models.ltx,
)
_INT8_VAE = partial(optimize, vae="int8")

CASES = [
    *(_case(f"model/transformer/{build.__name__}", build, _RIVALS) for build in _TRANSFORMERS),
    _case("model/unet/sdxl", models.sdxl, _RIVALS | {"graph": (partial(optimize, graph=True),)}),
    _case(
        "model/lora/flux-rank32",
        models.flux,
        {"torch": (_add_lora,), "no-lora": (optimize,)},
        optimize,
        _add_lora,
    ),
    _case(
        "model/decode/image-1024", partial(models.image_vae, side=1024), {"torch": (), "int8": (_INT8_VAE,)}
    ),
    _case("model/decode/wan", models.wan_vae, {"torch": ()}),
    *(
        _case(f"model/untiled/image-{side}", partial(models.image_vae, side=side), {"int8": (_INT8_VAE,)})
        for side in (2048, 4096)
    ),
]
