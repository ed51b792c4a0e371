"""Each call that ComfyUI makes to the real comfy-kitchen reaches our kernel through the custom node."""

import importlib.metadata
import importlib.util
import logging
import sys
import types
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from packaging.version import Version
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

import kitchen_core as ck
from kitchen_core._engine import dispatch
from kitchen_core._engine.declaration import declared
from kitchen_core._engine.recorder import recording
from kitchen_core._machine import platform
from kitchen_models import Attention, comfyui
from kitchen_models.comfyui._override import _time_at
from measures import nrmse

peer = pytest.importorskip("comfy_kitchen")
peer_tensor = pytest.importorskip("comfy_kitchen.tensor")

NODE = Path(__file__).parents[2] / "comfyui" / "__init__.py"
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn


def in_peer_by(release):
    """CI runs this file on three releases. The oldest lacks several functions, and so nothing calls them."""
    is_older = Version(importlib.metadata.version("comfy-kitchen")) < Version(release)
    return pytest.mark.skipif(is_older, reason=f"it needs comfy-kitchen {release}")


@pytest.fixture
def load_node(monkeypatch):
    """Imports the folder as ComfyUI does."""
    monkeypatch.delenv("KITCHEN_COMFYUI", raising=False)
    monkeypatch.delenv("KITCHEN_COMFYUI_SKIP", raising=False)

    def load():
        spec = importlib.util.spec_from_file_location("custom_nodes.kitchen", NODE)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    yield load
    comfyui.uninstall()


@contextmanager
def reaching(machine, *ops):
    """Asserts that exactly these ops were called, and that each launched a kernel."""
    before = len(machine.launches)
    with recording() as calls:
        yield
    assert [(call.op.name, call.choice.backend) for call in calls] == [(op, "hip") for op in ops]
    launched = len(machine.launches) - before
    assert launched >= len(ops) if ops else launched == 0


def randn(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def rotations(tokens, pairs):
    angle = torch.randn(1, tokens, 1, pairs)
    return torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], -1).unflatten(-1, (2, 2))


def int8_weight(weight, **options):
    options = options or {"per_channel": True, "convrot": True, "convrot_groupsize": 64}
    return peer_tensor.QuantizedTensor.from_float(weight, "TensorWiseINT8Layout", is_weight=True, **options)


def fp8(tensor):
    return peer_tensor.QuantizedTensor.from_float(tensor, "TensorCoreFP8Layout", scale=torch.tensor(0.02))


def int8_layer(width=64, **keywords):
    codes, scale = ck.quantize_int8_convrot_weight(randn(32, 64), 64)
    tensors = randn(9, width), codes, scale, randn(32)
    return lambda: peer.int8_linear(*tensors, BF16, convrot=True, convrot_groupsize=64, **keywords)


def call(function, *args, **kwargs):
    """The function is looked up late, as ComfyUI does, and gets fresh tensors in case it works in place."""

    def run():
        fresh_args, fresh_kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        return (getattr(peer, function) if isinstance(function, str) else function)(
            *fresh_args, **fresh_kwargs
        )

    return run


def low_bit(layout):
    return peer_tensor.QuantizedTensor.from_float(randn(32, 256), layout)


def low_bit_linear(layout):
    x, weight = randn(9, 256), low_bit(layout)
    return lambda: functional.linear(x, weight)


def rope_on_packed_views(qkv, freqs, scale):
    q, k, _ = qkv.chunk(3, dim=-1)
    peer.rms_rope_split_half_(q, k, freqs, scale, epsilon=1e-5, rot_dim=48)
    return qkv


def merge_lora(weight, delta):
    return weight.requantize_from_float(weight.dequantize() + delta, stochastic_rounding=5).dequantize()


def into(out, name):
    def run(*args, **kwargs):
        assert getattr(peer, name)(*args, out=out.zero_(), **kwargs) is out
        return out.clone()

    return run


def video(*shape):
    return randn(*shape, dtype=torch.float16).contiguous(memory_format=torch.channels_last_3d)


