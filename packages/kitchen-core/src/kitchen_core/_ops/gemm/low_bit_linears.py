"""The public linear layers and products of the low-bit formats."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._base.rounding import round_up
from kitchen_core._engine.functions import public
from kitchen_core._engine.replay import replayed
from kitchen_core._ops.common import codes, forms
from kitchen_core._ops.gemm.fp16_linear import FP16_LINEAR
from kitchen_core._ops.gemm.int8_layer import quantize_input
from kitchen_core._ops.gemm.low_bit_products import INT4_GEMM, PACKED_GEMV, SCALED_HALVES, Gemv
from kitchen_core._ops.gemm.packed_layer import has_few_rows, packed_int8_product, packed_linear
from kitchen_core._ops.gemm.terms import check_output_terms, fitted_terms
from kitchen_core._ops.quant import dequantizers
from kitchen_core._ops.quant.activation import NORMS, QUANTIZE_ACTIVATION, Activation, check_has_weight
from kitchen_core._ops.quant.dequantizers import expand
from kitchen_core._ops.quant.int4 import QUANTIZE_INT4, QUANTIZE_SMOOTHED
from kitchen_core._ops.quant.packing import BYTES, Packed, check_packed, check_scalar


def _check_layer(
    name: str, x: Tensor, width: int | None, weight: Packed, dtype: torch.dtype, *terms: Any
) -> None:
    codes.check_rows(name, "x", x, FLOATS)
    checks.tensor(name, "x", x, FLOATS, device=weight.data.device)
    n, k = weight.shape
    if (x.shape[-1] if width is None else width) != k:
        checks.refuse(name, "x", f"of shape {tuple(x.shape)}", f"of the weight's K = {k} columns")
    check_output_terms(name, (*x.shape[:-1], n), dtype, x.device, *terms)


@public(PACKED_GEMV)
def gguf_linear(
    x: Tensor, blocks: Tensor, ggml_type: int, bias: Tensor | None = None, *, recode: bool = False
) -> Tensor:
    """x W^T + bias in x's dtype, with W as `dequantize_gguf` takes it. It stays packed.

    `recode` runs the layer as ConvRot INT8, which quantizes x, unless x has at most 8 rows.
    """
    (x,), weight = forms.autocast(x), dequantizers.gguf_weight("gguf_linear", blocks, ggml_type)
    checks.one_of("gguf_linear", "recode", recode, (False, True))
    _check_layer("gguf_linear", x, None, weight, getattr(x, "dtype", FLOATS[0]), bias)
    return packed_linear(x, weight, bias, x.dtype, recode)


@public(PACKED_GEMV)
def gemv_awq_w4a16(
    x: Tensor,
    qweight: Tensor,
    wscales: Tensor,
    wzeros: Tensor,
    bias: Tensor | None = None,
    group_size: int = 64,
    *,
    recode: bool = False,
) -> Tensor:
    """x W^T + bias in wscales' dtype, for any number of rows. W = (nibble - 8) * wscales + wzeros.

    `qweight` is (N, K / 2), and the other two (K / group_size, N). `recode` is as in `gguf_linear`.
    """
    weight = Packed(qweight, "awq", wscales, wzeros, checks.plain(group_size))
    check_packed("gemv_awq_w4a16", weight, ("qweight", "wscales", "wzeros"))
    checks.one_of("gemv_awq_w4a16", "recode", recode, (False, True))
    _check_layer("gemv_awq_w4a16", x, None, weight, wscales.dtype, bias)
    return packed_linear(x, weight, bias, wscales.dtype, recode)


def int4_linear(
    x: Tensor, data: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype, rotation: int
) -> Tensor:
    q, row_scales = QUANTIZE_INT4(x, rotation, 0)
    if has_few_rows(x):
        return PACKED_GEMV(*Gemv(q, "int4", row_scales, scales, bias, dtype), *Packed(data, "int4"))
    return INT4_GEMM(q, row_scales, data, scales, bias, dtype)


@public(INT4_GEMM)
def convrot_w4a4_linear(
    x: Tensor,
    qweight: Tensor,
    wscales: Tensor,
    bias: Tensor | None = None,
    convrot_groupsize: int = 256,
    quant_group_size: int = 64,
    linear_dtype: str = "int4",
) -> Tensor:
    """x W^T + bias in x's dtype. x is rotated, and quantized by rows to `linear_dtype`: "int4" or "int8"."""
    name, rotation = "convrot_w4a4_linear", checks.plain(convrot_groupsize)
    checks.one_of(name, "linear_dtype", linear_dtype, ("int4", "int8"))
    weight = dequantizers.int4_weight(
        name, ("qweight", "wscales"), qweight, wscales, rotation, quant_group_size
    )
    _check_layer(name, x, None, weight, getattr(x, "dtype", FLOATS[0]), bias)
    if linear_dtype == "int4":
        return replayed(int4_linear, x, qweight, wscales, bias, x.dtype, rotation)
    return packed_int8_product(
        quantize_input(Activation(x, group_size=rotation)), weight, wscales, bias, x.dtype
    )


