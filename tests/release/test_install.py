"""What a user installs, in empty environments outside the checkout."""

import dataclasses
import json
import os
import re
import shlex
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

from families import RDNA
from kitchen_core._machine import discovery

ROOT = Path(__file__).parents[2]
DIST = Path(os.environ.get("KITCHEN_TEST_DIST", ""))
PACKAGES = sorted(path.parent.name for path in ROOT.glob("packages/*/src"))
KERNEL_PACKAGES = sorted(path.parent.name for path in ROOT.glob("packages/*/CMakeLists.txt"))
LINUX, WINDOWS = "manylinux_2_28_x86_64", "win_amd64"
# A trial of the release may have fewer Pythons and targets.
PYTHONS = sorted({path.name.split("-")[2] for path in DIST.glob("kitchen_attn-*.whl")})
TARGETS = os.environ["KITCHEN_ARCHS"].split(",") if os.environ.get("KITCHEN_ARCHS") else RDNA

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="it makes Linux environments"),
    pytest.mark.skipif(
        not os.environ.get("KITCHEN_TEST_DIST"),
        reason="KITCHEN_TEST_DIST is unset: `python dev.py install` sets it",
    ),
]


class Environment:
    def __init__(self, folder, libraries, with_pip=False):
        venv.create(folder / "env", with_pip=with_pip, symlinks=True)
        self.folder, self.libraries, self.python = folder, libraries, folder / "env" / "bin" / "python"

    def run(self, *command, with_torch=True):
        variables = {name: value for name, value in os.environ.items() if name != "KITCHEN_ARCHS"}
        variables["PYTHONPATH"] = str(self.libraries) if with_torch else ""
        done = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def pip(self, *args):
        return self.run(sys.executable, "-m", "pip", "--python", self.python, *args, with_torch=False)

    def installed(self):
        return {entry["name"].replace("_", "-") for entry in json.loads(self.pip("list", "--format=json"))}

    def doctor(self):
        return json.loads(self.run(self.python.with_name("kitchen"), "doctor", "--json"))

    def simulate(self, target, *arguments):
        """Run the `kitchen` command on a simulated card."""
        return self.run(
            self.python, ROOT / "tests/simulator/run.py", target, self.python.with_name("kitchen"), *arguments
        )


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """Stands for the user's torch: links to all that is installed here, except Kitchen and pip."""
    folder = tmp_path_factory.mktemp("libraries")
    for site in (Path(entry) for entry in sys.path if entry.endswith("-packages")):
        for path in site.glob("*"):
            hidden = "kitchen" in path.name or path.name.partition("-")[0] == "pip"
            if not hidden and not (folder / path.name).exists():
                (folder / path.name).symlink_to(path)
    return folder


@pytest.fixture
def env(tmp_path, libraries):
    return Environment(tmp_path, libraries)


def release(package, ending):
    (path,) = DIST.glob(f"{package.replace('-', '_')}-*{ending}")
    return path


def wheels_of(package):
    found = sorted(DIST.glob(f"{package.replace('-', '_')}-*.whl"))
    assert len(found) == (2 * len(PYTHONS) if package in KERNEL_PACKAGES else 1)
    return found


@pytest.mark.parametrize("system", [LINUX, WINDOWS])
@pytest.mark.parametrize("python", PYTHONS)
def test_pip_finds_the_kernels_for_each_system_and_python(tmp_path, system, python):
    download = "-m pip --isolated download --only-binary :all: --no-index --implementation cp"
    options = ["--platform", system, "--python-version", python[2:], "--find-links", DIST, "--dest", tmp_path]
    subprocess.run([sys.executable, *download.split(), *options, *KERNEL_PACKAGES], check=True)
    assert len(list(tmp_path.glob(f"*-{python}-{python}-{system}.whl"))) == len(KERNEL_PACKAGES)


@pytest.mark.parametrize("package", KERNEL_PACKAGES)
def test_linux_wheels_keep_to_their_tag(package):
    for wheel in wheels_of(package):
        if LINUX in wheel.name:
            shown = subprocess.check_output([sys.executable, "-m", "auditwheel", "show", wheel], text=True)
            glibc = re.search(r'consistent\s+with[^:]*:\s+"manylinux_2_(\d+)_x86_64"', shown)
            assert glibc, shown
            assert int(glibc[1]) <= 28


@pytest.mark.parametrize("package", KERNEL_PACKAGES)
def test_windows_wheels_need_only_their_python_and_windows(package):
    for wheel in wheels_of(package):
        if WINDOWS in wheel.name:
            python = wheel.name.split("-")[2]
            with zipfile.ZipFile(wheel) as archive:
                module = archive.read(f"{package.replace('-', '_')}/_launchers.{python}-{WINDOWS}.pyd")
            named = {name.decode().lower() for name in re.findall(rb"[\w-]+\.dll(?=\0)", module)}
            others = {name for name in named if not name.startswith("api-ms-win-crt-")}
            assert others == {f"python{python[2:]}.dll", "kernel32.dll"}


