"""Compiles the simulator, once for each state of its sources."""

import fcntl
import hashlib
import os
import platform
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent / "src"
CACHE = Path(__file__).parents[2] / "build" / "simulator"

# Floating point must stay exact: no contraction, and none of -ffast-math but the two harmless parts.
_FLAGS = [
    "-std=c++20", "-O2", "-ftree-vectorize", "-fPIC", "-fvisibility=hidden", "-Wall",
    "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math",
    *(["-march=native", "-mprefer-vector-width=512", "-Wno-psabi"] if platform.machine() == "x86_64" else []),
]  # fmt: skip


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def _processor() -> bytes:
    """What -march=native depends on."""
    with Path("/proc/cpuinfo").open("rb") as lines:
        return next((line for line in lines if line.startswith((b"flags", b"Features"))), b"")


def _make(product: Path, command: list[str]) -> None:
    """The product appears whole or not at all."""
    if not product.exists():
        staged = product.with_suffix(".partial")
        result = subprocess.run([*command, "-o", staged], capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"the simulator does not compile:\n{result.stderr}")
        staged.rename(product)


def library() -> Path:
    compiler = [*shlex.split(os.environ.get("CXX", "c++")), *_FLAGS]
    headers = [path.read_bytes() for path in sorted(SOURCES.rglob("*.h"))]
    common = [shlex.join(compiler).encode(), _processor(), *headers]
    objects = {
        source: CACHE / f"{source.stem}-{_digest(source.read_bytes(), *common)}.o"
        for source in sorted(SOURCES.rglob("*.cpp"))
    }
    product = CACHE / f"libsimulator-{_digest(*(path.name.encode() for path in objects.values()))}.so"
    if product.exists():
        return product
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock, ThreadPoolExecutor(os.cpu_count()) as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)
        list(pool.map(_make, objects.values(), ([*compiler, "-c", str(source)] for source in objects)))
        _make(product, [*compiler, "-shared", *map(str, objects.values()), "-ldl"])
    return product
