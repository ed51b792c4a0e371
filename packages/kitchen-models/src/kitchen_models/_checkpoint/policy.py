"""Which weights are worth quantizing, and with which ConvRot group."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

# The sizes that comfy-kitchen's AMD kernels take too, so that a converted file runs without Kitchen.
GROUP_SIZES = (256, 64, 16)
EXCLUDED = "excluded"

_BLOCK = re.compile(r"(^|\.)(\w*(blocks?|layers?|refiner)|h)\.\d+\.")
_SENSITIVE = {
    "part of a VAE or text encoder": (
        r"^(vae|audio_vae|vocoder|first_stage_model|text_encoders?|cond_stage_model|conditioner)\."
    ),
    "an embedding": r"embed|(^|[._])emb(s?[._]|s?$)|(^|\.)(shared|wte|wpe)$|relative_attention_bias",
    "modulation or a norm": r"modulation|ada_?ln|norm|(^|[._])mod([._]|$)|(^|\.)time(step)?_",
    "an output layer": r"(^|\.)(final_layer|head|lm_head|classifier)(\.|$)",
    "a router": r"(^|\.)(router|gate)$",
    "an adapter": r"lora",
}


def group_size_for(in_features: int) -> int | None:
    """The largest group that divides K."""
    return next((size for size in GROUP_SIZES if in_features % size == 0), None)


def matches(name: str, pattern: str) -> bool:
    """Whether a shell-style pattern matches any run of whole dot-separated parts of a layer's name."""
    return fnmatchcase(f".{name}.", f"*.{pattern.removesuffix('.weight').strip('.')}.*")


def left_alone(
    names: Collection[str], include: Iterable[str] = (), exclude: Iterable[str] = ()
) -> dict[str, str]:
    """Those of a model's linear layers that should stay in floating point, each with the reason.

    `include` overrides the rule for sensitive layers, and `exclude` overrides both.
    """
    include, exclude = list(include), list(exclude)
    has_blocks = any(_BLOCK.search(name) and not _sensitive(name) for name in names)
    reasons = {}
    for name in names:
        if any(matches(name, pattern) for pattern in exclude):
            reasons[name] = EXCLUDED
        elif any(matches(name, pattern) for pattern in include):
            continue
        elif reason := _sensitive(name):
            reasons[name] = reason
        elif has_blocks and not _BLOCK.search(name):
            reasons[name] = "outside the repeated blocks"
    return reasons


def natural_order(name: str) -> str:
    """A sort key that puts block 2 before block 10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), name)


def _sensitive(name: str) -> str | None:
    return next((why for why, pattern in _SENSITIVE.items() if re.search(pattern, name, re.IGNORECASE)), None)
