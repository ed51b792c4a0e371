"""The public dequantizers of the low-bit formats."""

from typing import Any

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._engine.functions import public
from kitchen_core._engine.replay import replayed
from kitchen_core._ops.common import codes, tiles
from kitchen_core._ops.quant.convrot import DEQUANTIZE_CONVROT
from kitchen_core._ops.quant.expansion import EXPAND, check_row_scales
from kitchen_core._ops.quant.int8 import DEQUANTIZE_SIMPLE, QUANTIZE_ROWWISE
from kitchen_core._ops.quant.packing import BYTES, GGUF_TYPES, Packed, check_packed

_INDICES = (torch.int32, torch.int64)


def expand(
    weight: Packed, dtype: torch.dtype, row_scales: Tensor | None = None, group_size: int = 1
) -> Tensor:
    """Of a weight that has been checked."""
    return replayed(EXPAND.prechecked, *weight, dtype, row_scales, group_size)


def gguf_weight(op: str, blocks: Tensor, ggml_type: int) -> Packed:
    ggml_type = checks.plain(ggml_type)
    if not isinstance(ggml_type, int) or ggml_type not in GGUF_TYPES:
        known = ", ".join(f"{number} ({block.name})" for number, block in GGUF_TYPES.items())
        checks.refuse(op, "ggml_type", repr(ggml_type), f"one of {known}")
    weight = Packed(blocks, GGUF_TYPES[ggml_type].name)
    check_packed(op, weight, ("blocks",))
    return weight


def int4_weight(
    op: str, names: tuple[str, str], data: Tensor, scales: Tensor, rotation: int, group: int
) -> Packed:
    weight = Packed(data, "int4")
    check_packed(op, weight, names)
    check_int4_groups(op, weight.shape[1], rotation, group)
    check_row_scales(op, names[1], scales, weight)
    return weight


def check_int4_groups(op: str, depth: int, rotation: int, group: int) -> None:
    if group != 64 or depth % 64:
        checks.refuse(op, "quant_group_size", repr(group), f"64, and must divide K = {depth}")
    codes.check_group_size(op, "convrot_groupsize", rotation, depth)


def levels_weight(
    op: str,
    qdata: Tensor,
    s_rel: Any,
    s_channel: Tensor,
    codebook: Any,
    correction: Any,
    group: int,
    rotation: int,
) -> Packed:
    checks.tensor(op, "qdata", qdata, BYTES, ndim=2)
    checks.tensor(op, "s_rel", s_rel, (getattr(s_rel, "dtype", torch.float32),), ndim=2)
    checks.finite(op, "group_size", group, at_least=1)
    depth = group * s_rel.shape[1]
    widths = (3, 4, 5, 6) if getattr(codebook, "shape", None) == (8,) else (4, 3, 5, 6)
    bits = next((bits for bits in widths if bits * depth == 8 * qdata.shape[1]), None)
    if bits is None:
        allowed = f"3, 4, 5 or 6 bits wide for each of the K = {depth} columns that s_rel and group_size give"
        checks.refuse(op, "qdata", f"of shape {tuple(qdata.shape)}", allowed)
    weight = Packed(qdata, f"w{bits}a8", s_rel, codebook, group)
    check_packed(op, weight, ("qdata", "s_rel", "codebook"))
    check_row_scales(op, "s_channel", s_channel, weight)
    codes.check_group_size(op, "convrot_groupsize", rotation, depth)
    if correction is not None:
        checks.tensor(op, "correction", correction, FLOATS, shape=s_rel.shape[::-1], device=qdata.device)
    return weight


def _corrected(weight: Packed, s_channel: Tensor, correction: Tensor) -> Tensor:
    """The fp32 values of W4A8 with a correction, still rotated."""
    scaled = expand(weight, torch.int8).float().mul_(s_channel.reshape(-1, 1))
    return scaled.unflatten(1, (len(correction), weight.group)).add_(correction.T[..., None]).flatten(1)


def recorrected(weight: Packed, s_channel: Tensor, correction: Tensor) -> tuple[Tensor, Tensor]:
    """Those as INT8 codes and row scales."""
    return QUANTIZE_ROWWISE(_corrected(weight, s_channel, correction), 0)


