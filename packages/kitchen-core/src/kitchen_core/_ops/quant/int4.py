"""Quantizes to nibbles: for ConvRot with a scale for each row, and for SVDQuant for each 64 columns."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._ops.common import codes, draws
from kitchen_core._ops.quant import bit_fields
from kitchen_core._ops.quant.dequantizers import check_int4_groups


def _scale_for(values: Tensor, top: int) -> Tensor:
    largest = values.abs().amax(-1, keepdim=True)
    return codes.finite_or_nan(largest.clamp_min(1e-10) / torch.full_like(largest, top))


def _nibbles(steps: Tensor) -> Tensor:
    return bit_fields.pack(steps.to(torch.int8).view(torch.uint8), 4).view(torch.int8)


def _check_rowwise(name: str, x: Tensor, group_size: int, _seed: int) -> None:
    codes.check_rows(name, "weight" if name.endswith("weight") else "x", x, FLOATS)
    check_int4_groups(name, x.shape[-1], group_size, 64)


def _rowwise(outputs: tuple[Tensor, Tensor], x: Tensor, group_size: int, seed: int) -> None:
    if not x.shape[-1]:
        outputs[1].fill_(codes.SCALE_FLOOR)
        return
    for first_row, (rows, data, scales) in codes.row_chunks(x, *outputs):
        values = codes.rotate(rows.float(), group_size)
        scales.copy_(_scale_for(values, 7))
        data.copy_(
            _nibbles(codes.encode(values, scales, codes.dither(values, seed, first_row)).clamp_(-7, 7))
        )


def _rowwise_samples(generator: torch.Generator) -> Iterator[Sample]:
    x = draws.normal(generator, 3, 512)
    yield Sample("groups of 256", (x.bfloat16(), 256, 0), 0.0)
    yield Sample("groups of 16, stochastic", (x, 16, 7), 0.0)


QUANTIZE_INT4 = Op(
    "quantize_int4_convrot(Tensor x, int group_size, int seed) -> (Tensor, Tensor)",
    "kitchen-quant",
    _check_rowwise,
    lambda x, *_: codes.row_outputs(x, x.shape[-1] // 2),
    _rowwise,
    _rowwise_samples,
)


@public(QUANTIZE_INT4)
def quantize_convrot_w4a4_weight(
    weight: Tensor,
    convrot_groupsize: int = 256,
    quant_group_size: int = 64,
    stochastic_rounding: int | None = 0,
) -> tuple[Tensor, Tensor]:
    """Signed nibbles (N, K / 2) of the rotated weight, and fp32 scales (N,). `quant_group_size` is 64."""
    name, rotation = "quantize_convrot_w4a4_weight", checks.plain(convrot_groupsize)
    checks.tensor(name, "weight", weight, FLOATS, ndim=2)
    check_int4_groups(name, weight.shape[1], rotation, quant_group_size)
    data, scales = QUANTIZE_INT4.prechecked(weight, rotation, codes.seed_of(name, stochastic_rounding))
    return data, scales.view(-1)


def _check_smoothed(name: str, x: Tensor, smooth: Tensor, rows: int, _unsigned: bool) -> None:
    checks.tensor(name, "x", x, FLOATS, ndim=2)
    if x.shape[1] % 64:
        checks.refuse(name, "x", f"of shape {tuple(x.shape)}", "a multiple of 64 wide")
    checks.tensor(name, "smooth", smooth, FLOATS, shape=x.shape[1:], device=x.device)
    if rows < x.shape[0]:
        checks.refuse(name, "rows", rows, f"at least {x.shape[0]}")


def _smoothed_outputs(x: Tensor, _smooth: Tensor, rows: int, _unsigned: bool) -> tuple[Tensor, Tensor]:
    return x.new_empty((rows, x.shape[1] // 2), dtype=torch.int8), x.new_empty((x.shape[1] // 64, rows))


def _smoothed(outputs: tuple[Tensor, Tensor], x: Tensor, smooth: Tensor, _rows: int, unsigned: bool) -> None:
    data, scales = outputs[0].zero_(), outputs[1].zero_()
    bottom, top = (0, 15) if unsigned else (-7, 7)
    for first, (rows,) in codes.row_chunks(x):
        groups = (rows.float() / smooth.float()).unflatten(1, (-1, 64))
        scale = _scale_for(groups, top)
        data[first : first + len(rows)] = _nibbles(
            codes.encode(groups, scale, None).clamp_(bottom, top).flatten(1)
        )
        scales[:, first : first + len(rows)] = scale[..., 0].T


def _smoothed_samples(generator: torch.Generator) -> Iterator[Sample]:
    x, smooth = draws.normal(generator, 3, 128).bfloat16(), draws.uniform(generator, 128) + 0.5
    yield Sample("signed", (x, smooth, 4, False), 0.0)


# Its results have `rows` rows: zeros follow those of x.
QUANTIZE_SMOOTHED = Op(
    "quantize_int4_smoothed(Tensor x, Tensor smooth, SymInt rows, bool unsigned) -> (Tensor, Tensor)",
    "kitchen-quant",
    _check_smoothed,
    _smoothed_outputs,
    _smoothed,
    _smoothed_samples,
)
