"""The entry point: which ops this wheel has kernels for."""

from functools import partial

from torch import Tensor

from kitchen_core._plugin import Gpu, Kernel, Plugin
from kitchen_quant import _flat, _rows
from kitchen_quant._plan import SEGMENT


def _group_too_large(group_size: int) -> str | None:
    return f"the kernel rotates groups of up to {SEGMENT}, not {group_size}" if group_size > SEGMENT else None


def _convrot_declines(gpu: Gpu, x: Tensor, group_size: int, _seed: int) -> str | None:
    return _group_too_large(group_size) or _rows.too_large(gpu, x)


def _activation_declines(
    gpu: Gpu, x: Tensor, _act: str, _weight: object, _eps: float, _modulation: object, group_size: int
) -> str | None:
    return _group_too_large(group_size) or _rows.too_large(gpu, x)


def _inverse_declines(_gpu: Gpu, _q: Tensor, _scale: Tensor, group_size: int, _code: int) -> str | None:
    return _group_too_large(group_size)


_Kernel = partial(Kernel, replayable=True)

PLUGIN = Plugin(
    "kitchen_quant",
    [
        _Kernel("quantize_per_tensor_fp8", "FP8 conversion", _flat.quantize_fp8),
        _Kernel("dequantize_per_tensor_fp8", "FP8 conversion", _flat.dequantize_fp8),
        _Kernel("stochastic_rounding_fp8", "FP8 conversion", _flat.round_fp8),
        # It copies a given scale, which a replay would not.
        Kernel("quantize_int8_tensorwise", "elementwise INT8", _flat.quantize_tensorwise),
        _Kernel("dequantize_int8_simple_dtype", "elementwise INT8", _flat.dequantize_int8),
        _Kernel(
            "dequantize_int8_convrot_weight_dtype",
            "elementwise INT8",
            _flat.dequantize_convrot,
            _inverse_declines,
        ),
        _Kernel("quantize_int8_rowwise", "ConvRot", _rows.quantize_rowwise, _rows.too_large),
        _Kernel("quantize_int8_convrot_weight", "ConvRot", _rows.quantize_convrot, _convrot_declines),
        _Kernel("quantize_int8_activation", "ConvRot", _rows.quantize_activation, _activation_declines),
        _Kernel("adaln", "AdaLN", _rows.adaln, _rows.too_large),
        _Kernel("rms_adaln", "AdaLN", _rows.rms_adaln, _rows.too_large),
        _Kernel("rms_gated_residual", "AdaLN", _rows.rms_gated_residual, _rows.too_large),
    ],
)
