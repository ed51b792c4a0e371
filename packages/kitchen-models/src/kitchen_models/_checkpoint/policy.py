"""Which weights are worth quantizing, by their names."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from kitchen_core._sdk import checks

EXCLUDED, MODULATION = "excluded", "modulation or a norm"

_BLOCK = re.compile(r"(^|\.)(\w*(blocks?|layers?|refiner)|h)\.\d+\.")
_SENSITIVE = {
    "part of a VAE or text encoder": (
        r"^((module|model|pipe|pipeline)\.)*((\w+_)?vae|vocoder|first_stage_model|(text|image)_encoders?"
        r"|cond_stage_model|conditioner|clip_[lg]|t5xxl)(_?\d+)?\."
    ),
    "an embedding": r"embed|(^|[._])emb(s?[._]|s?$)|(^|\.)(shared|wte|wpe)$|relative_attention_bias",
    MODULATION: r"modulation|ada_?ln|norm|(^|[._])mod([._]|$)|(^|\.)time(step)?_",
    "an output layer": r"(^|\.)(final_layer|head|lm_head|classifier)(\.|$)",
    "a router": r"(^|\.)(router|gate)$",
    "an adapter": r"lora",
}


def uncompiled(name: str) -> str:
    """Without the part that torch.compile adds, to a model or to each of its blocks."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod") if "_orig_mod" in name else name


def patterns(op: str, argument: str, value: str | Iterable[str]) -> list[str]:
    listed = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(pattern, str) for pattern in listed):
        checks.refuse(op, argument, f"{value!r:.80}", "a pattern, or a list of patterns")
    return listed


def matches(name: str, pattern: str) -> bool:
    """Whether a shell-style pattern matches any run of whole dot-separated parts of a layer's name."""
    whole = f"*.{pattern.removesuffix('.weight').strip('.')}.*"
    return fnmatchcase(f".{name}.", whole) or fnmatchcase(f".{uncompiled(name)}.", whole)


def left_alone(
    names: Collection[str],
    include: Iterable[str] = (),
    exclude: Iterable[str] = (),
    prefix: str = "",
    waived: str | None = None,
) -> dict[str, str]:
    """Those of a model's linear layers that should stay in floating point, each with the reason.

    `include` overrides the rule for sensitive layers, and `exclude` overrides both. `prefix` is the
    model's own name in a pipeline, which the rule passes over. `waived` is a reason that does not count.
    """
    include, exclude = list(include), list(exclude)
    has_blocks = any(
        _BLOCK.search(uncompiled(name)) and not _sensitive(name.removeprefix(prefix)) for name in names
    )
    reasons = {}
    for name in names:
        if any(matches(name, pattern) for pattern in exclude):
            reasons[name] = EXCLUDED
        elif any(matches(name, pattern) for pattern in include):
            continue
        elif reason := _sensitive(name.removeprefix(prefix), waived):
            reasons[name] = reason
        elif has_blocks and not _BLOCK.search(uncompiled(name)):
            reasons[name] = "outside the repeated blocks"
    return reasons


def natural_order(name: str) -> str:
    """A sort key that puts block 2 before block 10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), name)


def _sensitive(name: str, waived: str | None = None) -> str | None:
    name = uncompiled(name)
    return next(
        (
            why
            for why, pattern in _SENSITIVE.items()
            if why != waived and re.search(pattern, name, re.IGNORECASE)
        ),
        None,
    )
