"""Kitchen: fast kernels for diffusion models, with comfy-kitchen's API."""

from kitchen_core._base import torch_version as _torch_version  # noqa: F401

# isort: split
from kitchen_core import _sdk, registry
from kitchen_core._base.errors import (
    ArgumentError,
    BackendError,
    BackendNotFoundError,
    BackendNotImplementedError,
    FallbackWarning,
    NoCapableBackendError,
)
from kitchen_core._engine.explanation import Explanation, Step, explain
from kitchen_core._engine.selection import (
    disable_backend,
    enable_backend,
    list_backends,
    set_backend_priority,
    use_backend,
)
from kitchen_core._machine import discovery as _discovery
from kitchen_core._ops.attn.attention_availability import (
    flash_attention_decode_gqa_is_available,
    flash_attention_decode_is_available,
    int8_attention_is_available,
    sol_attn_is_available,
    vsa2_attn_is_available,
)
from kitchen_core._ops.attn.attention_plan import sol_attn_plan
from kitchen_core._ops.attn.decode import (
    flash_attention_decode,
    flash_attention_decode_gqa,
    flash_attention_decode_step_merge,
    flash_attention_decode_tree_merge,
)
from kitchen_core._ops.attn.exact import attention
from kitchen_core._ops.attn.int8_attention import (
    PrequantizedInt8Attention,
    int8_attention,
    int8_attention_from_prequantized,
    prequantize_int8_attention,
)
from kitchen_core._ops.attn.key_order import sol_key_order
from kitchen_core._ops.attn.rope_api import (
    apply_rope,
    apply_rope1,
    apply_rope1_,
    apply_rope_,
    apply_rope_split_half,
    apply_rope_split_half1,
    apply_rope_split_half1_,
    apply_rope_split_half_,
    rms_rope,
    rms_rope1,
    rms_rope1_,
    rms_rope_,
    rms_rope_split_half,
    rms_rope_split_half1,
    rms_rope_split_half1_,
    rms_rope_split_half_,
)
from kitchen_core._ops.attn.sol_attn import sol_attn
from kitchen_core._ops.attn.sol_chunked import sol_attn_chunked
from kitchen_core._ops.attn.vsa2 import vsa2_attn
from kitchen_core._ops.attn.windows import na2d, na3d, window_attention
from kitchen_core._ops.common.memory import memmove, set_allocation_context
from kitchen_core._ops.gemm.fp16_linear import fp16_linear
from kitchen_core._ops.gemm.int8_linear import int8_linear, int8_linear_modulated, int8_linear_rms_modulated
from kitchen_core._ops.gemm.low_bit_linears import (
    convrot_w4a4_linear,
    gemv_awq_w4a16,
    gguf_linear,
    quantize_svdquant_w4a4,
    scaled_mm_mxfp8,
    scaled_mm_nvfp4,
    scaled_mm_svdquant_w4a4,
    w4a8_int8_linear,
)
from kitchen_core._ops.gemm.mm_int8 import mm_int8
from kitchen_core._ops.gemm.scaled_mm import scaled_mm_fp8, scaled_mm_v2
from kitchen_core._ops.quant.activation import quantize_int8_activation
from kitchen_core._ops.quant.adaln import adaln, rms_adaln, rms_gated_residual
from kitchen_core._ops.quant.bit_fields import from_blocked, swap_nibbles, to_blocked
from kitchen_core._ops.quant.block_floats import quantize_mxfp8, quantize_nvfp4
from kitchen_core._ops.quant.convrot import (
    dequantize_int8_convrot_weight,
    dequantize_int8_convrot_weight_dtype,
    quantize_and_rotate_rowwise,
    quantize_int8_convrot_weight,
)
from kitchen_core._ops.quant.dequantizers import (
    dequantize_convrot_w4a4_weight,
    dequantize_gguf,
    dequantize_int8_embedding,
    dequantize_mxfp8,
    dequantize_nvfp4,
    dequantize_w4a8_int8_weight,
    prepare_int4_weight_for_int8_linear,
    rotate_int8_convrot_weight,
)
from kitchen_core._ops.quant.fp8 import (
    dequantize_per_tensor_fp8,
    quantize_per_tensor_fp8,
    stochastic_rounding_fp8,
)
from kitchen_core._ops.quant.int4 import quantize_convrot_w4a4_weight
from kitchen_core._ops.quant.int8 import (
    dequantize_int8_simple,
    dequantize_int8_simple_dtype,
    quantize_int8_rowwise,
    quantize_int8_tensorwise,
)
from kitchen_core._ops.quant.levels import quantize_w4a8_int8_weight
from kitchen_core._ops.vae.conv3d import fp16_conv2d, fp16_conv3d
from kitchen_core._ops.vae.group_stats import group_norm_stats3d
from kitchen_core._ops.vae.int8_conv import int8_conv2d, quantize_int8_conv_weight
from kitchen_core._ops.vae.int8_image import Int8Image, group_norm_silu_int8
from kitchen_core._ops.vae.norm3d import group_norm_silu2d, group_norm_silu_pad3d, rms_norm_silu_pad3d

