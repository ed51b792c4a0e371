"""Quantized weights. Whatever depends on a weight's format is a method of that format's class."""

from kitchen_models._formats.awq import Awq
from kitchen_models._formats.block_floats import Mxfp8, Nvfp4
from kitchen_models._formats.fp8 import Fp8
from kitchen_models._formats.gguf import Gguf
from kitchen_models._formats.int8 import Int8
from kitchen_models._formats.levels import Levels
from kitchen_models._formats.svdquant import SvdQuant
from kitchen_models._formats.w4a4 import W4a4
from kitchen_models._formats.weight import (
    FORMATS,
    TARGETS,
    Format,
    Part,
    QuantizedWeight,
    concatenate,
    describe,
    fitted,
    format_for_codes,
    format_of,
    moved,
    pick_rows,
    register,
    stored_tensors,
)

register(Int8())
register(Fp8())
for _bits in (6, 5, 4, 3):
    register(Levels(_bits))
register(W4a4())
register(Mxfp8())
register(Nvfp4())
register(Awq())
register(SvdQuant())
register(Gguf())

__all__ = [
    "FORMATS",
    "TARGETS",
    "Format",
    "Part",
    "QuantizedWeight",
    "concatenate",
    "describe",
    "fitted",
    "format_for_codes",
    "format_of",
    "moved",
    "pick_rows",
    "stored_tensors",
]
