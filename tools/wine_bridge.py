"""The DLLs that let Windows' torch and Kitchen's Windows wheels run under Wine, on the Linux simulator."""

import re
import runpy
import shutil
import subprocess
import tempfile
from pathlib import Path

from tools import environment, toolchains
from tools.environment import ROOT

_SIMULATOR = ROOT / "tests" / "simulator"
_RUNTIME = "amdhip64_7.dll"


def add_runtime(torch_libraries: Path) -> None:
    """Put the simulator where AMD's torch has its HIP runtime, so that Kitchen's own search finds it."""
    simulator = runpy.run_path(str(_SIMULATOR / "build.py"))["library"]()
    exports = re.findall(r"^EXPORT .*?(\w+)\(([^)]*)\)", (_SIMULATOR / "src/runtime.cpp").read_text(), re.M)
    source, spec = [], []
    for name, parameters in exports:
        # All are integers or pointers, so only the registers that carry them differ between the systems.
        arguments = [f"a{index}" for index in range(len(parameters.split(",")) if parameters else 0)]
        signature = ", ".join(f"unsigned long long {argument}" for argument in arguments) or "void"
        source += [
            f"unsigned long long {name}({signature});",
            f"__attribute__((ms_abi)) unsigned long long bridged_{name}({signature})",
            f"{{ return {name}({', '.join(arguments)}); }}",
        ]
        spec.append(f"@ cdecl {name}({' '.join(['int64'] * len(arguments))}) bridged_{name}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "bridge.c").write_text("\n".join(source))
        Path(folder, _RUNTIME).with_suffix(".spec").write_text("\n".join(spec) + "\n")
        link = [
            f"-L{simulator.parent}",
            f"-l{simulator.stem.removeprefix('lib')}",
            f"-Wl,-rpath,{simulator.parent}",
        ]
        inputs = [f"{Path(_RUNTIME).stem}.spec", "bridge.c"]
        subprocess.run(["winegcc", "-m64", "-shared", *inputs, "-o", _RUNTIME, *link], cwd=folder, check=True)
        shutil.copy(Path(folder, f"{_RUNTIME}.so"), torch_libraries / _RUNTIME)
    _forwarding_dll(torch_libraries / "c10_hip.dll", "int device(int* a)", _RUNTIME, "hipGetDevice", "a")


def add_random_numbers(python_folder: Path) -> None:
    """Wine 8 lacks the function from which Rust, and so safetensors, draws them."""
    ours = "int ProcessPrng(void* data, unsigned long long size)"
    dll = python_folder / "bcryptprimitives.dll"
    _forwarding_dll(dll, ours, "advapi32.dll", "SystemFunction036", "data, size")


def _forwarding_dll(path: Path, declaration: str, library: str, function: str, arguments: str) -> None:
    """A DLL whose one function calls `function` of `library`, and gives the low byte of its result."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "theirs.def").write_text(f"LIBRARY {library}\nEXPORTS\n{function}\n")
        Path(folder, "ours.c").write_text(
            f"unsigned char {function}();\n"
            f"__declspec(dllexport) {declaration} {{ return {function}({arguments}); }}\n"
        )
        for command in (
            "dlltool -m i386:x86-64 -d theirs.def -l theirs.lib",
            "clang -target x86_64-pc-windows-msvc -std=c17 -w -c ours.c -o ours.obj",
            f"lld-link /dll /noentry /nodefaultlib /out:{path.name} ours.obj theirs.lib",
        ):
            subprocess.run([toolchains.zig(), *command.split()], cwd=folder, check=True)
        shutil.copy(Path(folder, path.name), path)


def llvm() -> str:
    """The Linux library with which the simulator decodes."""
    env = environment.shared()
    env.install_groups("simulator")
    return env.evaluate("import importlib.util as u; print(u.find_spec('rocm.llvm').origin)").replace(
        "__init__.py", "librocmllvm.so"
    )
