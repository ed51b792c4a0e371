import sys

import pytest

if sys.platform == "win32":
    pytest.skip("these build the simulator and its test kernels, which needs Linux", allow_module_level=True)

from simulator import simulate
from simulator.checks.compiler import FAMILIES, code_object
from simulator.module import Module


@pytest.fixture(params=FAMILIES)
def target(request):
    return request.param


@pytest.fixture
def probes(target):
    with simulate(target, profile=True, instruction_limit=100_000) as machine:
        yield Module(machine, code_object("probes", target))