__all__ = [
    "ArgumentError",
    "BackendError",
    "BackendNotFoundError",
    "BackendNotImplementedError",
    "Explanation",
    "FallbackWarning",
    "Int8Image",
    "NoCapableBackendError",
    "PrequantizedInt8Attention",
    "Step",
    "adaln",
    "apply_rope",
    "apply_rope1",
    "apply_rope1_",
    "apply_rope_",
    "apply_rope_split_half",
    "apply_rope_split_half1",
    "apply_rope_split_half1_",
    "apply_rope_split_half_",
    "attention",
    "convrot_w4a4_linear",
    "dequantize_convrot_w4a4_weight",
    "dequantize_gguf",
    "dequantize_int8_convrot_weight",
    "dequantize_int8_convrot_weight_dtype",
    "dequantize_int8_embedding",
    "dequantize_int8_simple",
    "dequantize_int8_simple_dtype",
    "dequantize_mxfp8",
    "dequantize_nvfp4",
    "dequantize_per_tensor_fp8",
    "dequantize_w4a8_int8_weight",
    "disable_backend",
    "enable_backend",
    "explain",
    "flash_attention_decode",
    "flash_attention_decode_gqa",
    "flash_attention_decode_gqa_is_available",
    "flash_attention_decode_is_available",
    "flash_attention_decode_step_merge",
    "flash_attention_decode_tree_merge",
    "fp16_conv2d",
    "fp16_conv3d",
    "fp16_linear",
    "from_blocked",
    "gemv_awq_w4a16",
    "gguf_linear",
    "group_norm_silu2d",
    "group_norm_silu_int8",
    "group_norm_silu_pad3d",
    "group_norm_stats3d",
    "int8_attention",
    "int8_attention_from_prequantized",
    "int8_attention_is_available",
    "int8_conv2d",
    "int8_linear",
    "int8_linear_modulated",
    "int8_linear_rms_modulated",
    "list_backends",
    "memmove",
    "mm_int8",
    "na2d",
    "na3d",
    "prepare_int4_weight_for_int8_linear",
    "prequantize_int8_attention",
    "quantize_and_rotate_rowwise",
    "quantize_convrot_w4a4_weight",
    "quantize_int8_activation",
    "quantize_int8_conv_weight",
    "quantize_int8_convrot_weight",
    "quantize_int8_rowwise",
    "quantize_int8_tensorwise",
    "quantize_mxfp8",
    "quantize_nvfp4",
    "quantize_per_tensor_fp8",
    "quantize_svdquant_w4a4",
    "quantize_w4a8_int8_weight",
    "registry",
    "rms_adaln",
    "rms_gated_residual",
    "rms_norm_silu_pad3d",
    "rms_rope",
    "rms_rope1",
    "rms_rope1_",
    "rms_rope_",
    "rms_rope_split_half",
    "rms_rope_split_half1",
    "rms_rope_split_half1_",
    "rms_rope_split_half_",
    "rotate_int8_convrot_weight",
    "scaled_mm_fp8",
    "scaled_mm_mxfp8",
    "scaled_mm_nvfp4",
    "scaled_mm_svdquant_w4a4",
    "scaled_mm_v2",
    "set_allocation_context",
    "set_backend_priority",
    "sol_attn",
    "sol_attn_chunked",
    "sol_attn_is_available",
    "sol_attn_plan",
    "sol_key_order",
    "stochastic_rounding_fp8",
    "swap_nibbles",
    "to_blocked",
    "use_backend",
    "vsa2_attn",
    "vsa2_attn_is_available",
    "w4a8_int8_linear",
    "window_attention",
]
__version__ = _discovery.VERSION

# Last: a kernel wheel imports the ops above from this module.
_discovery.discover(_sdk.INTERFACE)
