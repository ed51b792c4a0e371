"""The two ops that write a packed weight out: as it is, and as ConvRot INT8."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._ops.common import codes, draws
from kitchen_core._ops.quant import decoding
from kitchen_core._ops.quant.packed_samples import random_packed
from kitchen_core._ops.quant.packing import PACKINGS, SCHEMA, Packed, check_packed


def check_row_scales(op: str, argument: str, scales: Any, weight: Packed) -> None:
    checks.tensor(op, argument, scales, FLOATS, device=weight.data.device)
    if scales.numel() != weight.shape[0]:
        checks.refuse(op, argument, f"of shape {tuple(scales.shape)}", f"of N = {weight.shape[0]} elements")


def _check_expand(name: str, *args: Any) -> None:
    weight, (dtype, row_scales, group_size) = Packed(*args[:6]), args[6:]
    check_packed(name, weight)
    checks.one_of(name, "dtype", dtype, (torch.int8,) if weight.is_integer and row_scales is None else FLOATS)
    if row_scales is not None:
        checks.one_of(name, "packing", weight.packing, [weight.packing] * weight.is_integer or ["int4"])
        check_row_scales(name, "row_scales", row_scales, weight)
        codes.check_group_size(name, "group_size", group_size, weight.shape[1])


def _expand(out: Tensor, *args: Any) -> None:
    row_scales, group_size = args[7:]
    for rows, values in decoding.in_parts(Packed(*args[:6])):
        if row_scales is not None:
            values = codes.rotate(values.float(), group_size) * row_scales.reshape(-1, 1)[rows].float()
        out[rows] = values


def _expand_samples(generator: torch.Generator) -> Iterator[Sample]:
    for packing in PACKINGS:
        weight = random_packed(generator, packing, 3, 256)
        yield Sample(packing, (*weight, torch.int8 if weight.is_integer else torch.float32, None, 1), 1e-7)
    yield Sample("rotated", (*weight, torch.bfloat16, draws.uniform(generator, 3), 256), 0.0)


# With `row_scales`, a format of integers gives Rot(codes) * row_scales.
EXPAND = Op(
    f"expand_packed({SCHEMA}, ScalarType dtype, Tensor? row_scales, int group_size) -> Tensor",
    "kitchen-quant",
    _check_expand,
    lambda *args: args[0].new_empty(Packed(*args[:6]).shape, dtype=args[6]),
    _expand,
    _expand_samples,
)


def _check_recode(name: str, *args: Any) -> None:
    weight = Packed(*args[:6])
    check_packed(name, weight)
    if weight.is_integer:
        checks.refuse(name, "packing", repr(weight.packing), "one that decodes to floats")
    codes.check_group_size(name, "group_size", args[6], weight.shape[1], smallest=1)


def _recode(outputs: tuple[Tensor, Tensor], *args: Any) -> None:
    for rows, values in decoding.in_parts(Packed(*args[:6])):
        codes.quantize_rows(outputs[0][rows], outputs[1][rows], codes.rotate(values, args[6]))


def _recode_samples(generator: torch.Generator) -> Iterator[Sample]:
    for packing in PACKINGS:
        if not (weight := random_packed(generator, packing, 2, 256)).is_integer:
            yield Sample(packing, (*weight, 256), 1e-7)


RECODE = Op(
    f"recode_packed({SCHEMA}, int group_size) -> (Tensor, Tensor)",
    "kitchen-quant",
    _check_recode,
    lambda *args: codes.row_outputs(args[0], Packed(*args[:6]).shape[1]),
    _recode,
    _recode_samples,
)
