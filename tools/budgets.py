"""The registers and LDS that a kernel may take on RDNA, checked against what the compiler reports.

python tools/budgets.py BUILD_FOLDER/code...
"""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

# How far a budget may lie above the most that its kernels take. A looser one would catch nothing.
SLACK = 1.2


class Budget(NamedTuple):
    vgprs: int
    lds_bytes: int
    # The fewest waves that the two together must leave room for on a SIMD.
    waves_per_simd: int


# By a pattern of "file/kernel". The first that matches applies, and every kernel must have one.
BUDGETS = {
    # kitchen-quant. Bound by memory: they hide its latency only with many waves.
    "fp8/*": Budget(vgprs=48, lds_bytes=16384, waves_per_simd=16),
    "int8/*": Budget(vgprs=48, lds_bytes=16384, waves_per_simd=16),
    "adaln/*": Budget(vgprs=112, lds_bytes=2048, waves_per_simd=8),
    "convrot/quantize_any": Budget(vgprs=160, lds_bytes=4096, waves_per_simd=6),
    "convrot/quantize_normed": Budget(vgprs=128, lds_bytes=6144, waves_per_simd=8),
    "convrot/*": Budget(vgprs=128, lds_bytes=4096, waves_per_simd=8),
    # Eight runs in flight to a thread stand in for waves.
    "expand/expand_integers": Budget(vgprs=112, lds_bytes=20480, waves_per_simd=9),
    "expand/*": Budget(vgprs=56, lds_bytes=16384, waves_per_simd=16),
    "rowwise/*": Budget(vgprs=128, lds_bytes=2048, waves_per_simd=8),
    "blocks/*": Budget(vgprs=60, lds_bytes=0, waves_per_simd=16),
    "levels/*": Budget(vgprs=128, lds_bytes=0, waves_per_simd=8),
    # kitchen-gemm. Two blocks on a WGP, so that one multiplies while the other waits at a barrier.
    "gemm_*/*_0": Budget(vgprs=256, lds_bytes=49152, waves_per_simd=4),
    "gemm_*/*_1": Budget(vgprs=256, lds_bytes=32768, waves_per_simd=4),
    "gemm_*/*_2": Budget(vgprs=224, lds_bytes=32768, waves_per_simd=4),
    "gemm_*/*_3": Budget(vgprs=160, lds_bytes=32768, waves_per_simd=4),
    "gemm_*/*_4": Budget(vgprs=256, lds_bytes=65536, waves_per_simd=4),
    "gemm_wide/*": Budget(vgprs=192, lds_bytes=65536, waves_per_simd=8),
    "gemv_packed/*": Budget(vgprs=88, lds_bytes=4096, waves_per_simd=10),
    "widen/*": Budget(vgprs=24, lds_bytes=0, waves_per_simd=16),
    "gemv_i8/*": Budget(vgprs=48, lds_bytes=0, waves_per_simd=16),
    # kitchen-attn: INT8 attention.
    "attention/attend_64x*": Budget(vgprs=160, lds_bytes=8192, waves_per_simd=6),
    "attention/attend_96x*": Budget(vgprs=192, lds_bytes=12288, waves_per_simd=5),
    "attention/attend_128x64": Budget(vgprs=216, lds_bytes=16384, waves_per_simd=4),
    "attention/attend_128x128": Budget(vgprs=200, lds_bytes=16384, waves_per_simd=4),
    "attention/attend_256x*": Budget(vgprs=216, lds_bytes=49152, waves_per_simd=4),
    "attention_survey/*": Budget(vgprs=208, lds_bytes=17472, waves_per_simd=4),
    "attention_measure/*_measure": Budget(vgprs=208, lds_bytes=1024, waves_per_simd=4),
    "attention_measure/*_256": Budget(vgprs=192, lds_bytes=32832, waves_per_simd=5),
    "attention_measure/*": Budget(vgprs=112, lds_bytes=16448, waves_per_simd=9),
    "attention_pack/*_256": Budget(vgprs=200, lds_bytes=26688, waves_per_simd=5),
    "attention_pack/*": Budget(vgprs=104, lds_bytes=13376, waves_per_simd=9),
    # Exact attention.
    "half_pack/*": Budget(vgprs=168, lds_bytes=16384, waves_per_simd=4),
    # A wave's queries and sums take 128 registers at D = 128, and up to 192 in the others.
    "half_attention/*_128": Budget(vgprs=216, lds_bytes=16384, waves_per_simd=4),
    "half_attention/*_64": Budget(vgprs=240, lds_bytes=8192, waves_per_simd=4),
    "half_attention/*_256": Budget(vgprs=256, lds_bytes=28672, waves_per_simd=4),
    "half_attention/*_512": Budget(vgprs=256, lds_bytes=65536, waves_per_simd=4),
    "window_attention/*_128": Budget(vgprs=224, lds_bytes=16384, waves_per_simd=4),
    "window_attention/*_64": Budget(vgprs=248, lds_bytes=8192, waves_per_simd=4),
    "decode/*": Budget(vgprs=168, lds_bytes=16896, waves_per_simd=6),
    # Sol-Attn.
    "sol_pool/*": Budget(vgprs=112, lds_bytes=16640, waves_per_simd=9),
    "sol_route/*": Budget(vgprs=224, lds_bytes=32768, waves_per_simd=4),
    "sol_tokens/sol_scan_256": Budget(vgprs=224, lds_bytes=65536, waves_per_simd=4),
    "sol_tokens/sol_scan_*": Budget(vgprs=224, lds_bytes=32768, waves_per_simd=4),
    "sol_tokens/*": Budget(vgprs=96, lds_bytes=17728, waves_per_simd=10),
    # RoPE.
    "rope/*_f32": Budget(vgprs=160, lds_bytes=0, waves_per_simd=6),
    "rope/*": Budget(vgprs=128, lds_bytes=0, waves_per_simd=8),
    "rope_tokens/*": Budget(vgprs=96, lds_bytes=32, waves_per_simd=10),
    # kitchen-vae.
    "conv_int8/*_0": Budget(vgprs=256, lds_bytes=49152, waves_per_simd=4),
    "conv_int8/*_1": Budget(vgprs=192, lds_bytes=24576, waves_per_simd=5),
    "quantize_conv/*": Budget(vgprs=128, lds_bytes=36, waves_per_simd=8),
    "fold_filters/*": Budget(vgprs=80, lds_bytes=0, waves_per_simd=12),
    "conv/*_0": Budget(vgprs=256, lds_bytes=49152, waves_per_simd=4),
    "conv/*_1": Budget(vgprs=224, lds_bytes=28672, waves_per_simd=4),
    "conv/*_2": Budget(vgprs=176, lds_bytes=32768, waves_per_simd=4),
    "conv/*_3": Budget(vgprs=208, lds_bytes=36864, waves_per_simd=3),
    "norm/*": Budget(vgprs=96, lds_bytes=8192, waves_per_simd=10),
    "norm_stats/*": Budget(vgprs=96, lds_bytes=17408, waves_per_simd=10),
}

