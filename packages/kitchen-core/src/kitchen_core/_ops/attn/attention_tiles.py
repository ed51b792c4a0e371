"""The quantized tiles of Q, K and V, in PyTorch. kitchen-attn's int8/args.h describes the format.

It is the same on every backend, so one may quantize what another attends to. Rows come in multiples of 64.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from kitchen_core._ops.attn.key_order import BLOCK

_SIGNS = 0x6D1C_B247_E85A_3C96
_FINE_CODES = 254


def _rotation(dim: int, device: torch.device) -> tuple[Tensor, int]:
    """M, of +-1 and 0, that rotates rows as x M; and its gain g, with M M^T = g I."""
    index = torch.arange(dim, device=device)
    own, thread = index // 32 * 8 + index % 8, index // 8 % 4
    both = own[:, None] & own
    gain = 32 if dim == 96 else dim
    flips = (_SIGNS >> own[:, None]) + (thread[:, None] == thread)
    for bit in range((gain // 4).bit_length() - 1):
        flips += both >> bit & 1
    return (1 - 2 * (flips & 1)).float() * (index[:, None] // gain == index // gain), gain


def _to_slots(rows: Tensor) -> Tensor:
    """Of every 16 rows, row 4 a + 2 b + c goes to 8 b + 2 a + c."""
    return rows.unflatten(-2, (-1, 4, 2, 2)).transpose(-4, -3).flatten(-5, -2)


def _from_slots(rows: Tensor) -> Tensor:
    return rows.unflatten(-2, (-1, 2, 4, 2)).transpose(-4, -3).flatten(-5, -2)


def _to_patches(rows: Tensor) -> Tensor:
    return rows.unflatten(-1, (-1, 16)).unflatten(-3, (-1, 8)).transpose(-3, -2).reshape(rows.shape)


def _from_patches(patches: Tensor) -> Tensor:
    *leading, _, width = patches.shape
    return patches.reshape(*leading, -1, width // 16, 8, 16).transpose(-3, -2).reshape(patches.shape)


def _codes(scaled: Tensor) -> Tensor:
    return scaled.nan_to_num(0).round().clamp(-127, 127).to(torch.int8)


def pack_queries(q: Tensor, score_scale: float) -> tuple[Tensor, Tensor]:
    matrix, gain = _rotation(q.shape[-1], q.device)
    rotated = q @ matrix
    largest = rotated.abs().amax(-1, keepdim=True).clamp_min(1e-30)
    codes = _codes(rotated * (math.copysign(127, score_scale) / largest))
    return _to_patches(codes), largest[..., 0] * (abs(score_scale) / (127 * gain))


def pack_keys(centred: Tensor, special: Tensor) -> tuple[Tensor, Tensor]:
    """`special` says which keys have a bias or are set apart. The scales are (..., tiles, 4)."""
    rotated = (centred @ _rotation(centred.shape[-1], centred.device)[0]).unflatten(-2, (-1, 4, 4, 4))
    largest = rotated.abs().amax((-4, -2, -1), keepdim=True).clamp_min(1e-30)
    codes = _codes(rotated * (127 / largest)).flatten(-5, -2)
    sign = torch.where(special.unflatten(-1, (-1, BLOCK)).any(-1, keepdim=True), -1, 1)
    return _to_patches(_to_slots(codes)), largest.flatten(-4) / 127 * sign


def pack_apart_keys(centred: Tensor) -> tuple[Tensor, Tensor]:
    """32 keys as one tile of coarse and then fine codes, and a scale for each."""
    rotated = centred @ _rotation(centred.shape[-1], centred.device)[0]
    largest = rotated.abs().amax(-1, keepdim=True)
    scaled = rotated * (127 / largest.clamp_min(1e-30))
    codes = torch.cat([_codes(scaled), _codes((scaled - scaled.round()) * _FINE_CODES)], -2)
    return _to_patches(codes), largest[..., 0] / 127


def pack_values(v: Tensor, counted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The codes of the `counted` keys; the middles and the steps, (..., 2, D); and the codes' sums."""
    counted = counted[..., None]
    high, low = (x.masked_fill(~counted, -math.inf).amax(-2, keepdim=True) / 2 for x in (v, -v))
    middle, step = high - low, (high + low) / 126.5
    middle = torch.where(step > 2**-22 * middle.abs(), (middle / step).round() * step, middle)
    scale = torch.cat([middle, step], -2).masked_fill(~counted.any(-2, keepdim=True), 0)
    codes = _codes((v - scale[..., :1, :]) / scale[..., 1:, :].clamp_min(1e-37)).view(torch.uint8) ^ 128
    codes.masked_fill_(~counted, 0)
    sums = pad(torch.cat([codes.sum(-2), counted.sum(-2)], -1), (0, 3))
    return _to_patches(_to_slots(codes.unflatten(-2, (-1, BLOCK)).mT)).reshape(v.shape), scale, sums


def unpack_queries(codes: Tensor, scales: Tensor) -> Tensor:
    """Q times the score scale that it was packed with."""
    return (_from_patches(codes) * scales[..., None]) @ _rotation(codes.shape[-1], codes.device)[0].T


def unpack_keys(codes: Tensor, scales: Tensor) -> Tensor:
    """The centred keys."""
    matrix, gain = _rotation(codes.shape[-1], codes.device)
    groups = _from_slots(_from_patches(codes)).unflatten(-2, (-1, 4, 4, 4))
    return (groups * (scales.abs() / gain)[..., None, :, None, None]).flatten(-5, -2) @ matrix.T


def unpack_apart_keys(codes: Tensor, scales: Tensor) -> Tensor:
    matrix, gain = _rotation(codes.shape[-1], codes.device)
    coarse, fine = _from_patches(codes).float().chunk(2, -2)
    return ((coarse + fine / _FINE_CODES) * (scales / gain)[..., None]) @ matrix.T


def unpack_values(codes: Tensor, scale: Tensor) -> Tensor:
    tiles = codes.reshape(*codes.shape[:-2], -1, codes.shape[-1], BLOCK)
    signed = (_from_slots(_from_patches(tiles)).mT.flatten(-3, -2) ^ 128).view(torch.int8)
    return signed * scale[..., 1:, :] + scale[..., :1, :]
