"""The node's environment variables."""

import os

_NO, _YES = ("0", "off", "false", "no"), ("1", "on", "true", "yes")


def _value(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _is_set(name: str) -> bool:
    value = _value(name)
    if value not in ("", *_NO, *_YES):
        raise ValueError(f"{name} is {value!r}; it must be 0 or 1")
    return value in _YES


def is_turned_off() -> bool:
    return _value("KITCHEN_COMFYUI") in _NO


def quantizes() -> bool:
    return _is_set("KITCHEN_COMFYUI_QUANTIZE")


def wants_int8_attention() -> bool:
    return _is_set("KITCHEN_COMFYUI_INT8_ATTENTION")


def skipped() -> list[str]:
    return os.environ.get("KITCHEN_COMFYUI_SKIP", "").replace(",", " ").split()
