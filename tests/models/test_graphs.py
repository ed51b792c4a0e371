"""`optimize(graph=True)`. Without a GPU, on a graph that replays torch's calls in place of launches."""

import copy
from contextlib import contextmanager, nullcontext

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import kitchen_core as ck
import kitchen_models as km
from kitchen_models._diffusers import graphs
from measures import same_bits
from models.denoisers import DENOISERS, cast
from models.tiny import denoise


class Graph(TorchDispatchMode):
    """It keeps the very tensors, and runs none of the model's Python again."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        self.calls.append((func, args, kwargs or {}, out := func(*args, **kwargs or {})))
        return out

    def replay(self):
        for func, args, kwargs, out in self.calls:
            for old, new in zip(tree_leaves(out), tree_leaves(func(*args, **kwargs)), strict=True):
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def device(request, monkeypatch):
    if "gpu" in request.config.getoption("--backends"):
        return "cuda"
    monkeypatch.setattr(graphs, "_is_on_gpu", lambda _: True)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph: graph)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    return "cpu"


@contextmanager
def python_runs(model, times):
    kind, seen = type(model.conv_in), []
    with torch.nn.modules.module.register_module_forward_hook(
        lambda part, *_: seen.append(part) if type(part) is kind else None
    ):
        yield
    assert seen.count(model.conv_in) == times


def pair(device):
    plain, inputs = DENOISERS["sdxl"]()
    dtype = torch.half if device == "cuda" else torch.float32
    model = copy.deepcopy(plain.to(device, dtype))
    km.optimize(plain)
    assert graphs.NOTE in km.optimize(model, graph=True).changed.values()
    return plain, model, cast(inputs, device, dtype)


def assert_same_steps(plain, model, inputs, python_calls):
    steps = [
        inputs | {"sample": inputs["sample"] + step, "timestep": inputs["timestep"] / step}
        for step in (1, 2, 3, 4)
    ]
    with python_runs(model, python_calls):
        found = [denoise(model, step) for step in steps]
    assert all(same_bits(out, denoise(plain, step)) for out, step in zip(found, steps, strict=True))


def test_later_steps_run_no_python_and_follow_every_change(device):
    plain, model, inputs = pair(device)
    assert_same_steps(plain, model, inputs, 2)
    assert_same_steps(plain, model, inputs, 0)
    assert_same_steps(plain, copy.deepcopy(model), inputs, 2)

    def add_lora(unet):
        torch.manual_seed(0)
        unet.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))

    def swap_a_weight(unet):
        unet.conv_out.weight.data = unet.conv_out.weight.data * 2

    for change in (
        add_lora,
        lambda unet: unet.set_adapters("default", 0.5),
        swap_a_weight,
        lambda unet: unet.disable_adapters(),
    ):
        change(plain), change(model)
        assert_same_steps(plain, model, inputs, 2)
    km.optimize(model, linears=None)
    assert "forward" not in vars(model)


def test_a_hook_on_a_layer_sees_every_step(device):
    plain, model, inputs = pair(device)
    assert_same_steps(plain, model, inputs, 2)
    with model.conv_out.register_forward_hook(lambda *_: None):
        assert_same_steps(plain, model, inputs, 4)


def test_a_model_that_cannot_be_captured_runs_as_before(device, monkeypatch):
    plain, model, inputs = pair(device)
    embed = type(model).get_time_embed
    monkeypatch.setattr(
        type(model),
        "get_time_embed",
        lambda unet, sample, timestep: embed(unet, sample, timestep.max().item()),
    )
    with pytest.warns(match="cannot be captured"):
        assert_same_steps(plain, model, inputs, 4)


def test_it_is_refused_where_attention_changes_with_the_step():
    with pytest.raises(ck.ArgumentError, match="graph is True"):
        km.optimize(DENOISERS["sdxl"]()[0], graph=True, attention=km.Attention(tau=1, dense_steps=2))
