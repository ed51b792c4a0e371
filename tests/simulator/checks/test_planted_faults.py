"""A tiled WMMA GEMM with one fault at a time. Most of them leave a functional run's numbers right."""

import re

import pytest
import torch

import kitchen_core
from kitchen_core._machine import code_archive
from simulator import SimulatorError, count, simulate
from simulator.checks.compiler import FAMILIES, WITH_WMMA, code_object
from simulator.checks.patching import without
from simulator.module import Module

M, N, K = 64, 96, 128
COUNTER_WAIT = re.compile(r"s_waitcnt |s_wait_(load|ds|km)cnt")


def multiply(target, kernel="none", code=None):
    """Whether the product is right, and the launch."""
    a, b = (torch.randint(-128, 128, (rows, K), dtype=torch.int8) for rows in (M, N))
    c = torch.zeros(M, N, dtype=torch.int32)
    with simulate(target, profile=True) as machine:
        module = Module(machine, code or code_object("gemm", target))
        launch = module.launch(kernel, [N // 32, M // 32], 128, a, b, c, N, K)
    return torch.equal(c, a.int() @ b.int().T), launch


@pytest.mark.parametrize("target", [*WITH_WMMA, "gfx1151", "gfx11-generic", "gfx12-generic"])
def test_the_sound_kernel_passes(target):
    right, launch = multiply(target)
    assert right
    assert launch.counts.matrix == M * N * K // 16**3
    assert launch.counts.bytes_read == 2 * M * N * K // 32
    assert launch.counts.bytes_written == 4 * M * N


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("no_barrier_after_stores", "uninitialized LDS|LDS race"),
        ("no_barrier_after_loads", "LDS race: .* with no barrier between"),
        (
            "read_past_the_end",
            rf"outside every tensor: lane 31 reads 16 bytes .* byte {N * K - 15} of argument 1",
        ),
        (
            "write_past_the_end",
            rf"outside every tensor: lane 31 writes 4 bytes .* byte {4 * M * N} of argument 2",
        ),
        ("past_the_lds", "outside LDS: lane 31 accesses 16 bytes at offset 2048"),
        ("unstaged_row", "uninitialized LDS: lane 15 reads"),
    ],
)
@pytest.mark.parametrize("target", WITH_WMMA)
def test_a_fault_in_the_source_stops_the_launch(target, kernel, message):
    with pytest.raises(SimulatorError, match=message) as error:
        multiply(target, kernel)
    assert re.search(
        rf"kernel {kernel} for {target}, workgroup \(.*\), wave \d, `\w+ .*` at 0x", str(error.value)
    )


def test_the_other_familys_lane_map_shows():
    with pytest.raises(SimulatorError, match="WMMA operand differs between the half-waves"):
        multiply("gfx1100", "other_familys_operands")
    assert not multiply("gfx1201", "other_familys_operands")[0]
    assert not multiply("gfx1100", "other_familys_results")[0]
    assert not multiply("gfx1201", "other_familys_results")[0]


@pytest.mark.parametrize("target", WITH_WMMA)
def test_each_wait_is_missed(target):
    messages, unnoticed = [], []
    for wait in (line for line in multiply(target)[1].profile if COUNTER_WAIT.match(line.text)):
        try:
            multiply(target, code=without(code_object("gemm", target), [wait]))
        except SimulatorError as error:
            messages.append(str(error))
        else:
            unnoticed.append(wait.text)
    # On gfx12 one fence waits for global loads where only a cache invalidation is in flight.
    assert unnoticed == ["s_wait_loadcnt 0x0"] * (target == "gfx1201")
    counters = ["loadcnt", "dscnt", "kmcnt"] if target == "gfx1201" else ["vmcnt", "lgkmcnt"]
    for expected in [*(f"before {name} has covered" for name in counters), "had not waited for"]:
        assert any(expected in message for message in messages), expected


def test_half_of_a_split_barrier_is_missed():
    profile = multiply("gfx1201")[1].profile
    for half, message in [("s_barrier_signal", "barrier deadlock"), ("s_barrier_wait", "uninitialized LDS")]:
        lines = [line for line in profile if line.text.startswith(half)]
        with pytest.raises(SimulatorError, match=message):
            multiply("gfx1201", code=without(code_object("gemm", "gfx1201"), lines))


@pytest.mark.parametrize(
    ("removed", "message"), [("s_barrier", "LDS"), (COUNTER_WAIT, "missing wait|LDS race")]
)
@pytest.mark.parametrize("target", FAMILIES)
def test_faults_in_the_shipped_gemms_main_loop(target, removed, message, monkeypatch):
    pytest.importorskip("kitchen_gemm")
    a, b = torch.ones(256, 1024, dtype=torch.int8), torch.ones(256, 1024, dtype=torch.int8)
    (report,) = count(target, lambda: kitchen_core.mm_int8(a, b.T), multiprocessors=1)
    lines = [line for line in report.loop.body if re.match(removed, line.text)]
    read = code_archive.read
    monkeypatch.setattr(code_archive, "read", lambda *where: without(read(*where), lines))
    with pytest.raises(RuntimeError, match=message):
        count(target, lambda: kitchen_core.mm_int8(a, b.T), multiprocessors=1)
