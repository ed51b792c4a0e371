import torch

import kitchen_core as ck
from kitchen_core._ops.quant.packed_samples import random_packed
from simulator.workloads import WITH_MATRIX_UNIT, Budget, Workload, launch_budgets

N, K, Q4_K = 512, 3072, 12


def w4a4():
    weight = torch.randint(-128, 128, (N, K // 2), dtype=torch.int8)
    ck.convrot_w4a4_linear(torch.randn(512, K).bfloat16(), weight, torch.rand(N))


def blocks():
    return random_packed(None, "Q4_K", N, K, 0).data


WORKLOADS = [
    Workload(
        "w4a4",
        w4a4,
        WITH_MATRIX_UNIT,
        budgets={"gfx1100": Budget(0, 0.31, waves_per_simd=4), "gfx1201": Budget(0, 0.36, waves_per_simd=4)},
    ),
    Workload(
        "q4_k-expanded",
        lambda: ck.dequantize_gguf(blocks(), Q4_K),
        budgets=launch_budgets(590000, 587000, 593000),
    ),
    Workload(
        "q4_k-one-row",
        lambda: ck.gguf_linear(torch.randn(1, K).bfloat16(), blocks(), Q4_K),
        budgets=launch_budgets(362000, 343000, 346000),
    ),
]
