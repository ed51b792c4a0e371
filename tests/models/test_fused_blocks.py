"""The fused transformer blocks: on the kernels, beside diffusers' hooks, and when diffusers changes."""

import copy
import inspect
import pickle

import pytest
import torch

import kitchen_models as km
from backends import poisoned_allocations
from kitchen_core import use_backend
from kitchen_core._engine.recorder import recording
from measures import nrmse, same_bits
from models.denoisers import DENOISERS, cast
from models.tiny import INT8_ALWAYS, denoise, diffusers, offload, op_counts


def fused(report):
    return [name for name, note in report.changed.items() if note == "fused block"]


def first_block(model, report):
    return model.get_submodule(fused(report)[0])


@pytest.mark.parametrize("name", DENOISERS)
def test_in_floats_a_fused_model_is_the_stock_one(name):
    model, inputs = DENOISERS[name]()
    expected = denoise(model, inputs)
    report = km.optimize(model, linears=None, attention=None, unet=False)
    with recording() as calls:
        assert nrmse(denoise(model, inputs), expected) < 5e-6
    assert fused(report)
    assert not report.kept
    assert any("adaln" in op for op in op_counts(calls))


@pytest.mark.parametrize("name", DENOISERS)
def test_on_the_kernels(name, backend):
    model, inputs = DENOISERS[name]()
    expected = denoise(model, inputs)
    km.quantize(model)
    km.optimize(model, unet=False)
    model.to(backend.device, torch.float16)
    with backend.running() as calls:
        found = denoise(model, cast(inputs, backend.device, torch.float16))
    assert nrmse(found.cpu(), expected) < 0.015
    counts = op_counts(calls)
    # Q, K and V share their input, and no norm has a pass of its own.
    assert counts["quantize_int8_activation"] < counts["int8_gemm"]
    assert not counts["adaln"] + counts["rms_adaln"]


@pytest.mark.parametrize("name", ["flux", "wan"])
def test_a_replayed_model_gives_the_same_bits(name, kernel_backend):
    model, inputs = DENOISERS[name]()
    km.optimize(model.to(kernel_backend.device, torch.float16), attention=INT8_ALWAYS)
    inputs = cast(inputs, kernel_backend.device, torch.float16)
    with kernel_backend.running() as calls:
        expected = denoise(model, inputs)
    with use_backend(calls[0].choice.backend):
        denoise(model, inputs | {"hidden_states": -inputs["hidden_states"]})
        assert same_bits(denoise(model, inputs).cpu(), expected.cpu())


@pytest.mark.parametrize("name", ["flux", "wan", "h3", "ltx", "sdxl"])
def test_a_long_feed_forward_goes_in_parts_unless_it_is_offloaded(name, monkeypatch, tmp_path):
    model, inputs = DENOISERS[name]()
    km.optimize(model, unet=False)

    def run():
        with recording() as calls:
            return denoise(model, inputs), op_counts(calls)["int8_gemm"]

    expected, whole = run()
    monkeypatch.setattr("kitchen_models._diffusers.steps._MOST_HIDDEN", 500)
    found, in_parts = run()
    assert same_bits(found, expected)
    assert in_parts > whole
    offload(model, "leaf_level", torch.device("cpu"), tmp_path)
    assert run()[1] == whole


@pytest.mark.parametrize("name", DENOISERS)
def test_compiles_as_one_graph(name):
    model, inputs = DENOISERS[name]()
    block = first_block(model, km.optimize(model, unet=False))
    with recording() as expected_calls:
        expected = denoise(model, inputs)
    torch.compiler.reset()
    block.compile(fullgraph=True, backend="eager")
    with recording() as calls:
        assert nrmse(denoise(model, inputs), expected) < 1e-3
    assert op_counts(calls) == op_counts(expected_calls)


def test_each_kind_of_block_has_its_own_allowance_of_compilations():
    model, inputs = DENOISERS["flux"]()
    km.optimize(model)
    model = pickle.loads(pickle.dumps(model))
    expected = denoise(model, inputs)
    torch.compiler.reset()
    for block in (model.transformer_blocks[0], model.single_transformer_blocks[0]):
        block.compile(fullgraph=True, backend="eager")
    with torch._dynamo.config.patch(cache_size_limit=1):
        assert nrmse(denoise(model, inputs), expected) < 1e-3


@pytest.mark.parametrize("kind", ["sequential", "leaf_level"])
@pytest.mark.parametrize("name", ["flux", "z-image", "sdxl"])
def test_offloaded_blocks_stay_fused(name, kind, tmp_path):
    model, inputs = DENOISERS[name]()
    km.optimize(model)
    expected = denoise(model, inputs)
    with poisoned_allocations():
        offload(model, kind, torch.device("cpu"), tmp_path)
        assert same_bits(denoise(model, inputs), expected)


