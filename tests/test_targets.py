"""The short set: `kitchen selftest` on every AMD target, in the simulator."""

import dataclasses
import re

import pytest

from families import GENERIC, RDNA
from kitchen_core import _cli
from kitchen_core._engine import verification
from kitchen_core._machine import discovery

# The target that code is built for, and the card that runs it.
CARDS = {target: target for target in RDNA} | {generic: cards[-1] for generic, cards in GENERIC.items()}


def built_only_for(target, plugin):
    if target not in plugin.index["built"]:
        pytest.skip(f"{plugin.wheel} is not built for {target}: add it to KITCHEN_ARCHS")
    narrowed = dataclasses.replace(plugin)
    vars(narrowed)["index"] = plugin.index | {"built": {target: plugin.index["built"][target]}}
    return narrowed


@pytest.mark.parametrize("target", CARDS)
def test_selftest_launches_every_kernel_that_is_shipped(target, request, monkeypatch, capsys):
    if "gfx" not in request.config.getoption("--backends"):
        pytest.skip("no target is being simulated")
    import simulator

    for wheel, plugin in list(discovery.plugins.items()):
        discovery.plugins[wheel] = built_only_for(target, plugin)
    launched = set()

    def check(op, kernel, gpu, real_check=verification.check):
        before = len(machine.launches)
        findings = real_check(op, kernel, gpu)
        if findings and len(machine.launches) > before:
            launched.add(kernel.op)
        return findings

    monkeypatch.setattr(verification, "check", check)
    with simulator.simulate(CARDS[target]) as machine:
        assert _cli.main(["selftest"]) == 0, capsys.readouterr().out
        gpus = [plugin.gpu(machine.devices()[0]) for plugin in discovery.plugins.values()]
    assert launched == {kernel.op for gpu in gpus for kernel in gpu.kernels}
    assert {launch.target for launch in machine.launches} == {target}
    images = (
        plugin.read_image(target, name)
        for plugin in discovery.plugins.values()
        for name in plugin.images(target)
    )
    shipped = {name.decode() for image in images for name in re.findall(rb"\0(\w+)\.kd(?=\0)", image)}
    assert {launch.kernel for launch in machine.launches} == shipped
