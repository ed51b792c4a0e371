import dataclasses

import pytest
import torch

from simulator import Report, simulate
from simulator.checks.compiler import code_object
from simulator.module import Module
from simulator.workloads import Budget, LaunchBudget


@pytest.fixture
def gemm():
    a, c = torch.zeros(32, 320, dtype=torch.int8), torch.zeros(32, 32)
    with simulate("gfx1201", profile=True) as machine:
        return Report.of(
            Module(machine, code_object("gemm", "gfx1201")).launch("none", [1], 128, a, a, c, 32, 320)
        )


def test_the_loop_of_a_gemm(gemm):
    counts = gemm.loop.counts
    assert gemm.loop.iterations == 4 * 10
    assert (counts.matrix, counts.global_, counts.bytes_read, counts.bytes_written) == (2, 1, 512, 0)
    assert counts.lds_bytes == 512 + 4 * 256
    assert gemm.loop.mnemonics("matrix") == {"v_wmma_i32_16x16x16_iu8": 2}
    assert "2048 bytes of LDS" in str(gemm)
    assert "v_wmma" in gemm.mnemonics()
    assert gemm.listing().count("v_wmma") == 2


@pytest.mark.parametrize(("outer", "inner", "iterations"), [(10, 50, 500), (50, 2, 50), (0, 0, None)])
def test_the_steady_state_is_where_the_work_is(probes, outer, inner, iterations):
    loop = Report.of(probes.launch("nested_loops", [1], 32, torch.zeros(32), outer, inner)).loop
    assert (loop and loop.iterations) == iterations


@pytest.mark.parametrize(
    ("target", "vgprs", "lds_bytes", "waves"),
    [
        ("gfx1201", 96, 0, 16),
        ("gfx1201", 97, 0, 12),
        ("gfx1100", 256, 0, 5),
        ("gfx1102", 256, 0, 4),
        ("gfx1030", 65, 0, 12),
        ("gfx1201", 24, 65536, 2),
        ("gfx1201", 24, 40000, 3),
    ],
)
def test_occupancy(gemm, target, vgprs, lds_bytes, waves):
    launch = dataclasses.replace(gemm.launch, target=target, vgprs=vgprs, lds_bytes=lds_bytes)
    assert Report(launch, None).waves_per_simd == waves


def test_a_budget_holds_at_its_limits_and_no_further(gemm):
    limits = {
        "vector_per_matrix": gemm.per_matrix("vector"),
        "lds_per_matrix": gemm.per_matrix("lds"),
        "bank_conflicts": gemm.loop.counts.bank_conflicts,
        "waves_per_simd": gemm.waves_per_simd,
    }
    assert not list(Budget(**limits).breaches(gemm))
    for name, limit in limits.items():
        tighter = limits | {name: limit + (0.1 if name == "waves_per_simd" else -0.1)}
        assert len(list(Budget(**tighter).breaches(gemm))) == 1
    assert list(Budget(**limits).breaches(Report(gemm.launch, None)))


def test_a_budget_more_than_a_fifth_above_the_count_is_loose(gemm):
    vector, lds = gemm.per_matrix("vector"), gemm.per_matrix("lds")
    conflicts = gemm.loop.counts.bank_conflicts
    assert not list(Budget(1.19 * vector, 1.19 * lds, conflicts).breaches(gemm))
    loose = list(Budget(1.21 * vector, 1.21 * lds, conflicts).breaches(gemm))
    assert ["is loose" in breach for breach in loose] == [True, True]
    total = gemm.launch.counts.vector + gemm.launch.counts.matrix
    breaches = [len(list(LaunchBudget(factor * total).breaches(gemm))) for factor in (0.99, 1, 1.19, 1.21)]
    assert breaches == [1, 0, 0, 1]
