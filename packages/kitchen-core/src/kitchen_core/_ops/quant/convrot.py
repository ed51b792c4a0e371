"""ConvRot: rowwise INT8 after a Hadamard rotation of each group of columns, and its inverse."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.dtypes import FLOATS
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._engine.replay import replayed
from kitchen_core._ops.common import codes, draws
from kitchen_core._ops.quant.int8 import QUANTIZE_ROWWISE


def _check_quantize(name: str, x: Tensor, group_size: int, _seed: int) -> None:
    codes.check_rows(name, "weight" if name.endswith("weight") else "x", x, FLOATS)
    codes.check_group_size(name, "group_size", group_size, x.shape[-1])


def _quantize_outputs(x: Tensor, _group_size: int, _seed: int) -> tuple[Tensor, Tensor]:
    return codes.row_outputs(x, x.shape[-1])


def _quantize(outputs: tuple[Tensor, Tensor], x: Tensor, group_size: int, seed: int) -> None:
    for first_row, (rows, q, scales) in codes.row_chunks(x, *outputs):
        codes.quantize_rows(q, scales, codes.rotate(rows.float(), group_size), seed, first_row)


def _quantize_samples(generator: torch.Generator) -> Iterator[Sample]:
    x = draws.normal(generator, 3, 512)
    yield Sample("groups of 256", (x.bfloat16(), 256, 0), 0.0)
    yield Sample("groups of 16, stochastic", (x, 16, 7), 0.0)


def _check_dequantize(name: str, q: Tensor, scale: Tensor, group_size: int, output_dtype_code: int) -> None:
    codes.check_rows(name, "q", q, (torch.int8,))
    checks.tensor(name, "scale", scale, FLOATS, device=q.device)
    rows = q.shape[:-1]
    if scale.numel() != 1 and scale.shape != (*rows, 1) and scale.shape != rows:
        allowed = f"of one element, or of shape {(*rows, 1)} or {tuple(rows)}"
        checks.refuse(name, "scale", f"of shape {tuple(scale.shape)}", allowed)
    codes.check_group_size(name, "group_size", group_size, q.shape[-1])
    codes.check_dtype_code(name, output_dtype_code)


def _dequantize_output(q: Tensor, _scale: Tensor, _group_size: int, output_dtype_code: int) -> Tensor:
    return torch.empty_like(q, dtype=FLOATS[output_dtype_code], memory_format=torch.contiguous_format)


def _dequantize(out: Tensor, q: Tensor, scale: Tensor, group_size: int, _output_dtype_code: int) -> None:
    scale = scale.reshape(-1, 1).expand(q.numel() // q.shape[-1], 1)
    for _, (rows, factors, part) in codes.row_chunks(q, scale, out):
        # The rotation of integers is exact.
        part.copy_(codes.rotate(rows.float(), group_size) * factors.float())


def _dequantize_samples(generator: torch.Generator) -> Iterator[Sample]:
    q = torch.randint(-127, 128, (3, 256), generator=generator, dtype=torch.int8)
    yield Sample("groups of 256", (q, draws.uniform(generator, 3, 1), 256, 2), 0.0)


QUANTIZE_CONVROT = Op(
    "quantize_int8_convrot_weight(Tensor weight, int group_size, int seed) -> (Tensor, Tensor)",
    "kitchen-quant",
    _check_quantize,
    _quantize_outputs,
    _quantize,
    _quantize_samples,
)
DEQUANTIZE_CONVROT = Op(
    "dequantize_int8_convrot_weight_dtype(Tensor q, Tensor scale, int group_size, int output_dtype_code) "
    "-> Tensor",
    "kitchen-quant",
    _check_dequantize,
    _dequantize_output,
    _dequantize,
    _dequantize_samples,
)


@public(QUANTIZE_CONVROT)
def quantize_int8_convrot_weight(
    weight: Tensor, group_size: int, stochastic_rounding: int | None = 0
) -> tuple[Tensor, Tensor]:
    """`quantize_int8_rowwise` of the weight, after each group of its columns is rotated in fp32."""
    seed = codes.seed_of("quantize_int8_convrot_weight", stochastic_rounding)
    # A seed seldom comes twice, so its call is not worth remembering.
    if seed:
        return QUANTIZE_CONVROT(weight, checks.plain(group_size), seed)
    return replayed(QUANTIZE_CONVROT, weight, group_size, 0)


@public(QUANTIZE_ROWWISE)
def quantize_and_rotate_rowwise(
    x: Tensor, h: Tensor | None, group_size: int, stochastic_rounding: int | None = 0
) -> tuple[Tensor, Tensor]:
    """`quantize_int8_rowwise` of x, after each group of its columns is multiplied by `h` in fp32.

    None stands for the regular Hadamard matrix, and is quicker: that is `quantize_int8_convrot_weight`.
    """
    name = "quantize_and_rotate_rowwise"
    group_size, seed = checks.plain(group_size), codes.seed_of(name, stochastic_rounding)
    QUANTIZE_CONVROT.check(name, x, group_size, seed)
    if h is None:
        return QUANTIZE_CONVROT.prechecked(x, group_size, seed)
    checks.tensor(name, "h", h, FLOATS, shape=(group_size, group_size))
    # Whether `h` is that matrix cannot be known without waiting for the GPU.
    groups = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True).unflatten(
        -1, (x.shape[-1] // group_size, group_size)
    )
    with torch.autocast(x.device.type, enabled=False):
        rotated = groups @ h.to(groups).contiguous()
    return QUANTIZE_ROWWISE.prechecked(rotated.flatten(-2), seed)


@public(DEQUANTIZE_CONVROT)
def dequantize_int8_convrot_weight(q: Tensor, scale: Tensor, group_size: int) -> Tensor:
    """Undo `quantize_int8_convrot_weight`, in fp32. `scale` has one element, or one for each row."""
    group_size = checks.plain(group_size)
    DEQUANTIZE_CONVROT.check("dequantize_int8_convrot_weight", q, scale, group_size, 0)
    return DEQUANTIZE_CONVROT.prechecked(q, scale, group_size, 0)


@public(DEQUANTIZE_CONVROT)
def dequantize_int8_convrot_weight_dtype(
    q: Tensor, scale: Tensor, group_size: int, output_dtype_code: int
) -> Tensor:
    """`dequantize_int8_convrot_weight`, rounded once to fp32 (code 0), fp16 (1) or bf16 (2)."""
    return replayed(DEQUANTIZE_CONVROT, q, scale, group_size, output_dtype_code)
