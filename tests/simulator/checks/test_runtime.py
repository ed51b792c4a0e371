"""The module API refuses what the real one refuses."""

import struct

import pytest
import torch

from simulator import SimulatorError, simulate
from simulator.checks.compiler import code_object
from simulator.module import Module


def test_grids_have_three_axes_and_the_last_wave_may_be_partial(probes):
    out = torch.zeros(24, 70, dtype=torch.int32)
    launch = probes.launch("coordinates", [2, 3, 4], 70, out)
    assert torch.equal(out, 1000 * torch.arange(24)[:, None] + torch.arange(70))
    assert (launch.kernel, launch.grid, launch.block) == ("coordinates", (2, 3, 4), (70, 1, 1))


def test_dynamic_lds(probes):
    words = torch.arange(64, dtype=torch.int32)
    assert probes.launch("reverse_in_dynamic_lds", [1], 64, words, lds_bytes=256).lds_bytes == 256
    assert words.tolist() == list(range(63, -1, -1))
    for size, message in [(252, "outside LDS"), (65537, "at most 65536 bytes")]:
        with pytest.raises(SimulatorError, match=message):
            probes.launch("reverse_in_dynamic_lds", [1], 64, words, lds_bytes=size)


@pytest.mark.parametrize(
    ("grid", "threads", "message"),
    [
        ([0], 64, "a dimension is zero"),
        ([1, 65536], 64, "a grid is at most"),
        ([1, 1, 65536], 64, "a grid is at most"),
        ([2**26], 64, "fewer than 2.32 threads"),
        ([1], 1025, "at most 1024 threads"),
        ([1], 96, "the kernel takes at most 64 threads"),
    ],
)
def test_oversized_launches(probes, grid, threads, message):
    with pytest.raises(SimulatorError, match=message):
        probes.launch("reverse_in_dynamic_lds", grid, threads, 0)


def test_missing_kernels_and_unloaded_modules(probes):
    with pytest.raises(SimulatorError, match="no kernel named cope"):
        probes.launch("cope", [1], 32)
    probes.unload()
    with pytest.raises(SimulatorError, match="not loaded"):
        probes.launch("copy", [1], 32)


@pytest.mark.parametrize("device", ["gfx1101", "gfx1201", "gfx90c"])
def test_code_for_another_target(device):
    with (
        simulate(device) as machine,
        pytest.raises(SimulatorError, match=f"for gfx1100, and device 0 is {device}"),
    ):
        Module(machine, code_object("probes", "gfx1100"))


def test_generic_code_runs_on_its_family_alone():
    with simulate("gfx1152", "gfx1201") as machine:
        Module(machine, code_object("gemm", "gfx11-generic"))
        machine.current_device = 1
        with pytest.raises(SimulatorError, match="for gfx11-generic, and device 1 is gfx1201"):
            Module(machine, code_object("gemm", "gfx11-generic"))


@pytest.mark.parametrize("image", [b"", b"\x7fELF" + bytes(60)], ids=["empty", "another machine's"])
def test_what_is_no_code_object(image):
    with simulate("gfx1201") as machine, pytest.raises(SimulatorError, match="the image is not"):
        Module(machine, image)


def test_modules_and_tensors_belong_to_one_device():
    with simulate("gfx1201", "gfx1201") as machine:
        machine.current_device, machine.stream = 1, 77
        module, total = Module(machine, code_object("probes", "gfx1201")), torch.zeros(1, dtype=torch.int32)
        launch = module.launch("add_one", [1], 32, total)
        assert (launch.device, launch.stream, machine.device_of(total[:]).index) == (1, 77, 1)
        with pytest.raises(SimulatorError, match="is on device 0, not on 1"):
            module.launch("add_one", [1], 32, machine.place(total.clone(), 0))
        machine.current_device = 0
        with pytest.raises(SimulatorError, match="loaded on device 1, and the current device is 0"):
            module.launch("add_one", [1], 32, total.clone())
        with pytest.raises(SimulatorError, match="invalid device ordinal 2"):
            machine.current_device = 2


def test_a_planned_failure_happens_once():
    total = torch.zeros(1, dtype=torch.int32)
    with simulate("gfx1201") as machine:
        module = Module(machine, code_object("probes", "gfx1201"))
        machine.fail_next_launch("out of resources")
        with pytest.raises(SimulatorError, match="out of resources"):
            module.launch("add_one", [1], 32, total)
        module.launch("add_one", [1], 32, total)
    assert (int(total), len(machine.launches)) == (32, 1)


@pytest.mark.parametrize("bit", [12, 14, 18], ids=["fp32 rounding", "fp16 rounding", "fp16 subnormals"])
def test_floating_point_modes_that_are_not_simulated(bit):
    code = bytearray(code_object("gemm", "gfx1201"))
    # The first kernel descriptor starts with its LDS, scratch and argument sizes. Word 12 has the modes.
    descriptor = code.index(struct.pack("<4I", 2048, 0, 32, 0))
    code[descriptor + 48 + bit // 8] ^= 1 << bit % 8
    with simulate("gfx1201") as machine, pytest.raises(SimulatorError, match="other than to nearest"):
        Module(machine, bytes(code)).launch("none", [1], 128, 0, 0, 0, 0, 0)
