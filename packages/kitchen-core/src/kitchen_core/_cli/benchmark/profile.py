"""Where a whole model's GPU time goes."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity

from kitchen_core._machine import discovery
from kitchen_core._machine.platform import Device

_LISTED, _NAME_LENGTH = 14, 100


class Profile(NamedTuple):
    busy_ms: float
    # The share of that time which is not in one of Kitchen's kernels.
    outside: float
    longest_launch_ms: float
    # The kernels that take most of it.
    ms_by_kernel: dict[str, float]


def profile(work: Callable[[], object], device: Device) -> Profile | None:
    """None where torch has no profiler for the GPU, as on Windows with a Radeon."""
    if ProfilerActivity.CUDA not in torch.profiler.supported_activities():
        return None
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    launches = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    times: defaultdict[str, float] = defaultdict(float)
    for event in launches:
        times[event.name.removesuffix(".kd")[:_NAME_LENGTH]] += event.device_time / 1e3
    if not (total := sum(times.values())):
        return None
    ours = {name for plugin in discovery.plugins.values() for name in plugin.gpu(device).loaded_kernels}
    outside = sum(ms for name, ms in times.items() if name not in ours)
    listed = dict(sorted(times.items(), key=lambda item: -item[1])[:_LISTED])
    return Profile(total, outside / total, max(e.device_time for e in launches) / 1e3, listed)
