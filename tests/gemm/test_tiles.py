"""Every tile gives the same bits, and the selector picks sensibly. The selector needs no GPU."""

import pytest
import torch

import kitchen_core as ck
from cases.gemm import assert_fp8_product, assert_rounded_once, codes, tile
from families import FAMILIES
from kitchen_core._machine.plugin import portable_loops
from kitchen_core._ops.common import tiles
from kitchen_core._ops.gemm.int8_linear import INT8_GEMM
from measures import same_bits

_gemm = pytest.importorskip("kitchen_gemm._gemm")
_fp8 = pytest.importorskip("kitchen_gemm._fp8")
launchers = pytest.importorskip("kitchen_gemm._launchers")

PORTABLE = range(launchers.PORTABLE_TILES)
HOPPER = range(launchers.PORTABLE_TILES, launchers.TILES)
SHAPES = {
    "ragged": (261, 80, 139),
    "skinny": (1, 272, 160),
    "deep": (18, 1552, 24),
    "staggered": (3, 2048, 264),
}
MODEL_SHAPES = [(38339, 5376, 21504), (38339, 14336, 5376), (12544, 3072, 9216), (12544, 8192, 3072)]
KINDS = [
    pytest.param(kind, marks=pytest.mark.needs(element))
    for kind, element in {"int8": "i8", "fp8": "f16", "float16": "f16", "bfloat16": "bf16"}.items()
]


def problem(kind, m, k, n):
    """The op, its arguments, and a check of its result."""
    if kind == "int8":
        a, b = codes(m, k), codes(n, k).T
        exact = (a.double() @ b.double()).int()
        return ck.mm_int8, (a, b), lambda result: torch.testing.assert_close(result, exact, rtol=0, atol=0)
    dtype = torch.float8_e4m3fn if kind == "fp8" else getattr(torch, kind)
    a, b = torch.randn(m, k).to(dtype), torch.randn(n, k).to(dtype)
    exact = a.double() @ b.double().T
    if kind == "fp8":
        args = (a, b.T, torch.ones(()), torch.ones(()), None, torch.float32)
        return ck.scaled_mm_fp8, args, lambda result: assert_fp8_product(result, exact, torch.float32)
    bias, scale, residual = torch.randn(n), torch.randn(n).to(dtype), torch.randn(m, n).to(dtype)
    exact = residual + (exact + bias) * scale
    return (
        ck.fp16_linear,
        (a, b, bias, residual, scale),
        lambda result: assert_rounded_once(result, exact, dtype),
    )


def run_tiles(backend, monkeypatch, indices, function, *args, **kwargs):
    results, ran = [], set()
    for index in indices:
        monkeypatch.setattr(_gemm, "forced_tile", index)
        results.append(backend.run(function, *args, **kwargs))
        if backend.is_simulated:
            ran.add(int(backend.machine.launches[-1].kernel.rpartition("_")[2]))
    if backend.is_simulated:
        # The large tiles of bytes store only aligned 16-bit outputs, and only RDNA4's INT8 has the widest.
        kind, out = backend.machine.launches[-1].kernel[5:-2], results[0]
        is_bytes = kind in ("i8", "low_rank") or (kind == "e4m3" and backend.name == "gfx1201")
        lacking = set() if (kind, backend.name) == ("i8", "gfx1201") else {launchers.WIDE_TILE}
        if is_bytes and (out.element_size() != 2 or out.shape[-1] % 8):
            lacking = {0, 1, launchers.WIDE_TILE}
        assert ran >= set(indices) - lacking
    assert all(same_bits(result, results[0]) for result in results)
    return results[0]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_tile_gives_the_same_bits(kind, shape, kernel_backend, monkeypatch):
    function, args, verify = problem(kind, *SHAPES[shape])
    verify(run_tiles(kernel_backend, monkeypatch, PORTABLE, function, *args))