def halves(*shapes):
    return [randn(*shape, dtype=torch.float16) for shape in shapes]


INT8 = ["quantize_int8_activation", "int8_gemm"]
ROTATE, UNROTATE = "quantize_int8_convrot_weight", "dequantize_int8_convrot_weight_dtype"
SCALE = torch.tensor(0.02)
LATER = ("norm and pad", "pad alone", "swiglu and residual", "rms_norm", "sol_attn", "fp16_")

# name: (a maker of the call, the ops it must reach, the largest nrmse to the peer's own result)
CALLS = {
    "fp8 quantize": (
        lambda: call("quantize_per_tensor_fp8", randn(9, 64), SCALE, E4M3),
        ["quantize_per_tensor_fp8"],
        0.03,
    ),
    "fp8 dequantize": (lambda: fp8(randn(9, 64)).dequantize, ["dequantize_per_tensor_fp8"], 0.01),
    "fp8 stochastic": (
        lambda: call("stochastic_rounding_fp8", randn(9, 64), torch.randint(256, (9, 64)).byte()),
        ["stochastic_rounding_fp8"],
        0.01,
    ),
    "int8 from_float": (
        lambda: call(lambda w: int8_weight(w).dequantize(), randn(32, 64)),
        [ROTATE, UNROTATE],
        0.02,
    ),
    "int8 by rows": (
        lambda: call(lambda w: int8_weight(w, per_channel=True).dequantize(), randn(32, 64)),
        ["quantize_int8_rowwise", "dequantize_int8_simple_dtype"],
        0.02,
    ),
    "int8 by tensor": (
        lambda: call(lambda w: int8_weight(w, per_channel=False).dequantize(), randn(32, 64)),
        ["quantize_int8_tensorwise", "dequantize_int8_simple_dtype"],
        0.02,
    ),
    "lora merge": (
        lambda: call(merge_lora, int8_weight(randn(32, 64)), randn(32, 64)),
        [UNROTATE, ROTATE, UNROTATE],
        0.02,
    ),
    "int8 F.linear": (
        lambda: call(functional.linear, randn(2, 9, 64), int8_weight(randn(32, 64)), randn(32)),
        INT8,
        0.02,
    ),
    "gelu_tanh": (lambda: int8_layer(input_act="gelu_tanh"), INT8, 0.02),
    "swiglu and residual": (
        lambda: int8_layer(128, input_act="swiglu", residual=randn(9, 32), residual_scale=randn(32)),
        INT8,
        0.02,
    ),
    "rms_norm": (
        lambda: int8_layer(input_act="rms_norm", input_act_weight=randn(64), input_act_eps=1e-5),
        INT8,
        0.02,
    ),
    "mm_int8": (
        lambda: call("mm_int8", *torch.randint(-127, 128, (2, 32, 32), dtype=torch.int8)),
        ["mm_int8"],
        0,
    ),
    "apply_rope": (
        lambda: call("apply_rope", randn(1, 9, 2, 64), randn(1, 9, 2, 64), rotations(9, 32)),
        ["rope"],
        0.01,
    ),
    "apply_rope1": (lambda: call("apply_rope1", randn(1, 9, 2, 64), rotations(9, 32)), ["rope1"], 0.01),
    "rms_rope_split_half": (
        lambda: call("rms_rope_split_half", *randn(2, 1, 9, 2, 64), rotations(9, 24), randn(64), rot_dim=48),
        ["rope"],
        0.01,
    ),
    "rms_rope_split_half_": (
        lambda: call(rope_on_packed_views, randn(1, 9, 2, 192), rotations(9, 24), randn(64)),
        ["rope_"],
        0.01,
    ),
    "na3d": (lambda: call("na3d", *randn(3, 1, 3, 5, 6, 2, 64), [3, 3, 3]), ["window_attention"], 0.01),
    "w4a8 F.linear": (
        lambda: low_bit_linear("AsymW4A8Int8Layout"),
        ["quantize_int8_activation", "expand_packed", "int8_gemm"],
        0.02,
    ),
    "nvfp4": (lambda: low_bit("TensorCoreNVFP4Layout").dequantize, ["expand_packed"], 0.01),
    "mxfp8": (lambda: low_bit("TensorCoreMXFP8Layout").dequantize, ["expand_packed"], 0.01),
    "adaln": (lambda: call("adaln", randn(2, 9, 64), randn(2, 1, 64), randn(2, 1, 64)), ["adaln"], 0.01),
    "norm and pad": (
        lambda: call(
            "group_norm_silu_pad3d", video(1, 32, 2, 4, 4), *halves([32], [32]), 4, 1e-6, (1, 1, 1, 1, 2)
        ),
        ["group_norm_silu_pad3d"],
        0.002,
    ),
    "pad alone, into out": (
        lambda: call(
            into(video(1, 8, 4, 5, 5), "group_norm_silu_pad3d"),
            video(1, 8, 2, 4, 4),
            None,
            None,
            1,
            0.0,
            (0, 1, 0, 1, 2),
            silu=False,
        ),
        ["group_norm_silu_pad3d_out"],
        0,
    ),
    "sol_attn": (
        lambda: call(
            "sol_attn",
            *randn(3, 1, 130, 1, 128),
            tau=1.3,
            scale=0.05,
            sink_blocks=[0, 1],
            sink_q=[0, 1],
            topk_ratio=0.0,
            token_aug=256,
        ),
        ["sol_attn"],
        0.03,
    ),
}
MATRIX_CALLS = {
    "fp8 F.linear": (
        lambda: call(functional.linear, fp8(randn(9, 64)), fp8(randn(32, 64)), randn(32)),
        ["scaled_mm_fp8"],
        0.01,
    ),
    "fp8 without a bias": (
        lambda: call(functional.linear, fp8(randn(9, 64)), fp8(randn(32, 64))),
        ["scaled_mm_fp8"],
        0.01,
    ),
    "fp16_linear": (
        lambda: call("fp16_linear", *halves([9, 64], [32, 64], [32], [9, 32], [32])),
        ["fp16_linear"],
        0.002,
    ),
    "fp16_conv3d": (
        lambda: call(
            "fp16_conv3d",
            video(1, 16, 3, 5, 5),
            video(8, 16, 3, 3, 3),
            *halves([8], [1, 8, 1, 2, 2]),
            (1, 2, 2),
        ),
        ["fp16_conv3d"],
        0.002,
    ),
    "fp16_conv3d into out": (
        lambda: call(into(video(1, 8, 1, 3, 3), "fp16_conv3d"), video(1, 16, 3, 5, 5), video(8, 16, 3, 3, 3)),
        ["fp16_conv3d_out"],
        0.002,
    ),
}


