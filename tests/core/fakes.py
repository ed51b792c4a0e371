"""A machine and a kernel wheel made of Python alone, for testing core's decisions."""

import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from families import FAMILIES
from kitchen_core._engine.declaration import declared
from kitchen_core._machine import discovery, platform
from kitchen_core._machine.plugin import Kernel, Plugin
from kitchen_core._sdk import INTERFACE

_ISAS = {"gfx1030": "gfx10.3", "gfx1100": "gfx11", "gfx1103": "gfx11", "gfx1201": "gfx12", "sm_90": "nvidia"}
# Here gfx10.3 stands for a family that lacks an element type.
_FAMILIES = FAMILIES | {"gfx10.3": {"multiplies": {"i8": 1}}}


class FakeMachine(platform.Platform):
    """Every CPU tensor counts as being on device number `current`."""

    def __init__(self, *targets, wave_size=32):
        self.cards = [
            platform.Device(
                "cuda" if target.startswith("sm_") else "hip", index, "Fake", target, 32, 2**34, wave_size
            )
            for index, target in enumerate(targets)
        ]
        self.current = 0
        self.in_capture = False

    def devices(self):
        return self.cards

    def device_of(self, tensor):
        return self.cards[self.current]

    def torch_device(self, device):
        return torch.device("cpu")

    def runtime_library(self, device):
        return "none"

    def driver(self, device):
        return "no driver"

    def capturing(self, device):
        return self.in_capture

    def alone(self, device):
        return None


class FakeWheel:
    """Stands in for kitchen-quant. Its kernels are the references, and log their calls."""

    def __init__(self, monkeypatch):
        self.calls = []
        # Called with the outputs after each kernel, to spoil them or to raise.
        self.fault = None
        launchers = SimpleNamespace(Context=lambda *args: SimpleNamespace(hopper=False), FIELDS={})
        monkeypatch.setitem(sys.modules, "kitchen_quant._launchers", launchers)

    def kernel(self, op, family="fake", **fields):
        def run(gpu, outputs, *args):
            self.calls.append((op, gpu.device.index))
            declared[op].run_reference(outputs, args)
            if self.fault:
                self.fault(outputs)

        return Kernel(op=op, family=family, run=run, **fields)

    def install(self, *kernels, built=("gfx1030", "gfx1100", "gfx1201", "sm_90")):
        plugin = Plugin(package="kitchen_quant", interface=INTERFACE, kernels=kernels)
        vars(plugin)["code_folder"] = Path("nowhere")
        vars(plugin)["index"] = {
            "wave_size": 32,
            "built": {target: {"isa": _ISAS[target], "runs_on": [target]} for target in built},
            "families": _FAMILIES,
            "buildable": {target: target for target in _ISAS},
        }
        discovery.plugins["kitchen-quant"] = plugin
        discovery.kernels.update({kernel.op: (plugin, kernel) for kernel in kernels})
        return self
