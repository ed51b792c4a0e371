"""The driver table against HIP's real library and headers, and the search for the runtime that torch uses."""

import importlib.util
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from families import FAMILIES
from kitchen_core._machine import runtime

ROOT = Path(__file__).parents[2]
HEADERS = ROOT / "shared" / "hip_include"
HIP_INCLUDES = [
    folder for folder in os.environ.get("KITCHEN_TEST_HIP_HEADERS", "").split(os.pathsep) if folder
]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it builds and loads Linux libraries")


def hip_table():
    """(member, symbol) for each HIP function that driver.h resolves."""
    source = (HEADERS / "kitchen" / "host" / "driver.h").read_text()
    structs = {"modules_": "ModuleApi", "hip_": "HipApi"}
    table = re.findall(r'resolve\((\w+)\.(\w+), "(hip\w+)"\)', source)
    assert len(table) == source.count('"hip') > 0
    return [(f"kitchen::{structs[struct]}::{member}", symbol) for struct, member, symbol in table]


def open_device(prepare):
    """What a launcher says on opening device 0 of `runtime`, in a process that first runs `prepare`."""
    launchers = importlib.util.find_spec("kitchen_quant._launchers").origin
    code = textwrap.dedent(prepare) + textwrap.dedent(f"""
        import sys
        sys.path.insert(0, {str(Path(launchers).parent)!r})
        import _launchers
        try:
            _launchers.Context(runtime, False, 2, {FAMILIES["gfx12"]!r}, 32, lambda image: b"")
            print("opened")
        except RuntimeError as error:
            print(error)
        print(sorted({{line.split()[-1] for line in open("/proc/self/maps") if "libamdhip64" in line}}))
    """)
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.fixture
def real_runtime():
    return os.environ.get("KITCHEN_TEST_HIP_RUNTIME") or pytest.skip(
        "KITCHEN_TEST_HIP_RUNTIME does not name a libamdhip64.so"
    )


def test_every_symbol_resolves_and_no_device_is_reported(real_runtime):
    message, _ = open_device(f"import ctypes; runtime = {real_runtime!r}; ctypes.CDLL(runtime)")
    # Devices are counted only once the whole table has resolved.
    no_device = "counting the devices failed: no ROCm-capable device is detected (100)"
    assert message == ("opened" if Path("/dev/kfd").exists() else no_device)


def test_a_runtime_is_never_loaded_from_here(real_runtime):
    assert open_device(f"runtime = {real_runtime!r}") == [
        f"{real_runtime} is not loaded in this process",
        "[]",
    ]


def zig(*args, **options):
    pytest.importorskip("ziglang")
    return subprocess.run([sys.executable, "-m", "ziglang", *map(str, args)], text=True, **options)


def stub_runtime(path, name, symbols):
    """A library whose every function fails, and whose error string is `name`."""
    path.parent.mkdir(exist_ok=True)
    source = "".join(
        f"int {symbol}() {{ return 1; }}\n" for symbol in symbols if symbol != "hipGetErrorString"
    )
    source += f'const char* hipGetErrorString() {{ return "{name}"; }}'
    link(path, source)


def link(path, source, *flags):
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-x", "c", "-", *flags]
    subprocess.run(command, input=source, text=True, check=True)


def fake_torch(tmp_path, bundled_name, symbols):
    """Laid out as torch's wheels are. Gives the code that loads it as torch does, and finds its runtime."""
    library = tmp_path / "lib" / "libc10_hip.so"
    stub_runtime(library.with_name(bundled_name), "bundled", symbols)
    source = "const char* hipGetErrorString(); const char* used() { return hipGetErrorString(); }"
    link(library, source, f"-L{library.parent}", f"-l:{bundled_name}", "-Wl,-rpath,$ORIGIN")
    return f"""
        import ctypes, runpy, sys, types
        sys.modules["torch"] = types.SimpleNamespace(__file__={str(tmp_path / "__init__.py")!r})
        def load_torch(mode): return ctypes.CDLL({str(library)!r}, mode)
        def find(): return runpy.run_path({runtime.__file__!r})["loaded_runtime"]("hip")
    """


@pytest.mark.parametrize("bundled_name", ["libamdhip64.so", "libamdhip64.so.7"])
@pytest.mark.parametrize(
    ("order", "used"),
    [
        ("torch = load_torch(LOCAL)", "bundled"),
        ("load_system(LOCAL); torch = load_torch(GLOBAL)", "bundled"),
        ("torch = load_torch(GLOBAL); load_system(GLOBAL)", "bundled"),
        ("load_system(GLOBAL); torch = load_torch(GLOBAL)", "system"),
    ],
)
def test_beside_a_system_rocm_the_runtime_is_the_one_torch_calls(tmp_path, bundled_name, order, used):
    symbols = [symbol for _, symbol in hip_table()]
    system = tmp_path / "rocm" / "libamdhip64.so.6"
    stub_runtime(system, "system", symbols)
    torch_calls, message, loaded = open_device(f"""{fake_torch(tmp_path, bundled_name, symbols)}
        LOCAL, GLOBAL = ctypes.RTLD_LOCAL, ctypes.RTLD_GLOBAL
        def load_system(mode): ctypes.CDLL({str(system)!r}, mode)
        {order}
        print(ctypes.CFUNCTYPE(ctypes.c_char_p)(("used", torch))().decode())
        runtime = find()
    """)
    assert torch_calls == used
    assert message == f"counting the devices failed: {used} (1)"
    assert (str(system) in loaded) == ("load_system" in order)


