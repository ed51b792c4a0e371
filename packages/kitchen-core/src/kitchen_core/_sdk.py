"""The names that Kitchen's other wheels may use, beside the public ones and their own folder of `_ops`."""

from kitchen_core._base import checks, torch_private
from kitchen_core._base.bench_case import Case
from kitchen_core._base.dtypes import DTYPE_CODES, FLOAT8S, FLOATS
from kitchen_core._base.problem import Problem
from kitchen_core._base.rounding import ceil_div, round_up
from kitchen_core._base.variables import is_strict
from kitchen_core._engine.dispatch import runs_on_kernel, why_no_kernel, worth_calling
from kitchen_core._engine.functions import public_functions
from kitchen_core._engine.recorder import recording
from kitchen_core._engine.replay import replayed
from kitchen_core._engine.signature import signature
from kitchen_core._engine.tuning import torch_always_wins, torch_wins
from kitchen_core._engine.warning import warn_once
from kitchen_core._machine import discovery, platform
from kitchen_core._machine.device_option import Subparsers, add_device, chosen_device
from kitchen_core._machine.launch_trace import scratch
from kitchen_core._machine.platform import Device
from kitchen_core._machine.plugin import Gpu, Kernel, Plugin
from kitchen_core._ops.attn.attention_choice import int8_attention_pays
from kitchen_core._ops.attn.attention_plan import MAX_HEAD_DIM
from kitchen_core._ops.attn.exact import MAX_EXACT_HEAD_DIM
from kitchen_core._ops.attn.int8_attention import int8_attention_like_q
from kitchen_core._ops.attn.key_order import BLOCK
from kitchen_core._ops.attn.rope_tokens import Stream, rope_tokens, takes_tokens
from kitchen_core._ops.attn.sol_attn import TOKEN_BUDGETS
from kitchen_core._ops.attn.sol_reference import exact_shares
from kitchen_core._ops.common import tiles
from kitchen_core._ops.common.chunks import chunks
from kitchen_core._ops.common.codes import SCALE_FLOOR
from kitchen_core._ops.gemm.int8_layer import Int8Input, int8_product, quantize_input
from kitchen_core._ops.gemm.low_bit_linears import int4_linear, svdquant_untiled
from kitchen_core._ops.gemm.packed_layer import has_few_rows, packed_int8_product, packed_linear, rotation_for
from kitchen_core._ops.quant.activation import LEAD_UNIT, Activation
from kitchen_core._ops.quant.dequantizers import expand
from kitchen_core._ops.quant.packed_samples import random_packed
from kitchen_core._ops.quant.packing import (
    GGUF_TYPES,
    PACKINGS,
    Packed,
    beyond_kernels,
    for_launcher,
)

# Each manifest repeats it, and a wheel with another is refused. Raise it when a schema, a code or a workspace
# plan changes, or a name here does.
INTERFACE = 1

__all__ = [
    "BLOCK",
    "DTYPE_CODES",
    "FLOAT8S",
    "FLOATS",
    "GGUF_TYPES",
    "INTERFACE",
    "LEAD_UNIT",
    "MAX_EXACT_HEAD_DIM",
    "MAX_HEAD_DIM",
    "PACKINGS",
    "SCALE_FLOOR",
    "TOKEN_BUDGETS",
    "Activation",
    "Case",
    "Device",
    "Gpu",
    "Int8Input",
    "Kernel",
    "Packed",
    "Plugin",
    "Problem",
    "Stream",
    "Subparsers",
    "add_device",
    "beyond_kernels",
    "ceil_div",
    "checks",
    "chosen_device",
    "chunks",
    "exact_shares",
    "expand",
    "for_launcher",
    "has_few_rows",
    "int4_linear",
    "int8_attention_like_q",
    "int8_attention_pays",
    "int8_product",
    "is_strict",
    "packed_int8_product",
    "packed_linear",
    "platform",
    "public_functions",
    "quantize_input",
    "random_packed",
    "recording",
    "replayed",
    "require",
    "rope_tokens",
    "rotation_for",
    "round_up",
    "runs_on_kernel",
    "scratch",
    "signature",
    "svdquant_untiled",
    "takes_tokens",
    "tiles",
    "torch_always_wins",
    "torch_private",
    "torch_wins",
    "warn_once",
    "why_no_kernel",
    "worth_calling",
]


def require(wheel: str, interface: int) -> None:
    """For a wheel that has no manifest: refuse to be imported beside a core that it does not match."""
    try:
        if wheel in discovery.skipped:
            raise ImportError(discovery.skipped[wheel].removeprefix("ImportError: "))
        discovery.check_interface(interface, INTERFACE)
    except ImportError as error:
        raise ImportError(
            f"{wheel} cannot be used: {error}. To mend it, run: {discovery.mend(wheel)}"
        ) from None