@pytest.mark.parametrize(("k", "n", "tiled"), [(1, 1, False), (1552, 13, False), (3200, 256, True)])
def test_the_one_row_kernel_gives_the_tiles_bits(k, n, tiled, kernel_backend, monkeypatch):
    args = (torch.randn(1, k), codes(n, k), torch.rand(n), torch.randn(n).half())
    options = {
        "residual": torch.randn(1, n).bfloat16(),
        "residual_scale": torch.randn(n),
        "weight_tiled": tiled,
    }
    result = kernel_backend.run(ck.int8_linear, *args, **options)
    if kernel_backend.is_simulated:
        assert kernel_backend.machine.launches[-1].kernel == "gemv_i8"
    assert same_bits(result, run_tiles(kernel_backend, monkeypatch, [3], ck.int8_linear, *args, **options))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("items", "rows", "k", "rank"),
    [(1, 261, 192, 0), (1, 3, 4096, 0), (2, 5, 80, 5), (2, 256, 64, 72)],
    ids=str,
)
def test_every_tile_has_the_same_epilogue(items, rows, k, rank, dtype, kernel_backend, monkeypatch):
    """With tiled rows, a gate for each batch item, a low-rank term, and NaNs of awkward bits."""
    n = 160
    x, weight, scale = torch.randn(items, rows, k), codes(n, k), torch.rand(n) / 127 / k**0.5
    bias, residual = torch.randn(n), torch.randn(items, rows, n).to(dtype)
    gate = torch.randn(items, 1, 3 * n).half().chunk(3, -1)[1]
    hidden, up = (torch.randn(*shape, rank).bfloat16() if rank else None for shape in ((items, rows), (n,)))
    bias.view(torch.int32)[7] = 0x7FFFFFFF
    q, row_scale = ck.quantize_int8_rowwise(x)
    exact = (q.double() * row_scale) @ weight.double().T * scale + bias
    exact = residual + (exact + (hidden.double() @ up.double().T if rank else 0)) * gate
    is_radeon = kernel_backend.is_simulated or bool(torch.version.hip)
    tiled = is_radeon and k % 64 == 0
    args = (
        tiles.tiled(q) if tiled else q,
        row_scale,
        weight,
        scale,
        bias,
        dtype,
        residual,
        gate,
        False,
        tiled,
    )
    is_hopper = not is_radeon and torch.cuda.get_device_capability() == (9, 0)
    # A low-rank term is a sum of floats, whose last bits depend on the matrix instruction.
    alike = [PORTABLE] if not is_hopper else [PORTABLE, HOPPER] if rank else [[*PORTABLE, *HOPPER]]
    for indices in alike:
        out = run_tiles(kernel_backend, monkeypatch, indices, INT8_GEMM, *args, hidden, up)
        assert torch.equal(out.isnan(), exact.isnan())
        assert_rounded_once(out[..., 8:].contiguous(), exact[..., 8:], dtype)


def test_fp8_widened_beforehand_has_the_bits_of_fp8_widened_in_the_loop(kernel_backend, monkeypatch):
    a, b = (torch.randn(rows, 1040).to(torch.float8_e4m3fn) for rows in (70, 24))
    args = a, b.T, torch.rand(70, 1), torch.rand(1, 24), torch.randn(24)
    expected = kernel_backend.run(ck.scaled_mm_fp8, *args)
    monkeypatch.setattr(_fp8, "_WIDEN_FROM_ROWS", 1)
    monkeypatch.setattr(_fp8, "_ROWS_AT_ONCE", 48)
    assert same_bits(kernel_backend.run(ck.scaled_mm_fp8, *args), expected)
    if kernel_backend.name in ("gfx1030", "gfx1100"):
        assert [launch.kernel for launch in kernel_backend.machine.launches].count("widen") == 3


def test_every_tile_reads_a_tiled_weight(kernel_backend, monkeypatch):
    x, weight, scale = torch.randn(3, 320), codes(512, 320), torch.rand(512)
    expected = kernel_backend.run(ck.int8_linear, x, weight, scale)
    tiled = run_tiles(
        kernel_backend, monkeypatch, PORTABLE, ck.int8_linear, x, tile(weight), scale, weight_tiled=True
    )
    assert same_bits(tiled, expected)


