"""Exact attention's launches and memory, the lengths that need a real GPU, and when PyTorch takes over."""

import math
from unittest import mock

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import kitchen_core as ck
from cases.attn_exact import inputs, verify
from families import FAMILIES
from kitchen_attn import _exact, _launchers
from kitchen_core._sdk import Gpu, recording
from measures import ROUNDING, nrmse, same_bits


@pytest.mark.parametrize(
    ("isa", "element", "wgps", "peak"),
    [
        ("gfx10.3", "f16", 1, 1.1e12),
        ("gfx10.3", "bf16", 1, 0.55e12),
        ("gfx10.3", "bf16", 36, 20e12),
        ("gfx11", "bf16", 20, 59e12),
        ("gfx12", "f16", 16, 103e12),
    ],
)
@pytest.mark.parametrize("keys", [77, 4096, 16384, 262144])
@pytest.mark.parametrize(("channels", "rows"), [(64, 128), (128, 128), (256, 64), (512, 64)])
def test_a_launch_ends_well_inside_the_watchdog(isa, element, wgps, peak, keys, channels, rows):
    """An integrated GPU, the RX 6800 XT, the Radeon 8060S and the RX 9060 XT, at a quarter of their peaks."""
    assert keys <= _launchers.exact_most_keys(FAMILIES[isa], element, channels)
    blocks = _launchers.exact_blocks_per_launch(FAMILIES[isa], wgps, element, channels, keys)
    assert blocks >= wgps
    assert blocks * 4 * rows * keys * channels / (peak / 4) < 0.5


def test_keys_too_many_for_one_block_go_to_the_reference(simulated):
    q = torch.zeros(1, 1, 1, 512, dtype=torch.float16)
    k = q.expand(1, 1, 2**23, 512)
    with recording(dry=True) as calls:
        ck.attention(q, k, k)
        ck.attention(q, k, k, is_causal=True)
    assert [call.choice.backend for call in calls] == ["eager", "hip"]
    assert "one launch would take too long" in calls[0].choice.reason


@pytest.mark.parametrize(("channels", "rows"), [(32, 130), (264, 70)])
def test_cutting_the_work_changes_no_bit(channels, rows, kernel_backend, monkeypatch):
    arguments = inputs((1, 2, rows, channels), 40) | {"is_causal": True, "return_lse": True}
    whole = kernel_backend.run(ck.attention, **arguments)
    monkeypatch.setattr(_exact, "most_blocks", 1)
    assert all(map(same_bits, kernel_backend.run(ck.attention, **arguments), whole))
    if kernel_backend.is_simulated:
        grids = [launch.grid[0] for launch in kernel_backend.machine.launches if "attend" in launch.kernel]
        assert grids == [4, 1, 1, 1, 1]


@pytest.mark.parametrize("width", [1, 400], ids=["broadcast", "expanded"])
def test_a_mask_of_rows_is_not_spelt_out_for_every_key(width, simulated):
    arguments = inputs((1, 1, 100, 8), 400) | {"attn_mask": (torch.rand(100, 1) < 0.5).expand(-1, width)}
    with mock.patch.object(Gpu, "launch", autospec=True, side_effect=Gpu.launch) as launch:
        verify(simulated.run(ck.attention, **arguments), **arguments)
    assert launch.call_args.kwargs["mask"][0].untyped_storage().nbytes() == 4 * 100


def test_every_launch_is_on_the_current_stream(simulated):
    simulated.machine.stream = 0x5EED
    simulated.run(ck.attention, **inputs((1, 1, 5, 16), 5))
    assert [launch.stream for launch in simulated.machine.launches] == [0x5EED] * 2


