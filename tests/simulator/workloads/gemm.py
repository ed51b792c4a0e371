import torch

import kitchen_core as ck
from simulator.workloads import WITH_MATRIX_UNIT, Budget, Workload

M, N, K = 512, 512, 3072


def int8(rows=M):
    weight = torch.randint(-127, 128, (N, K), dtype=torch.int8)
    ck.int8_linear(torch.randn(rows, K).bfloat16(), weight, torch.rand(N, 1), convrot=True)


def fp8():
    a, b = (torch.randn(rows, K).to(torch.float8_e4m3fn) for rows in (M, N))
    ck.scaled_mm_fp8(a, b.t(), torch.tensor(1.0), torch.tensor(1.0), out_dtype=torch.bfloat16)


def fp16():
    ck.fp16_linear(torch.randn(M, K).half(), torch.randn(N, K).half())


def budgets(gfx1201, gfx1100):
    """Each is (vector, LDS) instructions for a matrix one. The LDS limits are comfy-kitchen's counts."""
    return {"gfx1201": Budget(*gfx1201, waves_per_simd=4), "gfx1100": Budget(*gfx1100, waves_per_simd=4)}


WORKLOADS = [
    Workload("int8", int8, budgets=budgets((0.35, 30 / 64), (0.6, 56 / 64))),
    Workload("int8-one-row", lambda: int8(1)),
    Workload("fp8", fp8, WITH_MATRIX_UNIT, budgets=budgets((0.35, 30 / 64), (6, 56 / 32))),
    Workload("fp16", fp16, WITH_MATRIX_UNIT, budgets=budgets((0.35, 32 / 32), (0.6, 56 / 32))),
]
