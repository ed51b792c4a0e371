"""Cross-lane moves, conversions, dot products and atomics, against their definitions."""

import pytest
import torch

from simulator import SimulatorError, simulate
from simulator.checks.compiler import FAMILIES, code_object
from simulator.module import Module

LANE = torch.arange(32)
ROW, IN_ROW = LANE & 16, LANE & 15
QUAD = (LANE & ~3) + torch.tensor([2, 0, 3, 1])[LANE & 3]

MOVES = {
    "quad_perm": lambda a, b, c: a[QUAD],
    "row_shl": lambda a, b, c: a.roll(-3).where(IN_ROW < 13, 0),
    "row_shr": lambda a, b, c: a.roll(2).where(IN_ROW >= 2, b),
    "row_ror": lambda a, b, c: a.view(2, 16).roll(5, 1).flatten(),
    "row_mirror": lambda a, b, c: a.view(2, 16).flip(1).flatten(),
    "row_half_mirror": lambda a, b, c: a.view(4, 8).flip(1).flatten(),
    "row_share": lambda a, b, c: a[ROW + 9],
    "row_xmask": lambda a, b, c: a[LANE ^ 6],
    "masked_rows": lambda a, b, c: a[LANE ^ 1].where((ROW > 0) & (LANE // 4 % 2 == 0), b),
    "folded_dpp": lambda a, b, c: c - a[LANE ^ 1],
    "inactive_source": lambda a, b, c: a[LANE ^ 1].where(LANE % 4 > 1, b).where(LANE % 4 > 0, c),
    "dpp8": lambda a, b, c: a.view(4, 8).flip(1).flatten(),
    "permlane16": lambda a, b, c: a[ROW + (IN_ROW + 1) % 16],
    "permlanex16": lambda a, b, c: a[16 - ROW + (IN_ROW + 1) % 16],
    "swizzle_bits": lambda a, b, c: a[(LANE & 0x1D | 1) ^ 16],
    "swizzle_quads": lambda a, b, c: a[QUAD],
    "bpermute": lambda a, b, c: a[b % 32],
    "permute": lambda a, b, c: a.roll(5),
    "readlane": lambda a, b, c: a[19].expand(32),
    "readfirstlane": lambda a, b, c: a[7].where(LANE > 6, b),
    "ballot": lambda a, b, c: ((a & 1) << LANE).sum().int().expand(32),
    "mbcnt": lambda a, b, c: a + LANE.int() // 2,
}


def words(count=32):
    return torch.randint(-(2**31), 2**31, (3, count)).int()


def run(target, kernel, *sources):
    columns = [source.contiguous().flatten().view(torch.int32) for source in sources]
    inputs = torch.stack(columns + columns[:1] * (3 - len(columns)), 1)
    result = torch.zeros(len(inputs), dtype=torch.int32)
    with simulate(target) as machine:
        Module(machine, code_object("builtins", target)).launch(
            kernel, [len(inputs) // 32], 32, inputs, result
        )
    return result


def parts(word, dtype):
    return word.view(dtype).view(len(word), -1)


@pytest.mark.parametrize("kernel", MOVES)
@pytest.mark.parametrize("target", FAMILIES)
def test_moves_between_lanes(target, kernel):
    a, b, c = words()
    assert torch.equal(run(target, kernel, a, b, c), MOVES[kernel](a, b, c))


@pytest.mark.parametrize("target", FAMILIES)
def test_byte_permutation(target):
    a, b, c = words(256)
    eight = torch.cat([parts(b, torch.int8), parts(a, torch.int8)], 1)
    choices = torch.cat([eight, eight[:, 1::2] >> 7, torch.tensor([0, -1, -1, -1]).expand(256, 4)], 1)
    expected = choices.gather(1, parts(c, torch.int8).long() & 15)
    assert torch.equal(parts(run(target, "perm", a, b, c), torch.int8).long(), expected)


@pytest.mark.parametrize("target", FAMILIES)
def test_dot_products(target):
    a, b, c = words(64)
    types = {"udot4": (torch.uint8, torch.uint8), "sdot4": (torch.int8, torch.int8)}
    if target != "gfx1030":
        types["sudot4"] = (torch.int8, torch.uint8)
    for kernel, (first, second) in types.items():
        expected = (parts(a, first).long() * parts(b, second)).sum(1) + c
        assert torch.equal(run(target, kernel, a, b, c), expected.int()), kernel
    x, y, z = torch.randint(-99, 99, (3, 64, 2)) / 8
    result = run(target, "fdot2", x.half(), y.half(), z[:, 0]).view(torch.float32)
    assert torch.equal(result, (x * y).sum(1) + z[:, 0])


@pytest.mark.parametrize("kernel", ["exp2", "log2", "rcp", "rsq", "sqrt"])
@pytest.mark.parametrize("target", FAMILIES)
def test_transcendentals_are_within_an_ulp_and_flush_subnormals(target, kernel):
    def flushed(x):
        return x.where(~(x.abs() < 2.0**-126), x * 0)

    x = torch.cat([torch.randn(56) * 30, torch.tensor([0, -0.0, 1e-40, -140, 3e38, 1, torch.inf, torch.nan])])
    function = getattr(torch, {"rcp": "reciprocal", "rsq": "rsqrt"}.get(kernel, kernel))
    expected = flushed(function(flushed(x).double()).float())
    result = run(target, kernel, x).view(torch.float32)
    torch.testing.assert_close(result, expected, rtol=2**-23, atol=0, equal_nan=True)
    assert 4 < (result != expected)[expected.isfinite()].sum() < 48


@pytest.mark.parametrize("target", FAMILIES)
def test_packing_conversions(target):
    x = torch.cat([torch.randn(60), torch.tensor([1e6, -1e6, 1e-7, torch.inf])])
    low = parts(run(target, "pack_toward_zero", x), torch.float16)[:, 0]
    assert ((low.abs() <= x.abs()) & (low.signbit() == x.signbit())).all()
    assert not (low.abs().nextafter(torch.tensor(torch.inf).half())[:-1] <= x.abs()[:-1]).any()
    pairs = parts(run(target, "pack_unorm", x, -x), torch.uint16).double()
    assert torch.equal(pairs, (torch.stack([x, -x], 1).double().clamp(0, 1) * 65535).round())


def test_a_rounding_that_is_not_documented_is_not_guessed():
    x = torch.arange(32.0) * 10 - 20
    assert torch.equal(run("gfx1201", "pack_byte", x, torch.zeros(32)), x.clamp(0, 255).int() << 16)
    with pytest.raises(SimulatorError, match=r"undocumented rounding.* 0\.5"):
        run("gfx1201", "pack_byte", x + 0.5)


@pytest.mark.parametrize(("name", "dtype"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)])
def test_fp8_conversions(name, dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    for kernel in (f"from_{name}", f"pair_from_{name}"):
        result = run("gfx1201", kernel, codes.int() << 16).view(torch.float32)
        torch.testing.assert_close(result, codes.view(dtype).float(), rtol=0, atol=0, equal_nan=True)
    x = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    x = x.where(x.abs() <= torch.finfo(dtype).max, 0)
    kept = words(len(x))[0]
    result = parts(run("gfx1201", f"to_{name}", x, -x, kept), torch.uint8)
    assert torch.equal(result[:, :2], parts(kept, torch.uint8)[:, :2])
    assert torch.equal(result[:, 2:], torch.stack([x, -x], 1).to(dtype).view(torch.uint8))
    too_large = parts(run("gfx1201", f"to_{name}", torch.full((32,), 1e5)), dtype)[:, 2]
    assert not too_large.float().isfinite().any()


@pytest.mark.parametrize("kernel", ["global_atomics", "lds_atomics"])
@pytest.mark.parametrize("target", FAMILIES)
def test_atomics(target, kernel):
    a = words(96)[0]
    totals, tickets = torch.zeros(7, dtype=torch.int32), torch.zeros_like(a)
    with simulate(target) as machine:
        Module(machine, code_object("builtins", target)).launch(kernel, [1], 96, a, totals, tickets)
    odd = a % 2 == 1
    parity = sum(int((a >> bit & 1).sum() % 2) << bit for bit in range(32))
    expected = [a.sum(), (a.long() % 2**32).max(), a.min(), parity, 3 * 96, (~odd).sum(), odd.sum()]
    assert torch.equal(totals, torch.tensor(list(map(int, expected))).int())
    assert tickets[odd].sort().values.tolist() == list(range(odd.sum()))
