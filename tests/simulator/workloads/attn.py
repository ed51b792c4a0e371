import torch

import kitchen_core as ck
from simulator.workloads import Workload


def tokens(length=256, heads=4):
    return torch.randn(1, length, heads, 128).bfloat16()


WORKLOADS = [
    Workload("rope", lambda: ck.apply_rope(tokens(), tokens(), torch.randn(1, 256, 1, 64, 2, 2))),
]
