"""Several GPUs, streams and failed launches, through the real launchers and the simulator's runtime."""

import json

import pytest
import torch

import kitchen_core as ck
from kitchen_core import _cli
from kitchen_core._machine import discovery
from measures import same_bits

SCALE = torch.tensor(0.5)


@pytest.fixture
def simulate(request, monkeypatch):
    if "gfx1201" not in request.config.getoption("--backends").split(","):
        pytest.skip("gfx1201 is not being simulated")
    monkeypatch.setenv("KITCHEN_STRICT", "1")
    import simulator

    return simulator.simulate


def quantize_on(machine, device):
    x = machine.place(torch.randn(4, 64), device)
    with ck.use_backend("eager"):
        expected = ck.quantize_int8_rowwise(x)[0]
    assert same_bits(ck.quantize_int8_rowwise(x)[0], expected)


@pytest.mark.parametrize("card", [0, 1])
@pytest.mark.parametrize("integrated", ["gfx1036", "gfx90c"])
def test_a_card_keeps_every_kernel_beside_an_integrated_gpu(simulate, integrated, card, monkeypatch, capsys):
    monkeypatch.delenv("KITCHEN_FIRST_USE_CHECK")
    with simulate(*["gfx1201", integrated][:: -1 if card else 1]) as machine:
        assert _cli.main(["doctor", "--json"]) == 0
        ops = json.loads(capsys.readouterr().out)["devices"][card]["ops"]
        assert {name for name, op in ops.items() if op["backend"] == "hip"} == set(discovery.kernels)
        a, b = (machine.place(torch.randn(16, 16).to(torch.float8_e4m3fn), card) for _ in "ab")
        scale = machine.place(SCALE.clone(), card)
        ck.scaled_mm_fp8(a, b.T, scale, scale)
        assert {(launch.device, launch.target) for launch in machine.launches} == {(card, "gfx1201")}
        for tensor in (a, b, scale):
            machine.place(tensor, 1 - card)
        if integrated in discovery.plugins["kitchen-gemm"].index["built"]:
            ck.scaled_mm_fp8(a, b.T, scale, scale)
            assert (machine.launches[-1].device, machine.launches[-1].target) == (1 - card, integrated)
        else:
            with pytest.raises(ck.NoCapableBackendError, match=integrated):
                ck.scaled_mm_fp8(a, b.T, scale, scale)


def test_each_card_runs_its_own_code_and_the_current_device_stays(simulate):
    with simulate("gfx1100", "gfx1201") as machine:
        for current, device in [(0, 1), (0, 0), (1, 0), (0, 1)]:
            machine.current_device = current
            quantize_on(machine, device)
            assert machine.current_device == current
    assert [launch.target for launch in machine.launches] == ["gfx1201", "gfx1100", "gfx1100", "gfx1201"]


def test_every_launch_goes_to_the_current_stream(simulate):
    x, weight = torch.randn(4, 64), torch.ones(16, 64, dtype=torch.int8)
    with simulate("gfx1201") as machine:
        for machine.stream in [0x10, 0x7F0000000020, 0]:
            ck.int8_linear(x, weight, SCALE)
    assert [launch.stream for launch in machine.launches] == [0x10, 0x10, *[0x7F0000000020] * 2, 0, 0]


def test_a_failed_launch_raises_and_leaves_nothing_behind(simulate):
    with simulate("gfx1100", "gfx1201") as machine:
        machine.fail_next_launch("out of resources")
        with pytest.raises(RuntimeError, match=r"launching \w+ failed: out of resources"):
            quantize_on(machine, 1)
        assert machine.pending_error == 0
        assert machine.current_device == 0
        quantize_on(machine, 1)


def test_another_targets_code_is_refused_by_the_runtime(simulate, monkeypatch):
    plugin = discovery.plugins["kitchen-quant"]
    monkeypatch.setitem(
        vars(plugin), "read_image", lambda _, image, read=plugin.read_image: read("gfx1201", image)
    )
    with simulate("gfx1100") as machine, pytest.raises(RuntimeError, match="loading code object"):
        quantize_on(machine, 0)


def test_on_gpu_1_while_gpu_0_is_current(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two real GPUs")
    x = torch.randn(4, 64)
    with gpu.running():
        codes, _ = ck.quantize_int8_rowwise(x.to("cuda:1"))
    assert torch.cuda.current_device() == 0
    assert same_bits(codes.cpu(), ck.quantize_int8_rowwise(x)[0])


def test_memory_returns_to_its_level_after_a_hundred_shapes(gpu):
    weight, scale = gpu.place((torch.ones(64, 256, dtype=torch.int8), SCALE))
    before = torch.cuda.memory_allocated()
    for rows in range(1, 101):
        ck.int8_linear(torch.randn(rows * 37, 256, device="cuda"), weight, scale, convrot=True)
    assert torch.cuda.memory_allocated() == before


def test_attention_is_available_only_where_it_would_be_chosen(simulated):
    def answers():
        return {ck.int8_attention_is_available(), ck.sol_attn_is_available()}

    assert answers() == {True}
    with ck.use_backend("eager"):
        assert answers() == {False}
    ck.set_backend_priority(["triton", "eager"])
    assert answers() == {False}
    ck.set_backend_priority(["hip"])
    ck.disable_backend("hip")
    assert answers() == {False}