@public(EXPAND)
def dequantize_gguf(blocks: Tensor, ggml_type: int, output_dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """(N, K) from GGUF's blocks, uint8 (N, bytes in a row). `ggml_type` is the integer id."""
    checks.one_of("dequantize_gguf", "output_dtype", output_dtype, FLOATS)
    return expand(gguf_weight("dequantize_gguf", blocks, ggml_type), output_dtype)


@public(EXPAND)
def dequantize_nvfp4(
    qx: Tensor,
    per_tensor_scale: Tensor,
    block_scales: Tensor,
    output_type: torch.dtype = torch.bfloat16,
    hi_first: bool = True,
) -> Tensor:
    """Undo `quantize_nvfp4`. Any padding stays."""
    name = "dequantize_nvfp4"
    checks.tensor(name, "per_tensor_scale", per_tensor_scale, FLOATS)
    weight = Packed(qx, "nvfp4" if hi_first else "nvfp4_low_first", block_scales, per_tensor_scale)
    check_packed(name, weight, ("qx", "block_scales", "per_tensor_scale"))
    checks.one_of(name, "output_type", output_type, FLOATS)
    return expand(weight, output_type)


@public(EXPAND)
def dequantize_mxfp8(qx: Tensor, block_scales: Tensor, output_type: torch.dtype = torch.bfloat16) -> Tensor:
    """Undo `quantize_mxfp8`. Any padding stays."""
    weight = Packed(qx, "mxfp8", block_scales)
    check_packed("dequantize_mxfp8", weight, ("qx", "block_scales"))
    checks.one_of("dequantize_mxfp8", "output_type", output_type, FLOATS)
    return expand(weight, output_type)


@public(EXPAND)
def dequantize_convrot_w4a4_weight(
    qdata: Tensor,
    scales: Tensor,
    convrot_groupsize: int = 256,
    quant_group_size: int = 64,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Undo `quantize_convrot_w4a4_weight`, with its rotation."""
    name, rotation = "dequantize_convrot_w4a4_weight", checks.plain(convrot_groupsize)
    weight = int4_weight(name, ("qdata", "scales"), qdata, scales, rotation, quant_group_size)
    checks.one_of(name, "output_dtype", output_dtype, FLOATS)
    return expand(weight, output_dtype, scales, rotation)


@public(EXPAND)
def dequantize_w4a8_int8_weight(
    qdata: Tensor,
    s_rel: Tensor,
    s_channel: Tensor,
    codebook: Tensor | None = None,
    correction: Tensor | None = None,
    group_size: int = 16,
    convrot_groupsize: int = 256,
    output_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Undo `quantize_w4a8_int8_weight` of 3 to 6 bits, with its rotation."""
    name, (group, rotation) = "dequantize_w4a8_int8_weight", checks.plain((group_size, convrot_groupsize))
    weight = levels_weight(name, qdata, s_rel, s_channel, codebook, correction, group, rotation)
    checks.one_of(name, "output_dtype", output_dtype, FLOATS)
    if correction is None:
        return expand(weight, output_dtype, s_channel, rotation)
    return rotate_int8_convrot_weight(_corrected(weight, s_channel, correction), rotation).to(output_dtype)


@public(EXPAND)
def prepare_int4_weight_for_int8_linear(weight: Tensor) -> Tensor:
    """Signed nibbles (N, K / 2) as int8 (N, K)."""
    check_packed("prepare_int4_weight_for_int8_linear", Packed(weight, "int4"), ("weight",))
    return expand(Packed(weight, "int4"), torch.int8)


@public(None)
def rotate_int8_convrot_weight(weight: Tensor, group_size: int) -> Tensor:
    """ConvRot's rotation of each group of columns, which is its own inverse. It is plain PyTorch."""
    name, group_size = "rotate_int8_convrot_weight", checks.plain(group_size)
    codes.check_rows(name, "weight", weight, FLOATS)
    codes.check_group_size(name, "group_size", group_size, weight.shape[-1])
    out = weight.new_empty(weight.shape)
    for _, (rows, part) in codes.row_chunks(weight, out):
        part.copy_(codes.rotate(rows.float(), group_size))
    return out


@public(DEQUANTIZE_CONVROT)
def dequantize_int8_embedding(
    q: Tensor, scale: Tensor, indices: Tensor, group_size: int, output_dtype_code: int, tiled: bool = False
) -> Tensor:
    """Those rows of an INT8 table (V, K), dequantized. A `group_size` of 0 means no rotation."""
    name, group_size = "dequantize_int8_embedding", checks.plain(group_size)
    checks.tensor(name, "q", q, (torch.int8,), ndim=2)
    checks.tensor(name, "indices", indices, _INDICES, device=q.device)
    checks.tensor(name, "scale", scale, FLOATS, device=q.device)
    checks.finite(name, "group_size", group_size, at_least=0)
    count, width = q.shape
    if scale.numel() not in (1, count):
        checks.refuse(name, "scale", f"of shape {tuple(scale.shape)}", f"of 1 or {count} elements")
    if tiled and (count % tiles.ROWS or width % tiles.DEPTH):
        checks.refuse(
            name, "q", f"of shape {(count, width)}", f"a multiple of ({tiles.ROWS}, {tiles.DEPTH}) when tiled"
        )
    flat = indices.reshape(-1)
    if tiled:
        by_tiles = q.reshape(count // tiles.ROWS, width // tiles.DEPTH, tiles.ROWS, tiles.DEPTH)
        rows = by_tiles[flat // tiles.ROWS, :, flat % tiles.ROWS].flatten(1)
    else:
        rows = q[flat]
    scales = scale.reshape(-1, 1).expand(count, 1)[flat]
    op, rotation = (DEQUANTIZE_CONVROT, (group_size,)) if group_size > 0 else (DEQUANTIZE_SIMPLE, ())
    op.check(name, rows, scales, *rotation, output_dtype_code)
    return op.prechecked(rows, scales, *rotation, output_dtype_code).view(*indices.shape, width)