Resources = Mapping[str, int]


def read(code_folder: Path) -> dict[str, dict[str, Resources]]:
    """What compile_kernel.py recorded for each AMD target of a build, by "file/kernel"."""
    built = json.loads((code_folder / "index.json").read_text(encoding="utf-8"))["built"]
    return {
        target: {
            f"{image}/{kernel}": used
            for image in entry["images"]
            for kernel, used in json.loads((code_folder / target / f"{image}.json").read_bytes()).items()
        }
        for target, entry in built.items()
        if entry["isa"] != "nvidia"
    }


def _pattern_of(name: str) -> str | None:
    return next((pattern for pattern in BUDGETS if fnmatchcase(name, pattern)), None)


def breaches(name: str, used: Resources) -> Iterator[str]:
    if used["scratch_bytes"] or used["spilled_vgprs"] or used["dynamic_stack"]:
        yield f"uses scratch ({used['scratch_bytes']} bytes, {used['spilled_vgprs']} spilled registers)"
    pattern = _pattern_of(name)
    if pattern is None:
        yield f"has no budget; it takes {Budget(*(used[key] for key in Budget._fields))}"
        return
    budget = BUDGETS[pattern]
    if used["vgprs"] > budget.vgprs:
        yield f"takes {used['vgprs']} VGPRs; its budget is {budget.vgprs}"
    if used["lds_bytes"] > budget.lds_bytes:
        yield f"takes {used['lds_bytes']} bytes of LDS; its budget is {budget.lds_bytes}"
    if used["waves_per_simd"] < budget.waves_per_simd:
        yield f"fits {used['waves_per_simd']} waves on a SIMD; its budget is at least {budget.waves_per_simd}"


def _loose(kernels: Sequence[tuple[str, Resources]]) -> Iterator[str]:
    for pattern, budget in BUDGETS.items():
        uses = [used for name, used in kernels if _pattern_of(name) == pattern]
        for key in ("vgprs", "lds_bytes") if uses else ():
            limit, most = getattr(budget, key), max(used[key] for used in uses)
            if limit > SLACK * most:
                yield f"the budget of {pattern} is loose: {key}={limit}, and its kernels take at most {most}"


def check(code_folders: Sequence[Path]) -> list[str]:
    """Print a line for each target, and return every breach. The builds should hold every family."""
    by_target: dict[str, dict[str, Resources]] = {}
    for folder in code_folders:
        for target, kernels in read(folder).items():
            by_target.setdefault(target, {}).update(kernels)
    found = [] if by_target else ["no AMD target was built"]
    for target, kernels in by_target.items():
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
    return [*found, *_loose([kernel for kernels in by_target.values() for kernel in kernels.items()])]


if __name__ == "__main__":
    raise SystemExit("\n".join(check([Path(folder) for folder in sys.argv[1:]])) or 0)
