"""A simulated machine whose gfx1100 takes the process down. A child process imports it from here."""

import dataclasses
import faulthandler

from kitchen_core._machine import discovery
from simulator import Machine


class CrashingMachine(Machine):
    @classmethod
    def _start(cls, *arguments):
        plugin, kernel = discovery.kernels["quantize_int8_rowwise"]
        discovery.plugins = {plugin.wheel: dataclasses.replace(plugin, kernels=[kernel])}
        return super()._start(*arguments)

    def launch(self, launcher, device, args):
        if device.target == "gfx1100":
            faulthandler._sigsegv()
        return super().launch(launcher, device, args)
