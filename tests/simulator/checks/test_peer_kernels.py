"""comfy-kitchen's machine code is known to work on real cards, so it must pass here, with every check on."""

import importlib.util
import mmap
import os
import re
import struct
from functools import cache
from pathlib import Path

import pytest
import torch

from simulator import simulate
from simulator.checks.compiler import FAMILIES, WITH_WMMA
from simulator.module import Module

BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"


@cache
def library():
    path = os.environ.get("KITCHEN_PEER_HIP_LIBRARY")
    if not path and (spec := importlib.util.find_spec("comfy_kitchen")):
        path = next(Path(spec.origin).parent.glob("backends/hip/_C*.so"), None)
    if not path:
        pytest.skip("comfy-kitchen's HIP library is not installed, and KITCHEN_PEER_HIP_LIBRARY names none")
    with Path(path).open("rb") as file:
        binary = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    entries, start = [], 0
    while (start := binary.find(BUNDLE, start + 1)) > 0:
        at = start + len(BUNDLE) + 8
        for _ in range(*struct.unpack_from("<Q", binary, at - 8)):
            offset, size, length = struct.unpack_from("<3Q", binary, at)
            at += 24 + length
            entries.append((binary[at - length : at].decode(), slice(start + offset, start + offset + size)))
    return binary, entries


def launch(target, symbol, *arguments):
    """Launch the kernel whose mangled name starts with `symbol`, after its namespaces."""
    binary, entries = library()
    for triple, place in entries:
        if triple.endswith(target) and (
            name := re.search(rb"_ZN5comfy\w*\d%s\w*(?=\.kd\0)" % symbol, binary[place])
        ):
            with simulate(target) as machine:
                return Module(machine, binary[place]).launch(name[0].decode(), *arguments)
    pytest.fail(f"the library has no {symbol} for {target}")


def tile(rows, columns, depth, waves):
    return b"Li%dELi%dELi%dELi%dELi2ELi2ELi\\dEPKhLb0ELb0E" % (rows, columns, depth, waves // 2)


@pytest.mark.parametrize(("size", "depth", "waves"), [(64, 64, 4), (128, 128, 8)])
@pytest.mark.parametrize("target", WITH_WMMA)
def test_int8_gemm(target, size, depth, waves):
    m, n, k = 150, 200, 384
    a, b = (torch.randint(-127, 128, (rows, k), dtype=torch.int8) for rows in (m, n))
    row_scales, column_scales, c = torch.rand(m), torch.rand(n), torch.zeros(m, n)
    symbol = b"gemm_wmma_kernelINS0_7MmaInt8ENS0_10EpiRowwiseEf" + tile(size, size, depth, waves)
    grid = [-(-n // size), -(-m // size)]
    record = launch(
        target, symbol, grid, 32 * waves, a, b, c, m, n, k, n, (row_scales, column_scales, 1, 0, 0)
    )
    assert record.counts.matrix >= m * n * k / 16**3
    expected = (a.double() @ b.double().T) * row_scales[:, None] * column_scales
    torch.testing.assert_close(c.double(), expected, rtol=1e-6, atol=0)


def test_fp8_gemm():
    m, n, k = 70, 100, 256
    a, b = (torch.randn(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
    c, epilogue = torch.zeros(m, n), (torch.tensor(0.5), torch.tensor(3.0), 0, 0, 0)
    symbol = b"gemm_wmma_kernelINS0_6MmaFp8ENS0_13EpiTensorwiseEf" + tile(64, 64, 64, 4)
    launch("gfx1201", symbol, [2, 2], 128, a, b, c, m, n, k, n, epilogue)
    torch.testing.assert_close(c.double(), a.double() @ b.double().T * 1.5, rtol=0, atol=1e-4)


@pytest.mark.parametrize("target", WITH_WMMA)
def test_fp16_gemm(target):
    m, n, k = 70, 104, 256
    a, b = (torch.randint(-3, 4, (rows, k)).half() for rows in (m, n))
    c = torch.zeros(m, n, dtype=torch.float16)
    symbol = b"gemm_wmma_kernelINS0_6MmaF16ENS0_7EpiFp16E6__half" + tile(64, 64, 128, 4)
    launch(target, symbol, [2, 2], 128, a, b, c, m, n, 2 * k, n, (0,) * 8)
    assert torch.equal(c.float(), a.float() @ b.float().T)


@pytest.mark.parametrize("target", [*FAMILIES, "gfx1151"])
def test_fp8_quantizer_and_its_inverse(target):
    count, scale, e4m3_code = 4096, torch.tensor(0.25), 5
    x = (torch.randn(count) * torch.logspace(-4, 2, count)).half()
    codes, restored = torch.zeros(count, dtype=torch.uint8), torch.zeros(count)
    launch(target, b"quantize_per_tensor_fp8_kernelI6__half", [16], 256, x, scale, codes, count, e4m3_code)
    expected = (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    assert torch.equal(codes, expected.view(torch.uint8))
    launch(target, b"dequantize_per_tensor_fp8_kernelIf", [16], 256, codes, scale, restored, count, e4m3_code)
    assert torch.equal(restored, expected.float() * scale)
