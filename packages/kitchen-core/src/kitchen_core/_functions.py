"""Which op carries each public function. Programs written for comfy-kitchen ask by the function's name."""

import inspect
import sys
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from typing import Any

# For the functions that are not named after their op. Of several ops, the one that does most of the work.
_MAIN_OP = {
    "*_rope*_": "rope_",
    "*_rope*1": "rope1",
    "*_rope*": "rope",
    "dequantize_int8_convrot_weight": "dequantize_int8_convrot_weight_dtype",
    "dequantize_int8_simple": "dequantize_int8_simple_dtype",
    "int8_linear*": "int8_gemm",
    "quantize_and_rotate_rowwise": "quantize_int8_convrot_weight",
    "scaled_mm_v2": "scaled_mm_fp8",
}


def public() -> dict[str, Callable[..., Any]]:
    core = sys.modules["kitchen_core"]
    exported = {name: getattr(core, name) for name in core.__all__}
    return {
        name: value
        for name, value in exported.items()
        if inspect.isfunction(value) and value.__module__.startswith("kitchen_core._ops.")
    }


def main_op(function: str) -> str:
    return next((op for pattern, op in _MAIN_OP.items() if fnmatchcase(function, pattern)), function)


def carried_by(ops: Collection[str]) -> set[str]:
    return {name for name in public() if main_op(name) in ops}
