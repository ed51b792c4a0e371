"""Compiles the test kernels with the wheels' compiler. They use none of the project's headers."""

import hashlib
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest

from simulator.build import CACHE

KERNELS = Path(__file__).with_name("kernels")
FAMILIES = ["gfx1030", "gfx1100", "gfx1201"]
WITH_WMMA = ["gfx1100", "gfx1201"]


def _cached(key, make):
    sources = b"".join(path.read_bytes() for path in [Path(__file__), *sorted(KERNELS.iterdir())])
    product = CACHE / f"test-{hashlib.sha256(key.encode() + sources).hexdigest()[:16]}"
    if not product.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            make(Path(folder, "product"))
            Path(folder, "product").rename(product)
    return product


@cache
def code_object(name, target):
    ziglang = pytest.importorskip("ziglang")
    version = f"-mcode-object-version={6 if target.endswith('generic') else 5}"

    def zig(*arguments):
        subprocess.run([sys.executable, "-m", "ziglang", *arguments], check=True)

    def make(product):
        assembly, unlinked = product.with_suffix(".s"), product.with_suffix(".o")
        zig(
            "clang", "-x", "hip", "-std=c++20", "-O3", "-ffp-contract=off", "-nogpuinc", "-nogpulib",
            "-nostdinc", "--offload-device-only", f"--offload-arch={target}", version,
            "-S", KERNELS / f"{name}.hip", "-o", assembly,
        )  # fmt: skip
        zig(
            "clang",
            "-target",
            "amdgcn-amd-amdhsa",
            f"-mcpu={target}",
            version,
            "-c",
            assembly,
            "-o",
            unlinked,
        )
        zig("ld.lld", "-shared", unlinked, "-o", product)

    return _cached(f"{name} {target} {ziglang.__file__}", make).read_bytes()


def host_library(name):
    """The same file, compiled for this processor by another compiler."""
    command = [os.environ.get("CXX", "c++"), "-x", "c++", "-std=c++20", "-O1", "-ffp-contract=off", "-shared"]
    source = KERNELS / f"{name}.hip"
    return _cached(
        name, lambda product: subprocess.run([*command, "-fPIC", source, "-o", product], check=True)
    )
