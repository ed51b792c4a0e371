import torch

import kitchen_core as ck
from simulator.workloads import WITH_MATRIX_UNIT, Workload


def volume(*shape):
    return torch.randn(shape).half().contiguous(memory_format=torch.channels_last_3d)


WORKLOADS = [
    Workload(
        "conv3d",
        lambda: ck.fp16_conv3d(volume(1, 128, 3, 34, 34), volume(128, 128, 3, 3, 3)),
        WITH_MATRIX_UNIT,
    ),
    Workload("group-norm", lambda: ck.group_norm_silu_pad3d(volume(1, 128, 2, 32, 32))),
]