class Doubled(diffusers.models.transformers.transformer_flux.FluxAttnProcessor):
    def __call__(self, *args, **kwargs):
        return tuple(2 * x for x in super().__call__(*args, **kwargs))


MEDDLING = {
    "hook-on-mlp": lambda block: block.ff.register_forward_hook(lambda _m, _x, y: -y),
    "hook-on-norm": lambda block: block.attn.norm_q.register_forward_hook(lambda _m, _x, y: -y),
    "hook-on-linear": lambda block: block.attn.to_v.register_forward_pre_hook(lambda _m, x: (-x[0],)),
    "processor": lambda block: block.attn.set_processor(Doubled()),
    "other-norm": lambda block: setattr(block, "norm2", torch.nn.Tanh()),
    "other-forward": lambda block: setattr(block.ff, "forward", torch.neg),
    "other-linear": lambda block: setattr(block.attn, "to_v", torch.nn.Tanh()),
}


@pytest.mark.parametrize("how", MEDDLING)
def test_a_later_change_to_a_block_is_honoured(how):
    stock, inputs = DENOISERS["flux"]()
    model, plain = copy.deepcopy(stock), denoise(stock, inputs)
    km.optimize(model)
    for each in (stock, model):
        MEDDLING[how](each.transformer_blocks[0])
    assert nrmse(denoise(model, inputs) - plain, denoise(stock, inputs) - plain) < 0.2


def test_an_ip_adapter_gets_its_arguments():
    from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor

    stock, inputs = DENOISERS["flux"]()
    model, plain = copy.deepcopy(stock), denoise(stock, inputs)
    km.optimize(model)
    width = stock.inner_dim
    processor = FluxIPAdapterAttnProcessor(width, 8)
    for each in (stock, model):
        each.transformer_blocks[0].attn.set_processor(processor)
    inputs["joint_attention_kwargs"] = {"ip_hidden_states": [torch.randn(2, 4, 8)]}
    assert nrmse(denoise(model, inputs) - plain, denoise(stock, inputs) - plain) < 0.1


def test_an_unknown_argument_goes_to_the_stock_forward(monkeypatch):
    model, _ = DENOISERS["flux"]()
    block = first_block(model, km.optimize(model))
    monkeypatch.setattr(type(block), "forward", lambda _self, *args, **kwargs: kwargs["novel"])
    assert block(torch.ones(1, 1, 1), None, None, novel=7) == 7


def test_a_release_that_computes_something_else_keeps_its_blocks(monkeypatch):
    kind = diffusers.models.transformers.transformer_flux.FluxSingleTransformerBlock
    stock = kind.forward

    def forward(block, hidden_states, encoder_hidden_states, temb, *args, **kwargs):
        return stock(block, hidden_states, encoder_hidden_states, 1.01 * temb, *args, **kwargs)

    forward.__signature__ = inspect.signature(stock)
    monkeypatch.setattr(kind, "forward", forward)
    model, inputs = DENOISERS["flux"]()
    expected = denoise(model, inputs)
    report = km.optimize(model)
    assert not fused(report)
    assert "FluxSingleTransformerBlock gives another result" in report.kept["(flux family)"]
    assert nrmse(denoise(model, inputs), expected) < 0.015


def test_the_version_number_decides_nothing(monkeypatch):
    monkeypatch.setattr(diffusers, "__version__", "0.99.0")
    assert fused(km.optimize(DENOISERS["wan"]()[0]))


def test_a_block_with_other_parts_is_named():
    model, _ = DENOISERS["flux"]()
    model.transformer_blocks[0].ff.net[0].approximate = "none"
    report = km.optimize(model)
    assert report.kept["transformer_blocks.0"].startswith("not fused")
    assert fused(report) == ["single_transformer_blocks.0", "single_transformer_blocks.1"]


@pytest.mark.parametrize("default", [torch.float32, torch.bfloat16])
def test_the_check_draws_none_of_the_users_random_numbers(default):
    model, state = DENOISERS["qwen-image"]()[0], torch.get_rng_state()
    torch.set_default_dtype(default)
    try:
        assert fused(km.optimize(model))
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), state)


def test_float_blocks_can_still_be_trained():
    model, inputs = DENOISERS["flux"]()
    km.optimize(model, linears=None, attention=None)
    model(**inputs).sample.sum().backward()
    assert model.x_embedder.weight.grad.any()
