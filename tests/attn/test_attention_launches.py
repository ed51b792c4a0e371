"""Every shape of block, the workspace plan, and the cutting of long work into launches."""

import itertools

import pytest
import torch

import kitchen_core as ck
from backends import Backend
from cases import attn_oracle as oracle
from cases.attn_dense import CASES as DENSE_CASES
from cases.attn_dense import TOLERANCE, in_two_steps
from cases.attn_sol import CASES as SOL_CASES
from families import FAMILIES
from kitchen_attn import _launch, _launchers
from kitchen_core._machine.plugin import portable_loops
from measures import nrmse, same_bits


@pytest.mark.parametrize(("rows", "channels", "masked"), [(1, 64, False), (130, 128, False), (250, 64, True)])
def test_tall_blocks(rows, channels, masked, kernel_backend, monkeypatch):
    monkeypatch.setattr(_launch, "block_rows", 128)
    q, k, v = (
        torch.randn(1, heads, count, channels).half() for heads, count in [(2, rows), (1, 200), (1, 200)]
    )
    mask = torch.rand(rows, 200) < 0.5 if masked else None
    out = kernel_backend.run(ck.int8_attention, q, k, v, attn_mask=mask)
    assert nrmse(out, oracle.dense(q, k, v, attn_mask=mask)) < TOLERANCE
    if kernel_backend.is_simulated:
        assert kernel_backend.machine.launches[-1].kernel == f"attend_{channels}x128"


@pytest.mark.parametrize(
    "case", DENSE_CASES + SOL_CASES, ids=lambda case: f"{case.function.__name__}-{case.label}"
)
def test_the_portable_loop_on_a_gpu_that_has_another(case, gpu):
    arguments = case.arguments()
    with portable_loops():
        case.verify(gpu.run(case.function, **arguments), **arguments)


def test_two_steps_give_the_same_bits_as_one(backend):
    q, k, v = torch.randn(3, 1, 2, 70, 48).bfloat16()
    options = {"attn_mask": torch.randn(70), "scale": 0.2, "return_lse": True}
    one, two = (backend.run(function, q, k, v, **options) for function in (ck.int8_attention, in_two_steps))
    assert all(map(same_bits, one, two))


def test_one_backend_can_finish_what_another_quantized(kernel_backend):
    q, k, v = torch.randn(3, 1, 1, 100, 128).bfloat16()
    for first, second in itertools.permutations([kernel_backend, Backend("eager")]):
        with first.running():
            quantized = ck.prequantize_int8_attention(*kernel_backend.place((q, k, v)))
        out = second.run(ck.int8_attention_from_prequantized, quantized)
        assert nrmse(out, oracle.dense(q, k, v)) < TOLERANCE


def comfy_kitchen_bytes(batch, rows, heads, keys, dim):
    """Its workspace without token_aug, in version 0.2.44, apart from alignment."""
    q_blocks, k_blocks = -(-rows // 64), -(-keys // 64)
    summaries = -(-k_blocks // 64) * 64 * (9 * dim + 12) + 20 * dim
    routing = q_blocks * (7 * dim + 20 + 2 * k_blocks + 4 * -(-k_blocks // 32))
    return batch * heads * (rows * (dim + 4) + 64 * k_blocks * (2 * dim + 8) + summaries + routing)


def test_the_plan_is_no_larger_than_comfy_kitchens():
    lengths = [1, 64, 65, 1000, 4033, 4096, 8129, 37296, 200064]
    for rows, heads, dim in itertools.product(lengths, [1, 2, 56], [64, 96, 128, 256]):
        for keys in (rows, 2 * rows):
            total = ck.sol_attn_plan(1, rows, heads, key_len=keys, head_dim=dim)["total"]
            assert total <= comfy_kitchen_bytes(1, rows, heads, keys, dim) + 2048, (rows, heads, dim, keys)
    assert ck.sol_attn_plan(1, 37296, 56, token_aug=256)["total"] <= 1212 * 2**20


def test_only_routing_grows_faster_than_the_length():
    short, long = (ck.sol_attn_plan(1, rows, 56, 256) for rows in (20480, 204800))
    assert sum(long.values()) == 2 * long["total"]
    for part in ("quantized", "summaries", "tokens"):
        assert long[part] / short[part] == pytest.approx(10, rel=0.03)
    assert long["routing"] / short["routing"] == pytest.approx(100, rel=0.03)


@pytest.mark.parametrize("changes", [{"seq_len": 0}, {"key_len": 5}, {"head_dim": 257}, {"token_aug": 1}])
def test_the_plan_refuses(changes):
    with pytest.raises(ck.ArgumentError, match=f"sol_attn_plan: {next(iter(changes))} is"):
        ck.sol_attn_plan(**{"batch": 1, "seq_len": 64, "num_heads": 1} | changes)


@pytest.mark.parametrize(
    ("isa", "wgps", "peak"), [("gfx10.3", 36, 83e12), ("gfx11", 20, 59e12), ("gfx10.3", 1, 2.2e12)]
)
@pytest.mark.parametrize("keys", [4096, 37296, 299521, 2**20])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_launch_ends_well_inside_the_watchdog(isa, wgps, peak, keys, dim):
    """The RX 6800 XT, the Radeon 8060S and an integrated GPU, each at a quarter of its INT8 peak."""
    tiles = -(-keys // 64)
    blocks = _launchers.blocks_per_launch(FAMILIES[isa], wgps, dim, tiles)
    assert blocks >= wgps
    assert blocks * tiles * 4 * 64 * 64 * dim / (peak / 4) < 0.6


@pytest.mark.parametrize("options", [{}, {"token_aug": 128}, None], ids=["sparse", "tokens", "dense"])
def test_cutting_the_work_changes_no_bit(options, kernel_backend, monkeypatch):
    q, k, v = oracle.clustered(1, 300, 3, 64)

    def attend(q, k, v):
        if options is None:
            return ck.int8_attention(*(x.transpose(1, 2) for x in (q, k, v)))
        return ck.sol_attn(q, k, v, **options)

    whole = kernel_backend.run(attend, q, k, v)
    monkeypatch.setattr(_launch, "most_blocks", 1)
    assert same_bits(kernel_backend.run(attend, q, k, v), whole)
    if kernel_backend.is_simulated:
        launches = [
            launch for launch in kernel_backend.machine.launches if launch.kernel.startswith("attend")
        ]
        assert [launch.grid[0] for launch in launches[-15:]] == [1] * 15


def test_every_launch_is_on_the_current_stream(simulated):
    simulated.machine.stream = 0x5EED
    simulated.run(ck.sol_attn, *oracle.clustered(1, 200, 1, 64), token_aug=64)
    assert {launch.stream for launch in simulated.machine.launches} == {0x5EED}
