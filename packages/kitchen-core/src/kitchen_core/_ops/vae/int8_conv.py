"""The 3 x 3 INT8 convolution, and the quantizer of its filters."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kitchen_core._base import checks
from kitchen_core._base.checks import refuse
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._engine.replay import replayed
from kitchen_core._ops.common.chunks import chunks
from kitchen_core._ops.common.codes import quantize_rows, rotate, row_chunks
from kitchen_core._ops.vae.conv3d import check_terms
from kitchen_core._ops.vae.conv_parts import fold_filters, parts
from kitchen_core._ops.vae.int8_image import QUANTIZE_IMAGE, ROTATION, Int8Image, check_channels, codes_shape
from kitchen_core._ops.vae.volumes import is_count, one_frame, random_values


def _filter_shape(filters: int, channels: int, upsample: bool) -> tuple[int, ...]:
    """(phases, K, R, S, C)"""
    return (4, filters, 2, 2, channels) if upsample else (1, filters, 3, 3, channels)


def _check_weight(op: str, weight: Tensor, _upsample: bool) -> None:
    checks.tensor(op, "weight", weight, FLOATS, ndim=4)
    if weight.shape[2:] != (3, 3):
        refuse(op, "weight", f"of shape {tuple(weight.shape)}", "of shape (K, C, 3, 3)")
    check_channels(op, "weight", tuple(weight.shape), weight.shape[1])


def _weight_outputs(weight: Tensor, upsample: bool) -> tuple[Tensor, Tensor]:
    shape = _filter_shape(weight.shape[0], weight.shape[1], upsample)
    return weight.new_empty(shape, dtype=torch.int8), weight.new_empty(shape[:2], dtype=torch.float32)


def _weight_reference(outputs: tuple[Tensor, Tensor], weight: Tensor, upsample: bool) -> None:
    filters = (fold_filters(weight) if upsample else weight[None]).movedim(2, 4).flatten(2)
    for _, (rows, codes, scales) in row_chunks(filters, outputs[0].flatten(2), outputs[1][..., None]):
        quantize_rows(codes, scales, rotate(rows.float(), ROTATION))


def _weight_samples(generator: torch.Generator) -> Iterator[Sample]:
    for dtype, upsample in [(torch.float16, False), (torch.bfloat16, True)]:
        weight = random_values(generator, dtype, 2, 128, 3, 3)
        yield Sample(f"{dtype}" + ", upsampled" * upsample, (weight, upsample), 0.0)


QUANTIZE_FILTERS = Op(
    "quantize_int8_conv_weight(Tensor weight, bool upsample) -> (Tensor, Tensor)",
    "kitchen-vae",
    _check_weight,
    _weight_outputs,
    _weight_reference,
    _weight_samples,
)


def _result_shape(batch: int, weight: Tensor, height: int, width: int, upsample: bool) -> Sequence[int]:
    factor = 2 if upsample else 1
    return batch, weight.shape[1], factor * height, factor * width


def _check_operands(
    op: str,
    image: Sequence[int],
    device: torch.device,
    dtype: torch.dtype,
    weight: Tensor,
    weight_scale: Tensor,
    terms: Sequence[Tensor | None],
    upsample: bool,
) -> None:
    """All but x, whose shape as floats is `image`."""
    batch, channels, height, width = image
    checks.tensor(op, "weight", weight, (torch.int8,), ndim=5, device=device)
    shape = _filter_shape(weight.shape[1], channels, upsample)
    if weight.shape != shape:
        allowed = f"of shape {shape}, as quantize_int8_conv_weight gives with upsample={upsample}"
        refuse(op, "weight", f"of shape {tuple(weight.shape)}", allowed)
    checks.tensor(op, "weight_scale", weight_scale, (torch.float32,), shape=shape[:2], device=device)
    check_terms(op, _result_shape(batch, weight, height, width, upsample), dtype, device, *terms)


def _check(op: str, codes: Tensor, scales: Tensor, weight: Tensor, weight_scale: Tensor, *rest: Any) -> None:
    *terms, height, width, dtype, upsample = rest
    checks.tensor(op, "x.codes", codes, (torch.int8,), ndim=6)
    check_channels(op, "x.codes", tuple(codes.shape), codes.shape[5])
    checks.one_of(op, "x.dtype", dtype, FLOATS)
    if not (is_count(height, 1) and is_count(width, 1)):
        refuse(op, "x", f"of height {height!r} and width {width!r}", "at least one pixel high and wide")
    image = codes.shape[0], codes.shape[5], height, width
    checks.tensor(op, "x.codes", codes, (torch.int8,), shape=codes_shape(*image))
    checks.tensor(op, "x.scales", scales, (torch.float32,), shape=codes.shape[:3], device=codes.device)
    _check_operands(op, image, codes.device, dtype, weight, weight_scale, terms, upsample)


def _output(codes: Tensor, _scales: Tensor, weight: Tensor, *args: Any) -> Tensor:
    height, width, dtype, upsample = args[-4:]
    shape = _result_shape(codes.shape[0], weight, height, width, upsample)
    return torch.empty(shape, dtype=dtype, device=codes.device, memory_format=torch.channels_last)


def _reference(
    out: Tensor,
    codes: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    item_bias: Tensor | None,
    _height: int,
    width: int,
    _dtype: torch.dtype,
    upsample: bool,
) -> None:
    _, down, across, rows, columns, channels = codes.shape
    band_elements = across * rows * columns * max(9 * channels, weight.shape[1])
    for part in parts(one_frame(out), bias, one_frame(residual), item_bias, upsample):
        filters, (top, left) = weight[part.phase].movedim(3, 1).float(), divmod(part.phase, 2)
        for item, bands in itertools.product(range(len(part.out)), chunks(down, band_elements)):
            patches = codes[part.items][item, bands, :, top:, left:].flatten(0, 1).movedim(3, 1)
            sums = functional.conv2d(patches.float(), filters)[:, :, : rows - 2, : columns - 2]
            sums *= scales[part.items][item, bands].reshape(-1, 1, 1, 1)
            sums *= weight_scale[part.phase, :, None, None]
            pixels = (item, slice(None), 0, slice(bands.start * (rows - 2), bands.stop * (rows - 2)))
            target = part.out[pixels]
            strip = sums.unflatten(0, (-1, across)).permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)
            strip = strip[:, : target.shape[1], :width]
            if part.bias is not None:
                strip += part.bias[:, None, None]
            if part.residual is not None:
                strip += part.residual[pixels]
            target.copy_(strip)


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    def random_codes(shape: Sequence[int]) -> Tensor:
        return torch.randint(-127, 128, tuple(shape), generator=generator, dtype=torch.int8)

    for dtype, filters, upsample, tolerance in [
        (torch.float16, 32, False, 2e-4),
        (torch.bfloat16, 32, True, 1.6e-3),
        (torch.float32, 5, False, 1e-6),
    ]:
        codes, weight = (
            random_codes(codes_shape(1, 64, 2, 17)),
            random_codes(_filter_shape(filters, 64, upsample)),
        )
        scales, weight_scale = (
            torch.rand(shape, generator=generator, dtype=torch.float32) / 256
            for shape in (codes.shape[:3], weight.shape[:2])
        )
        bias = random_values(generator, dtype, filters)
        residual = random_values(generator, dtype, *_result_shape(1, weight, 2, 17, upsample))
        args = (codes, scales, weight, weight_scale, bias, residual, None, 2, 17, dtype, upsample)
        yield Sample(f"{dtype}" + ", upsampled" * upsample, args, tolerance)


INT8_CONV = Op(
    "int8_conv2d(Tensor codes, Tensor scales, Tensor weight, Tensor weight_scale, Tensor? bias, "
    "Tensor? residual, Tensor? item_bias, SymInt height, SymInt width, ScalarType dtype, bool upsample) "
    "-> Tensor",
    "kitchen-vae",
    _check,
    _output,
    _reference,
    _samples,
)


@public(QUANTIZE_FILTERS)
def quantize_int8_conv_weight(weight: Tensor, upsample: bool = False) -> tuple[Tensor, Tensor]:
    """The codes and scales, one a filter, that `int8_conv2d` takes for a weight (K, C, 3, 3)."""
    return replayed(QUANTIZE_FILTERS, weight, bool(upsample))


@public(INT8_CONV)
def int8_conv2d(
    x: Int8Image | Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    item_bias: Tensor | None = None,
    upsample: bool = False,
) -> Tensor:
    """`fp16_conv2d` with 3 x 3 taps and padding 1, in INT8.

    x comes from `group_norm_silu_int8`, or is (N, C, H, W) in floats and is quantized here. `weight` and
    `weight_scale` come from `quantize_int8_conv_weight`, with the same `upsample`.
    """
    name, terms, upsample = INT8_CONV.name, (bias, residual, item_bias), bool(upsample)
    if isinstance(x, Int8Image):
        return replayed(
            INT8_CONV, x.codes, x.scales, weight, weight_scale, *terms, x.height, x.width, x.dtype, upsample
        )
    no_norm = x, None, None, 0, 0.0, False
    QUANTIZE_IMAGE.check(name, *no_norm)
    _check_operands(name, x.shape, x.device, x.dtype, weight, weight_scale, terms, upsample)
    image = QUANTIZE_IMAGE.prechecked(*no_norm)
    return INT8_CONV.prechecked(*image, weight, weight_scale, *terms, *x.shape[2:], x.dtype, upsample)
