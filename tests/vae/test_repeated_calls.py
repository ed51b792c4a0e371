"""A repeated call of a VAE op skips its planning. `Backend.run` records, and so is never replayed."""

import pytest
import torch

import kitchen_core as ck
from cases.vae_image import image
from kitchen_core._engine import dispatch
from measures import same_bits


def in_halves(x, weight, bias, residual):
    return ck.fp16_conv2d(ck.group_norm_silu2d(x, -bias, bias), weight, bias, residual, padding=1)


def in_int8(x, weight, bias, residual):
    filters = ck.quantize_int8_conv_weight(weight)
    return ck.int8_conv2d(ck.group_norm_silu_int8(x, -bias, bias), *filters, bias, residual)


def with_copies(x, weight, bias, residual):
    return ck.fp16_conv2d(x.contiguous(), weight.contiguous(), bias, item_bias=residual[:, :, 0, 0])


def upsampled(x, weight, bias, _residual):
    return ck.fp16_conv2d(x, weight, bias, padding=1, upsample=True)


def into_out(x, weight, bias, residual):
    return ck.fp16_conv2d(x, weight, bias, out=torch.zeros_like(residual), padding=1)


@pytest.mark.parametrize("block", [in_halves, in_int8, with_copies, upsampled, into_out])
def test_a_repeated_call_reads_the_new_tensors(block, kernel_backend, monkeypatch):
    def tensors():
        x, residual = image(2, 64, 4, 5), image(2, 64, 4, 5)
        return kernel_backend.place((x, image(64, 64, 3, 3) / 24, torch.randn(64).half(), residual))

    fresh = tensors()
    expected = kernel_backend.run(block, *fresh)
    with ck.use_backend("hip" if kernel_backend.is_simulated or torch.version.hip else "cuda"):
        for _ in range(2):
            block(*tensors())
        if block in (in_halves, in_int8):
            monkeypatch.delattr(dispatch, "choose")
        assert same_bits(block(*fresh).cpu(), expected)
