"""Compiles one .hip file for one target into a code object.

CMake runs it: compile_kernel.py TARGET SOURCE OUTPUT INCLUDE_DIR... Beside OUTPUT go the list of headers (.d)
and each kernel's use of registers and memory (.json). With KITCHEN_BUILD_CACHE set to a folder, the same
sources, target and compiler are compiled only once, whichever Python or system the wheel is for. The assembly
(.s) is left by a real compilation only.
"""

import hashlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from targets import ELEMENTS, FAMILIES, GENERIC, ISA, WAVE_SIZE

_PRODUCTS = (".co", ".json")
# Our name for each of the compiler's figures.
_RESOURCES = {
    "vgprs": "vgpr_count",
    "lds_bytes": "group_segment_fixed_size",
    "scratch_bytes": "private_segment_fixed_size",
    "spilled_vgprs": "vgpr_spill_count",
    "threads": "max_flat_workgroup_size",
    "wave_size": "wavefront_size",
}


def _run(*command: str | Path) -> None:
    status = subprocess.run(command).returncode
    if status:
        raise SystemExit(status)


def _nvcc() -> str:
    nvcc = shutil.which("nvcc")
    if nvcc is None:
        raise SystemExit("NVIDIA targets need nvcc on PATH")
    return nvcc


def _clang_and_linker() -> tuple[list[str], list[str]]:
    named = os.environ.get("KITCHEN_HIP_COMPILER")
    if named:
        clang = shutil.which(named)
        if clang is None:
            raise SystemExit(f"KITCHEN_HIP_COMPILER is {named}, which is not a program")
        linker = shutil.which("ld.lld", path=Path(clang).resolve().parent) or shutil.which("ld.lld")
        if linker is None:
            raise SystemExit(f"KITCHEN_HIP_COMPILER is {named}, but there is no ld.lld beside it or on PATH")
        return [clang], [linker]
    spec = importlib.util.find_spec("ziglang")
    zig = spec and spec.origin and shutil.which("zig", path=Path(spec.origin).parent)
    if not zig:
        raise SystemExit("AMD targets need a compiler: pip install ziglang, or set KITCHEN_HIP_COMPILER")
    return [zig, "clang"], [zig, "ld.lld"]


def _resources(assembly: str) -> dict[str, dict[str, int]]:
    """By kernel. `waves_per_simd` is how many its registers and LDS leave room for."""
    body, _, metadata = assembly.partition("amdhsa.kernels:")
    waves = dict(re.findall(r"\.amdhsa_kernel (\w+)$.*?^; Occupancy: (\d+)", body, re.MULTILINE | re.DOTALL))
    kernels = {}
    for entry in re.split(r"^  - ", metadata.partition("\namdhsa.")[0], flags=re.MULTILINE)[1:]:
        fields = dict(re.findall(r"^    \.(\w+): +(\S+)$", "    " + entry, re.MULTILINE))
        kernels[fields["name"]] = {name: int(fields[field]) for name, field in _RESOURCES.items()} | {
            "dynamic_stack": int(fields["uses_dynamic_stack"] == "true"),
            "waves_per_simd": int(waves[fields["name"]]),
        }
    return kernels


def _compile_for_amd(target: str, source: Path, binary: Path, flags: list[str]) -> dict[str, dict[str, int]]:
    clang, linker = _clang_and_linker()
    assembly, unlinked = binary.with_suffix(".s"), binary.with_suffix(".o")
    version = f"-mcode-object-version={6 if target in GENERIC else 5}"
    # No contraction: only an explicit fma fuses, so that every family rounds alike. The host is named, so
    # that the system which builds has no say in the code.
    _run(
        *clang, "-x", "hip", "-nogpuinc", "-nogpulib", "-nostdinc", "--offload-device-only",
        f"--offload-arch={target}", version, "-mno-wavefrontsize64", "-ffp-contract=off", "-fuse-cuid=none",
        "--target=x86_64-unknown-linux-musl", "-Wall", *flags, "-S", source, "-o", assembly,
    )  # fmt: skip
    kernels = _resources(assembly.read_text(encoding="utf-8"))
    for name, kernel in kernels.items():
        if kernel["wave_size"] != WAVE_SIZE:
            raise SystemExit(f"{name} compiled for waves of {kernel['wave_size']} lanes, not {WAVE_SIZE}")
    _run(*clang, "-target", "amdgcn-amd-amdhsa", f"-mcpu={target}", version, "-c", assembly, "-o", unlinked)
    _run(*linker, "-shared", "--no-undefined", unlinked, "-o", binary)
    return kernels