@public(PACKED_GEMV)
def w4a8_int8_linear(
    x: Tensor,
    qdata: Tensor,
    s_rel: Tensor,
    s_channel: Tensor,
    codebook: Tensor | None = None,
    correction: Tensor | None = None,
    bias: Tensor | None = None,
    group_size: int = 16,
    convrot_groupsize: int = 256,
    out_dtype: torch.dtype = torch.bfloat16,
    mma_packed: bool = False,
    input_act: str | None = None,
    input_act_weight: Tensor | None = None,
    input_act_eps: float | None = 0.0,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
    decode_lut: Tensor | None = None,
) -> Tensor:
    """ConvRot `int8_linear` on the codes that a weight of 3 to 6 bits decodes to, bit for bit.

    A weight with a `correction` is rounded to INT8 again. `mma_packed` must be False.
    """
    name, (group, rotation) = "w4a8_int8_linear", checks.plain((group_size, convrot_groupsize))
    checks.one_of(name, "mma_packed", mma_packed, (False,))
    weight = dequantizers.levels_weight(name, qdata, s_rel, s_channel, codebook, correction, group, rotation)
    act = "none" if input_act is None else input_act
    eps = forms.rms_eps(input_act_eps) if act in NORMS else 0.0
    call = Activation(x, act, forms.as_float(input_act_weight), eps, None, rotation)
    QUANTIZE_ACTIVATION.check(name, *call)
    check_has_weight(name, call)
    bias, residual, gate = fitted_terms(x, bias, residual, residual_scale)
    _check_layer(name, x, call.width, weight, out_dtype, bias, residual, gate)
    return packed_int8_product(
        quantize_input(call), weight, s_channel, bias, out_dtype, residual, gate, correction=correction
    )


def _scaled_mm(
    name: str, a: Packed, b: Packed, scale: Tensor, bias: Tensor | None, dtype: torch.dtype | None
) -> Tensor:
    """A code times its block's scale is exact in bf16."""
    dtype = torch.bfloat16 if dtype is None else dtype
    checks.tensor(
        name, "b", b.data, (b.data.dtype,), shape=(len(b.data), a.data.shape[1]), device=a.data.device
    )
    check_output_terms(name, (len(a.data), len(b.data)), dtype, a.data.device, bias)
    return SCALED_HALVES(expand(a, torch.bfloat16), expand(b, torch.bfloat16), scale, bias, dtype)


@public(SCALED_HALVES)
def scaled_mm_nvfp4(
    a: Tensor,
    b: Tensor,
    tensor_scale_a: Tensor,
    tensor_scale_b: Tensor,
    block_scale_a: Tensor,
    block_scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    alpha: Tensor | None = None,
) -> Tensor:
    """a b^T + bias, both in NVFP4. `alpha` replaces the product of the tensor scales. None means bf16."""
    name, left, right = (
        "scaled_mm_nvfp4",
        Packed(a, "nvfp4", block_scale_a),
        Packed(b, "nvfp4", block_scale_b),
    )
    check_packed(name, left, ("a", "block_scale_a"))
    check_packed(name, right, ("b", "block_scale_b"))
    if alpha is None:
        check_scalar(name, "tensor_scale_a", tensor_scale_a, a.device)
        check_scalar(name, "tensor_scale_b", tensor_scale_b, a.device)
        alpha = tensor_scale_a.float() * tensor_scale_b.float()
    check_scalar(name, "alpha", alpha, a.device)
    return _scaled_mm(name, left, right, alpha, bias, out_dtype)


