"""Each matrix instruction, with operands placed by the tables of AMD's matrix instruction calculator."""

import csv
import os
from pathlib import Path

import pytest
import torch

from simulator import simulate
from simulator.checks.compiler import code_object
from simulator.module import Module

FP8 = {"fp8": torch.float8_e4m3fn, "bf8": torch.float8_e5m2}
BYTES = {"i8": torch.int8, "u8": torch.uint8}
# Kernel: the instruction, and the types of A and B.
PRODUCTS = {
    "f16": ("f32_16x16x16_f16", torch.float16, torch.float16),
    "bf16": ("f32_16x16x16_bf16", torch.bfloat16, torch.bfloat16),
    **{f"{a}_{b}": ("i32_16x16x16_iu8", BYTES[a], BYTES[b]) for a in BYTES for b in BYTES},
    **{f"{a}_{b}": (f"f32_16x16x16_{a}_{b}", FP8[a], FP8[b]) for a in FP8 for b in FP8},
}


def read_table(target, instruction):
    folder = os.environ.get("KITCHEN_WMMA_TABLES")
    if not folder:
        pytest.skip("KITCHEN_WMMA_TABLES does not name a folder of AMD's lane layouts")
    with Path(folder, f"{target[:5]}_w32_v_wmma_{instruction}.csv").open() as file:
        return list(csv.DictReader(file))


def registers(table, name, matrix):
    """The bytes of each lane."""
    entries = [
        {key: int(row[key]) for key in row if key != "matrix"} for row in table if row["matrix"] == name
    ]
    elements = matrix.view(torch.uint8).view(16, 16, -1)
    lanes = torch.zeros(32, 1 + max(entry["vgpr"] for entry in entries), 4, dtype=torch.uint8)
    for entry in entries:
        place = slice(entry["bit_lo"] // 8, entry["bit_hi"] // 8 + 1)
        lanes[entry["lane"], entry["vgpr"], place] = elements[entry["row"], entry["col"]]
    return lanes


def random_matrix(dtype):
    """Numbers whose products and sums are exact."""
    if dtype.is_floating_point:
        return (torch.randint(-60, 61, (16, 16)) / 4).to(dtype)
    return torch.randint(-(2**20), 2**20, (16, 16)).to(dtype)


@pytest.mark.parametrize(
    ("target", "kernel"),
    [("gfx1201", kernel) for kernel in PRODUCTS]
    + [("gfx1100", kernel) for kernel in PRODUCTS if kernel[:3] not in FP8],
)
def test_a_product_follows_the_table(target, kernel):
    instruction, a_type, b_type = PRODUCTS[kernel]
    table = read_table(target, instruction)
    a, b = random_matrix(a_type), random_matrix(b_type)
    c = random_matrix(torch.float32 if a_type.is_floating_point else torch.int32)
    sums = registers(table, "C", c)
    with simulate(target) as machine:
        module = Module(machine, code_object("builtins", target))
        launch = module.launch(
            f"wmma_{kernel}", [1], 32, registers(table, "A", a), registers(table, "B", b), sums
        )
    assert launch.counts.matrix == 1
    assert torch.equal(sums, registers(table, "D", (a.double() @ b.double() + c).to(c.dtype)))


def nibble_registers(table, name, matrix):
    lanes = torch.zeros(32, 2, dtype=torch.int64)
    for row in (row for row in table if row["matrix"] == name):
        code = matrix[int(row["row"]), int(row["col"])] & 15
        lanes[int(row["lane"]), int(row["vgpr"])] |= code << int(row["bit_lo"])
    return lanes.to(torch.int32)


@pytest.mark.parametrize("kernel", ["i4_i4", "u4_i4", "i4_u4"])
@pytest.mark.parametrize(("target", "depth"), [("gfx1100", 16), ("gfx1201", 32)])
def test_a_product_of_nibbles_follows_the_table(target, depth, kernel):
    table = read_table(target, f"i32_16x16x{depth}_iu4")
    a = torch.randint(16, (16, depth)) - 8 * (kernel[0] == "i")
    b = torch.randint(16, (depth, 16)) - 8 * (kernel[3] == "i")
    c = random_matrix(torch.int32)
    sums = registers(table, "C", c)
    with simulate(target) as machine:
        operands = nibble_registers(table, "A", a), nibble_registers(table, "B", b)
        Module(machine, code_object("builtins", target)).launch(f"wmma_{kernel}", [1], 32, *operands, sums)
    assert torch.equal(sums, registers(table, "D", (a @ b + c).int()))
