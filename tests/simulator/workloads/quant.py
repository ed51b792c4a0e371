"""Kernels that should wait for memory and nothing else, on bf16 at real widths.

An RX 7900 XTX, the least favourable card, issues 16 vector instructions a lane for each byte that its memory
moves (96 CUs x 64 lanes x 2.5 GHz over 960 GB/s). So a kernel that moves 3 bytes an element can afford 48.
"""

import math
from dataclasses import dataclass

import torch

import kitchen_core as ck
from simulator.workloads import RDNA, Workload, above, apart, too_few_waves

ROWS = 24
E4M3 = torch.float8_e4m3fn


@dataclass(frozen=True)
class StreamBudget:
    """Limits on a whole launch, for each element of its result."""

    elements: int
    vector: float
    # Every operand once, those that the cache serves too.
    bytes_read: int

    def breaches(self, report):
        launch, counts = report.launch, report.launch.counts
        waves = math.prod(launch.grid) * math.prod(launch.block) / 32
        moved = counts.bytes_read + counts.bytes_written
        yield from apart("vector instructions an element", counts.vector * 32 / self.elements, self.vector)
        # Scales are read too, and the idle lanes of a block's last wave read copies.
        yield from above(
            "bytes read an element", counts.bytes_read / self.elements, self.bytes_read * 1.02 + 0.25
        )
        # A wave may have one narrow access, for a scale.
        yield from above(
            "accesses for each 16 bytes a lane", (counts.global_ - waves) * 32 * 16 / moved, 1.02
        )
        # A wave that spans two rows may meet itself, once, as it gathers a row's statistic.
        yield from above("bank conflicts a wave", counts.bank_conflicts / waves, 1.5)
        yield from above("misaligned accesses", counts.misaligned, 0)
        yield from too_few_waves(report, 8)


def _workload(label, width, call, vector, bytes_read):
    def run():
        call(torch.randn(ROWS, width).bfloat16())

    budget = StreamBudget(ROWS * width, vector, bytes_read)
    return Workload(f"{label}-{width}", run, budgets=dict.fromkeys(RDNA, budget))


def _folded(input_act, x):
    return ck.quantize_int8_activation(x, input_act, group_size=256)


def _modulated(x, norm_weight=None):
    return ck.quantize_int8_activation(
        x, "none" if norm_weight is None else "rms_norm", norm_weight, 0.0, x[0], 256
    )


def _scale():
    return torch.tensor(0.5)


WORKLOADS = [
    _workload("fp8", 3072, lambda x: ck.quantize_per_tensor_fp8(x, _scale()), 21, 2),
    _workload("fp8-dequantize", 3072, lambda x: ck.dequantize_per_tensor_fp8(x.to(E4M3), _scale()), 14, 1),
    _workload("fp8-stochastic", 3072, lambda x: ck.stochastic_rounding_fp8(x, x.to(torch.uint8)), 15, 3),
    _workload("rowwise", 5376, ck.quantize_int8_rowwise, 8.5, 2),
    _workload("tensorwise", 3072, lambda x: ck.quantize_int8_tensorwise(x, 0.5), 10, 2),
    _workload("dequantize", 3072, lambda x: ck.dequantize_int8_simple_dtype(x.char(), x[:, :1], 2), 13, 1),
    *(_workload("convrot", k, lambda x: _folded("none", x), 17, 2) for k in (3072, 5376, 7168, 8192, 14336)),
    _workload(
        "convrot-dequantize",
        3072,
        lambda x: ck.dequantize_int8_convrot_weight_dtype(x.char(), x[:, :1], 256, 2),
        23,
        1,
    ),
    _workload("gelu_tanh", 14336, lambda x: _folded("gelu_tanh", x), 24, 2),
    _workload("swiglu", 14336, lambda x: _folded("swiglu", x.repeat(1, 2)), 25, 4),
    _workload("situ", 8192, lambda x: _folded("situ", x.repeat(1, 2)), 50, 4),
    _workload("modulated", 5376, _modulated, 21, 4),
    _workload("rms_norm-modulated", 5376, lambda x: _modulated(x, x[1]), 25, 6),
    _workload("adaln", 3072, lambda x: ck.adaln(x, x[0], x[1]), 23, 6),
    _workload("rms_adaln", 3072, lambda x: ck.rms_adaln(x, x[0], x[1]), 18, 6),
    _workload("rms_gated_residual", 3072, lambda x: ck.rms_gated_residual(x, x[0], x.clone(), x[1]), 20, 8),
]