# A linear on a quantized tensor arrives whole in one mode, and as mm or addmm in the other.
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[in_peer_by("0.2.41")] * name.startswith(LATER))
        for name in CALLS | MATRIX_CALLS
    ],
)
def test_call_reaches_our_kernel(simulated, load_node, name, mode):
    make, ops, bound = (CALLS | MATRIX_CALLS)[name]
    with mode():
        run = make()
        expected = run()
        load_node()
        with reaching(simulated.machine, *ops):
            actual = run()
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert nrmse(ours, theirs) <= bound


@in_peer_by("0.2.44")
def test_tiled_weights(simulated, load_node):
    x, (codes, scale) = randn(3, 128), ck.quantize_int8_rowwise(randn(256, 128))
    tiled = codes.view(1, 256, 2, 64).transpose(1, 2).reshape(256, 128)
    expected = peer.int8_linear(x, codes, scale)
    load_node()
    with reaching(simulated.machine, *INT8):
        assert nrmse(peer.int8_linear(x, tiled, scale, weight_tiled=True), expected) < 0.02


@pytest.mark.parametrize("masked", [False, True])
@in_peer_by("0.2.41")
def test_int8_attention_in_one_call_and_in_two(simulated, load_node, masked):
    q, k, v = randn(3, 1, 2, 70, 64)
    options = {"scale": 0.1, "attn_mask": torch.rand(1, 1, 1, 70) > 0.3 if masked else None}
    expected = functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), **options)
    load_node()
    assert peer.int8_attention_is_available()
    assert peer.sol_attn_is_available(q.device)
    with reaching(simulated.machine, "int8_attention"):
        assert nrmse(peer.int8_attention(q, k, v, **options), expected) < 0.03
    with reaching(simulated.machine, "prequantize_int8_attention", "int8_attention_from_prequantized"):
        quantized = peer.prequantize_int8_attention(q, k, v, **options)
        assert nrmse(peer.int8_attention_from_prequantized(quantized), expected) < 0.03
    with pytest.raises(TypeError):
        peer.int8_attention_from_prequantized(q)


