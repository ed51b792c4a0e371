import os
import zlib

import hypothesis
import pytest
import torch

from backends import Backend
from families import multiplies
from kitchen_core._engine import dispatch, replay, selection, tuning, warning
from kitchen_core._machine import discovery

hypothesis.settings.register_profile(
    "kitchen",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("kitchen")

SIMULATED = "gfx1030,gfx1100,gfx1201"


def pytest_addoption(parser):
    default = "eager,gpu" if torch.cuda.is_available() else f"eager,{SIMULATED}"
    parser.addoption(
        "--backends",
        default=default,
        help=f"comma-separated: eager, gpu, or RDNA targets to simulate (default: {default})",
    )
    parser.addoption("--comfyui", metavar="PATH", help="a ComfyUI, for tests/in_comfyui")
    parser.addoption("--package", help="only tests/PACKAGE/ and its cases in the table: core, attn...")


def pytest_configure(config):
    # It would add launches to every simulated machine. Its own tests switch it on.
    os.environ["KITCHEN_FIRST_USE_CHECK"] = "0"
    # The developer's own table would change which kernels run.
    os.environ["KITCHEN_TUNING"] = os.path.join(os.devnull, "none")  # noqa: PTH118
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def pytest_collection_modifyitems(config, items):
    package = config.getoption("--package")
    if package:
        items[:] = [
            item
            for item in items
            if item.path.parent.name == package or f"[{package}_" in item.name or f"-{package}_" in item.name
        ]


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _forbid_avoidable_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return _forbid_avoidable_skip((yield))


def _forbid_avoidable_skip(report):
    """A skip for want of something names the KITCHEN_ variable that supplies it. CI supplies them all."""
    if os.environ.get("KITCHEN_TEST_ALL") and report.skipped and isinstance(report.longrepr, tuple):
        reason = report.longrepr[2]
        if "KITCHEN_" in reason or "could not import" in reason:
            report.outcome, report.longrepr = "failed", f"KITCHEN_TEST_ALL forbids this skip. {reason}"
    return report


def pytest_generate_tests(metafunc):
    names = metafunc.config.getoption("--backends").split(",")
    for fixture, wanted in [
        ("backend", names),
        ("kernel_backend", [name for name in names if name != "eager"]),
        ("simulated", [name for name in names if name.startswith("gfx")]),
    ]:
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, wanted, indirect=True)


def _backend(request):
    name = request.param
    if not name.startswith("gfx"):
        yield Backend(name)
        return
    needed = {element for mark in request.node.iter_markers("needs") for element in mark.args}
    if lacking := needed.difference(multiplies(name)):
        pytest.skip(f"{name} does not multiply {' or '.join(sorted(lacking))}")
    import simulator

    with simulator.simulate(name) as machine:
        yield Backend(name, machine)


backend = pytest.fixture(_backend, name="backend")
kernel_backend = pytest.fixture(_backend, name="kernel_backend")
simulated = pytest.fixture(_backend, name="simulated")


@pytest.fixture
def gpu(request):
    if "gpu" not in request.config.getoption("--backends").split(","):
        pytest.skip("needs a real GPU")
    yield Backend("gpu")
    torch.cuda.empty_cache()


@pytest.fixture
def hopper(gpu):
    if torch.cuda.get_device_capability() != (9, 0) or torch.version.hip:
        pytest.skip("needs a Hopper GPU")
    return gpu


@pytest.fixture(autouse=True)
def _seed(request):
    """The same data on every backend and in every run."""
    torch.manual_seed(zlib.crc32(request.node.originalname.encode()))


@pytest.fixture(autouse=True)
def _restore_registry(monkeypatch):
    for module, names in [
        (selection, ["priority", "disabled"]),
        (selection.override, ["backend"]),
    ]:
        for name in names:
            monkeypatch.setattr(module, name, getattr(module, name))
    for name in ["plugins", "skipped", "kernels"]:
        monkeypatch.setattr(discovery, name, dict(getattr(discovery, name)))
    monkeypatch.setattr(dispatch, "_kernel_choices", {})
    monkeypatch.setattr(dispatch, "failures", frozenset())
    monkeypatch.setattr(type(tuning.current), "table", tuning.Table())
    vars(tuning.current).clear()
    monkeypatch.setattr(replay, "_scripts", {})
    monkeypatch.setattr(warning, "_said", set())
