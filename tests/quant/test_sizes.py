"""Every op on no elements, on many rows, and at offsets past 2^31 and 2^32."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import kitchen_core as ck
from backends import to_cpu
from kitchen_core._ops.common import chunks
from measures import same_bits

E4M3 = torch.float8_e4m3fn


def half(x):
    return torch.full((), 0.5, device=x.device)


def vector(x):
    return torch.arange(x.shape[-1], device=x.device) / 64


def as_bytes(x, dtype):
    """Without the NaN codes, whose payloads a conversion need not keep."""
    return (x.view(torch.int16) & 0x77).to(torch.int8).view(dtype)


# Each is a function of one bf16 matrix, and gives equal rows equal results.
ROW_OPS = {
    "rowwise": ck.quantize_int8_rowwise,
    "convrot": lambda x: ck.quantize_int8_convrot_weight(x, 16),
    "swiglu": lambda x: ck.quantize_int8_activation(x, "swiglu", group_size=16),
    "rms_norm": lambda x: ck.quantize_int8_activation(x, "rms_norm", vector(x), 1e-6, vector(x), 16),
    "adaln": lambda x: ck.adaln(x, x, vector(x)),
    "rms_adaln": lambda x: ck.rms_adaln(x, vector(x), x),
    "rms_gated_residual": lambda x: ck.rms_gated_residual(x, vector(x), x, x),
}
OPS = {
    **ROW_OPS,
    "fp8": lambda x: ck.quantize_per_tensor_fp8(x, half(x)),
    "from-fp8": lambda x: ck.dequantize_per_tensor_fp8(as_bytes(x, E4M3), half(x)),
    "stochastic-fp8": lambda x: ck.stochastic_rounding_fp8(x, as_bytes(x, torch.uint8)),
    "tensorwise": ck.quantize_int8_tensorwise,
    "from-int8": lambda x: ck.dequantize_int8_simple_dtype(as_bytes(x, torch.int8), x[:, :1], 2),
    "from-convrot": lambda x: ck.dequantize_int8_convrot_weight_dtype(
        as_bytes(x, torch.int8), half(x), 16, 2
    ),
}
ops = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


def rows(result, index):
    return [leaf[index] if leaf.ndim else leaf for leaf in tree_leaves(result)]


@ops
@pytest.mark.parametrize("shape", [(0, 32), (3, 0)])
def test_empty_input_launches_nothing(backend, op, shape):
    values, *scales = tree_leaves(backend.run(op, torch.zeros(shape, dtype=torch.bfloat16)))
    assert (values.shape[0], values.numel()) == (shape[0], 0)
    assert all((scale == 1e-30).all() for scale in scales)
    assert not (backend.is_simulated and backend.machine.launches)


@ops
def test_a_repeated_call_reads_its_own_arguments(kernel_backend, op):
    """Outside `running`, a call that looks like an earlier one replays its launches."""
    first, second = torch.randn(2, 3, 32).bfloat16()
    expected = tree_leaves(kernel_backend.run(op, second))
    op(kernel_backend.place(first))
    assert all(map(same_bits, tree_leaves(to_cpu(op(kernel_backend.place(second)))), expected))


@ops
def test_references_give_the_same_bits_in_chunks(op, monkeypatch):
    x = torch.randn(5, 32).bfloat16()
    expected = tree_leaves(op(x))
    monkeypatch.setattr(chunks, "_CHUNK_ELEMENTS", 50)
    assert all(map(same_bits, tree_leaves(op(x)), expected))


@pytest.mark.parametrize("quantize", [ck.quantize_int8_rowwise, ck.quantize_int8_tensorwise])
def test_chunks_do_not_restart_the_noise(quantize, monkeypatch):
    x = torch.randn(2, 3, 32)
    expected, _ = quantize(x, stochastic_rounding=3)
    monkeypatch.setattr(chunks, "_CHUNK_ELEMENTS", 50)
    assert torch.equal(quantize(x, stochastic_rounding=3)[0], expected)


@pytest.mark.parametrize("op", ROW_OPS.values(), ids=ROW_OPS)
def test_a_huge_stride_gives_the_packed_result(backend, op, tmp_path):
    """The rows start past 2^31 and 2^32 elements. On the CPU they lie in a sparse file."""
    packed = torch.randn(3, 32).bfloat16()
    stride = 2**31 + 64
    size = 2 * stride + 32
    if backend.name == "gpu":
        storage = torch.empty(size, dtype=torch.bfloat16, device="cuda")
    else:
        storage = torch.from_file(str(tmp_path / "rows"), shared=True, size=size, dtype=torch.bfloat16)
    spread = storage.as_strided((3, 32), (stride, 1)).copy_(packed)
    assert all(map(same_bits, tree_leaves(backend.run(op, spread)), tree_leaves(backend.run(op, packed))))


@pytest.mark.parametrize("op", ["rowwise", "convrot", "fp8", "tensorwise"])
def test_more_rows_than_16_bits_count(backend, op):
    x = torch.randn(1, 16).bfloat16().expand(65537, -1)
    result, expected = backend.run(OPS[op], x), rows(backend.run(OPS[op], x[:1]), 0)
    for index in (0, 18199, 65535, 65536):
        assert all(map(same_bits, rows(result, index), expected))


@pytest.mark.large
@ops
def test_offsets_past_2_to_the_32(gpu, op):
    """Outputs too pass 2^32 elements. Every row must equal its twin in a small call."""
    period, width = 61, 8192
    small = torch.randn(period, width, device="cuda").bfloat16()
    count = 2**32 // (period * width) * (2 if op is OPS["swiglu"] else 1) + 2
    with gpu.running():
        expected, result = op(small), op(small.repeat(count, 1))
    for whole, part in zip(tree_leaves(result), tree_leaves(expected), strict=True):
        twin = part.reshape(-1).view(torch.uint8)
        assert (whole.reshape(-1).view(torch.uint8).view(-1, len(twin)) == twin).all()


@pytest.mark.large
def test_the_scalar_path_past_2_to_the_32(gpu):
    codes = torch.arange(113, device="cuda").to(torch.uint8)
    x = codes.repeat(2**32 // 113 + 3)[113:].view(E4M3)
    with gpu.running():
        result = ck.dequantize_per_tensor_fp8(x, half(x))
    assert (result.view(-1, 113) == codes.view(E4M3).bfloat16() / 2).all()


@pytest.mark.parametrize("quantize", [ck.quantize_int8_rowwise, ck.quantize_int8_tensorwise])
def test_noise_is_the_references_on_a_real_weight(gpu, quantize):
    x = torch.randn(3072, 3072, device="cuda").bfloat16()
    with gpu.running():
        result = quantize(x, stochastic_rounding=12345)
    with ck.use_backend("eager"):
        assert all(map(same_bits, result, quantize(x, stochastic_rounding=12345)))