def normal(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda").normal_()


def in_fp32(q, k, v, **options):
    with ck.use_backend("eager"):
        return ck.attention(q.float(), k.float(), v.float(), **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("channels", [40, 128, 160, 384, 512])
@pytest.mark.parametrize("is_causal", [False, True])
def test_long_sequences_are_right_and_repeat(dtype, channels, is_causal, gpu):
    q, k, v = normal(3, 1, 2, 9001, channels, dtype=dtype)
    with gpu.running():
        out, again = (ck.attention(q, k, v, is_causal=is_causal) for _ in range(2))
    assert same_bits(out, again)
    assert nrmse(out, in_fp32(q, k, v, is_causal=is_causal)) < 0.75 * ROUNDING[dtype]


@pytest.mark.large
def test_a_vae_at_4096_pixels_takes_the_memory_of_three_inputs(gpu):
    q, k, v = normal(1, 1, 262144, 3, 512).unbind(3)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with gpu.running():
        out = ck.attention(q, k, v)
    assert torch.cuda.max_memory_allocated() - before <= 3 * q.nbytes
    assert nrmse(out[:, :, ::4099], in_fp32(q[:, :, ::4099], k, v)) < 0.75 * ROUNDING[q.dtype]


@pytest.mark.large
def test_offsets_past_32_bits(gpu):
    rows = torch.empty(35, 2**27, dtype=torch.bfloat16, device="cuda")
    q, k, v, mask = (part.normal_()[None, None] for part in rows[:, :164].split([40, 40, 48, 36], 1))
    views = q, k, v[..., :40], mask[..., :35]
    with gpu.running():
        out, packed = (
            ck.attention(q, k, v, attn_mask=mask) for q, k, v, mask in (views, map(torch.clone, views))
        )
    assert same_bits(out, packed)


def test_more_than_65535_heads(gpu):
    q, k, v = normal(3, 300, 300, 3, 16)
    with gpu.running():
        out = ck.attention(q, k, v)
    want = (q.float() @ k.float().mT / 4).softmax(-1) @ v.float()
    assert nrmse(out, want) < 0.75 * ROUNDING[q.dtype]


on_nvidia = pytest.mark.skipif(bool(torch.version.hip), reason="PyTorch is the default on NVIDIA only")


@on_nvidia
@pytest.mark.parametrize("keys", [77, 256])
def test_padding_has_no_effect_on_pytorchs_kernel_either(keys, gpu):
    tensors = inputs((3, 2, 200, 64), keys)
    live = torch.arange(keys) < torch.tensor([50, 0, keys]).view(3, 1, 1, 1)
    junk = {name: tensors[name].masked_fill(~live.mT, math.nan) for name in "kv"}
    with recording() as calls:
        out = ck.attention(**gpu.place(tensors | junk | {"attn_mask": live}))
    assert calls[0].choice.backend == "eager"
    verify(out.cpu(), **tensors, attn_mask=live)


@on_nvidia
def test_autocast_and_a_forced_backend_hold_on_a_repeated_call(gpu):
    tensors = gpu.place(inputs((1, 2, 200, 96), 200))
    default = ck.attention(**tensors)
    with torch.autocast("cuda", torch.bfloat16):
        assert same_bits(ck.attention(**tensors), default)
    with gpu.running():
        kernels = ck.attention(**tensors)
    with ck.use_backend("cuda"):
        assert same_bits(ck.attention(**tensors), kernels)
    assert not same_bits(kernels, default)


@on_nvidia
def test_pytorchs_kernel_compiles_as_one_graph(gpu):
    q, k, v = normal(1, 200, 3, 2, 96).permute(2, 0, 3, 1, 4)
    compiled = torch.compile(
        lambda *qkv: ck.attention(*qkv).transpose(1, 2).flatten(2), fullgraph=True, backend="aot_eager"
    )
    assert same_bits(compiled(q, k, v), ck.attention(q, k, v).transpose(1, 2).flatten(2))


@on_nvidia
@pytest.mark.parametrize("token_order", [False, True])
@pytest.mark.parametrize(("key_heads", "is_causal"), [(4, False), (2, True)])
def test_pytorchs_fused_kernel_is_the_default_on_nvidia(token_order, key_heads, is_causal, gpu):
    tensors = inputs((2, 4, 200, 96), 200, key_heads)
    if token_order:
        tensors = {name: x.transpose(1, 2).contiguous().transpose(1, 2) for name, x in tensors.items()}
    q, k, v = gpu.place(tensors).values()
    with recording() as calls:
        out = ck.attention(q, k, v, is_causal=is_causal)
    assert [(call.choice.backend, call.choice.fallback) for call in calls] == [("eager", False)]
    assert same_bits(
        out, scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=key_heads < 4)
    )
    # Unless it is recorded, such a call goes round the op.
    for again in (ck.attention(q, k, v, is_causal=is_causal) for _ in range(2)):
        assert same_bits(again, out)
        assert again.stride() == out.stride() == q.stride()
    verify(out.cpu(), **tensors, is_causal=is_causal)


@pytest.mark.parametrize(
    ("channels", "options"),
    [(512, {}), (64, {"return_lse": True}), (64, {"scale": -1.0}), (64, {"attn_mask": torch.zeros(9)})],
)
def test_the_kernel_is_the_default_where_pytorch_falls_short(channels, options, gpu):
    with recording() as calls:
        ck.attention(**gpu.place(inputs((1, 1, 9, channels), 9) | options))
    assert calls[0].choice.kernel