@in_peer_by("0.2.41")
def test_sol_attn_chunked(simulated, load_node):
    qkv, freqs, weights = randn(130, 3 * 128), rotations(130, 48), (torch.ones(128).to(BF16),) * 2
    q, k, v = qkv.view(1, 130, 3, 1, 128).unbind(2)
    q, k = peer.rms_rope_split_half(q, k, freqs, *weights, rot_dim=96)
    expected = peer.sol_attn(q, k, v, tau=1.3, sink_blocks=[0, 1])
    load_node()
    statistics = None, None
    for _step in range(2):
        before = len(simulated.machine.launches)
        with recording() as calls:
            out, *statistics = peer.sol_attn_chunked(
                lambda: iter(qkv.split(64)), 130, 1, freqs, weights, *statistics, tau=1.3, sink_blocks=[0, 1],
                rope_eps=1e-6, token_aug=256,
            )  # fmt: skip
        assert {call.choice.backend for call in calls} == {"hip"}
        assert len(simulated.machine.launches) > before
        assert nrmse(out, expected) < 0.03


def test_results_have_the_strides_that_the_peer_promises_the_compiler(simulated, load_node):
    x, freqs, vector = randn(2, 9, 3, 64).transpose(1, 2), rotations(9, 32).transpose(1, 2), randn(64)
    load_node()
    for function, *args in [
        (peer.apply_rope, x, x.contiguous(), freqs),
        (peer.rms_rope, x, x, freqs, vector),
        (peer.apply_rope_split_half1, x, freqs),
        (peer.adaln, x, vector, vector),
        (peer.quantize_per_tensor_fp8, x, SCALE),
        (torch.ops.comfy_kitchen.quantize_int8_rowwise, x),
    ]:
        with FakeTensorMode() as mode:
            promised = function(*map(mode.from_tensor, args))
        with recording() as calls:
            results = function(*args)
        assert [call.choice.backend for call in calls] == ["hip"]
        packed = function(*(tensor.contiguous() for tensor in args))
        for result, fake, expected in zip(*map(tree_leaves, (results, promised, packed)), strict=True):
            assert result.stride() == fake.stride()
            assert torch.equal(result.float(), expected.float())


@torch.no_grad()
@in_peer_by("0.2.41")
def test_wrapped_functions_compile_whole(simulated, load_node):
    def block(x):
        attended = peer.int8_attention(x, x, x)
        return peer.fp16_linear(attended, x[0, 0], None, x[..., :8], x[0, 0, 0, :8])

    x = randn(1, 1, 8, 64)
    load_node()
    torch.compiler.reset()
    with reaching(simulated.machine, "int8_attention", "fp16_linear"):
        compiled = torch.compile(block, fullgraph=True, backend="eager")(x)
    assert torch.equal(compiled, block(x))


