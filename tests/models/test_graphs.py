"""`optimize(graph=True)`. Without a GPU, on a graph that replays torch's calls in place of launches."""

import copy
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import peft
import pytest
import torch
from torch import nn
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

    def __init__(self, cuda):
        super().__init__()
        self.cuda, self.calls = cuda, []

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            assert self.cuda.sync_mode == "error", "the driver would refuse the whole capture"
            raise RuntimeError("called a synchronizing CUDA operation")
        self.calls.append((func, args, kwargs or {}, out := func(*args, **kwargs or {})))
        return out

    def replay(self):
        for func, args, kwargs, out in self.calls:
            for old, new in zip(tree_leaves(out), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def device(request, monkeypatch):
    if "gpu" in request.config.getoption("--backends"):
        return "cuda"
    monkeypatch.setattr(graphs, "_is_on_gpu", lambda _: True)
    cuda = SimpleNamespace(sync_mode=0)
    for name, emulated in {
        "CUDAGraph": lambda: Graph(cuda),
        "graph": lambda graph, **_: graph,
        "device": nullcontext,
        "Stream": lambda _: None,
        "current_stream": lambda: None,
        "set_stream": lambda _: None,
        "get_sync_debug_mode": lambda: cuda.sync_mode,
        "set_sync_debug_mode": lambda mode: setattr(cuda, "sync_mode", mode),
    }.items():
        monkeypatch.setattr(torch.cuda, name, emulated)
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
    stream = torch.cuda.current_stream()
    with pytest.warns(match="cannot be captured"):
        assert_same_steps(plain, model, inputs, 4)
    assert (torch.cuda.current_stream(), torch.cuda.get_sync_debug_mode()) == (stream, 0)
    assert torch.randn(1, device=device).isfinite()


def replaying(forward, **attributes):
    model = type(forward.__name__, (nn.Module,), {"forward": forward, **attributes})()
    km.optimize(model, linears=None, graph=True)
    return model


def captures(model):
    return sum(known is not None for known in model.forward.args[1].known.values())


@torch.no_grad()
def test_a_model_that_counts_its_calls_goes_on_counting(device):
    def counts(self, x):
        self.calls += 1
        return x * self.calls

    model = replaying(counts, calls=0)
    with pytest.warns(match="each call changes its attributes"):
        assert [model(torch.ones(1, device=device)).item() for _ in range(5)] == [1, 2, 3, 4, 5]


@torch.no_grad()
def test_no_graph_outlives_a_table_that_the_model_replaces(device):
    def keeps_a_table(self, x):
        if len(self.table) != len(x):
            # As the next owner of its memory would.
            self.table.zero_()
            self.table = torch.ones_like(x)
        return x * self.table

    model = replaying(keeps_a_table, table=torch.empty(0, device=device))
    for size in (1, 2, 2, 2, 1, 2, 2, 2):
        assert model(torch.ones(size, device=device)).tolist() == [1] * size
    assert captures(model) == 1


@torch.no_grad()
def test_a_scale_that_is_applied_and_undone_is_no_change(device):
    def scales(self, x, scale):
        self.scaling["default"] *= scale
        out = x * self.scaling["default"]
        self.scaling["default"] /= scale
        return out

    model = replaying(scales)
    model.scaling = {"default": 3.0}
    assert [model(torch.ones(1, device=device), s).item() for s in (2, 4, 2, 4, 2)] == [6, 12, 6, 12, 6]
    assert captures(model) == 2


@torch.no_grad()
def test_no_result_is_shared_between_calls_or_lost(device):
    def wraps(_, x):
        return SimpleNamespace(sample=2 * x)

    def stores(_, x, cache):
        cache["key"] = 2 * x

    steps, caches = torch.arange(4.0, device=device), [{} for _ in range(4)]
    wrapping, storing = replaying(wraps), replaying(stores)
    with pytest.warns(match="an object of type SimpleNamespace"):
        results = [wrapping(x) for x in steps]
    with pytest.warns(match="a list or dict that it is given"):
        list(map(storing, steps, caches))
    assert [out.sample.item() for out in results] == [own["key"].item() for own in caches] == [0, 2, 4, 6]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_an_argument_reaches_the_caller(mode, device):
    model = replaying(lambda _, x, cache: 2 * cache.add_(x))
    with mode():
        x, cache = torch.ones(1, device=device), torch.zeros(1, device=device)
        assert [model(x, cache).item() for _ in range(4)] == [2, 4, 6, 8]
    assert (cache.item(), captures(model)) == (4, 1)


@torch.no_grad()
def test_an_argument_that_prevents_a_graph_is_named(device):
    model = replaying(lambda _, x, options: x * options.scale)
    with pytest.warns(match="an argument is of type SimpleNamespace"):
        assert model(torch.ones(1, device=device), SimpleNamespace(scale=3)).item() == 3


def test_it_is_refused_where_attention_changes_with_the_step():
    with pytest.raises(ck.ArgumentError, match="graph is True"):
        km.optimize(DENOISERS["sdxl"]()[0], graph=True, attention=km.Attention(tau=1, dense_steps=2))
