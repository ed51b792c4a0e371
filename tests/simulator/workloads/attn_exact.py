import torch

import kitchen_core as ck
from simulator.workloads import Budget, Workload


def attention(channels, dtype, rows, keys, **budgets):
    def call():
        ck.attention(*(torch.randn(1, 1, count, channels).to(dtype) for count in (rows, keys, keys)))

    label = f"D{channels}-{'fp16' if dtype == torch.float16 else 'bf16'}"
    return Workload(label, call, list(budgets), budgets=budgets)


def neighbourhoods():
    ck.na3d(*(torch.randn(1, 12, 16, 16, 1, 64).bfloat16() for _ in range(3)), (11, 11, 11))


# Each budget is the vector and the LDS instructions for each matrix one. RDNA2's dot products count as those.
WORKLOADS = [
    attention(
        128, torch.bfloat16, 128, 2048,
        gfx1201=Budget(2.3, 36 / 32, waves_per_simd=8),
        gfx1100=Budget(3.0, 68 / 32, waves_per_simd=6),
    ),
    attention(
        128, torch.float16, 128, 2048,
        gfx1201=Budget(2.3, 36 / 32, waves_per_simd=8),
        gfx1100=Budget(3.0, 68 / 32, waves_per_simd=6),
        gfx1030=Budget(0.06, 36 / 2048, waves_per_simd=4),
    ),
    attention(
        64, torch.float16, 128, 2048,
        gfx1201=Budget(4.8, 20 / 32, waves_per_simd=8),
        gfx1100=Budget(5.8, 36 / 32, waves_per_simd=6),
    ),
    attention(
        512, torch.bfloat16, 64, 1024,
        gfx1201=Budget(1.25, 46 / 32, waves_per_simd=4),
        gfx1100=Budget(6.1, 88 / 32, waves_per_simd=4),
    ),
    Workload(
        "na3d", neighbourhoods, ("gfx1100", "gfx1201"),
        budgets={"gfx1100": Budget(9.5, 1.26), "gfx1201": Budget(7.2, 0.066)},
    ),
]  # fmt: skip
