"""The registers and LDS that a kernel may take on RDNA, checked against what the compiler reports."""

import json
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple


class Budget(NamedTuple):
    vgprs: int
    lds_bytes: int
    # The fewest waves that the two together must leave room for on a SIMD.
    waves_per_simd: int


# By a pattern of "file/kernel". The first that matches applies.
BUDGETS = {
    # Bound by memory: they hide its latency only with many waves.
    "fp8/*": Budget(vgprs=64, lds_bytes=32768, waves_per_simd=8),
    "int8/*": Budget(vgprs=64, lds_bytes=32768, waves_per_simd=8),
    "adaln/*": Budget(vgprs=128, lds_bytes=32768, waves_per_simd=8),
    "norm*/*": Budget(vgprs=128, lds_bytes=32768, waves_per_simd=8),
    "convrot/*": Budget(vgprs=208, lds_bytes=32768, waves_per_simd=4),
    # Two blocks on a WGP, so that one multiplies while the other waits at a barrier.
    "gemm_*/*": Budget(vgprs=256, lds_bytes=49152, waves_per_simd=4),
    "half_pack/*": Budget(vgprs=168, lds_bytes=0, waves_per_simd=6),
    # A wave's queries and sums take 128 registers at D = 128, and up to 192 in the others.
    "half_attention/*_128": Budget(vgprs=216, lds_bytes=16384, waves_per_simd=4),
    "half_attention/*_64": Budget(vgprs=256, lds_bytes=8192, waves_per_simd=4),
    "half_attention/*_256": Budget(vgprs=256, lds_bytes=28672, waves_per_simd=4),
    "half_attention/*_512": Budget(vgprs=256, lds_bytes=65536, waves_per_simd=4),
    "*": Budget(vgprs=256, lds_bytes=65536, waves_per_simd=2),
}

Resources = Mapping[str, int]


def read(code_folder: Path, target: str) -> dict[str, Resources]:
    """What compile_kernel.py recorded, by "file/kernel"."""
    return {
        f"{file.stem}/{kernel}": resources
        for file in sorted((code_folder / target).glob("*.json"))
        for kernel, resources in json.loads(file.read_text(encoding="utf-8")).items()
    }


def breaches(name: str, used: Resources) -> Iterator[str]:
    budget = next(budget for pattern, budget in BUDGETS.items() if fnmatchcase(name, pattern))
    if used["scratch_bytes"] or used["spilled_vgprs"] or used["dynamic_stack"]:
        yield f"uses scratch ({used['scratch_bytes']} bytes, {used['spilled_vgprs']} spilled registers)"
    if used["vgprs"] > budget.vgprs:
        yield f"takes {used['vgprs']} VGPRs; its budget is {budget.vgprs}"
    if used["lds_bytes"] > budget.lds_bytes:
        yield f"takes {used['lds_bytes']} bytes of LDS; its budget is {budget.lds_bytes}"
    if used["waves_per_simd"] < budget.waves_per_simd:
        yield f"fits {used['waves_per_simd']} waves on a SIMD; its budget is at least {budget.waves_per_simd}"


def check(code_folders: Mapping[str, Path], targets: Sequence[str]) -> list[str]:
    """Print a line for each target, and return every breach. `code_folders` is by wheel."""
    found = []
    for target in targets:
        kernels: dict[str, Resources] = {}
        for folder in code_folders.values():
            kernels |= read(folder, target)
        if not kernels:
            found.append(f"{target}: no kernel was compiled")
            continue
        most = {
            key: max(used[key] for used in kernels.values())
            for key in ("vgprs", "lds_bytes", "scratch_bytes")
        }
        print(
            f"{target:<16}{len(kernels):4} kernels; at most {most['vgprs']} VGPRs, "
            f"{most['lds_bytes']} bytes of LDS, {most['scratch_bytes']} of scratch"
        )
        found += [
            f"{target}: {name} {breach}" for name, used in kernels.items() for breach in breaches(name, used)
        ]
    return found
