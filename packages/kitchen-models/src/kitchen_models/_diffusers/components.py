"""Sorts a pipeline's models by what `optimize` does with them."""

from typing import Any, NamedTuple

from torch import nn

from kitchen_core._sdk import checks

Models = dict[str, nn.Module]


class Components(NamedTuple):
    """By their names in the pipeline. A model that is given alone has the name ""."""

    denoisers: Models
    controlnets: Models
    vaes: Models
    text_encoders: Models
    others: Models


def components_of(op: str, target: Any) -> Components:
    found = Components({}, {}, {}, {}, {})
    if isinstance(target, nn.Module):
        (found.vaes if hasattr(target, "decode") else found.denoisers)[""] = target
        return found
    parts = getattr(target, "components", None)
    if not isinstance(parts, dict):
        checks.refuse(op, "target", f"of type {type(target).__name__}", "a diffusers pipeline or model")
    for name, model in parts.items():
        if not isinstance(model, nn.Module):
            continue
        if "controlnet" in name:
            found.controlnets[name] = model
        elif (
            "transformer" in name
            or "unet" in name
            or type(model).__module__.startswith("diffusers.models.unets")
        ):
            found.denoisers[name] = model
        elif "text_encoder" in name:
            found.text_encoders[name] = model
        elif name.endswith("vae") or hasattr(model, "decode"):
            found.vaes[name] = model
        else:
            found.others[name] = model
    return found
