"""The node that selects the attention, called as ComfyUI calls it."""

import copy
import inspect
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

import kitchen_core as ck
import kitchen_models as km
from kitchen_core._engine.recorder import recording
from kitchen_models.comfyui import KitchenAttention
from kitchen_models.comfyui._override import _Step
from measures import nrmse

SLOT = "optimized_attention_override"


class Model:
    """What the node uses of ComfyUI's ModelPatcher."""

    def __init__(self):
        self.model_options = {"transformer_options": {}}
        self.wrappers = []

    def clone(self):
        new = copy.copy(self)
        new.model_options = {name: dict(options) for name, options in self.model_options.items()}
        return new

    def add_wrapper_with_key(self, kind, _key, wrapper):
        assert kind == "apply_model"
        self.wrappers = [*self.wrappers, wrapper]

    def remove_wrappers_with_key(self, _kind, _key):
        self.wrappers = []

    def set_model_optimized_attention(self, attention):
        self.model_options["transformer_options"][SLOT] = lambda _, *a, **k: attention(*a, **k)

    sigma_max = torch.tensor(1.0)

    def timestep(self, sigma):
        return 1000 * sigma

    def apply(self, sigma, run, **conditions):
        """One step, in which `run` gets a function that attends."""

        def executor(_x, _sigma, _concat, _text, _control, options, **_):
            return run(lambda *args: options[SLOT](comfy_attention, *args, transformer_options=options))

        executor.class_obj = SimpleNamespace(model_sampling=self)
        (wrapper,) = self.wrappers
        options = self.model_options["transformer_options"]
        return wrapper(executor, None, torch.tensor([sigma]), transformer_options=options, **conditions)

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
        "calibration",
    ]
    parameters = inspect.signature(getattr(KitchenAttention(), KitchenAttention.FUNCTION)).parameters
    assert [*inputs["required"], *inputs["optional"]] == list(parameters) == names
    assert all(
        parameters[name].default == limits["default"] for name, (_, limits) in inputs["optional"].items()
    )


@pytest.mark.parametrize(
    "bad",
    [{"attention": "sage"}, {"tau": float("nan")}, {"dense_fraction": 2}, {"calibration": "../secret.json"}],
)
def test_bad_inputs(bad):
    with pytest.raises(ck.ArgumentError, match=next(iter(bad))):
        KitchenAttention().patch(Model(), **{"attention": "sol"} | bad)


def patched(attention="sol", model=None, **inputs):
    return KitchenAttention().patch(
        model or Model(), attention, **{"dense_fraction": 0, "sparse_from": 100} | inputs
    )[0]


def test_it_keeps_its_place_before_the_stock_node_and_behind_any_other():
    long, short = torch.randn(1, 128, 64), torch.randn(1, 8, 64)
    model = patched(model=patched("int8"))
    model.set_model_optimized_attention(lambda *_, **__: "stock")
    with recording() as calls:
        _, rest = model.apply(0.5, lambda attend: [attend(x, x, x, 1) for x in (long, short)])
    assert ([call.op.name for call in calls], rest) == (["sol_attn"], "stock")
    model.model_options["transformer_options"][SLOT] = lambda *_, **__: "regional"
    assert model.apply(0.5, lambda attend: attend(long, long, long, 1)) == "regional"


def test_a_padded_mask_for_each_item_stays_sparse():
    q, k, v = torch.randn(3, 2, 128, 64)
    mask = torch.zeros(2, 1, 128)
    mask[1, :, 5:8] = torch.finfo().min
    loud = v.clone()
    loud[1, 5:8] = 1000
    with recording() as calls:
        quiet, out = patched().apply(0.5, lambda attend: [attend(q, k, x, 1, mask) for x in (v, loud)])
    assert [call.op.name for call in calls] == ["sol_attn"] * 2
    assert nrmse(out, quiet) < 1e-3


def test_h3s_layout_says_which_tokens_stay_exact():
    x = torch.randn(1, 390, 64)
    layout = SimpleNamespace(seq_len=390, segments=[(0, 50, "text"), (50, 70, "audio"), (70, 390, "video")])
    out = patched(tau=2.0).apply(0.5, lambda attend: attend(x, x, x, 1), minimax_payload={"layout": layout})
    assert torch.equal(out, ck.sol_attn(*[x[:, :, None]] * 3, 2.0, None, (0, 2), (0, 2)).flatten(2))


@pytest.mark.parametrize("times", [(1000, 600, 0), (1, 0.6, 0), (0, 0.4, 1)])
def test_a_calibration_is_followed_by_the_order_of_calls(times, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "folder_paths", SimpleNamespace(models_dir=tmp_path))
    (tmp_path / "kitchen").mkdir()
    layers = {"a": (0.5, "exact"), "b": (1.0, 1.5)}
    km.Attention(layers=layers, times=times, sparse_from=100).save(tmp_path / "kitchen" / "a.json")
    model, x = patched(calibration="a.json"), torch.randn(1, 128, 64)
    for sigma, taus in ((0.7, [0.5, 1.0]), (0.5, [1.5])):
        with recording() as calls:
            model.apply(sigma, lambda attend: [attend(x, x, x, 1) for _ in layers])
        assert [call.args[3] for call in calls] == taus
    with pytest.raises(ck.ArgumentError, match=r"for 2 layers.*has 3"):
        model.apply(0.5, lambda attend: [attend(x, x, x, 1) for _ in range(3)])


class Container:
    def __init__(self, tensor):
        self.tensor = tensor

    def peek(self):
        return self.tensor

    def take(self):
        tensor, self.tensor = self.tensor, None
        return tensor


def test_q_k_and_v_are_freed_before_the_result_is_made(simulated, monkeypatch):
    containers = [Container(torch.randn(1, 2, 70, 64).half()) for _ in range(3)]
    expected = functional.scaled_dot_product_attention(
        *(container.peek().float() for container in containers)
    )
    alive, finish = (
        [weakref.ref(c.peek().untyped_storage()) for c in containers],
        ck.int8_attention_from_prequantized,
    )

    def checked(packed):
        alive[:] = [reference() for reference in alive]
        return finish(packed)

    monkeypatch.setattr(ck, "int8_attention_from_prequantized", checked)
    out = override_of("int8").container_function(*containers, 2, skip_reshape=True)
    assert alive == [None] * 3
    assert nrmse(out, flat(expected)) < 0.03


def test_the_step_is_followed_under_comfyuis_compile_node():
    model, x = patched(dense_fraction=0.25, int8_from=0), torch.randn(1, 128, 64)
    override = model.model_options["transformer_options"][SLOT]

    def attend(x, transformer_options):
        return override(comfy_attention, x, x, x, 1, transformer_options=transformer_options)

    torch.compiler.reset()
    blind = {"guard_filter_fn": lambda guards: ["transformer_options" not in guard.name for guard in guards]}
    compiled = torch.compile(attend, backend=lambda graph, _, **__: graph, options=blind)
    results = []
    for sigma in (1.0, 0.5):
        options = {"kitchen_step": _Step(sigma, 0, None)}
        results.append(compiled(x, options))
        assert torch.equal(results[-1], attend(x, options))
    assert not torch.equal(*results)


@pytest.mark.parametrize(
    "mask", [torch.ones(8, 8).long(), torch.ones(8, 8).double(), torch.ones(1, 1, 1, 8, 8)]
)
def test_an_unusual_mask_goes_down_the_chain(mask):
    x = torch.randn(1, 8, 64)
    assert override_of("int8")(comfy_attention, x, x, x, 1, mask)[0] == "ComfyUI"
