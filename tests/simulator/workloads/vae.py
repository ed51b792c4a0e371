import torch

import kitchen_core as ck
from simulator.workloads import WITH_MATRIX_UNIT, Budget, Workload


def volume(*shape):
    return torch.randn(shape).half().contiguous(memory_format=torch.channels_last_3d)


def conv3d(channels, filters, side, padding, vector, lds=(1.75, 1.0), waves=4):
    """One output frame. The LDS budgets, for gfx1100 and gfx1201, are comfy-kitchen's counts."""
    extents = (1, side, side) if padding else (3, side + 2, side + 2)
    return Workload(
        f"conv3d-{channels}-to-{filters}",
        lambda: ck.fp16_conv3d(
            volume(1, channels, *extents), volume(filters, channels, 3, 3, 3), padding=padding
        ),
        WITH_MATRIX_UNIT,
        budgets={
            target: Budget(vector, lds_per_matrix=limit, waves_per_simd=waves)
            for target, limit in zip(WITH_MATRIX_UNIT, lds, strict=True)
        },
    )


CAUSAL = ((2, 0), 1, 1)

WORKLOADS = [
    conv3d(128, 128, 32, 0, vector=1.0),
    conv3d(384, 128, 32, CAUSAL, vector=0.8),
    conv3d(96, 96, 32, CAUSAL, vector=1.5),
    # A step spans taps, so each lane finds its own at every step.
    conv3d(48, 128, 32, CAUSAL, vector=2.0),
    # The narrow and the small tile use each fragment less often.
    conv3d(96, 3, 32, CAUSAL, vector=3.0, lds=(2.1, 1.35), waves=3),
    conv3d(512, 64, 8, CAUSAL, vector=2.5, lds=(2.5, 1.5)),
    Workload("group-norm", lambda: ck.group_norm_silu_pad3d(volume(1, 128, 2, 32, 32), torch.randn(128))),
    Workload("rms-norm", lambda: ck.rms_norm_silu_pad3d(volume(1, 96, 2, 32, 32), torch.randn(96))),
]
