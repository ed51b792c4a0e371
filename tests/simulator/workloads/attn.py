import torch

import kitchen_core as ck
from simulator.workloads import Budget, Workload, launch_budgets


def tokens(length=256, heads=4):
    return torch.randn(1, length, heads, 128).bfloat16()


def dense():
    keys = tokens(4096, 1).transpose(1, 2)
    ck.int8_attention(tokens(256, 1).transpose(1, 2), keys, keys)


def sparse():
    ck.sol_attn(tokens(256, 1), tokens(8192, 1), tokens(8192, 1), tau=0.5)


WORKLOADS = [
    Workload(
        "rope",
        lambda: ck.apply_rope(tokens(), tokens(), torch.randn(1, 256, 1, 64, 2, 2)),
        budgets=launch_budgets(109000, 93000, 91000),
    ),
    Workload(
        "int8_attention",
        dense,
        budgets={
            "gfx1030": Budget(vector_per_matrix=0.28, lds_per_matrix=0.018, waves_per_simd=4),
            "gfx1201": Budget(vector_per_matrix=3.15, lds_per_matrix=38 / 64, waves_per_simd=8),
            "gfx1100": Budget(vector_per_matrix=3.9, lds_per_matrix=69 / 64, waves_per_simd=8),
        },
    ),
    Workload(
        "sol_attn",
        sparse,
        budgets={
            "gfx1030": Budget(vector_per_matrix=0.3, lds_per_matrix=0.02, waves_per_simd=4),
            "gfx1201": Budget(vector_per_matrix=3.2, lds_per_matrix=0.66, waves_per_simd=7),
            "gfx1100": Budget(vector_per_matrix=4.15, lds_per_matrix=1.18, waves_per_simd=7),
        },
    ),
]
