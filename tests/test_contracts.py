"""What torch expects of an op: a true schema and fake, whole-graph compilation, and graph replay."""

import shutil
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import cases
import kitchen_core as ck
from backends import Backend
from kitchen_core._base.dtypes import FLOAT8S
from kitchen_core._engine.declaration import declared
from kitchen_core._engine.recorder import recording
from measures import same_bits

contract_cases = pytest.mark.parametrize("case", cases.parameters(lambda case: case.contract))


@pytest.fixture(params=["references", "kernels"])
def native(request):
    """The kernels are on the real GPU if there is one, and else on the last target that is simulated."""
    name = request.config.getoption("--backends").split(",")[-1]
    if request.param == "references" or not name.startswith("gfx"):
        yield Backend("eager" if request.param == "references" else name)
        return
    import simulator

    with simulator.simulate(name) as machine:
        yield Backend(name, machine)


def copies(tree):
    return tree_map_only(torch.Tensor, torch.clone, tree)


def assert_same(actual, expected):
    for a, b in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert same_bits(a, b)
        assert a is None or a.stride() == b.stride()


def test_every_op_has_a_contract_case():
    with recording(dry=True) as calls:
        for _, case in cases.table():
            if case.contract:
                case.function(**case.arguments())
    assert {call.op.name for call in calls} == set(declared)


@contract_cases
def test_opcheck(case, native):
    with native.running() as calls:
        case.function(**native.place(case.arguments()))
    for op, args, _ in calls:
        checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
        # The schema test cannot compare FP8. test_case checks those inputs' bytes instead.
        if not any(isinstance(value, torch.Tensor) and value.dtype in FLOAT8S for value in args):
            checks.append("test_schema")
        with native.running():
            torch.library.opcheck(op.overload, args, test_utils=checks)


@contract_cases
def test_compiles_as_one_graph(case, native):
    arguments = native.place(case.arguments())
    torch.compiler.reset()
    compiled = torch.compile(case.function, fullgraph=True, backend="aot_eager")
    with native.running():
        actual = compiled(**copies(arguments))
    with native.running():
        assert_same(actual, case.function(**copies(arguments)))


@pytest.mark.skipif(
    sys.platform == "win32" and not shutil.which("cl"), reason="Inductor needs MSVC on Windows"
)
def test_a_block_compiles_with_inductor(native):
    """Inductor trusts the fakes' strides, reuses buffers, and turns an op that writes back into one."""

    def block(x, codes, scales, modulation, freqs):
        x = ck.adaln(x, modulation, modulation)
        q, k, v = ck.int8_linear(x, codes, scales).unflatten(-1, (3, 2, 64)).unbind(2)
        ck.apply_rope_(q, k, freqs)
        out = ck.int8_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return out.transpose(1, 2).flatten(2) * 2

    x, modulation = torch.randn(1, 40, 128).bfloat16(), torch.randn(128)
    weight = torch.randint(-127, 128, (384, 128), dtype=torch.int8), torch.rand(384) / 800
    args = native.place((x, *weight, modulation, torch.randn(1, 40, 1, 32, 2, 2)))
    torch.compiler.reset()
    with native.running() as calls:
        actual = torch.compile(block, fullgraph=True, backend="inductor")(*args)
    assert {call.op.name for call in calls} >= {"adaln", "int8_gemm", "rope_", "int8_attention"}
    with native.running():
        assert_same(actual, block(*args))


@contract_cases
def test_replays_from_a_graph_on_a_side_stream(case, gpu):
    captured, fresh = copies(gpu.place(case.arguments())), copies(gpu.place(case.arguments()))
    graph = torch.cuda.CUDAGraph()
    with gpu.running():
        expected = case.function(**copies(fresh))
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            actual = case.function(**captured)
    for old, new in zip(tree_leaves(captured), tree_leaves(fresh), strict=True):
        if isinstance(old, torch.Tensor):
            old.copy_(new)
    graph.replay()
    assert_same(actual, expected)
