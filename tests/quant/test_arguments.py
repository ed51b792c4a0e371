"""Refusals, and whole-graph compilation of the functions that wrap another op."""

import math

import pytest
import torch
from torch.utils._pytree import tree_leaves

import kitchen_core as ck
import kitchen_quant
from kitchen_core._engine.declaration import declared
from measures import same_bits

X = torch.ones(4, 64)
Q = X.to(torch.int8)
ONE = torch.ones(1)
ROW = X[0]

# The function, its arguments, and the message after the function's name.
REFUSALS = [
    (ck.quantize_per_tensor_fp8, (X, torch.ones(2)), r"scale is of shape \(2,\); it must be of one element"),
    (ck.quantize_per_tensor_fp8, (X, 0.5), "scale is of type float; it must be a tensor"),
    (ck.quantize_per_tensor_fp8, (X, ONE.to("meta")), "scale is on meta; it must be on"),
    (ck.quantize_per_tensor_fp8, (X.double(), ONE), "x is of dtype torch.float64"),
    (ck.quantize_per_tensor_fp8, (X, ONE, torch.float8_e4m3fnuz), "output_type is torch.float8_e4m3fnuz"),
    (ck.dequantize_per_tensor_fp8, (X.to(torch.float8_e4m3fnuz), ONE), "x is of dtype torch.float8_e4m3fnuz"),
    (ck.dequantize_per_tensor_fp8, (X.to(torch.uint8), ONE), "x is of dtype torch.uint8"),
    (ck.dequantize_per_tensor_fp8, (X.to(torch.float8_e5m2), ONE, torch.int32), "output_type is torch.int32"),
    (ck.stochastic_rounding_fp8, (X, Q), "rng is of dtype torch.int8"),
    (ck.stochastic_rounding_fp8, (ROW, Q.byte()), r"rng is of shape \(4, 64\); it must be broadcastable"),
    (ck.quantize_int8_rowwise, (Q,), "x is of dtype torch.int8"),
    (ck.quantize_int8_rowwise, (X, 0.5), "stochastic_rounding is 0.5; it must be an integer seed"),
    *(
        (ck.quantize_int8_tensorwise, (X, scale), f"scale is {scale!r}; it must be a number from")
        for scale in (0, -1.0, math.inf, math.nan, "auto")
    ),
    (ck.quantize_int8_tensorwise, (X, torch.ones(2)), r"scale is of shape \(2,\); it must be broadcastable"),
    (ck.dequantize_int8_simple, (Q, torch.ones(2, 1, 1)), r"scale is of shape \(2, 1, 1\)"),
    (ck.dequantize_int8_simple, (Q.to(torch.uint8), ONE), "q is of dtype torch.uint8"),
    (ck.dequantize_int8_simple_dtype, (Q, ONE, 5), r"output_dtype_code is 5; it must be 0 \(fp32\)"),
    (ck.quantize_int8_convrot_weight, (torch.ones(2, 250), 256), "group_size is 256; .* divides K = 250"),
    *(
        (ck.quantize_int8_convrot_weight, (X, size), f"group_size is {size}; it must be a power of 4")
        for size in (32, 1, 0, -4, 16.0, None)
    ),
    (ck.quantize_and_rotate_rowwise, (X, torch.ones(16, 16), 64), r"h is of shape \(16, 16\)"),
    (
        ck.dequantize_int8_convrot_weight,
        (Q, ROW, 64),
        r"scale is of shape \(64,\); it must be of one element",
    ),
    (ck.dequantize_int8_convrot_weight_dtype, (Q, ONE, 64, -1), "output_dtype_code is -1"),
    (ck.quantize_int8_activation, (X, "relu"), "input_act is 'relu'; it must be 'none', 'gelu_tanh'"),
    (ck.quantize_int8_activation, (X[:, 1:], "swiglu"), r"x is of shape \(4, 63\); it must be of even width"),
    (ck.quantize_int8_activation, (X, "rms_norm"), "input_act_weight is None"),
    (ck.quantize_int8_activation, (X, "rms_norm", ONE), "input_act_weight is .* K = 64 elements"),
    (ck.quantize_int8_activation, (X, "rms_norm", ROW, -1.0), "input_act_eps is -1.0"),
    (ck.quantize_int8_activation, (X, "gelu_tanh", ROW), "input_act_weight is given"),
    (ck.quantize_int8_activation, (X, "situ", None, 0.0, ROW), "modulation_scale is .* K = 32 elements"),
    (ck.quantize_int8_activation, (X, "situ", None, 0.0, None, 64), "group_size is 64; .* divides K = 32"),
    (
        ck.adaln,
        (X, X.expand(2, 4, 64), ROW),
        r"scale is of shape \(2, 4, 64\); .* broadcastable to \(4, 64\)",
    ),
    (ck.adaln, (X, ROW, ROW, -1e-6), "eps is -1e-06; it must be a finite number of at least 0"),
    (ck.rms_adaln, (X, ROW, ROW[1:]), r"shift is of shape \(63,\)"),
    (ck.rms_adaln, (X, ROW, ROW, math.nan), "eps is nan"),
    (ck.rms_gated_residual, (ROW, ROW, X, ROW), r"residual is of shape \(4, 64\)"),
    (ck.rms_gated_residual, (X, ROW, Q, ROW), "residual is of dtype torch.int8"),
    (ck.rms_gated_residual, (X, ROW, X, Q), "gate is of dtype torch.int8"),
]


@pytest.mark.parametrize(
    ("function", "arguments", "message"), REFUSALS, ids=[refusal[0].__name__ for refusal in REFUSALS]
)
def test_refuses(function, arguments, message):
    with pytest.raises(ck.ArgumentError, match=f"^{function.__name__}: {message}"):
        function(*arguments)


@pytest.mark.parametrize("dynamic", [False, True])
def test_wrappers_compile_as_one_graph(dynamic):
    def everything(x):
        q, scale = ck.quantize_and_rotate_rowwise(x, None, 64, 5)
        return (
            ck.dequantize_int8_convrot_weight(q, scale, 64),
            ck.dequantize_int8_simple(q, scale),
            ck.quantize_int8_tensorwise(x, 0.1),
            ck.quantize_int8_tensorwise(x, "recalculate"),
            ck.quantize_int8_tensorwise(x, scale),
            ck.adaln(x, x[:1], x[0]),
        )

    x = torch.randn(3, 128)
    compiled = torch.compile(everything, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert all(map(same_bits, tree_leaves(compiled(x)), tree_leaves(everything(x))))


def test_the_wheel_exports_its_ops():
    own = {op.name for op in declared.values() if op.wheel == "kitchen-quant"}
    assert own & set(ck.__all__) <= set(kitchen_quant.__all__)
    assert all(getattr(kitchen_quant, name) is getattr(ck, name) for name in kitchen_quant.__all__)
