"""Quantizes to W3A8, W4A8, W5A8 or W6A8: ConvRot INT8, compressed to a few levels in each group."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._ops.common import codes, draws
from kitchen_core._ops.quant.levels_reference import Levels, reference
from kitchen_core._ops.quant.packing import E4M3, LEVELS, PACKINGS, check_codebook, check_group


def _check(name: str, *args: Any) -> None:
    call = Levels(*args)
    checks.tensor(name, "weight", call.weight, FLOATS, ndim=2)
    if isinstance(call.bits, float) or call.bits not in LEVELS.values():
        checks.refuse(name, "bits", repr(call.bits), checks.either(LEVELS.values()))
    packing, depth = f"w{call.bits}a8", call.weight.shape[1]
    if depth % (unit := PACKINGS[packing][0]):
        allowed = f"a multiple of {unit} wide at {call.bits} bits"
        checks.refuse(name, "weight", f"of shape {tuple(call.weight.shape)}", allowed)
    check_group(name, packing, call.group, depth)
    codes.check_group_size(name, "convrot_groupsize", call.rotation, depth)
    checks.one_of(name, "scale_dtype", call.scale_dtype, (E4M3, torch.float32))
    if call.bits != 4 and not call.symmetric:
        checks.refuse(name, "symmetric", False, f"True at {call.bits} bits")
    if call.bits == 3 and not call.has_codebook:
        checks.refuse(name, "codebook", False, "True at 3 bits")
    if call.given_codebook is not None:
        check_codebook(name, "codebook_tensor", call.given_codebook, call.bits, call.weight.device)


def _outputs(*args: Any) -> tuple[Tensor, ...]:
    call = Levels(*args)
    (rows, depth), new = call.weight.shape, call.weight.new_empty
    return (
        new((rows, depth * call.bits // 8), dtype=torch.int8),
        new((rows, depth // call.group), dtype=call.scale_dtype),
        new(rows, dtype=torch.float32),
        new(0 if call.symmetric else (depth // call.group, rows)),
        new(1 << call.bits if call.has_codebook else 0, dtype=torch.float32),
    )


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    x = draws.normal(generator, 2, 256).bfloat16()
    for bits, group, seed in ((3, 16, 0), (4, 16, 7), (5, 16, 7), (6, 32, 0)):
        codebook = torch.linspace(-1, 1, 1 << bits, dtype=torch.float32) if bits < 5 else None
        yield Sample(
            f"{bits} bits", Levels(x, bits, group, 256, E4M3, bits < 5, codebook, True, bits > 4, seed), 0.0
        )


QUANTIZE_LEVELS = Op(
    "quantize_w4a8_int8_weight(Tensor weight, int bits, int group_size, int convrot_groupsize, "
    "ScalarType scale_dtype, bool codebook, Tensor? codebook_tensor, bool symmetric, bool scale_search, "
    "int seed) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    "kitchen-quant",
    _check,
    _outputs,
    lambda outputs, *args: reference(outputs, Levels(*args)),
    _samples,
)


@public(QUANTIZE_LEVELS)
def quantize_w4a8_int8_weight(
    weight: Tensor,
    group_size: int = 16,
    convrot_groupsize: int = 256,
    symmetric: bool = True,
    scale_dtype: torch.dtype = torch.float8_e4m3fn,
    codebook: bool = True,
    codebook_tensor: Tensor | None = None,
    stochastic_rounding: int | None = 0,
    bits: int = 4,
    scale_search: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """(qdata, s_rel, s_channel, correction, codebook) at 3 to 6 `bits`, with None for what is absent.

    3 and 4 bits have a codebook. Only 4 bits may go without, or with `symmetric=False` have a correction.
    """
    name = QUANTIZE_LEVELS.name
    bits, group, rotation = checks.plain((bits, group_size, convrot_groupsize))
    if isinstance(codebook, Tensor):
        checks.refuse(name, "codebook", "a tensor", "True or False: the levels go in codebook_tensor")
    has_codebook = bool(codebook and symmetric and bits in (3, 4))
    given = codebook_tensor if has_codebook or bits != 4 else None
    given = given.to(weight.device) if isinstance(given, Tensor) and isinstance(weight, Tensor) else given
    data, steps, scales, correction, levels = QUANTIZE_LEVELS(
        weight, bits, group, rotation, scale_dtype, has_codebook, given, bool(symmetric),
        bool(scale_search and bits in (5, 6)), codes.seed_of(name, stochastic_rounding),
    )  # fmt: skip
    return data, steps, scales, None if symmetric else correction, levels if has_codebook else None
