"""The low-bit formats' quantizers and decoders, against comfy-kitchen's eager path and the gguf package."""

import torch

import kitchen_core as ck
from cases import Case
from low_bit import GGUF_IDS, gguf_values, grouped, levels, nibbles, random_weight, theirs
from measures import nrmse, same_bits

f32, f16, bf16 = torch.float32, torch.float16, torch.bfloat16


def gguf(name, n, k, dtype, **options):
    def verify(result, blocks, ggml_type, output_dtype):
        assert result.dtype == dtype
        assert torch.equal(result, gguf_values(blocks, ggml_type).to(dtype))

    def arguments():
        return {"blocks": random_weight(name, n, k).data, "ggml_type": GGUF_IDS[name], "output_dtype": dtype}

    return Case(ck.dequantize_gguf, f"{name}-{n}x{k}-{dtype}", arguments, verify, **options)


def decoder(function, label, arguments, tolerance=0.0, **options):
    def verify(result, **given):
        expected = theirs(function.__name__, **given)
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
        assert nrmse(result, expected) <= tolerance

    return Case(function, label, arguments, verify, **options)


def nvfp4(n, k, hi_first):
    data, _, scales, whole, *_ = random_weight("nvfp4", n, k)
    return {
        "qx": data,
        "per_tensor_scale": whole,
        "block_scales": scales,
        "output_type": f32,
        "hi_first": hi_first,
    }


def mxfp8(n, k):
    data, _, scales, *_ = random_weight("mxfp8", n, k)
    return {"qx": data, "block_scales": scales.view(torch.float8_e8m0fnu), "output_type": f32}


def w4a4(n, k, rotation):
    return {"qdata": random_weight("int4", n, k).data, "scales": torch.rand(n), "convrot_groupsize": rotation}


def rotated_levels(bits, n, k, group, rotation, **changes):
    return lambda: levels(bits, n, k, group) | {"convrot_groupsize": rotation, "output_dtype": f32} | changes


def embedding(rotation, scales, tiled):
    return {
        "q": torch.randint(-127, 128, (512, 128), dtype=torch.int8),
        "scale": torch.rand(scales),
        "indices": torch.randint(512, (2, 5)),
        "group_size": rotation,
        "output_dtype_code": 0,
        "tiled": tiled,
    }


def block_quantizer(function, label, arguments, **options):
    def verify(result, x, **rest):
        for ours, expected in zip(result, theirs(function.__name__, x.float(), **rest), strict=True):
            assert same_bits(ours, expected)

    return Case(function, label, arguments, verify, **options)


def uneven(n, k, dtype):
    return (torch.randn(n, k) * torch.rand(n, 1) * 3).to(dtype)


def quantize_w4a4(n, k, rotation, dtype, **options):
    def verify(result, weight, convrot_groupsize):
        data, scales = theirs("quantize_convrot_w4a4_weight", weight.float(), convrot_groupsize)
        assert (result[0].dtype, result[1].shape) == (torch.int8, scales.shape)
        assert nrmse(result[1], scales) < 1e-6
        assert (nibbles(result[0]) != nibbles(data)).double().mean() < 2e-3

    def arguments():
        return {"weight": uneven(n, k, dtype), "convrot_groupsize": rotation}

    return Case(ck.quantize_convrot_w4a4_weight, f"{n}x{k}-{rotation}", arguments, verify, **options)


def quantize_levels(n, k, contract=False, **settings):
    def verify(result, weight, **given):
        expected = theirs("quantize_w4a8_int8_weight", weight.float(), **given)
        for ours, other in zip(result, expected, strict=True):
            assert (None if ours is None else (ours.dtype, ours.shape)) == (
                None if other is None else (other.dtype, other.shape)
            )
        sizes = {name: given[name] for name in ("group_size", "convrot_groupsize") if name in given}
        ours, other = (
            theirs("dequantize_w4a8_int8_weight", data, steps, scales, codebook, output_dtype=f32, **sizes)
            for data, steps, scales, _, codebook in (result, expected)
        )
        # Sums in another order may round a few steps the other way.
        assert nrmse(ours, other) < 0.1 * nrmse(other, weight)
        assert nrmse(ours, weight) < 1.005 * nrmse(other, weight)

    def arguments():
        codebook = {"codebook_tensor": torch.linspace(-1, 1, 16)} if contract else {}
        return {"weight": uneven(n, k, bf16), **codebook, **settings}

    label = f"{n}x{k}-{'-'.join(map(str, settings.values()))}"
    return Case(ck.quantize_w4a8_int8_weight, label, arguments, verify, contract=contract)


