"""Quantized weights. Whatever depends on a weight's format is a method of that format's class."""

from kitchen_models._formats.fp8 import Fp8
from kitchen_models._formats.int8 import Int8
from kitchen_models._formats.weight import (
    FORMATS,
    TARGETS,
    Format,
    Part,
    QuantizedWeight,
    concatenate,
    describe,
    format_for_codes,
    format_of,
    moved,
    pick_rows,
    register,
    stored_tensors,
)

register(Int8())
register(Fp8())

__all__ = [
    "FORMATS",
    "TARGETS",
    "Format",
    "Part",
    "QuantizedWeight",
    "concatenate",
    "describe",
    "format_for_codes",
    "format_of",
    "moved",
    "pick_rows",
    "stored_tensors",
]
