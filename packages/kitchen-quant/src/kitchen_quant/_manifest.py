"""The entry point: which ops this wheel has kernels for."""

from collections.abc import Callable

from torch import Tensor

from kitchen_core._plugin import Gpu, Kernel, Plugin
from kitchen_quant import _flat, _rows


def _too_large(_gpu: Gpu, x: Tensor, *_: object) -> str | None:
    return _rows.declines(x)


def _group_is_argument(index: int) -> Callable[..., str | None]:
    return lambda _gpu, *args: _rows.declines(args[0], args[index])


PLUGIN = Plugin(
    "kitchen_quant",
    [
        Kernel("quantize_per_tensor_fp8", "FP8 conversion", _flat.quantize_fp8),
        Kernel("dequantize_per_tensor_fp8", "FP8 conversion", _flat.dequantize_fp8),
        Kernel("stochastic_rounding_fp8", "FP8 conversion", _flat.round_fp8),
        Kernel("quantize_int8_tensorwise", "elementwise INT8", _flat.quantize_tensorwise),
        Kernel("dequantize_int8_simple_dtype", "elementwise INT8", _flat.dequantize_int8),
        Kernel("quantize_int8_rowwise", "ConvRot", _rows.quantize_rowwise, _too_large),
        Kernel("quantize_int8_convrot_weight", "ConvRot", _rows.quantize_convrot, _group_is_argument(1)),
        Kernel("quantize_int8_activation", "ConvRot", _rows.quantize_activation, _group_is_argument(5)),
        Kernel(
            "dequantize_int8_convrot_weight_dtype", "ConvRot", _rows.dequantize_convrot, _group_is_argument(2)
        ),
        Kernel("adaln", "AdaLN", _rows.adaln, _too_large),
        Kernel("rms_adaln", "AdaLN", _rows.rms_adaln, _too_large),
        Kernel("rms_gated_residual", "AdaLN", _rows.rms_gated_residual, _too_large),
    ],
)
