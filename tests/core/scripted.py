"""A card for the commands that time things, whose clock says what the test wants."""

from contextlib import nullcontext

import torch

from kitchen_core._cli.benchmark.card import Lap


class ClockedCard:
    """`cost(launches)` gives the milliseconds of a call, from the simulator's launches in it."""

    torch_device = torch.device("cpu")
    copy_bytes_per_s = matmul_per_s = 1e12
    current = nullcontext

    def __init__(self, machine, cost):
        self.device, self._machine, self._cost = machine.devices()[0], machine, cost

    def time(self, work, head_start_ms=0.0):
        before = len(self._machine.launches)
        work()
        return Lap(self._cost([launch.kernel for launch in self._machine.launches[before:]]), 0.01, False)

    def peak_bytes(self, work):
        return 0

    def release_memory(self):
        pass

    def clock_mhz(self):
        return 2400
