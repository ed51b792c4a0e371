"""RoPE: working in place, edge values, refusals and the peer's results."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kitchen_core as ck
from backends import to_cpu
from cases.attn_rope import NAMES, assert_rounded_once, formula, operand_names
from kitchen_core._ops.common.overlap import check_writable
from measures import nrmse, same_bits, stepped


def inputs(heads=2, tokens=3, channels=32, dtype=torch.bfloat16):
    x = torch.randn(1, tokens, heads, channels).to(dtype)
    return x, torch.randn(1, tokens, 1, channels // 2, 2, 2), torch.randn(channels).to(dtype)


@pytest.mark.parametrize("channels", [32, 10])
@pytest.mark.parametrize("axis", [2, 3], ids=["by-tensor", "by-head"])
def test_works_in_place_on_slices_of_a_packed_projection(axis, channels, backend):
    _, freqs, scale = inputs(tokens=5, channels=channels)
    original = torch.randn(1, 5, 3, 3, channels).bfloat16()
    packed, placed_freqs, placed_scale = backend.place((original.clone(), freqs, scale))
    q, k, v = packed.unbind(axis)
    with backend.running():
        returned = ck.rms_rope_split_half_(q, k, placed_freqs, placed_scale)
    assert returned[0] is q
    assert returned[1] is k
    for i, actual in enumerate((q, k)):
        expected = formula(original.select(axis, i), freqs, scale, split_half=True)
        assert_rounded_once(actual.cpu(), expected, torch.bfloat16)
    assert same_bits(v.cpu(), original.select(axis, 2))


def test_compiles_in_place_on_a_packed_projection():
    def block(packed, freqs, scale):
        packed = packed * 2
        ck.rms_rope_(packed[:, :, 0], packed[:, :, 1], freqs, scale)
        return packed

    args = torch.randn(1, 3, 3, 2, 32), *inputs()[1:]
    assert same_bits(torch.compile(block, fullgraph=True, backend="aot_eager")(*args), block(*args))


@pytest.mark.parametrize("view", [torch.clone, stepped], ids=["plain", "stepped"])
def test_a_repeated_call_reads_its_own_arguments(view, kernel_backend):
    """Outside `running()`, where a call may replay the launches of an earlier one."""
    for _ in range(3):
        x, freqs, scale = inputs()
        k = torch.randn_like(x)
        results = ck.rms_rope(*kernel_backend.place((view(x), k, freqs, scale)))
        assert all(map(same_bits, to_cpu(results), kernel_backend.run(ck.rms_rope, x, k, freqs, scale)))


def test_a_result_keeps_the_order_of_the_axes(backend):
    _, freqs, scale = inputs()
    q, k, _ = torch.randn(2, 3, 3, 5, 32).bfloat16().permute(2, 0, 3, 1, 4)
    freqs = freqs.transpose(1, 2)
    for x, result in zip((q, k), backend.run(ck.rms_rope, q, k, freqs, scale), strict=True):
        assert result.transpose(1, 2).is_contiguous()
        assert_rounded_once(result, formula(x, freqs, scale), x.dtype)


def test_expanded_inputs_give_the_same_bits(backend):
    x, freqs, scale = inputs(heads=1)
    q, k, freqs = x.expand(2, 3, 4, 32), x.expand(2, 3, 4, 32), freqs.expand(2, 3, 4, 16, 2, 2)
    actual = backend.run(ck.rms_rope, q, k, freqs, scale)
    expected = backend.run(ck.rms_rope, q.contiguous(), k.contiguous(), freqs.contiguous(), scale)
    assert all(map(same_bits, actual, expected))


@pytest.mark.parametrize("channels", [32, 10])
def test_rows_with_a_huge_stride(channels, backend):
    x, freqs, scale = inputs(channels=channels)
    stride = 2**31 + 64
    # Pages that are never touched take no memory.
    far = torch.empty(2 * stride + 64, dtype=x.dtype, device=backend.device).as_strided(
        x.shape, (0, stride, 32, 1)
    )
    far.copy_(x)
    with backend.running():
        ck.rms_rope1_(far, *backend.place((freqs, scale)))
    assert same_bits(far.cpu(), backend.run(ck.rms_rope1, x, freqs, scale))


@pytest.mark.parametrize("channels", [32, 10])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_value_spoils_its_row_or_pair_alone(poison, channels, backend):
    x, freqs, scale = inputs(channels=channels)
    bad = x.clone()
    bad[0, 1, 1, 3] = poison
    for function, extra, spoilt in [(ck.rms_rope1, [scale], slice(None)), (ck.apply_rope1, [], slice(2, 4))]:
        clean, actual = (backend.run(function, value, freqs, *extra) for value in (x, bad))
        assert not actual[0, 1, 1, spoilt].isfinite().any()
        actual[0, 1, 1, spoilt] = clean[0, 1, 1, spoilt]
        assert same_bits(actual, clean)


def test_intermediates_are_fp32(backend):
    """The squares and the products both overflow fp16; the results do not. A zero row stays zero."""
    x = torch.full((1, 2, 1, 32), 60000.0, dtype=torch.float16)
    x[0, 1] = 0
    freqs = torch.tensor([[3.0, -2.0], [-2.0, 2.5]], dtype=torch.float16).expand(1, 1, 1, 16, 2, 2)
    assert_rounded_once(backend.run(ck.apply_rope1, x, freqs), formula(x, freqs), torch.float16)
    scale = torch.ones(32)
    assert_rounded_once(backend.run(ck.rms_rope1, x, freqs, scale), formula(x, freqs, scale), torch.float16)


def test_empty_inputs(backend):
    x, freqs, scale = inputs()
    q, k = backend.run(ck.rms_rope, x[:, :0], x[:, :0], freqs[:, :0], scale)
    assert q.shape == k.shape == (1, 0, 2, 32)
    q, k = backend.run(ck.rms_rope, x[:, :, :0], x, freqs, scale)
    assert q.shape == (1, 3, 0, 32)
    assert_rounded_once(k, formula(x, freqs, scale), x.dtype)


X, FREQS, SCALE = inputs()
PACKED = torch.zeros(1, 3, 4, 32)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("apply_rope1", (X.int(), FREQS), "x is of dtype torch.int32"),
        ("apply_rope1", (X, FREQS.cfloat()), "freqs_cis is of dtype torch.complex64"),
        ("apply_rope1", (X, FREQS.to("meta")), "freqs_cis is on meta"),
        ("apply_rope1", (X[..., :31], FREQS), "x is of shape .* even size"),
        ("apply_rope1", (X, FREQS[..., :8, :, :]), r"freqs_cis is .* must be of shape \(..., 16, 2, 2\)"),
        ("apply_rope1", (X, FREQS[:, :2]), "freqs_cis is .* broadcast"),
        ("apply_rope1", (X[:, :1], FREQS), "freqs_cis is .* broadcast"),
        ("apply_rope_split_half1", (X, FREQS.expand(1, 3, 5, 16, 2, 2)), "freqs_cis is .* broadcast"),
        ("apply_rope", (X, None, FREQS), "xk is of type NoneType"),
        ("rms_rope1", (X, FREQS, 1.0), "scale is of type float"),
        ("rms_rope1", (X[0], FREQS[0], SCALE), "x is .* 4-dimensional"),
        ("rms_rope", (X, X, FREQS, SCALE, SCALE[:1]), r"k_scale is of shape \(1,\)"),
        ("rms_rope", (X, X, FREQS, SCALE, None, -1.0), "epsilon is -1.0"),
        ("rms_rope_split_half", (X, X, FREQS, SCALE, None, 1e-6, 34), "rot_dim is 34; .* from 0 to 32"),
        ("rms_rope_split_half", (X, X, FREQS, SCALE, None, 1e-6, 7), "rot_dim is 7"),
        ("apply_rope_", (X, X, FREQS), "xq is a view that overlaps xk"),
        (
            "apply_rope_",
            (X.as_subclass(type("Own", (torch.Tensor,), {})), X, FREQS),
            "xq is a view that overlaps",
        ),
        ("apply_rope_", (PACKED[:, :, :2], PACKED[:, :, 1:3], FREQS), "xq is a view that overlaps xk"),
        ("apply_rope1_", (X.expand(2, 3, 2, 32), FREQS), "x is a view that overlaps itself"),
        ("apply_rope1_", (FREQS.view(1, 3, 2, 32), FREQS), "x is a view that overlaps freqs_cis"),
        ("rms_rope_", (X, PACKED, FREQS, SCALE, PACKED[0, 2, 3]), "k is a view that overlaps k_scale"),
    ],
)
def test_refusals(name, args, message):
    with pytest.raises(ValueError, match=f"^{name}: {message}"):
        getattr(ck, name)(*args)


def test_in_place_forms_refuse_tensors_that_require_grad():
    with pytest.raises(RuntimeError, match="rms_rope1_: scale requires grad"):
        ck.rms_rope1_(X.clone(), FREQS, SCALE.clone().requires_grad_())


views = st.tuples(
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 12)), min_size=1, max_size=3), st.integers(0, 20)
)


@settings(max_examples=300)
@given(views, views)
def test_overlap_is_decided_exactly(first, second):
    def view(axes, start, dtype):
        places = itertools.product(*(range(0, n * step, step) if step else [0] * n for n, step in axes))
        used = [
            (start + sum(place)) * dtype.itemsize + byte for place in places for byte in range(dtype.itemsize)
        ]
        return buffer.view(dtype).as_strided(*zip(*axes, strict=True), start), used

    buffer = torch.zeros(200)
    (a, a_bytes), (b, b_bytes) = view(*first, torch.float16), view(*second, torch.float32)
    if len(set(a_bytes)) < len(a_bytes) or set(a_bytes) & set(b_bytes):
        with pytest.raises(ValueError, match="overlaps"):
            check_writable("op", "a", a, b=b)
    else:
        check_writable("op", "a", a, b=b)


@pytest.mark.parametrize("name", NAMES)
def test_agrees_with_the_peer(name):
    peer = pytest.importorskip("comfy_kitchen")
    x, freqs, scale = inputs(dtype=torch.float32)
    results = []
    for library in (ck, peer):
        operands = [x * (i + 1) + i for i, _ in enumerate(operand_names(name))]
        result = getattr(library, name)(*operands, freqs, *[scale] * name.startswith("rms"))
        results.append(result if "1" in name else torch.stack(result))
    assert nrmse(*results) < 1e-6


@pytest.mark.large
def test_video_length_slices_past_2_to_the_32_elements(gpu):
    tokens = 200064
    packed = torch.randn(1, tokens, 3, 56, 128, dtype=torch.bfloat16, device="cuda")
    freqs, scale = torch.randn(1, tokens, 1, 48, 2, 2, device="cuda"), torch.randn(128, device="cuda")
    rows = [0, 99864, 99865, 199728, 199729, tokens - 1]
    before = packed[:, rows].cpu()
    with gpu.running():
        copies = ck.rms_rope_split_half(packed[:, :, 0], packed[:, :, 1], freqs, scale, rot_dim=96)
        ck.rms_rope_split_half_(packed[:, :, 0], packed[:, :, 1], freqs, scale, rot_dim=96)
    for i in range(2):
        assert torch.equal(copies[i], packed[:, :, i])
        expected = formula(before[:, :, i], freqs[:, rows].cpu(), scale.cpu(), split_half=True)
        assert_rounded_once(packed[:, rows, i].cpu(), expected, torch.bfloat16)
    assert same_bits(packed[:, rows, 2].cpu(), before[:, :, 2])


def test_more_than_65535_batches_and_heads(gpu):
    x, freqs, scale = inputs(heads=1, tokens=1)
    expected = gpu.run(ck.rms_rope1, x, freqs, scale)
    for shape in [(70000, 1, 2, 32), (2, 1, 300000, 32)]:
        assert same_bits(
            gpu.run(ck.rms_rope1, x.expand(shape).contiguous(), freqs, scale), expected.expand(shape)
        )