@in_peer_by("0.2.41")
def test_what_we_lack_stays_with_the_peer(simulated, load_node):
    x, scale, shift = randn(3, 2, 64)
    load_node()
    with reaching(simulated.machine):
        # The kernel takes no fp32, and PyTorch is faster on a plain product.
        assert peer.fp16_linear(x.float(), scale.float()).dtype == torch.float32
        peer.fp16_linear(x, scale)
        # Only the peer lets a bias broadcast.
        peer.fp16_linear(x, scale, shift[0, :1], residual=x[:, :2], residual_scale=x[0, :2])
        # Ours have no backward pass.
        trained = x.clone().requires_grad_()
        peer.fp16_linear(trained, scale, None, x[:, :2], x[0, :2]).sum().backward()
    assert trained.grad is not None


def test_w4a4(simulated, load_node):
    run = low_bit_linear("TensorCoreConvRotW4A4Layout")
    expected = run()
    load_node()
    with recording() as calls:
        # The peer rotates in bf16, and a code of 4 bits that rounds the other way is a large step.
        assert nrmse(run(), expected) < 0.05
    assert {call.choice.backend for call in calls} == {"hip"}


@in_peer_by("0.2.41")
def test_decode_attention(simulated, load_node):
    q, (k, v), lengths = randn(1, 1, 4, 128), randn(2, 1, 40, 2, 128), torch.tensor([33], dtype=torch.int32)
    expected = ck.flash_attention_decode(q, k, v, lengths)
    load_node()
    assert peer.flash_attention_decode_is_available(q.device)
    with reaching(simulated.machine, "decode_attention"):
        assert torch.equal(peer.flash_attention_decode(q, k, v, lengths), expected)


def test_a_failed_first_use_check_hands_the_op_back(simulated, load_node):
    x = randn(2, 64)
    load_node()
    with reaching(simulated.machine, "adaln"):
        peer.adaln(x, x, x)
    choice = dispatch.kernel_choice(declared["adaln"], platform.current.devices()[0])
    with pytest.warns(ck.FallbackWarning):
        dispatch.disable(choice.gpu, choice.kernel.family, "wrong")
    with reaching(simulated.machine):
        peer.adaln(x, x, x)


def test_attention_falls_back_to_our_reference_where_the_peer_has_none(simulated, load_node):
    q = randn(1, 1, 8, 64)
    load_node()
    choice = dispatch.kernel_choice(declared["int8_attention"], platform.current.devices()[0])
    with pytest.warns(ck.FallbackWarning):
        dispatch.disable(choice.gpu, choice.kernel.family, "wrong")
    assert nrmse(peer.int8_attention(q, q, q), functional.scaled_dot_product_attention(q, q, q)) < 0.03
    assert not simulated.machine.launches


def test_every_way_to_turn_it_off(simulated, load_node, monkeypatch):
    x, codes = randn(2, 64), torch.ones(16, 16, dtype=torch.int8)
    untouched = list(peer.registry._priority), peer.mm_int8

    def assert_reached(*ops):
        with reaching(simulated.machine, *ops):
            peer.adaln(x, x, x)
            peer.mm_int8(codes, codes)

    load_node()
    load_node()
    assert_reached("adaln", "mm_int8")
    peer.disable_backend("kitchen")
    try:
        assert_reached()
    finally:
        peer.enable_backend("kitchen")
    with ck.use_backend("eager"):
        assert_reached()
    monkeypatch.setenv("KITCHEN_COMFYUI_SKIP", "*adaln, typo")
    assert "matches no op with typo" in comfyui.install()
    assert_reached("mm_int8")
    monkeypatch.setenv("KITCHEN_COMFYUI", "0")
    assert comfyui.install().endswith("off (KITCHEN_COMFYUI)")
    assert_reached()
    assert (list(peer.registry._priority), peer.mm_int8) == untouched


def test_it_logs_one_line(simulated, load_node, caplog):
    with caplog.at_level(logging.INFO):
        load_node()
    (line,) = caplog.messages
    assert f"ops on simulated {simulated.machine.devices()[0].target}" in line


