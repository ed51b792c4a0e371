"""The low-bit linears and products, against float64 on weights that other libraries decode."""

import torch

import kitchen_core as ck
from cases import Case
from cases.gemm import assert_rounded_once, finish, terms
from cases.quant_formulas import activated
from low_bit import GGUF_IDS, gguf_values, grouped, levels, nibbles, random_weight, theirs
from measures import ROUNDING, nrmse

f32, f16, bf16 = torch.float32, torch.float16, torch.bfloat16


def assert_float_layer(result, x, values, bias, dtype, recode):
    expected = finish(x.double() @ values.double().T, bias)
    if x.shape[:-1].numel() <= 8:
        assert_rounded_once(result, expected, dtype)
    else:
        assert result.dtype == dtype
        # The weight is rounded too. Recoding has the error of INT8, and no less.
        assert 4e-3 * recode < nrmse(result, expected) < (1.5e-2 if recode else ROUNDING[dtype])


def gguf(name, rows, k, n, dtype, recode=False, **options):
    def arguments():
        weight = {"blocks": random_weight(name, n, k).data, "ggml_type": GGUF_IDS[name]}
        return {"x": torch.randn(*rows, k).to(dtype), **weight, "bias": torch.randn(n) / 9, "recode": recode}

    def verify(result, x, blocks, ggml_type, bias, recode):
        assert_float_layer(result, x, gguf_values(blocks, ggml_type), bias, dtype, recode)

    return Case(ck.gguf_linear, f"{name}-{rows}x{k}x{n}{'-recoded' * recode}", arguments, verify, **options)


def awq(m, k, n, group, recode=False, **options):
    def arguments():
        data, _, scales, zeros, *_ = random_weight("awq", n, k, group)
        weight = {"qweight": data, "wscales": scales, "wzeros": zeros, "group_size": group}
        return {
            "x": torch.randn(m, k).bfloat16(),
            **weight,
            "bias": torch.randn(n).bfloat16(),
            "recode": recode,
        }

    def verify(result, x, qweight, wscales, wzeros, group_size, bias, recode):
        values = (nibbles(qweight) - 8) * grouped(wscales, group) + grouped(wzeros, group)
        assert_float_layer(result, x, values, bias, bf16, recode)
        assert nrmse(result, theirs("gemv_awq_w4a16", x, qweight, wscales, wzeros, bias, group)) < 2e-2

    return Case(ck.gemv_awq_w4a16, f"{m}x{k}x{n}{'-recoded' * recode}", arguments, verify, **options)


def quantized(z, top):
    scale = z.abs().amax(-1, keepdim=True) / top
    return (z / scale).round() * scale


def w4a4(rows, k, n, rotation, linear_dtype, dtype=f32, **options):
    def arguments():
        weight = {"qweight": random_weight("int4", n, k).data, "wscales": torch.rand(n) / 50}
        settings = {"convrot_groupsize": rotation, "linear_dtype": linear_dtype}
        return {"x": torch.randn(*rows, k).to(dtype), **weight, "bias": torch.randn(n), **settings}

    def verify(result, x, qweight, wscales, bias, **_):
        z = quantized(activated(x, None, None, 0, None, rotation), 7 if linear_dtype == "int4" else 127)
        assert result.dtype == dtype
        # A value on the boundary of two codes may go either way. The other width is off by 0.1.
        assert nrmse(result, z @ (nibbles(qweight, True) * wscales[:, None]).T + bias) < 8e-3

    return Case(ck.convrot_w4a4_linear, f"{rows}x{k}x{n}-{linear_dtype}", arguments, verify, **options)