@pytest.mark.parametrize("shape", [(1, 16, 32), (261, 80, 288), (130, 4112, 96), (3000, 400, 4128)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_hopper_tiles(kind, shape, gpu, monkeypatch):
    if torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    function, args, verify = problem(kind, *shape)
    # Hopper's FP8 instruction rounds differently from the fp16 one that the portable tiles use.
    indices = HOPPER if kind == "fp8" else [*HOPPER, *PORTABLE]
    verify(run_tiles(gpu, monkeypatch, indices, function, *args))


def test_portable_loops_reach_a_replayed_call_on_hopper(gpu):
    if torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    args = gpu.place((torch.randn(4096, 1024).bfloat16(), codes(4096, 1024), torch.rand(4096)))

    def run():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            result = ck.int8_linear(*args)
            torch.cuda.synchronize()
        return result, {
            "hopper" in event.name for event in profile.events() if event.name.startswith("gemm_")
        }

    expected, own_loop = run()
    assert own_loop == {True}
    with portable_loops():
        result, own_loop = run()
    assert own_loop == {False}
    assert same_bits(result, expected)


@pytest.mark.parametrize(
    ("dtype", "left", "right"),
    [
        (torch.bfloat16, 2.0**100, 2.0**-90),
        (torch.bfloat16, 2.0**20, 2.0**20),
        (torch.float16, 2.0**-20, 2.0**12),
    ],
    ids=["bf16-beyond-fp16-both-ways", "bf16-large-sums", "fp16-subnormal"],
)
def test_operands_keep_their_whole_range(dtype, left, right, kernel_backend):
    """RDNA2 has no bf16 product, and going through fp16 would lose these."""
    a, b = (torch.randint(-7, 8, (9, 48)).mul(scale).to(dtype) for scale in (left, right))
    for x, weight in [(a, b), (b, a)]:
        result = kernel_backend.run(ck.fp16_linear, x, weight)
        assert same_bits(result, (x.double() @ weight.double().T).to(dtype))


def plan(isa, multiprocessors, m, k, n, element="i8", hopper=False):
    """(tile, its rows, its columns, the rows of one launch)"""
    return launchers.plan(FAMILIES[isa], multiprocessors, hopper, element, m, n, k)


@pytest.mark.parametrize("isa", ["gfx10.3", "gfx11", "gfx12"])
def test_selector_on_every_rdna_size(isa):
    for wgps in range(1, 49):
        for m, k, n in MODEL_SHAPES:
            _, rows, columns, _ = plan(isa, wgps, m, k, n)
            assert rows * columns >= 128 * 128
        for m in (1, 16, 32):
            assert plan(isa, wgps, m, 3072, 3072)[1] == 32
        # Where small tiles could occupy the card, the chosen one leaves at most half of it idle.
        for size in (128, 256, 512, 1024):
            _, rows, columns, _ = plan(isa, wgps, size, 3072, size)
            assert -(-size // rows) * -(-size // columns) >= min(wgps, (size // 32) ** 2) / 2


def test_selector_reaches_every_tile():
    sizes = [(m, 3072, n) for m in (1, 64, 128, 256, 640, 1024, 1797, 38339) for n in (384, 1280, 3072, 9216)]
    assert {plan("gfx12", 32, *size)[0] for size in sizes} == {0, 1, 2, 3}
    assert {plan("nvidia", 132, *size, hopper=True)[0] for size in sizes} >= set(HOPPER)
    assert {plan("nvidia", 132, *size)[0] for size in sizes} <= set(PORTABLE)


def test_selector_on_hopper():
    assert all(plan("nvidia", 132, *shape, hopper=True)[0] == HOPPER[0] for shape in MODEL_SHAPES)
    assert plan("nvidia", 132, 1, 3072, 3072, hopper=True)[0] in PORTABLE
    # Its tensor map needs a multiple of 32 columns.
    assert plan("nvidia", 132, 38339, 3072, 3080, hopper=True)[0] in PORTABLE


@pytest.mark.parametrize(
    ("isa", "wgps", "element", "peak"),
    [
        ("gfx11", 20, "i8", 59e12),
        ("gfx11", 6, "i8", 17e12),
        ("gfx10.3", 1, "i8", 2e12),
        ("gfx10.3", 1, "f16", 1e12),
        ("gfx10.3", 1, "bf16", 0.5e12),
    ],
)
def test_no_launch_nears_the_watchdog(isa, wgps, element, peak):
    m, k, n = 102816, 5376, 28672
    _, rows, _, share = plan(isa, wgps, m, k * (1 if element == "i8" else 2), n, element)
    assert share % rows == 0
    assert 2 * share * k * n / (peak / 4) < 1.0


@pytest.mark.large
def test_a_split_product_has_every_row(gpu, monkeypatch):
    m, k, n = 140001, 16384, 16384
    tile_index = 3
    a = torch.randint(-127, 128, (1, k), dtype=torch.int8, device="cuda").repeat(m, 1)
    b = torch.randint(-127, 128, (n, k), dtype=torch.int8, device="cuda").T
    monkeypatch.setattr(_gemm, "forced_tile", tile_index)
    with gpu.running(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        out = ck.mm_int8(a, b)
    assert sum(event.name == f"gemm_i8_{tile_index}" for event in profile.events()) > 1
    assert (out == (a[:1].double() @ b.double()).int()).all()