def test_a_runtime_that_lacks_a_function_names_it(tmp_path):
    symbols = [symbol for _, symbol in hip_table() if symbol != "hipModuleLaunchKernel"]
    message, _ = open_device(f"""{fake_torch(tmp_path, "libamdhip64.so.5", symbols)}
        load_torch(ctypes.RTLD_GLOBAL)
        runtime = find()
    """)
    assert message.endswith("libamdhip64.so.5 has no hipModuleLaunchKernel")


@pytest.mark.parametrize("name", ["amdhip64_6.dll", "amdhip64_7.dll", "amdhip64.dll", "other.dll"])
def test_on_windows_the_runtime_is_the_dll_that_torch_imports(tmp_path, name):
    (tmp_path / "hip.def").write_text(f"LIBRARY {name}\nEXPORTS\nhipInit\n")
    (tmp_path / "c10.c").write_text(
        "int hipInit(int); __declspec(dllexport) int start() { return hipInit(0); }"
    )
    for command in [
        "dlltool -m i386:x86-64 -d hip.def -l hip.lib",
        "clang -target x86_64-pc-windows-msvc -c c10.c -o c10.obj",
        "lld-link /dll /noentry /nodefaultlib /out:c10_hip.dll c10.obj hip.lib",
    ]:
        zig(*command.split(), cwd=tmp_path, check=True)
    if name == "other.dll":
        with pytest.raises(OSError, match="imports no amdhip64 DLL; Kitchen needs ROCm 6 or later"):
            runtime._imported_runtime(tmp_path / "c10_hip.dll")
    else:
        assert runtime._imported_runtime(tmp_path / "c10_hip.dll") == name


# Erased<T> is T as driver.h may spell it: an enum is an int, and a handle is a void*.
_ERASURE = """
#include <type_traits>
#include "kitchen/host/queue.h"
#include <hip/hip_runtime_api.h>
template <class T> struct Erased { using type = T; };
template <class T> requires(std::is_enum_v<T> && sizeof(T) == sizeof(int))
struct Erased<T> { using type = int; };
template <class T> requires std::is_class_v<T> struct Erased<T> { using type = void; };
template <class T> struct Erased<T*> { using type = typename Erased<T>::type*; };
template <class R, class... A> struct Erased<R(A...)> {
  using type = typename Erased<R>::type(typename Erased<A>::type...);
};
static_assert(hipSuccess == 0);
"""


@pytest.mark.skipif(not HIP_INCLUDES, reason="KITCHEN_TEST_HIP_HEADERS does not list HIP's include folders")
@pytest.mark.parametrize("system", ["x86_64-linux-gnu", "x86_64-windows-gnu"])
@pytest.mark.parametrize("major", [6, 7])
def test_signatures_and_constants_match_hips_headers(tmp_path, major, system):
    (folder,) = (
        folder
        for folder in HIP_INCLUDES
        if f"define HIP_VERSION_MAJOR {major}\n" in Path(folder, "hip", "hip_version.h").read_text()
    )
    lines = [_ERASURE]
    for member, symbol in [*hip_table(), ("kitchen::HipApi::set_device", "hipGetDevice")]:
        # A macro would mean that the library exports the function under another name.
        lines += [f"#ifdef {symbol}", f"#error {symbol}", "#endif"]
        same = f"std::is_same_v<Erased<decltype(&{symbol})>::type, decltype({member})>"
        lines += [f'static_assert({same}, "{member}");']
    statuses = re.search(
        r"enum Status \{(.*?)\}", (ROOT / "tests/simulator/src/runtime.cpp").read_text(), re.DOTALL
    )
    for name, value in re.findall(r"k(\w+) = ([1-9]\d*)", statuses[1]):
        lines += [f"static_assert(hipError{name} == {value});"]
    (tmp_path / "table.cpp").write_text("\n".join(lines))
    flags = f"c++ -target {system} -std=c++20 -w -D__HIP_PLATFORM_AMD__ -c table.cpp -o table.o"
    done = zig(*flags.split(), f"-I{HEADERS}", f"-I{folder}", cwd=tmp_path, capture_output=True)
    # The last pair is wrong on purpose. It alone must fail.
    errors = re.findall(r"error: (.*)", done.stderr)
    assert len(errors) == 1, done.stderr
    assert errors[0].endswith("kitchen::HipApi::set_device")
