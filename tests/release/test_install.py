"""What a user installs, in empty environments outside the checkout."""

import dataclasses
import json
import os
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
PACKAGES = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))
KERNEL_PACKAGES = sorted(path.parent.name for path in ROOT.glob("packages/*/CMakeLists.txt"))


pytestmark = pytest.mark.skipif(
    not os.environ.get("KITCHEN_TEST_DIST"), reason="KITCHEN_TEST_DIST is unset: `nox -s install` sets it"
)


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


@pytest.mark.parametrize("package", KERNEL_PACKAGES)
def test_a_wheel_works_beside_core_alone(env, package):
    env.pip("install", "--no-index", "--find-links", DIST, package)
    assert env.installed() == {"kitchen-core", package}
    env.run(env.python, "-W", "error", "-c", f"from {package.replace('-', '_')} import *")
    wheels = env.doctor()["wheels"]
    assert {name: wheel["targets"] for name, wheel in wheels.items() if wheel["installed"]} == {package: RDNA}
    assert "Failed: 0." in env.simulate("gfx1200", "selftest")


@pytest.mark.parametrize("package", sorted({*PACKAGES} - {*KERNEL_PACKAGES}))
def test_a_pure_wheel_brings_no_torch_and_no_kernels(env, package):
    env.pip("install", "--find-links", DIST, release(package, "-py3-none-any.whl"))
    assert {name for name in env.installed() if name.startswith(("kitchen", "torch"))} == {
        "kitchen-core",
        package,
    }
    env.run(env.python, "-c", f"import {package.replace('-', '_')}")
    assert not any(wheel["installed"] for wheel in env.doctor()["wheels"].values())


@pytest.mark.parametrize("package", PACKAGES)
def test_size_and_licence(package):
    licence = (ROOT / "LICENSE").read_bytes()
    assert release(package, ".whl").stat().st_size < 5e6
    with zipfile.ZipFile(release(package, ".whl")) as wheel:
        assert [wheel.read(name) for name in wheel.namelist() if name.endswith("/LICENSE")] == [licence]
    with tarfile.open(release(package, ".tar.gz")) as sdist:
        assert [sdist.extractfile(name).read() for name in sdist.getnames() if name.endswith("/LICENSE")] == [
            licence
        ]


@pytest.mark.parametrize("package", KERNEL_PACKAGES)
def test_the_shipped_code_is_the_code_that_is_tested(package, tmp_path):
    tested = discovery.plugins[package]
    with zipfile.ZipFile(release(package, ".whl")) as wheel:
        wheel.extractall(tmp_path)
    shipped = dataclasses.replace(tested)
    vars(shipped)["code_folder"] = tmp_path / tested.package / "code"
    assert list(shipped.index["built"]) == RDNA
    for target in RDNA:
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
    assert env.doctor()["wheels"]["kitchen-vae"]["targets"] == RDNA
    code = "from kitchen_core._machine.install_commands import install"
    code += "; print(install('kitchen-vae', targets=['gfx12-generic']))"
    env.run(*shlex.split(env.run(env.python, "-c", code)), with_torch=False)
    assert env.doctor()["wheels"]["kitchen-vae"]["targets"] == ["gfx12-generic"]