@public(SCALED_HALVES)
def scaled_mm_mxfp8(
    a: Tensor,
    b: Tensor,
    block_scale_a: Tensor,
    block_scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """a b^T + bias, both in MXFP8. None means bf16."""
    name, left, right = (
        "scaled_mm_mxfp8",
        Packed(a, "mxfp8", block_scale_a),
        Packed(b, "mxfp8", block_scale_b),
    )
    check_packed(name, left, ("a", "block_scale_a"))
    check_packed(name, right, ("b", "block_scale_b"))
    return _scaled_mm(name, left, right, a.new_ones((), dtype=torch.float32), bias, out_dtype)


@public(QUANTIZE_SMOOTHED)
def quantize_svdquant_w4a4(
    x: Tensor,
    smooth: Tensor,
    lora_down: Tensor,
    pad_size: int = 256,
    act_unsigned: bool = False,
    lora_x: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Nibbles (P, K / 2) of x / smooth, their scales (K / 64, P), and (lora_x or x) lora_down in fp32.

    P is the rows of x, rounded up to `pad_size` with zeros.
    """
    name, pad_size = "quantize_svdquant_w4a4", checks.plain(pad_size)
    checks.tensor(name, "x", x, FLOATS, ndim=2)
    if not isinstance(pad_size, int) or pad_size < 1:
        checks.refuse(name, "pad_size", repr(pad_size), "a positive integer")
    arguments = x, smooth, round_up(x.shape[0], pad_size), bool(act_unsigned)
    QUANTIZE_SMOOTHED.check(name, *arguments)
    checks.tensor(name, "lora_down", lora_down, FLOATS, ndim=2, device=x.device)
    checks.tensor(name, "lora_down", lora_down, FLOATS, shape=(x.shape[1], lora_down.shape[1]))
    source = x if lora_x is None else lora_x
    checks.tensor(name, "lora_x", source, FLOATS, shape=x.shape, device=x.device)
    if source.dtype == lora_down.dtype != torch.float32:
        hidden = SCALED_HALVES(source, lora_down.T, x.new_ones((), dtype=torch.float32), None, torch.float32)
    else:
        with forms.no_autocast(x.device):
            hidden = source.float() @ lora_down.float()
    data, scales = QUANTIZE_SMOOTHED.prechecked(*arguments)
    return data, scales, functional.pad(hidden, (0, 0, 0, arguments[2] - x.shape[0]))


def svdquant_untiled(wgt: Tensor, wscales: Tensor, lora_up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Tiled storage is told by its rank. It is copied."""
    if wgt.ndim == 4:
        bands, groups = wgt.shape[:2]
        wgt = wgt.reshape(bands, groups, 128, 32).transpose(1, 2).reshape(128 * bands, 32 * groups)
    if wscales.ndim == 3:
        wscales = wscales.transpose(0, 1).flatten(1)
    return wgt, wscales, lora_up.transpose(1, 2).flatten(0, 1) if lora_up.ndim == 3 else lora_up


@public(FP16_LINEAR)
def scaled_mm_svdquant_w4a4(
    act: Tensor,
    wgt: Tensor,
    ascales: Tensor,
    wscales: Tensor,
    lora_act_in: Tensor,
    lora_up: Tensor,
    bias: Tensor | None = None,
    act_unsigned: bool = False,
) -> Tensor:
    """act wgt^T + lora_act_in lora_up^T + bias, in wscales' dtype, to which both operands are decoded."""
    name = "scaled_mm_svdquant_w4a4"
    for argument, tensor in (("wscales", wscales), ("lora_up", lora_up)):
        checks.tensor(name, argument, tensor, FLOATS)
    checks.tensor(name, "wgt", wgt, BYTES)
    if wgt.ndim == 4:
        checks.tensor(name, "wgt", wgt, BYTES, shape=(*wgt.shape[:2], 32, 128))
    wgt, wscales, lora_up = svdquant_untiled(wgt, wscales, lora_up)
    left = Packed(act, "svdquant_unsigned" if act_unsigned else "svdquant", ascales, None, 64)
    right, dtype = Packed(wgt, "svdquant", wscales, None, 64), wscales.dtype
    check_packed(name, left, ("act", "ascales"))
    check_packed(name, right, ("wgt", "wscales"))
    checks.tensor(name, "wgt", wgt, BYTES, shape=(len(wgt), act.shape[1]), device=act.device)
    checks.tensor(name, "lora_up", lora_up, FLOATS, ndim=2, device=act.device)
    checks.tensor(name, "lora_up", lora_up, FLOATS, shape=(len(wgt), lora_up.shape[1]))
    checks.tensor(
        name, "lora_act_in", lora_act_in, FLOATS, shape=(len(act), lora_up.shape[1]), device=act.device
    )
    check_output_terms(name, (len(act), len(wgt)), dtype, act.device, bias)
    branch = FP16_LINEAR(lora_act_in.to(dtype), lora_up.to(dtype), None, None, None)
    return FP16_LINEAR(expand(left, dtype), expand(right, dtype), bias, branch, wscales.new_ones(len(wgt)))