def test_one_name_installs_everything_but_torch(env):
    env.pip("install", "safetensors>=0.8", "tqdm")
    env.pip("install", "--no-index", "--find-links", DIST, "kitchen-all")
    ours = {name for name in env.installed() if name.startswith(("kitchen", "torch"))}
    assert ours == {"kitchen-all", *PACKAGES}
    assert all(wheel["targets"] == TARGETS for wheel in env.doctor()["wheels"].values())


@pytest.mark.parametrize("package", KERNEL_PACKAGES)
def test_a_wheel_works_beside_core_alone(env, package):
    env.pip("install", "--no-index", "--find-links", DIST, package)
    assert env.installed() == {"kitchen-core", package}
    env.run(env.python, "-W", "error", "-c", f"from {package.replace('-', '_')} import *")
    wheels = env.doctor()["wheels"]
    assert {name: wheel["targets"] for name, wheel in wheels.items() if wheel["installed"]} == {
        package: TARGETS
    }
    assert "Failed: 0." in env.simulate("gfx1201", "selftest")


@pytest.mark.parametrize("package", sorted({*PACKAGES} - {*KERNEL_PACKAGES}))
def test_a_pure_wheel_brings_no_torch_and_no_kernels(env, package):
    env.pip("install", "--find-links", DIST, release(package, "-py3-none-any.whl"))
    assert {name for name in env.installed() if name.startswith(("kitchen", "torch"))} == {
        "kitchen-core",
        package,
    }
    env.run(env.python, "-c", f"import {package.replace('-', '_')}")
    assert not any(wheel["installed"] for wheel in env.doctor()["wheels"].values())


@pytest.mark.parametrize("package", ["kitchen-all", *PACKAGES])
def test_size_and_licence(package):
    licence = (ROOT / "LICENSE").read_bytes()
    for path in wheels_of(package):
        assert path.stat().st_size < 10e6
        with zipfile.ZipFile(path) as wheel:
            assert [wheel.read(name) for name in wheel.namelist() if name.endswith("/LICENSE")] == [licence]
    with tarfile.open(release(package, ".tar.gz")) as sdist:
        assert [sdist.extractfile(name).read() for name in sdist.getnames() if name.endswith("/LICENSE")] == [
            licence
        ]


@pytest.mark.parametrize("package", KERNEL_PACKAGES)
def test_the_shipped_code_is_the_code_that_is_tested(package, tmp_path):
    tested = discovery.plugins[package]
    codes = set()
    for path in wheels_of(package):
        with zipfile.ZipFile(path) as wheel:
            codes.add(frozenset((name, wheel.read(name)) for name in wheel.namelist() if "/code/" in name))
    assert len(codes) == 1
    with zipfile.ZipFile(path) as wheel:
        wheel.extractall(tmp_path)
    shipped = dataclasses.replace(tested)
    vars(shipped)["code_folder"] = tmp_path / tested.package / "code"
    assert list(shipped.index["built"]) == TARGETS
    for target in TARGETS:
        assert shipped.images(target) == tested.images(target)
        for image in shipped.images(target):
            assert shipped.read_image(target, image) == tested.read_image(target, image), (target, image)


def test_install_from_a_git_url(env):
    urls = [f"git+{ROOT.as_uri()}#subdirectory=packages/kitchen-{name}" for name in ("core", "attn")]
    env.pip("install", "--config-settings", "cmake.define.KITCHEN_ARCHS=gfx1201", *urls)
    assert env.installed() == {"kitchen-core", "kitchen-attn"}
    env.run(env.python, "-c", "from kitchen_attn import sol_attn")
    wheels = env.doctor()["wheels"]
    assert wheels["kitchen-attn"]["targets"] == ["gfx1201"]
    assert f"git+{ROOT.as_uri()}@" in wheels["kitchen-gemm"]["fix"]


def test_doctors_fixes_work(tmp_path, libraries):
    env = Environment(tmp_path, libraries, with_pip=True)
    env.pip("install", release("kitchen-core", ".whl"))
    env.run(*shlex.split(env.doctor()["wheels"]["kitchen-vae"]["fix"]), with_torch=False)
    assert env.doctor()["wheels"]["kitchen-vae"]["targets"] == TARGETS
    code = "from kitchen_core._machine.install_commands import install"
    code += "; print(install('kitchen-vae', targets=['gfx12-generic']))"
    env.run(*shlex.split(env.run(env.python, "-c", code)), with_torch=False)
    assert env.doctor()["wheels"]["kitchen-vae"]["targets"] == ["gfx12-generic"]