def test_a_hook_that_does_not_fit_is_left_out_alone(simulated, load_node, monkeypatch):
    monkeypatch.delattr(peer_tensor.fp8, "_fp8_scaled_mm")
    assert "FP8 GEMM (there is no comfy_kitchen.tensor.fp8._fp8_scaled_mm)" in comfyui.install()
    x = randn(2, 64)
    with reaching(simulated.machine, "adaln"):
        peer.adaln(x, x, x)


def test_a_hook_that_fails_halfway_leaves_nothing_behind(simulated, load_node, monkeypatch):
    untouched = peer.int8_attention
    monkeypatch.delattr(ck, "int8_attention_is_available")
    assert "other functions (AttributeError" in comfyui.install()
    assert peer.int8_attention is untouched


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_does_nothing(load_node):
    assert comfyui.install().endswith("torch sees no GPU")
    assert "kitchen" not in list(peer.registry._priority)


@pytest.fixture
def comfy(monkeypatch):
    """Stand-ins for the parts of ComfyUI that the node touches, answering as they do on a Radeon."""
    flag = {"COMFY_KITCHEN_INT8_ATTENTION_IS_AVAILABLE": False}
    contents = {
        "model_management": {
            "supports_fp8_compute": lambda device=None: False,
            "get_torch_device": lambda: torch.device("cpu"),
        },
        "ldm.minimax.vae": flag
        | {
            "_kitchen_ndhwc": lambda x: False,
            "_fp16_accum_conv": lambda conv, x, weight, bias, residual: None,
        },
        "ldm.modules.attention": flag
        | {"attention_comfy_kitchen_int8": object(), "REGISTERED_ATTENTION_FUNCTIONS": {}},
    }
    modules = {}
    for name, attributes in contents.items():
        module = modules[name.rpartition(".")[2]] = types.ModuleType(f"comfy.{name}")
        vars(module).update(attributes)
        monkeypatch.setitem(sys.modules, module.__name__, module)
    return types.SimpleNamespace(**modules)


def test_gates_open_where_we_have_the_kernel_and_close_again(simulated, comfy, load_node):
    x, weight = video(1, 16, 3, 4, 4).bfloat16(), video(8, 16, 3, 3, 3).bfloat16()

    def assert_open(expected, attention):
        # ComfyUI would clip unscaled activations to FP8's range, and RDNA3 multiplies FP8 no faster.
        assert not comfy.model_management.supports_fp8_compute()
        assert comfy.vae._kitchen_ndhwc(x) == expected
        assert not comfy.vae._kitchen_ndhwc(x.float())
        with reaching(simulated.machine, *["fp16_conv3d"] * expected):
            out = comfy.vae._fp16_accum_conv(types.SimpleNamespace(stride=(1, 1, 1)), x, weight, None, None)
        assert nrmse(out, functional.conv3d(x.float(), weight.float())) < 0.004 if expected else out is None
        for module in (comfy.attention, comfy.vae):
            assert attention == module.COMFY_KITCHEN_INT8_ATTENTION_IS_AVAILABLE
        assert ("comfy_kitchen_int8" in comfy.attention.REGISTERED_ATTENTION_FUNCTIONS) == attention

    load_node()
    assert_open(True, True)
    comfyui.uninstall()
    assert_open(False, False)


def test_a_gate_of_another_shape_is_left_shut(simulated, comfy, load_node):
    comfy.vae._fp16_accum_conv = lambda conv, x, weight, bias, residual, out: None
    assert "H3's fused encoder (its two gates take" in comfyui.install()
    assert not comfy.vae._kitchen_ndhwc(video(1, 8, 1, 1, 1))


@pytest.mark.parametrize("times", [(999, 500, 20), (600, 500, 20), (0.6, 0.5, 0.02), (0.4, 0.5, 0.98)])
def test_a_calibrations_phases_hold_whatever_part_of_sampling_it_covered(times):
    settings = Attention(layers={"attn": (1.0, 2.0)}, times=times)
    assert [settings.phase_at(_time_at(level, settings)) for level in (1, 0.55, 0.45, 0)] == [0, 0, 1, 1]
