"""The quantizer of W3A8 to W6A8 in PyTorch. Its kernel repeats it operation for operation."""

from typing import NamedTuple

import torch
from torch import Tensor

from kitchen_core._ops.common import codes
from kitchen_core._ops.quant import bit_fields
from kitchen_core._ops.quant.decoding import decoded
from kitchen_core._ops.quant.packing import E4M3

_FLOOR = 1e-8
# Lloyd's levels for Gaussian values, in groups of 16 that are scaled to their largest.
_STANDARD = {
    3: (-0.923975, -0.594572, -0.336347, -0.109145, 0.109145, 0.336347, 0.594572, 0.923975),
    4: (-0.980602, -0.794529, -0.638165, -0.500986, -0.377321, -0.263187, -0.155210, -0.050720,
        0.052541, 0.156985, 0.265284, 0.379533, 0.502636, 0.638953, 0.794876, 0.980671),
}  # fmt: skip
_SAMPLE = 1 << 20


class Levels(NamedTuple):
    """The op's arguments."""

    weight: Tensor
    bits: int
    group: int
    rotation: int
    scale_dtype: torch.dtype
    has_codebook: bool
    given_codebook: Tensor | None
    symmetric: bool
    searches: bool
    seed: int


def write_codebook(out: Tensor, call: Levels) -> None:
    """The given one in order, or the standard one, or for heavy tails a fit. Choosing waits for the GPU."""
    if call.given_codebook is not None:
        out.copy_(call.given_codebook.sort().values)
        return
    out.copy_(torch.tensor(_STANDARD[call.bits], dtype=torch.float32, device="cpu"))
    if not call.weight.numel():
        return
    sample = call.weight[:: max(1, call.weight.numel() // _SAMPLE)].float()
    groups = codes.rotate(sample, call.rotation).reshape(-1, call.group)
    values = (groups / groups.abs().amax(1, keepdim=True).clamp_min(_FLOOR)).flatten().double()
    centred = values - values.mean()
    if not centred.pow(4).mean() / centred.square().mean().square() > 2.9:
        return
    values = values.sort().values
    sums = torch.cat((values.new_zeros(1), values.cpu().cumsum(0).to(values.device)))
    levels = values[
        torch.linspace(0, len(values) - 1, len(out), dtype=torch.float64, device=out.device).long()
    ]
    for _ in range(25):
        bars = torch.searchsorted(values, (levels[:-1] + levels[1:]) / 2, right=True)
        ends = torch.cat((bars.new_zeros(1), bars, bars.new_full((1,), len(values))))
        levels = torch.where(ends.diff() > 0, sums[ends].diff() / ends.diff(), levels)
    out.copy_(levels)


def _total(terms: Tensor) -> Tensor:
    """Over each group, neighbours first."""
    while terms.shape[-1] % 2 == 0:
        terms = terms[..., 0::2] + terms[..., 1::2]
    return terms.sum(-1, keepdim=True)


def _over(x: Tensor, number: float) -> Tensor:
    # On a GPU, torch would turn a division by a number into a product with its reciprocal.
    return x / torch.full_like(x, number)


def _nearest(y: Tensor, codebook: Tensor | None, top: int) -> Tensor:
    if codebook is None:
        return y.round().clamp_(-top, top)
    return codebook[torch.bucketize(y, (codebook[:-1] + codebook[1:]) * 0.5, out_int32=True)]


def _choose(
    y: Tensor, steps: Tensor, codebook: Tensor | None, top: int, noise: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The codes, and what they decode to."""
    bars = 0.5 if noise is None else noise
    if codebook is not None:
        table = decoded(codebook, steps)
        chosen = torch.zeros_like(y, dtype=torch.uint8)
        for lower, upper in zip(table.split(1, -1), table[..., 1:].split(1, -1), strict=False):
            chosen += y > lower + (upper - lower) * bars
        return chosen, table.gather(-1, chosen.long())
    # Below 1, several levels decode alike, and every whole number is among them.
    wanted = y if noise is None else torch.where(steps < 1, (y + noise).floor_(), y)
    level = (wanted * steps.reciprocal().masked_fill_(steps <= 0, 0)).floor_()
    level += (wanted > decoded(level + 1, steps)).float() - (wanted < decoded(level, steps)).float()
    lower, upper = decoded(level.clamp_(-top, top - 1), steps), decoded(level + 1, steps)
    rises = wanted > lower + (upper - lower) * bars
    return (level + top + 1 + rises).byte(), torch.where(rises, upper, lower)


def _searched(y: Tensor, stored: Tensor, top: int) -> Tensor:
    """Of each step and its two neighbours, the first with the least error."""
    if stored.dtype == E4M3:
        others = [(stored.view(torch.uint8).short() + by).clamp(1, 126).byte().view(E4M3) for by in (-1, 1)]
    else:
        others = [stored * factor for factor in (0.97, 1.03)]
    best, least = stored.float(), None
    for steps in (best, *(other.float() for other in others)):
        error = _total((y - _choose(y, steps, None, top, None)[1]).square_())
        best = best if least is None else torch.where(error < least, steps, best)
        least = error if least is None else torch.minimum(error, least)
    return best.to(stored.dtype)


def reference(outputs: tuple[Tensor, ...], call: Levels) -> None:
    all_codes, all_steps, all_scales, correction, codebook_out = outputs
    codebook = codebook_out if call.has_codebook else None
    if codebook is not None:
        write_codebook(codebook, call)
    top, is_plain = (1 << call.bits - 1) - 1, call.bits == 4 and codebook is None
    all_scales.fill_(_FLOOR)
    for first, (rows,) in codes.row_chunks(call.weight) if call.weight.numel() else ():
        own = slice(first, first + len(rows))
        v = codes.rotate(rows.float(), call.rotation).contiguous()
        finite = v.isfinite().all(1)[:, None, None]
        noise = codes.dither(v, call.seed, first)
        v, noise = (
            v.view(len(v), -1, call.group).where(finite, 0),
            None if noise is None else noise.view(len(v), -1, call.group),
        )

        if call.symmetric:
            span = v.abs().amax(-1, keepdim=True)
            span = (_over(span, top) if codebook is None else span).clamp_min(_FLOOR)
        else:
            low, high = v.aminmax(dim=-1, keepdim=True)
            span = _over(high - low, 15).clamp_min(_FLOOR)
            correction[:, own] = (low + 8 * span)[..., 0].T
            v = v - low - 8 * span
        for _ in range(0 if is_plain else 2):
            t = _nearest(v * span.reciprocal(), codebook, top)
            span = (_total(v * t) / _total(t * t).clamp_min(_FLOOR)).clamp_min(_FLOOR)
        t = _nearest(v * span.reciprocal(), codebook, top + (not call.symmetric))
        scale = _over((span * t).abs().amax((1, 2), keepdim=True), 127).clamp_min(_FLOOR)
        steps = span / scale
        steps = steps.clamp_max(448).to(E4M3) if call.scale_dtype == E4M3 else steps

        if is_plain:
            y = v * span.reciprocal()
            chosen = (
                (y.round_() if noise is None else (y + noise).floor_()).clamp_(-8 + call.symmetric, 7) + 8
            ).byte()
        else:
            y = v * scale.reciprocal()
            steps = _searched(y, steps, top) if call.searches else steps
            chosen = _choose(y, steps.float(), codebook, top, noise)[0]
        all_codes[own] = bit_fields.pack_planes(chosen.flatten(1), call.bits).view(torch.int8)
        all_steps[own], all_scales[own] = steps[..., 0], scale.where(finite, torch.nan).flatten()
