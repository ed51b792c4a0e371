import torch

import kitchen_core as ck
from simulator.workloads import Workload


def rows(width=3072):
    return torch.randn(64, width).bfloat16()


WORKLOADS = [
    Workload("fp8", lambda: ck.quantize_per_tensor_fp8(rows(), torch.tensor(0.5))),
    Workload("int8-rowwise", lambda: ck.quantize_int8_rowwise(rows())),
    Workload("convrot", lambda: ck.quantize_int8_activation(rows(), group_size=256)),
    Workload("adaln", lambda: ck.adaln(rows(), rows()[0], rows()[0])),
]
