"""What INT8 attention and Sol-Attn make of a mask. Biases are in log2 units."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from kitchen_core._ops.common.chunks import chunks

LOG2_E = math.log2(math.e)
LOWEST = torch.finfo(torch.float32).min
# In natural units. A key whose bias is this far below its row's highest counts as masked.
MASKING_GAP = 500.0


def log2_bias(mask: Tensor) -> Tensor:
    """A bool or additive mask in log2 units. Only False and -inf become -inf."""
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=torch.float32).masked_fill(~mask, -math.inf)
    return (mask.float() * LOG2_E).clamp_min(LOWEST).masked_fill(mask == -math.inf, -math.inf)


def mask_far_keys(bias: Tensor) -> None:
    """Set to -inf, in rows of biases, what is more than the gap below the row's highest."""
    top = bias.masked_fill(bias.isnan(), -math.inf).amax(-1, keepdim=True)
    bias.masked_fill_(bias < top - MASKING_GAP * LOG2_E, -math.inf)


def by_row(mask: Tensor | None) -> Tensor | None:
    """A 4-D mask if it depends on the head or the row. Any other is a bias for each key."""
    return None if mask is None or (mask.shape[1] == 1 and mask.shape[2] == 1) else mask


def count_passes(mask: Tensor | None) -> int:
    """Keys that no row sees must not reach the scales. But a row whose biases are all very low sees the very
    keys that they hide from the others, so such rows get a second pass, with operands of its own."""
    mask = by_row(mask)
    return 1 if mask is None or mask.dtype == torch.bool else 2


def key_masks(mask: Tensor | None, keys: int) -> Iterator[tuple[Tensor | None, Tensor | None]]:
    """For each pass: a (B or 1, keys) mask to quantize under, and what `rows_of_passes` gives."""
    if mask is None:
        yield None, None
    elif by_row(mask) is None:
        yield mask[:, 0, 0].expand(-1, keys), None
    elif mask.dtype == torch.bool:
        yield mask.any((1, 2)).expand(-1, keys), None
    else:
        top = _row_tops(mask)
        low = _is_low(top)
        yield _seen(mask, top, ~low & (top != -math.inf)).expand(-1, keys), None
        yield _seen(mask, top, low).expand(-1, keys), low


def rows_of_passes(mask: Tensor | None) -> list[Tensor | None]:
    """The rows that each pass stores, as bools of the mask's shape with one key. None is all."""
    return [None] if mask is None or count_passes(mask) == 1 else [None, _is_low(_row_tops(mask))]


def _row_tops(mask: Tensor) -> Tensor:
    """A row with a NaN or +inf is spoilt whichever keys it sees."""
    return mask.amax(3, keepdim=True).float().nan_to_num(0, 0, -math.inf)


def _is_low(top: Tensor) -> Tensor:
    return (top < -MASKING_GAP) & (top != -math.inf)


def _seen(mask: Tensor, top: Tensor, rows: Tensor) -> Tensor:
    floor = torch.where(rows, top - MASKING_GAP, math.inf)
    seen = None
    for part in chunks(mask.shape[2], mask[:, :, 0].numel() // 4):
        more = (mask[:, :, part] >= floor[:, :, part]).any((1, 2))
        seen = more if seen is None else seen | more
    assert seen is not None
    return seen


def private_copy(mask: Tensor) -> Tensor:
    """An axis that is only expanded stays so."""
    return mask[tuple(slice(None if step else 1) for step in mask.stride())].clone().expand(mask.shape)