def _compile_for_nvidia(
    target: str, source: Path, binary: Path, flags: list[str]
) -> dict[str, dict[str, int]]:
    code = f"-gencode=arch={target.replace('sm_', 'compute_')},code={target}"
    _run(
        _nvcc(), "-x", "cu", "-cubin", code, "-fmad=false", "--expt-relaxed-constexpr",
        "-Xptxas=-warn-spills,-warn-lmem-usage", *flags, source, "-o", binary,
    )  # fmt: skip
    return {}


def _definitions(target: str) -> list[str]:
    """The target's family, as device code sees it."""
    isa = ISA[target]
    return [
        f"-DKITCHEN_{isa.upper().replace('.', '_')}",
        *(
            f"-DKITCHEN_MULTIPLIES_{name.upper()}={name in FAMILIES[isa]['multiplies']:d}"
            for name in ELEMENTS
        ),
    ]


def _compile(target: str, source: Path, output: Path, includes: Sequence[Path]) -> None:
    flags = ["-std=c++20", "-O3", *_definitions(target), *(f"-I{folder}" for folder in includes)]
    compile_for = _compile_for_nvidia if ISA[target] == "nvidia" else _compile_for_amd
    kernels = compile_for(target, source, output, flags)
    output.with_suffix(".json").write_text(json.dumps(kernels, indent=1), encoding="utf-8")


def _source_files(source: Path, includes: Sequence[Path]) -> list[Path]:
    """`source` and every header of ours that it may include, whatever the conditionals."""
    files = [source]
    for file in files:
        for name in re.findall(
            r'^\s*#\s*include\s*["<](.+?)[">]', file.read_text(encoding="utf-8"), re.MULTILINE
        ):
            candidates = ((folder / name).resolve() for folder in (file.parent, *includes))
            header = next((path for path in candidates if path.is_file()), None)
            if header and header not in files:
                files.append(header)
    return files


def _compiler_version(target: str) -> str:
    compiler = [_nvcc()] if ISA[target] == "nvidia" else _clang_and_linker()[0]
    return subprocess.run([*compiler, "--version"], capture_output=True, text=True, check=True).stdout


def cache_key(target: str, files: Sequence[Path], compiler_version: str) -> str:
    """Made of contents, never of paths, line endings or the host: an sdist unpacks somewhere new."""
    parts = [
        re.sub(
            r"^(InstalledDir:|Target:|Thread model:|Built on ).*", "", compiler_version, flags=re.MULTILINE
        ),
        f"{target} {WAVE_SIZE}",
        *_definitions(target),
        *(file.read_text(encoding="utf-8") for file in (Path(__file__), *files)),
    ]
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def _store(output: Path, entry: Path) -> None:
    """An entry appears whole or not at all, since builds share the cache."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    staged = Path(tempfile.mkdtemp(dir=entry.parent))
    for suffix in _PRODUCTS:
        shutil.copyfile(output.with_suffix(suffix), staged / f"product{suffix}")
    try:
        staged.rename(entry)
    except OSError:  # Another build got there first.
        shutil.rmtree(staged)


def main(target: str, source: Path, output: Path, *includes: Path) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    files = _source_files(source, includes)
    names = [path.as_posix().replace(" ", "\\ ") for path in (output, *files)]
    output.with_suffix(".d").write_text(f"{names[0]}: {' '.join(names[1:])}\n", encoding="utf-8")
    cache = os.environ.get("KITCHEN_BUILD_CACHE")
    entry = Path(cache, cache_key(target, files, _compiler_version(target))) if cache else None
    if entry and entry.is_dir():
        output.with_suffix(".s").unlink(missing_ok=True)
        for suffix in _PRODUCTS:
            shutil.copyfile(entry / f"product{suffix}", output.with_suffix(suffix))
        return
    _compile(target, source, output, includes)
    if entry:
        _store(output, entry)


if __name__ == "__main__":
    main(sys.argv[1], *map(Path, sys.argv[2:]))
