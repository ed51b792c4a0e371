"""The quantizers of NVFP4 and MXFP8: tiny floats, with a swizzled scale for each 16 or 32 columns."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._base.rounding import round_up
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._ops.common import codes, draws
from kitchen_core._ops.quant import bit_fields
from kitchen_core._ops.quant.packing import E4M3, E8M0, check_scalar


def _check_matrix(name: str, x: Tensor, block: int) -> None:
    checks.tensor(name, "x", x, FLOATS, ndim=2)
    if x.shape[1] % block:
        checks.refuse(
            name, "x", f"of shape {tuple(x.shape)}", f"a multiple of {block} wide, unless pad_{block}x is set"
        )


def _padded(name: str, x: Tensor, block: int, pads: bool) -> Tensor:
    checks.tensor(name, "x", x, FLOATS, ndim=2)
    rows, columns = (-extent % block for extent in x.shape)
    return functional.pad(x, (0, columns, 0, rows)) if pads and (rows or columns) else x


def _scales_for(x: Tensor, block: int) -> Tensor:
    return x.new_empty((round_up(x.shape[0], 128), round_up(x.shape[1] // block, 4)), dtype=torch.uint8)


def _in_blocks(
    outputs: tuple[Tensor, Tensor], x: Tensor, block: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Some rows in fp32, by blocks, with the places of their codes and scales."""
    scales = x.new_empty((len(x), x.shape[1] // block), dtype=torch.uint8)
    for _, (rows, data, own) in codes.row_chunks(x, outputs[0], scales):
        yield rows.float().unflatten(1, (-1, block)), data, own
    outputs[1].copy_(bit_fields.to_blocked(scales, flatten=False))


def _check_nvfp4(name: str, x: Tensor, whole: Tensor, _hi_first: bool) -> None:
    _check_matrix(name, x, 16)
    check_scalar(name, "per_tensor_scale", whole, x.device)


def _nvfp4(outputs: tuple[Tensor, Tensor], x: Tensor, whole: Tensor, hi_first: bool) -> None:
    whole = whole.float().reshape(1, 1)
    for blocks, data, scales in _in_blocks(outputs, x, 16):
        largest = codes.finite_or_nan(blocks.abs().amax(-1))
        wanted = (largest / torch.full_like(whole, 6) / whole).masked_fill(largest == 0, 0)
        scales.copy_(wanted.clamp(-448, 448).to(E4M3).view(torch.uint8).masked_fill(wanted.isnan(), 0x7F))
        steps = (whole * scales.view(E4M3).float())[..., None]
        y = blocks / steps
        size = y.abs().contiguous()
        # A tie goes to the even code.
        nibbles = torch.bucketize(size, size.new_tensor([0.25, 1.25, 2.5, 5.0]), out_int32=True)
        nibbles += torch.bucketize(size, size.new_tensor([0.75, 1.75, 3.5]), out_int32=True, right=True)
        packed = bit_fields.pack(((nibbles + 8 * y.signbit()) * (steps.abs() > 0)).byte().flatten(1), 4)
        data.copy_(bit_fields.swap_nibbles(packed) if hi_first else packed)


def _nvfp4_samples(generator: torch.Generator) -> Iterator[Sample]:
    yield Sample("bf16", (draws.normal(generator, 3, 80).bfloat16(), draws.scalar(0.002), True), 0.0)


QUANTIZE_NVFP4 = Op(
    "quantize_nvfp4(Tensor x, Tensor per_tensor_scale, bool hi_first) -> (Tensor, Tensor)",
    "kitchen-quant",
    _check_nvfp4,
    lambda x, *_: (x.new_empty((x.shape[0], x.shape[1] // 2), dtype=torch.uint8), _scales_for(x, 16)),
    _nvfp4,
    _nvfp4_samples,
)


def _mxfp8(outputs: tuple[Tensor, Tensor], x: Tensor) -> None:
    for blocks, data, scales in _in_blocks(outputs, x, 32):
        largest = blocks.abs().amax(-1)
        finite, bits = largest.isfinite(), (largest / torch.full_like(largest, 448)).view(torch.int32)
        exponents = ((bits + 0x7FFFFF) >> 23) * (finite & (bits > 1 << 22))
        scales.copy_(exponents.masked_fill(~finite, 255))
        inverse = (254 - exponents << 23).view(torch.float32)
        steps = (blocks * inverse[..., None]).masked_fill(~finite[..., None], 0)
        data.copy_(steps.clamp(-448, 448).to(E4M3).view(torch.uint8).flatten(1))


QUANTIZE_MXFP8 = Op(
    "quantize_mxfp8(Tensor x) -> (Tensor, Tensor)",
    "kitchen-quant",
    lambda name, x: _check_matrix(name, x, 32),
    lambda x: (x.new_empty(x.shape, dtype=torch.uint8), _scales_for(x, 32)),
    _mxfp8,
    lambda generator: [Sample("fp16", (draws.normal(generator, 3, 96).half(),), 0.0)],
)


@public(QUANTIZE_NVFP4)
def quantize_nvfp4(
    x: Tensor, per_tensor_scale: Tensor, epsilon: float = 0.0, pad_16x: bool = False, hi_first: bool = True
) -> tuple[Tensor, Tensor]:
    """uint8 (R, K / 2) and swizzled e4m3 scales. `per_tensor_scale` is usually the largest magnitude / 2688.

    `pad_16x` pads both axes with zeros to multiples of 16. `epsilon` has no effect.
    """
    data, scales = QUANTIZE_NVFP4(_padded("quantize_nvfp4", x, 16, pad_16x), per_tensor_scale, bool(hi_first))
    return data, scales.view(E4M3)


@public(QUANTIZE_MXFP8)
def quantize_mxfp8(x: Tensor, pad_32x: bool = False) -> tuple[Tensor, Tensor]:
    """e4m3 (R, K) and swizzled e8m0 scales. `pad_32x` pads both axes with zeros to multiples of 32."""
    data, scales = QUANTIZE_MXFP8(_padded("quantize_mxfp8", x, 32, pad_32x))
    return data.view(E4M3), scales.view(E8M0)
