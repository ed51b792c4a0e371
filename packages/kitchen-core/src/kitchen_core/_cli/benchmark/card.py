"""The clock, memory and measured limits of the current GPU."""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from kitchen_core._machine.platform import Device

# The first event may be reached a little before the host reads its clock.
_SLACK_MS = 1.0


def quickest_float(device: Device) -> torch.dtype:
    """The 16-bit type that models run in. RDNA2 has no bf16 arithmetic."""
    return torch.float16 if device.target.startswith("gfx10") else torch.bfloat16


class Lap(NamedTuple):
    gpu_ms: float
    host_ms: float
    # The GPU started before the host had queued everything.
    caught_up: bool
    # `gpu_ms` is from the host's clock.
    by_host: bool = False


class Card:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.torch_device = torch.device("cuda", device.index)

    def current(self) -> AbstractContextManager[object]:
        """The other methods work on torch's current device."""
        return torch.cuda.device(self.device.index)

    def time(self, work: Callable[[], object], head_start_ms: float = 0.0) -> Lap:
        """Time `work`. The GPU spins for `head_start_ms` first, so that short kernels run back to back."""
        cycles = int(head_start_ms * self._cycles_per_ms) if head_start_ms else 0
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        if cycles:
            torch.cuda._sleep(cycles)
        start.record()
        began = time.perf_counter()
        work()
        host_ms = (time.perf_counter() - began) * 1e3
        caught_up = start.query()
        end.record()
        end.synchronize()
        wall_ms, gpu_ms = (time.perf_counter() - began) * 1e3, start.elapsed_time(end)
        if 0 < gpu_ms < wall_ms + _SLACK_MS:
            return Lap(gpu_ms, host_ms, caught_up)
        # On Windows, HIP's events can give nothing, or less. The host's clock would count a head start.
        return self.time(work) if cycles else Lap(wall_ms, host_ms, caught_up, by_host=True)

    def clock_mhz(self) -> int | None:
        """Under load. torch asks the vendor's management library, which is often missing."""
        a, b = self._matrices()
        for _ in range(30):
            a @ b.T
        try:
            return torch.cuda.clock_rate(self.device.index) or None
        except Exception:
            return None
        finally:
            torch.cuda.synchronize()

    def peak_bytes(self, work: Callable[[], object]) -> int:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    @cached_property
    def copy_bytes_per_s(self) -> float:
        """Bytes read plus bytes written by a copy that no cache can hold."""
        size = min(2**30, self.device.memory_bytes // 8)
        source = torch.randn(size // 4, device=self.torch_device)
        target = torch.empty_like(source)
        return 2 * source.nbytes / self._seconds(lambda: target.copy_(source))

    @cached_property
    def matmul_per_s(self) -> float:
        """PyTorch's 16-bit matmul."""
        a, b = self._matrices()
        return 2 * len(a) ** 3 / self._seconds(lambda: a @ b.T)

    def _matrices(self) -> Tensor:
        size = 8192 if self.device.multiprocessors >= 48 else 4096
        return torch.randn(2, size, size, dtype=quickest_float(self.device), device=self.torch_device)

    def _seconds(self, work: Callable[[], object]) -> float:
        work()
        return statistics.median(self.time(work, head_start_ms=0.3).gpu_ms for _ in range(15)) / 1e3

    @cached_property
    def _cycles_per_ms(self) -> float:
        cycles = 2_000_000
        return cycles / min(self.time(lambda: torch.cuda._sleep(cycles)).gpu_ms for _ in range(3))
