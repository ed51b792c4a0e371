"""Each check from both sides: what it must stop, and the nearest thing that it must allow."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from simulator import SimulatorError, simulate
from simulator.checks.compiler import code_object
from simulator.checks.patching import without
from simulator.module import Module


def words(count):
    return torch.arange(count, dtype=torch.int32)


def test_the_gaps_of_a_view_are_outside_it(probes):
    view, out = words(96)[::3], words(32)
    probes.launch("copy", [1], 32, view, out, 3)
    assert torch.equal(out, view)
    with pytest.raises(SimulatorError, match=r"lane 1 reads 4 bytes .* in a gap of the view"):
        probes.launch("copy", [1], 32, view, out, 2)


def test_a_tensor_that_was_not_handed_over_is_outside(probes):
    other = words(32)
    with pytest.raises(SimulatorError, match="outside every tensor"):
        probes.launch("copy", [1], 32, other.data_ptr(), words(32), 1)


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(1, 3)), min_size=3, max_size=3),
    st.permutations(range(3)),
)
def test_a_view_is_exactly_its_elements(slices, order):
    # The storage outlasts the probes: what follows it on the heap may be the kernel's own arguments.
    whole = words(128)[:120].view(4, 5, 6)
    view = whole[tuple(slice(start, None, step) for start, step in slices)].permute(order)
    first, out, reached = int(view.min()), words(2), set()
    with simulate("gfx1201") as machine:
        module = Module(machine, code_object("probes", "gfx1201"))
        for index in range(first, 125):
            try:
                module.launch("copy", [1], 2, view, out, index - first)
            except SimulatorError:
                continue
            reached.add(int(out[1]))
    assert reached == set(view.flatten().tolist())


def test_misaligned_vector_accesses_are_counted_and_others_refused(probes):
    shifted = torch.zeros(130, dtype=torch.uint8)[2:]
    assert probes.launch("copy", [1], 32, words(32), words(32), 1).counts.misaligned == 0
    assert probes.launch("copy", [1], 32, shifted, words(32), 1).counts.misaligned == 1
    with pytest.raises(SimulatorError, match="misaligned scalar load"):
        probes.launch("uniform_load", [1], 32, shifted, words(32))
    with pytest.raises(SimulatorError, match="misaligned atomic"):
        probes.launch("add_one", [1], 32, shifted)


def test_an_endless_loop(probes):
    probes.launch("spin", [1], 32, torch.ones(1))
    with pytest.raises(SimulatorError, match="endless loop"):
        probes.launch("spin", [1], 32, torch.zeros(1))


def test_registers_start_as_nan_in_every_format(probes):
    out = torch.zeros(32)
    probes.launch("unwritten_register", [1], 32, out)
    assert all(out.view(dtype).isnan().all() for dtype in (torch.float32, torch.float16, torch.bfloat16))


def test_scalar_loads_return_in_any_order(probes):
    with pytest.raises(SimulatorError, match="missing wait: s20 is read"):
        probes.launch("scalar_loads_in_any_order", [1], 32, words(2))


def test_a_pending_load_must_not_be_overwritten(probes):
    with pytest.raises(SimulatorError, match="missing wait: v7 is overwritten"):
        probes.launch("overwrite_a_pending_load", [1], 32, words(1))


def test_stores_race_only_with_other_values_in_the_same_bytes(probes):
    out = torch.zeros(128, dtype=torch.uint8)
    for step, differ in [(1, 1), (0, 0)]:
        probes.launch("store_bytes", [1], 128, out.zero_(), step, differ)
        assert (out == 1).all()
    with pytest.raises(SimulatorError, match="LDS race: lane 0 writes offset 0"):
        probes.launch("store_bytes", [1], 128, out, 0, 1)


def test_a_barrier_publishes_only_global_stores_that_were_waited_for(probes, target):
    out = words(64)
    profile = probes.launch("hand_over", [1], 64, words(64) * 0, out).profile
    assert torch.equal(out, words(64).flip(0))
    waits = [line for line in profile if re.match("s_waitcnt_vscnt|s_wait_storecnt", line.text)]
    with (
        simulate(target) as machine,
        pytest.raises(SimulatorError, match=r"global memory race: .* not waited"),
    ):
        Module(machine, without(code_object("probes", target), waits)).launch(
            "hand_over", [1], 64, words(64), out
        )


def test_workgroups_must_not_read_each_others_stores(probes):
    probes.launch("shift", [4], 32, words(192), 0)
    for neighbour in (-1, 1):
        with pytest.raises(SimulatorError, match="race between workgroups: this one reads"):
            probes.launch("shift", [4], 32, words(192), neighbour)


def test_workgroups_may_store_only_the_same_value_to_one_place(probes):
    probes.launch("store_block_number", [2], 32, words(32), 0)
    with pytest.raises(SimulatorError, match="race between workgroups: this one changes"):
        probes.launch("store_block_number", [2], 32, words(32), 1 << 24)


@pytest.mark.parametrize(
    ("kernel", "stride", "conflicts"),
    [
        ("words", 0, 0),
        ("words", 1, 0),
        ("words", 2, 1),
        ("words", 32, 31),
        ("words", 31, 0),
        ("chunks", 1, 0),
        ("chunks", 4, 12),
        ("chunks", 8, 28),
        ("chunks", 9, 0),
    ],
)
def test_bank_conflicts(probes, kernel, stride, conflicts):
    assert probes.launch(f"gather_{kernel}", [1], 32, words(128), stride).counts.bank_conflicts == conflicts


def test_before_gfx12_wide_loads_pair_lanes_across_the_half_waves(probes, target):
    launch = probes.launch("gather_twisted_chunks", [1], 32, words(128), 4)
    assert launch.counts.bank_conflicts == (0 if target == "gfx1201" else 4)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("unknown_instruction", "unknown instruction .*`v_cubeid_f32"),
        ("unknown_modifier", "unknown modifier clamp .*`v_mad_u32_u24"),
        ("spills", r"uses \d+ bytes of scratch memory"),
    ],
)
def test_what_is_not_simulated_names_itself(probes, kernel, message):
    with pytest.raises(SimulatorError, match=message):
        probes.launch(kernel, [1], 32, words(1))
