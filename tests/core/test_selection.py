"""comfy-kitchen's selection API."""

import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cases
import kitchen_core as ck
from kitchen_core._engine import functions
from kitchen_core._engine.recorder import recording
from measures import same_bits

ARGS = {"x": torch.arange(8.0).half(), "scale": torch.tensor(0.5)}
DECLINED = ARGS | {"x": torch.arange(8.0)}

pytestmark = pytest.mark.usefixtures("machine", "wheel")


def ran(**arguments):
    with recording() as calls:
        ck.quantize_per_tensor_fp8(**(arguments or ARGS))
    return calls[0].choice.backend


def test_the_kernel_is_the_default(wheel):
    assert ran() == "hip"
    assert len(wheel.calls) == 1


def test_priority(wheel):
    assert ck.set_backend_priority(["eager", "hip"]) is None
    assert ran() == "eager"
    assert not wheel.calls


def test_a_backend_left_out_is_never_chosen():
    ck.set_backend_priority(["hip"])
    with pytest.raises(ck.NoCapableBackendError) as caught:
        ran(**DECLINED)
    assert caught.value.func_name == "quantize_per_tensor_fp8"
    assert caught.value.failures == {"hip": "no fp32", "eager": "it is not in the priority list"}


def test_disabling_is_idempotent_and_reversible():
    ck.disable_backend("hip")
    ck.disable_backend("hip")
    assert ran() == "eager"
    assert ck.list_backends()["hip"]["disabled"]
    assert ck.list_backends()["hip"]["available"]
    ck.enable_backend("hip")
    assert ran() == "hip"


def test_use_backend_nests_and_survives_an_error():
    with ck.use_backend("eager"):
        with pytest.raises(KeyError), ck.use_backend("hip"):
            raise KeyError(ran())
        assert ran() == "eager"
    assert ran() == "hip"


def test_use_backend_is_for_one_thread():
    with ck.use_backend("eager"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(ran).result() == "hip"


def test_use_backend_is_a_preference():
    with ck.use_backend("hip"), pytest.warns(ck.FallbackWarning):
        assert ran(**DECLINED) == "eager"


@pytest.mark.parametrize(("name", "reason"), [("cuda", "no cuda device"), ("hip", "disabled")])
def test_use_backend_refuses_what_is_unavailable(name, reason):
    ck.disable_backend("hip")
    with pytest.raises(ck.BackendNotFoundError, match=reason) as caught, ck.use_backend(name):
        pass
    assert caught.value.backend_name == name


SELECTORS = [
    ck.disable_backend,
    ck.enable_backend,
    lambda name: ck.set_backend_priority([name, "hip", "eager"]),
    lambda name: ck.use_backend(name)(ran)(),
]


@pytest.mark.parametrize("select", SELECTORS)
def test_a_misspelt_name_raises_and_the_peers_others_do_nothing(select):
    with pytest.raises(ck.BackendNotFoundError, match=r"'hipp'.*'hip', 'cuda' or 'eager'"):
        select("hipp")
    select("triton")
    assert ran() == "hip"


def test_list_backends():
    backends = ck.list_backends()
    assert backends["hip"] == {
        "available": True,
        "disabled": False,
        "unavailable_reason": None,
        "capabilities": ["dequantize_per_tensor_fp8", "quantize_per_tensor_fp8"],
    }
    assert backends["cuda"]["unavailable_reason"] == "torch sees no cuda device"
    assert {"int8_linear", "int8_gemm", "apply_rope"} <= set(backends["eager"]["capabilities"])


def test_torch_is_the_default_where_it_is_faster(wheel, recwarn, monkeypatch):
    monkeypatch.setenv("KITCHEN_STRICT", "1")
    wheel.install(wheel.kernel("quantize_per_tensor_fp8", torch_is_faster=lambda *_: True))
    assert ran() == "eager"
    assert not recwarn
    assert ck.use_backend("hip")(ran)() == "hip"
    ck.disable_backend("eager")
    assert ran() == "hip"


def test_get_implementation(wheel):
    get = ck.registry.get_implementation
    assert get("sol_attn") is ck.sol_attn
    expected = get("quantize_per_tensor_fp8", backend="eager")(**ARGS)
    assert not wheel.calls
    assert same_bits(get("quantize_per_tensor_fp8", "hip", ARGS)(**ARGS), expected)
    assert len(wheel.calls) == 1


def test_get_implementation_refusals():
    get = ck.registry.get_implementation
    with pytest.raises(ck.BackendNotImplementedError) as caught:
        get("int8_linear", backend="hip")
    assert (caught.value.backend_name, caught.value.func_name) == ("hip", "int8_linear")
    with pytest.raises(ck.BackendNotImplementedError):
        get("use_backend", backend="eager")
    for backend in ["cuda", "triton", "hipp"]:
        with pytest.raises(ck.BackendNotFoundError):
            get("int8_linear", backend=backend)
    with pytest.raises(ck.NoCapableBackendError, match="no such op"):
        get("gated_delta_decode_fused")
    with pytest.raises(ck.NoCapableBackendError, match="hip: no fp32"):
        get("quantize_per_tensor_fp8", "hip", DECLINED)


def test_each_function_is_listed_under_an_op_that_it_calls():
    called, main_ops = {}, {name: listed.op for name, listed in functions.public_functions.items()}
    for _, case in cases.table():
        name = case.function.__name__
        if name in main_ops and main_ops[name] not in called.setdefault(name, set()):
            with recording(dry=True) as calls:
                case.function(**case.arguments())
            called[name].update(call.op for call in calls)
    assert called
    assert [name for name, ops in called.items() if main_ops[name] not in ops] == []


def test_every_exported_op_function_is_listed():
    exported = {name: getattr(ck, name) for name in ck.__all__}
    of_ops = {
        name for name, value in exported.items() if inspect.isfunction(value) and "._ops." in value.__module__
    }
    assert set(functions.public_functions) == of_ops


@pytest.mark.parametrize(
    "error",
    [
        ck.BackendNotFoundError("hip", "why"),
        ck.BackendNotImplementedError("hip", "op"),
        ck.NoCapableBackendError("op", {"hip": "why"}),
    ],
)
def test_errors_cross_processes(error):
    assert isinstance(error, ck.BackendError)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_a_list_written_for_nvidia_keeps_the_kernels(machine, wheel):
    ck.set_backend_priority(["triton", "cuda", "eager"])
    assert ck.registry.get_capable_backend("quantize_per_tensor_fp8") == "hip"
    ck.set_backend_priority(["cuda", "eager", "hip"])
    assert ck.registry.get_capable_backend("quantize_per_tensor_fp8") == "eager"


def test_the_registrys_methods(machine, wheel):
    registry, name = ck.registry, "quantize_per_tensor_fp8"
    assert [registry.is_available(each) for each in ("hip", "cuda", "triton", "hpi")] == [True, *[False] * 3]
    assert registry.list_backends()["triton"]["available"] is False
    assert registry.validate_backend_for_call("hip", name, {}).success
    assert "no fp32" in registry.validate_backend_for_call("hip", name, DECLINED).failure_reason
    assert registry.get_capable_backend(name, DECLINED) == "eager"
    registry.disable(backend_name="hip")
    registry.set_priority(priority_list=["hip"])
    with registry.use_backend("eager"):
        assert registry.selection_state() == (("hip",), {"hip", "eager"}, {"hip"}, "eager")
    with pytest.raises(ck.NoCapableBackendError, match=r"hip: .*disabled"):
        registry.get_capable_backend(name)
    registry.enable("hip")
    assert registry.get_capable_backend(name) == "hip"
