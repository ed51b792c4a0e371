"""The clock, memory and measured limits of the current GPU."""

import statistics
import time
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch

from kitchen_core._machine.platform import Device


class Lap(NamedTuple):
    gpu_ms: float
    host_ms: float
    # The GPU started before the host had queued everything.
    caught_up: bool


class Card:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.torch_device = torch.device("cuda", device.index)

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
        return Lap(start.elapsed_time(end), host_ms, caught_up)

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
        """PyTorch's 16-bit matmul. RDNA2 has no bf16 arithmetic."""
        dtype = torch.float16 if self.device.target.startswith("gfx10") else torch.bfloat16
        size = 8192 if self.device.multiprocessors >= 48 else 4096
        a, b = torch.randn(2, size, size, dtype=dtype, device=self.torch_device)
        return 2 * size**3 / self._seconds(lambda: a @ b.T)

    def _seconds(self, work: Callable[[], object]) -> float:
        work()
        return statistics.median(self.time(work, head_start_ms=0.3).gpu_ms for _ in range(15)) / 1e3

    @cached_property
    def _cycles_per_ms(self) -> float:
        cycles = 2_000_000
        return cycles / min(self.time(lambda: torch.cuda._sleep(cycles)).gpu_ms for _ in range(3))
