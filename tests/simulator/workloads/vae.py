import torch

import kitchen_core as ck
from simulator.workloads import Workload, launch_budgets, loop_budgets


def volume(*shape):
    return torch.randn(shape).half().contiguous(memory_format=torch.channels_last_3d)


def conv3d(channels, filters, side, padding, *limits, waves=4):
    """One output frame."""
    extents = (1, side, side) if padding else (3, side + 2, side + 2)
    return Workload(
        f"conv3d-{channels}-to-{filters}",
        lambda: ck.fp16_conv3d(
            volume(1, channels, *extents), volume(filters, channels, 3, 3, 3), padding=padding
        ),
        budgets=loop_budgets(*limits, waves=waves),
    )


def conv2d(int8=False):
    x, weight = volume(1, 128, 1, 32, 32)[:, :, 0], volume(128, 128, 1, 3, 3)[:, :, 0]
    if int8:
        ck.int8_conv2d(x, *ck.quantize_int8_conv_weight(weight))
    else:
        ck.fp16_conv2d(x, weight, padding=1)


CAUSAL = ((2, 0), 1, 1)

WORKLOADS = [
    conv3d(128, 128, 32, 0, (0.014, 0.016), (0.45, 1.25), (0.45, 0.72)),
    conv3d(384, 128, 32, CAUSAL, (0.011, 0.016), (0.25, 1.25), (0.25, 0.72)),
    conv3d(96, 96, 32, CAUSAL, (0.022, 0.02), (0.91, 1.53), (0.91, 0.92)),
    # A step spans taps, so each lane finds its own at every step.
    conv3d(48, 128, 32, CAUSAL, (0.031, 0.016), (1.89, 1.25), (1.82, 0.72)),
    # The narrow and the small tile use each fragment less often.
    conv3d(96, 3, 32, CAUSAL, (0.046, 0.03), (2.95, 2.1), (2.68, 1.35), waves=3),
    conv3d(512, 64, 8, CAUSAL, (0.032, 0.033), (2.25, 2.5), (1.85, 1.5)),
    Workload("conv2d-128-to-128", conv2d, budgets=loop_budgets((0.0142, 0.0153), (0.45, 1.25), (0.45, 0.72))),
    Workload(
        "int8-conv2d-128-to-128",
        lambda: conv2d(int8=True),
        budgets=loop_budgets((0.0051, 0.0152), (0.147, 0.62), (0.114, 0.36)),
    ),
    Workload(
        "group-norm",
        lambda: ck.group_norm_silu_pad3d(volume(1, 128, 2, 32, 32), torch.randn(128)),
        budgets=launch_budgets(148000, 135000, 135000),
    ),
    Workload(
        "rms-norm",
        lambda: ck.rms_norm_silu_pad3d(volume(1, 96, 2, 32, 32), torch.randn(96)),
        budgets=launch_budgets(135000, 117000, 121000),
    ),
]
