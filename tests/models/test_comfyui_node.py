"""The node that selects the attention, called as ComfyUI calls it."""

import copy
import inspect

import pytest
import torch
from torch.nn import functional

import kitchen_core as ck
from kitchen_core._engine.recorder import recording
from kitchen_models.comfyui import KitchenAttention
from measures import nrmse

SLOT = "optimized_attention_override"


class Model:
    """What the node uses of ComfyUI's ModelPatcher."""

    def __init__(self):
        self.model_options = {"transformer_options": {}}

    def clone(self):
        return copy.deepcopy(self)

    def get_model_object(self, name):
        assert name == "model_sampling"
        return self

    def percent_to_sigma(self, percent):
        return 1 - percent


@pytest.fixture(autouse=True)
def _turned_on(monkeypatch):
    monkeypatch.delenv("KITCHEN_COMFYUI", raising=False)


def override_of(attention, model=None, **inputs):
    (patched,) = KitchenAttention().patch(model or Model(), attention, **{"int8_from": 0} | inputs)
    return patched.model_options["transformer_options"][SLOT]


def comfy_attention(*args, **kwargs):
    return "ComfyUI", args, kwargs


def flat(x):
    return x.transpose(1, 2).flatten(2)


@pytest.mark.parametrize(
    ("skip_reshape", "skip_output_reshape"), [(False, False), (True, False), (True, True)]
)
def test_int8_in_each_layout(backend, skip_reshape, skip_output_reshape):
    q, (k, v) = torch.randn(2, 2, 9, 64).half(), torch.randn(2, 2, 1, 20, 64).half()
    mask = torch.randn(2, 9, 20).half()
    expected = functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), mask[:, None].float(), scale=0.1, enable_gqa=True
    )
    out = backend.run(
        override_of("int8"), comfy_attention, *(x if skip_reshape else flat(x) for x in (q, k, v)), 2, mask,
        skip_reshape=skip_reshape, skip_output_reshape=skip_output_reshape, scale=0.1, enable_gqa=True,
    )  # fmt: skip
    expected = expected if skip_output_reshape else flat(expected)
    assert out.shape == expected.shape
    assert nrmse(out, expected) < 0.03


@pytest.mark.parametrize(("exact_tokens", "blocks"), [(65, (0, 2)), (-10, (5, 7))])
def test_sol_keeps_conditioning_tokens_exact(backend, exact_tokens, blocks):
    q, k, v = torch.randn(3, 1, 390, 64).half()
    override = override_of("sol", tau=2.0, exact_tokens=exact_tokens, sparse_from=0)
    out = backend.run(override, comfy_attention, q, k, v, heads=1)
    expected = backend.run(ck.sol_attn, *(x[:, :, None] for x in (q, k, v)), 2.0, None, blocks, blocks)
    assert torch.equal(out, expected.flatten(2))


@pytest.mark.parametrize(
    ("queries", "keys", "sigma", "op"),
    [
        (128, 128, 0.7, "sol_attn"),
        (128, 128, 0.8, "int8_attention"),
        (127, 127, 0.7, "int8_attention"),
        (128, 200, 0.7, "int8_attention"),
    ],
)
def test_sol_stays_dense_at_first_and_on_short_or_cross_attention(queries, keys, sigma, op):
    override = override_of("sol", dense_fraction=0.25, sparse_from=128)
    q, k = torch.randn(1, queries, 64), torch.randn(1, keys, 64)
    with recording() as calls:
        override(comfy_attention, q, k, k, 1, transformer_options={"sigmas": torch.tensor([sigma])})
    assert [call.op.name for call in calls] == [op]


def test_the_rest_goes_down_the_chain_unchanged():
    x, wide = torch.randn(1, 8, 64), torch.randn(1, 8, 512)
    model = Model()
    model.model_options["transformer_options"][SLOT] = lambda default, *a, **k: ("earlier", *default(*a, **k))
    for args, kwargs in [
        ((x, x, x, 1), {"low_precision_attention": False}),
        ((x, x[:, :3], x[:, :3], 1), {}),
        ((wide, wide, wide, 1), {}),
        ((x.clone().requires_grad_(), x, x, 1), {}),
    ]:
        assert override_of("int8", int8_from=4)(comfy_attention, *args, **kwargs) == ("ComfyUI", args, kwargs)
        assert override_of("int8", model, int8_from=4)(comfy_attention, *args, **kwargs)[:2] == (
            "earlier",
            "ComfyUI",
        )


def test_the_model_that_came_in_is_left_alone(monkeypatch):
    model = Model()
    override_of("sol", model)
    assert model.model_options == {"transformer_options": {}}
    monkeypatch.setenv("KITCHEN_COMFYUI", "0")
    assert KitchenAttention().patch(model, "sol") == (model,)


def test_the_inputs_that_saved_workflows_rely_on():
    inputs = KitchenAttention.INPUT_TYPES()
    names = [
        "model",
        "attention",
        "tau",
        "dense_fraction",
        "exact_tokens",
        "token_aug",
        "sparse_from",
        "int8_from",
    ]
    parameters = inspect.signature(getattr(KitchenAttention(), KitchenAttention.FUNCTION)).parameters
    assert [*inputs["required"], *inputs["optional"]] == list(parameters) == names
    assert all(
        parameters[name].default == limits["default"] for name, (_, limits) in inputs["optional"].items()
    )


@pytest.mark.parametrize("bad", [{"attention": "sage"}, {"tau": float("nan")}, {"dense_fraction": 2}])
def test_bad_inputs(bad):
    with pytest.raises(ck.ArgumentError, match=next(iter(bad))):
        KitchenAttention().patch(Model(), **{"attention": "sol"} | bad)