def quantize_svdquant(m, k, unsigned, **options):
    def arguments():
        x = torch.randn(m, k).bfloat16()
        return {
            "x": x.abs() if unsigned else x,
            "smooth": (torch.rand(k) + 0.5).bfloat16(),
            "lora_down": torch.randn(k, 16).bfloat16(),
            "pad_size": 16,
            "act_unsigned": unsigned,
            "lora_x": x if unsigned else None,
        }

    def verify(result, x, smooth, lora_down, pad_size, act_unsigned, lora_x):
        data, scales, hidden = result
        rows, z = m + -m % pad_size, x.double() / smooth.double()
        assert [t.shape for t in result] == [(rows, k // 2), (k // 64, rows), (rows, 16)]
        assert [t.dtype for t in result] == [torch.int8, bf16, f32]
        assert not any(t[m:].any() for t in (data, scales.T, hidden))
        exact = z.view(m, -1, 64).abs().amax(-1).T / (15 if unsigned else 7)
        assert nrmse(scales[:, :m], exact) < 2**-8
        assert (nibbles(data[:m], not unsigned) - z / grouped(exact, 64)).abs().max() < 0.50001
        assert nrmse(hidden[:m], (x if lora_x is None else lora_x).double() @ lora_down.double()) < 1e-5

    return Case(ck.quantize_svdquant_w4a4, f"{m}x{k}-{unsigned}", arguments, verify, **options)


CASES = [
    *(gguf(name, 7, 768, f32) for name in GGUF_IDS),
    gguf("Q6_K", 3, 256, bf16, contract=True),
    gguf("Q5_0", 33, 32, f16),
    decoder(ck.dequantize_nvfp4, "ragged", lambda: nvfp4(130, 80, True)),
    decoder(ck.dequantize_nvfp4, "low-first", lambda: nvfp4(3, 16, False), contract=True),
    decoder(ck.dequantize_mxfp8, "ragged", lambda: mxfp8(161, 160)),
    *(
        decoder(ck.dequantize_convrot_w4a4_weight, f"{r}", lambda r=r: w4a4(5, 768, r), 1e-6)
        for r in (16, 64, 256)
    ),
    decoder(
        ck.prepare_int4_weight_for_int8_linear, "plain", lambda: {"weight": random_weight("int4", 5, 96).data}
    ),
    decoder(ck.dequantize_w4a8_int8_weight, "3-bits", rotated_levels(3, 5, 192, 16, 64), 1e-6),
    decoder(
        ck.dequantize_w4a8_int8_weight, "4-bits", rotated_levels(4, 5, 256, 16, 256), 1e-6, contract=True
    ),
    decoder(
        ck.dequantize_w4a8_int8_weight, "no-codebook", rotated_levels(4, 5, 48, 48, 16, codebook=None), 1e-6
    ),
    decoder(ck.dequantize_w4a8_int8_weight, "5-bits", rotated_levels(5, 5, 192, 64, 4), 1e-6),
    decoder(ck.dequantize_w4a8_int8_weight, "6-bits", rotated_levels(6, 5, 768, 32, 256), 1e-6),
    decoder(
        ck.dequantize_w4a8_int8_weight,
        "correction",
        lambda: rotated_levels(4, 5, 64, 16, 64, codebook=None, correction=torch.randn(4, 5) / 9)(),
        1e-6,
    ),
    decoder(ck.dequantize_int8_embedding, "rotated", lambda: embedding(64, (512, 1), False), 1e-6),
    decoder(ck.dequantize_int8_embedding, "tiled", lambda: embedding(0, (), True)),
    *(
        block_quantizer(
            ck.quantize_nvfp4,
            f"{n}x{k}",
            lambda n=n, k=k, given=given: {
                "x": uneven(n, k, bf16),
                "per_tensor_scale": torch.tensor(2**-8),
                **given,
            },
            contract=not given,
        )
        for n, k, given in [(16, 80, {}), (131, 70, {"pad_16x": True}), (16, 16, {"hi_first": False})]
    ),
    block_quantizer(ck.quantize_mxfp8, "32x96", lambda: {"x": uneven(32, 96, f16)}, contract=True),
    block_quantizer(ck.quantize_mxfp8, "padded", lambda: {"x": uneven(131, 170, f32), "pad_32x": True}),
    quantize_w4a4(9, 512, 256, bf16, contract=True),
    quantize_w4a4(21, 192, 16, f32),
    quantize_levels(6, 256, contract=True),
    quantize_levels(21, 768),
    quantize_levels(21, 576, bits=3, convrot_groupsize=64),
    quantize_levels(21, 768, bits=5),
    quantize_levels(21, 768, bits=6, group_size=32),
    quantize_levels(21, 384, bits=6, group_size=128, convrot_groupsize=16, scale_dtype=f32),
    quantize_levels(21, 768, bits=6, scale_search=False),
    quantize_levels(21, 768, codebook=False, group_size=64),
    quantize_svdquant(21, 192, False, contract=True),
    quantize_svdquant(16, 64, True),
]
