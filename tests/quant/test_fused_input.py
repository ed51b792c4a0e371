"""What a fused block asks of the quantizer: norms with a shift, a separate partner, a lead, and tiles."""

import pytest
import torch
from torch.nn import functional

import kitchen_core as ck
from kitchen_core._ops.common import tiles
from kitchen_core._ops.quant.activation import QUANTIZE_ACTIVATION, Activation
from measures import same_bits

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def assert_quantizes(backend, call, exact):
    codes, scales = backend.run(QUANTIZE_ACTIVATION, *call)
    assert torch.allclose(scales.double(), exact.abs().amax(-1, keepdim=True) / 127, rtol=1e-4)
    assert ((codes * scales.double() - exact).abs() / scales).max() < 0.52


@pytest.mark.parametrize("width", [7, 320, 1000, 3072])
@pytest.mark.parametrize("rows", [(), (2, 1), (2, 3)], ids=["shared", "by-item", "by-token"])
@pytest.mark.parametrize("kind", ["layer_norm", "rms_norm"])
def test_norm_and_modulation(kind, rows, width, backend):
    dtype = DTYPES[width % 3]
    x, weight = (torch.randn(2, 3, width) + 50).to(dtype), torch.randn(width).half()
    scale, shift = torch.randn(*rows, 2 * width).bfloat16().chunk(2, -1)
    normed = getattr(functional, kind)(x.double(), (width,), eps=1e-5)
    exact = normed * weight * (1 + scale.double()) + shift
    assert_quantizes(backend, Activation(x, kind, weight, 1e-5, scale, 1, shift), exact)
    assert_quantizes(backend, Activation(x, kind, None, 1e-5), normed)
    assert_quantizes(backend, Activation(x, kind, weight, 1e-5, scale), exact - shift)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("lead_width", [0, 256, 768])
@pytest.mark.parametrize("act", ["gelu_tanh", "swiglu", "geglu"])
def test_a_partner_and_a_lead(act, lead_width, dtype, backend):
    lead, partner, x = (3 * torch.randn(2, 3, lead_width + 1024)).to(dtype).split([lead_width, 512, 512], -1)
    exact = functional.gelu(x.double(), approximate="tanh")
    if act != "gelu_tanh":
        exact = (functional.silu if act == "swiglu" else functional.gelu)(x.double()) * partner
    call = Activation(
        x, act, partner=None if act == "gelu_tanh" else partner, lead=lead if lead_width else None
    )
    assert_quantizes(backend, call, torch.cat((lead, exact), -1))
    if act != "gelu_tanh":
        halves = call._replace(x=torch.cat((x, partner), -1), partner=None)
        assert_quantizes(backend, halves, torch.cat((lead, exact), -1))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("act", ["layer_norm", "geglu"])
def test_a_row_that_is_not_finite_spoils_only_itself(act, bad, backend):
    x = torch.randn(3, 64)
    x[1, 5] = bad
    _, scales = backend.run(ck.quantize_int8_activation, x, act)
    assert scales.isnan().flatten().tolist() == [False, True, False]


@pytest.mark.parametrize("rows", [1, 255, 256, 515])
def test_tiles_hold_the_same_codes(rows, backend):
    call = Activation(torch.randn(rows, 192).bfloat16(), group_size=64)
    codes, _ = backend.run(QUANTIZE_ACTIVATION, *call)
    tiled, _ = backend.run(QUANTIZE_ACTIVATION, *call._replace(tiled=True))
    assert same_bits(tiles.untiled(tiled), codes)
    height = min(rows, 256)
    assert same_bits(tiled.flatten()[64 * height : 128 * height].view(height, 64), codes[:height, 64:128])
