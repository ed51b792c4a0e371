import torch

import kitchen_core as ck
from simulator.workloads import Budget, Workload, launch_budgets, loop_budgets

M, N, K = 512, 512, 3072


def int8(rows=M):
    weight = torch.randint(-127, 128, (N, K), dtype=torch.int8)
    ck.int8_linear(torch.randn(rows, K).bfloat16(), weight, torch.rand(N, 1), convrot=True)


def fp8():
    a, b = (torch.randn(rows, K).to(torch.float8_e4m3fn) for rows in (M, N))
    ck.scaled_mm_fp8(a, b.t(), torch.tensor(1.0), torch.tensor(1.0), out_dtype=torch.bfloat16)


def halves(dtype):
    ck.fp16_linear(torch.randn(M, K).to(dtype), torch.randn(N, K).to(dtype))


WORKLOADS = [
    Workload(
        "int8",
        int8,
        budgets={
            "gfx1030": Budget(0.005, 0.016, waves_per_simd=4),
            "gfx1100": Budget(0, 0.62, waves_per_simd=4, whole_vector_per_matrix=0.35),
            "gfx1201": Budget(0, 0.36, waves_per_simd=4, whole_vector_per_matrix=0.35),
        },
    ),
    Workload("int8-one-row", lambda: int8(1), budgets=launch_budgets(49000, 47000, 46000)),
    Workload("fp8", fp8, budgets=loop_budgets((0.096, 0.016), (6, 1.25), (0, 0.36))),
    Workload(
        "fp16",
        lambda: halves(torch.float16),
        budgets=loop_budgets((0.005, 0.016), (0.32, 1.25), (0.25, 0.72)),
    ),
    Workload(
        "bf16",
        lambda: halves(torch.bfloat16),
        budgets=loop_budgets((0.052, 0.008), (0.32, 1.25), (0.25, 0.72)),
    ),
]
