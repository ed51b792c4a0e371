"""What a compiler makes of plain C++ must give, in the simulator, what the same C++ gives on the host."""

import ctypes
import itertools
import re

import pytest
import torch

from simulator import simulate
from simulator.checks.compiler import FAMILIES, KERNELS, code_object, host_library
from simulator.module import Module

NAMES = re.findall(r"^CASE\((\w+)", (KERNELS / "expressions.hip").read_text(), re.MULTILINE)
EDGES = [0, 1, 0xFFFFFFFF, 0x80000000, 0x7FFFFFFF, 0x7F800000, 0x3F800000, 0x00800000, 0x7C008000, 0x477FF000]


@pytest.fixture(scope="module")
def words():
    generator = torch.Generator().manual_seed(0)
    return torch.cat(
        [
            torch.tensor(list(itertools.product(EDGES, repeat=3))).to(torch.int32),
            torch.randint(-(2**31), 2**31, (504, 3), generator=generator).to(torch.int32),
            (torch.randn(272, 3, generator=generator) * 100).view(torch.int32),
            torch.randn(272, 6, generator=generator).half().view(torch.int32),
        ]
    )


@pytest.mark.parametrize("unit", ["lanes", "uniform"])
@pytest.mark.parametrize("target", [*FAMILIES, "gfx1151", "gfx11-generic"])
def test_expressions_agree_with_the_host(target, unit, words):
    host = ctypes.CDLL(host_library("expressions"))
    expected, result = torch.zeros(2, len(words), dtype=torch.int64)
    wrong = {}
    with simulate(target) as machine:
        module = Module(machine, code_object("expressions", target))
        for name in NAMES:
            pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (words, expected))
            getattr(host, f"host_{name}")(*pointers, len(words))
            threads = 32 if unit == "lanes" else 1
            module.launch(f"{unit}_{name}", [len(words) // threads], threads, words, result)
            for row in (result != expected).nonzero()[:1, 0]:
                wrong[name] = [f"{int(x) % 2**64:x}" for x in (*words[row], result[row], expected[row])]
    assert len(machine.launches) == len(NAMES) > 0
    assert not wrong
