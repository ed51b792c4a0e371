"""The matrix products, against float64."""

import torch

import kitchen_core as ck
from cases import Case
from cases.quant_formulas import activated
from measures import ROUNDING, nrmse

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def codes(*shape):
    return torch.randint(-127, 128, shape, dtype=torch.int8)


def tile(weight):
    n, k = weight.shape
    return weight.view(n // 256, 256, k // 64, 64).transpose(1, 2).reshape(n, k)


def finish(y, bias=None, residual=None, residual_scale=None):
    y = y if bias is None else y + bias.double()
    return y if residual is None else residual.double() + y * residual_scale.double()


def assert_rounded_once(result, expected, dtype):
    """Within one rounding to `dtype` of each element, plus fp32's error over the sum."""
    assert (result.dtype, result.shape) == (dtype, expected.shape)
    assert result.is_contiguous()
    slack = 4e-6 * expected.abs().max() + torch.finfo(dtype).smallest_normal * ROUNDING[dtype]
    assert ((result.double() - expected).abs() <= ROUNDING[dtype] * expected.abs() + slack).all()


def terms(shape, dtype, bias, residual):
    arguments = {} if bias is None else {"bias": torch.randn(shape[-1]).to(bias)}
    if residual:
        arguments |= {
            "residual": torch.randn(shape).to(dtype),
            "residual_scale": torch.randn(shape[-1]).to(residual),
        }
    return arguments


def exact_int8_linear(rows, k, n, out_dtype, scales, bias=None, residual=None, tiled=False, **options):
    """Rows of whole numbers that reach 127, times a power of two: quantizing loses nothing."""

    def arguments():
        x = codes(*rows, k).float()
        x[..., 0] = 127
        x *= 2.0 ** torch.randint(-9, -5, (*rows, 1))
        weight = codes(n, k)
        return {
            "x": x.bfloat16(),
            "weight": tile(weight) if tiled else weight,
            "weight_scale": torch.rand(scales) / 100 + 0.001,
            "out_dtype": out_dtype,
            "weight_tiled": tiled,
            **terms((*rows, n), out_dtype or torch.bfloat16, bias, residual),
        }

    def verify(result, x, weight, weight_scale, out_dtype, weight_tiled, **rest):
        if weight_tiled:
            row, column = torch.arange(n)[:, None], torch.arange(k)
            weight = weight.flatten()[
                ((row // 256 * (k // 64) + column // 64) * 256 + row % 256) * 64 + column % 64
            ]
        expected = finish(x.double() @ weight.double().T * weight_scale.double().flatten(), **rest)
        assert_rounded_once(result, expected, out_dtype or torch.bfloat16)

    label = f"{'x'.join(map(str, rows))}x{k}x{n}-{out_dtype}{'-tiled' * tiled}"
    return Case(ck.int8_linear, label, arguments, verify, **options)


def rotated_linear(function, group, input_act=None, **options):
    k, n = 512, 40

    def arguments():
        arguments = {
            "x": torch.randn(2, 9, 2 * k if input_act in ("swiglu", "situ") else k).half(),
            "weight": codes(n, k),
            "weight_scale": torch.rand(n, 1) / 500,
            "bias": torch.randn(n).half(),
            "out_dtype": torch.float32,
            "convrot": group > 1,
            "convrot_groupsize": group,
        }
        if function is ck.int8_linear:
            arguments["input_act"] = input_act
            if input_act == "rms_norm":
                arguments |= {"input_act_weight": torch.randn(k), "input_act_eps": 1e-6}
        else:
            arguments["modulation_scale"] = torch.randn(1, 1, k).half()
            if input_act:
                arguments |= {"norm_weight": torch.randn(k), "norm_eps": 1e-6}
        return arguments

    def verify(result, x, weight, weight_scale, bias, modulation_scale=None, **rest):
        norm_weight = rest.get("input_act_weight", rest.get("norm_weight"))
        z = activated(x, input_act, norm_weight, 1e-6, modulation_scale, group)
        scale = z.abs().amax(-1, keepdim=True) / 127
        expected = (z / scale).round() * scale @ (weight * weight_scale.double()).T + bias
        # A value on the boundary of two codes may go either way. Not quantizing at all would be off by 1e-2.
        assert nrmse(result, expected) < 1e-3

    return Case(function, f"group{group}-{input_act}", arguments, verify, **options)


def mm_int8(m, k, n, **options):
    def arguments():
        return {"a": torch.randint(-128, 128, (m, k), dtype=torch.int8), "b": codes(n, k).T}

    def verify(result, a, b):
        assert result.dtype == torch.int32
        assert torch.equal(result.long(), a.long() @ b.long())

    return Case(ck.mm_int8, f"{m}x{k}x{n}", arguments, verify, **options)


def assert_fp8_product(result, expected, dtype):
    # Hopper's FP8 instruction keeps 14 bits of each run of 128 products.
    assert result.dtype == dtype
    assert nrmse(result, expected) < max(ROUNDING[dtype], 2.0**-12)


def scaled_mm(function, m, k, n, out_dtype, formats=(E4M3, E4M3), rowwise=False, bias=None, **options):
    names = ("a", "b") if function is ck.scaled_mm_fp8 else ("input", "weight")

    def arguments():
        return {
            names[0]: (torch.randn(m, k) * 50).to(formats[0]),
            names[1]: (torch.randn(n, k) * 50).to(formats[1]).T,
            "scale_a": torch.rand((m, 1) if rowwise else ()) / 50 + 0.01,
            "scale_b": torch.rand((1, n) if rowwise else (1,)) / 500 + 0.001,
            "out_dtype": out_dtype,
            **terms((m, n), out_dtype, bias, None),
        }

    def verify(result, scale_a, scale_b, out_dtype, bias=None, **operands):
        a, b = (operands[name].double() for name in names)
        assert_fp8_product(result, finish(a @ b * scale_a * scale_b, bias), out_dtype)

    label = f"{m}x{k}x{n}-{out_dtype}-{formats[1]}{'-rowwise' * rowwise}"
    return Case(function, label, arguments, verify, **options)


def fp16_linear(rows, k, n, dtype, bias=None, residual=None, **options):
    def arguments():
        x, weight = torch.randn(*rows, k).to(dtype), (torch.randn(n, k) / k**0.5).to(dtype)
        return {"x": x, "weight": weight, **terms((*rows, n), dtype, bias, residual)}

    def verify(result, x, weight, **rest):
        assert_rounded_once(result, finish(x.double() @ weight.double().T, **rest), dtype)

    label = f"{'x'.join(map(str, rows))}x{k}x{n}-{dtype}"
    return Case(ck.fp16_linear, label, arguments, verify, **options)


f32, f16, bf16 = torch.float32, torch.float16, torch.bfloat16
CASES = [
    exact_int8_linear((2, 9), 144, 40, bf16, (40, 1), bias=bf16, residual=f32, contract=True),
    exact_int8_linear((1,), 1, 1, f32, ()),
    exact_int8_linear((63,), 250, 1, f16, (1,), bias=f32),
    exact_int8_linear((65,), 250, 67, f16, (67,), bias=f16, residual=f16),
    exact_int8_linear((), 64, 96, None, (1, 96)),
    # A flat scale for a square weight scales the weight's rows.
    exact_int8_linear((130,), 64, 64, f32, (64,), bias=bf16, residual=bf16),
    exact_int8_linear((33,), 192, 512, bf16, (512, 1), tiled=True),
    *(rotated_linear(ck.int8_linear, group) for group in (1, 16, 64, 256)),
    *(rotated_linear(ck.int8_linear, 256, act) for act in ("gelu_tanh", "swiglu", "situ", "rms_norm")),
    rotated_linear(ck.int8_linear_modulated, 64, contract=True),
    rotated_linear(ck.int8_linear_rms_modulated, 256, "rms_norm", contract=True),
    mm_int8(17, 48, 24, contract=True),
    mm_int8(1, 1, 1),
    mm_int8(65, 1041, 35),
    scaled_mm(ck.scaled_mm_fp8, 17, 80, 24, bf16, bias=bf16, contract=True),
    scaled_mm(ck.scaled_mm_fp8, 65, 1000, 35, f32, rowwise=True),
    scaled_mm(ck.scaled_mm_fp8, 5, 64, 16, f16, formats=(E4M3, E5M2)),
    scaled_mm(ck.scaled_mm_v2, 9, 64, 32, f16, bias=f32, contract=True),
    fp16_linear((2, 9), 72, 40, f16, bias=f16, residual=f16, contract=True),
    fp16_linear((65,), 250, 35, bf16, bias=f32, residual=f32),
    fp16_linear((1,), 1, 1, f16),
    fp16_linear((3,), 4096, 32, bf16, bias=bf16),
]
