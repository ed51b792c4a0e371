import torch

import kitchen_core as ck
from simulator.workloads import Budget, Workload


def tokens(length=256, heads=4):
    return torch.randn(1, length, heads, 128).bfloat16()


def dense():
    keys = tokens(4096, 1).transpose(1, 2)
    ck.int8_attention(tokens(256, 1).transpose(1, 2), keys, keys)


def sparse():
    ck.sol_attn(tokens(256, 1), tokens(8192, 1), tokens(8192, 1), tau=0.5)


# The LDS limits are the counts of comfy-kitchen 0.2.44. The vector ones are a little above ours, and far
# below its 6.0 and 8.6 for dense attention and 11.5 and 12.1 for sparse.
WORKLOADS = [
    Workload("rope", lambda: ck.apply_rope(tokens(), tokens(), torch.randn(1, 256, 1, 64, 2, 2))),
    Workload(
        "int8_attention",
        dense,
        budgets={
            "gfx1201": Budget(vector_per_matrix=3.4, lds_per_matrix=38 / 64, waves_per_simd=8),
            "gfx1100": Budget(vector_per_matrix=3.9, lds_per_matrix=69 / 64, waves_per_simd=8),
        },
    ),
    Workload(
        "sol_attn",
        sparse,
        budgets={
            "gfx1201": Budget(vector_per_matrix=3.4, lds_per_matrix=68 / 64, waves_per_simd=7),
            "gfx1100": Budget(vector_per_matrix=3.9, lds_per_matrix=98 / 64, waves_per_simd=7),
        },
    ),
]