def w4a8(bits, rows, k, n, group, act=None, correction=False, **options):
    def arguments():
        return {
            "x": torch.randn(*rows, 2 * k if act == "swiglu" else k).half(),
            **levels(bits, n, k, group),
            **({"correction": torch.randn(k // group, n) / 50, "codebook": None} if correction else {}),
            "convrot_groupsize": 64,
            "out_dtype": f32,
            "input_act": act,
            **terms((*rows, n), f32, f16, act and f32),
        }

    def verify(result, x, out_dtype, input_act, bias, residual=None, residual_scale=None, **weight):
        values = theirs("dequantize_w4a8_int8_weight", **weight, output_dtype=f32)
        z = quantized(activated(x, act, None, 0, None, 64), 127)
        expected = finish(z @ activated(values, None, None, 0, None, 64).T, bias, residual, residual_scale)
        assert nrmse(result, expected) < (1e-2 if correction else 1e-3)

    label = f"{bits}-{rows}x{k}x{n}-{act}{'-correction' * correction}"
    return Case(ck.w4a8_int8_linear, label, arguments, verify, **options)


def scaled_mm(packing, m, k, n, dtype, **options):
    def arguments():
        a, b = (random_weight(packing, rows, k) for rows in (m, n))
        wholes = {"tensor_scale_a": a.extra, "tensor_scale_b": b.extra * 99} if packing == "nvfp4" else {}
        scales = {"block_scale_a": a.scales, "block_scale_b": b.scales}
        return {"a": a.data, "b": b.data, **wholes, **scales, "bias": torch.randn(n) / 99, "out_dtype": dtype}

    def verify(result, bias, out_dtype, **given):
        def values(name):
            data, scales = given[name], given[f"block_scale_{name}"]
            if packing == "mxfp8":
                return theirs("dequantize_mxfp8", data, scales.view(torch.float8_e8m0fnu), f32).double()
            return theirs("dequantize_nvfp4", data, given[f"tensor_scale_{name}"], scales, f32).double()

        assert_rounded_once(result, values("a") @ values("b").T + bias, dtype or bf16)

    return Case(getattr(ck, f"scaled_mm_{packing}"), f"{m}x{k}x{n}", arguments, verify, **options)


def svdquant(m, k, n, unsigned, tiled, **options):
    def arguments():
        act, weight = (random_weight("svdquant", rows, k) for rows in (m, n))
        data, scales, up = weight.data, weight.scales, torch.randn(n, 16).bfloat16() / 4
        if tiled:
            data = (
                data.view(n // 128, 32, 4, k // 64, 32)
                .permute(0, 3, 1, 2, 4)
                .reshape(n // 128, k // 64, 32, 128)
            )
            scales = scales.view(-1, n // 128, 128).transpose(0, 1).contiguous()
            up = up.view(n // 128, 128, 16).transpose(1, 2).contiguous()
        return {
            "act": act.data,
            "wgt": data,
            "ascales": act.scales,
            "wscales": scales,
            "lora_act_in": torch.randn(m, 16),
            "lora_up": up,
            "bias": torch.randn(n).bfloat16(),
            "act_unsigned": unsigned,
        }

    def verify(result, **given):
        expected = theirs("scaled_mm_svdquant_w4a4", **given)
        assert (result.dtype, result.shape) == (bf16, (m, n))
        assert nrmse(result, expected) < 6e-3

    return Case(ck.scaled_mm_svdquant_w4a4, f"{m}x{k}x{n}", arguments, verify, **options)


CASES = [
    *(gguf(name, (3,), 768, 11, bf16) for name in GGUF_IDS),
    *(gguf(name, (9,), 768, 11, f16, recode=True) for name in GGUF_IDS),
    gguf("Q4_K", (2, 4), 256, 8, f16, contract=True),
    gguf("Q4_0", (), 32, 1, f32),
    gguf("Q6_K", (2, 9), 256, 24, bf16),
    gguf("Q8_0", (17,), 96, 24, bf16, recode=True, contract=True),
    awq(1, 192, 13, 64, contract=True),
    awq(19, 96, 13, 48),
    awq(19, 256, 13, 128, recode=True),
    w4a4((2, 9), 256, 24, 256, "int4", bf16, contract=True),
    w4a4((130,), 192, 67, 64, "int4"),
    w4a4((5,), 576, 9, 16, "int4"),
    w4a4((3,), 256, 9, 256, "int8"),
    w4a4((19,), 256, 9, 256, "int8", f16),
    *(w4a8(bits, (m,), 576, 11, 32 if bits == 6 else 16) for bits in (3, 4, 5, 6) for m in (8, 9)),
    w4a8(4, (2, 2), 128, 16, 16, "swiglu", contract=True),
    w4a8(6, (2, 9), 128, 16, 32, "gelu_tanh"),
    w4a8(4, (3,), 128, 16, 16, correction=True),
    scaled_mm("nvfp4", 17, 80, 24, None, contract=True),
    scaled_mm("nvfp4", 130, 16, 3, f32),
    scaled_mm("mxfp8", 17, 96, 130, f16),
    svdquant(16, 128, 24, False, False, contract=True),
    svdquant(19, 192, 256, True, True),
]
