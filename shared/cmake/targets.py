"""The GPU families, and the choice of a build's targets.

targets.json describes each family, for the build, the launchers' choice of tiles, core and the tests:

  targets, generic   the cards' own targets, and the one whose code runs on them all
  multiplies         each element type that its matrix policy has, with the multiply-adds that a
                     multiprocessor does in a clock
  rates              the other figures of `Family` in kitchen/host/hardware.h
"""

import json
import os
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Mapping
from pathlib import Path

WAVE_SIZE = 32
FAMILIES = json.loads(Path(__file__).with_name("targets.json").read_text(encoding="utf-8"))
GENERIC = {family["generic"]: isa for isa, family in FAMILIES.items() if "generic" in family}
EXACT = {target: isa for isa, family in FAMILIES.items() for target in family["targets"]}
ISA = EXACT | GENERIC
RDNA = [target for target, isa in EXACT.items() if isa != "nvidia"]
ELEMENTS = list(dict.fromkeys(name for family in FAMILIES.values() for name in family["multiplies"]))
# By the name that a device reports: sm_90a runs on sm_90.
BUILDABLE = {target.removesuffix("a"): target for target in EXACT}
_KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_ISOLATION = ("PYTHONPATH", "PYTHONNOUSERSITE")


def _names(variable: str) -> list[str]:
    """The targets in an environment variable, less feature suffixes such as ":xnack-"."""
    words = re.split(r"[;,\s]+", os.environ.get(variable, ""))
    return [word.partition(":")[0] for word in words if word]


def _output_of(program: str, *args: str) -> str:
    # AMD's wheels put their programs in this Python's Scripts folder, which a portable one has not on PATH.
    path = shutil.which(program, path=sysconfig.get_path("scripts")) or shutil.which(program)
    if path is None:
        return ""
    # They are scripts that import those wheels, which pip hides from a build through these variables.
    variables = {name: value for name, value in os.environ.items() if name not in _ISOLATION}
    try:
        done = subprocess.run([path, *args], env=variables, capture_output=True, timeout=60)
        return done.stdout.decode(errors="replace")
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _gfx_name(major: int, minor: int, stepping: int) -> str:
    return f"gfx{major}{minor:x}{stepping:x}"


def present_gpus(kfd_nodes: Path = _KFD_NODES) -> list[str]:
    """The target of each GPU in this machine, as its driver names it."""
    found = []
    for properties in sorted(kfd_nodes.glob("*/properties")):
        try:
            match = re.search(r"^gfx_target_version (\d+)", properties.read_text(), re.MULTILINE)
        except OSError:  # A container may hide some nodes.
            continue
        if match and (version := int(match[1])):
            found.append(_gfx_name(version // 10000, version // 100 % 100, version % 100))
    if not found:  # Windows and WSL have no KFD.
        listings = "\n".join(map(_output_of, ("offload-arch", "amdgpu-arch", "hipInfo")))
        found = re.findall(r"\bgfx[0-9a-f]+\b", listings)
    posed = re.fullmatch(r"(\d+)\.(\d+)\.(\d+)", os.environ.get("HSA_OVERRIDE_GFX_VERSION", ""))
    if found and posed:  # The runtime will then ask for that target's code.
        found.append(_gfx_name(*map(int, posed.groups())))
    if shutil.which("nvcc"):
        listing = _output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
        found += [
            f"sm_{major}{minor}" for major, minor in re.findall(r"^(\d+)\.(\d)\r?$", listing, re.MULTILINE)
        ]
    return found


def choose_targets() -> list[str]:
    chosen = [BUILDABLE.get(name, name) for name in _names("KITCHEN_ARCHS")]
    unknown = [name for name in chosen if name not in ISA]
    if unknown:
        raise SystemExit(f"KITCHEN_ARCHS names {', '.join(unknown)}; the targets are {', '.join(ISA)}")
    # PyTorch's variable, like the machine itself, may well list GPUs that are not ours.
    chosen = chosen or [name for name in _names("PYTORCH_ROCM_ARCH") if name in ISA]
    chosen = chosen or [BUILDABLE[name] for name in present_gpus() if name in BUILDABLE]
    # Not the generic targets, though they are fewer: many runtimes refuse their code.
    return list(dict.fromkeys(chosen or RDNA))


def write_index(path: Path, images: Mapping[str, list[str]]) -> None:
    """What core needs to match a device to a code object, or to say how to build one.

    `images` has the stems of the .hip files that are compiled for each target.
    """
    built = {
        target: {
            "isa": ISA[target],
            "runs_on": FAMILIES[ISA[target]]["targets"] if target in GENERIC else [target.removesuffix("a")],
            "images": images[target],
        }
        for target in images
    }
    index = {"wave_size": WAVE_SIZE, "built": built, "buildable": BUILDABLE, "families": FAMILIES}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(index, indent=1), encoding="utf-8")
