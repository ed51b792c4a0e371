"""The norms that several families share."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

import kitchen_core as ck
from kitchen_models._diffusers.override import Change, pass_through, runs

NOTE, SILU_NOTE = "GroupNorm", "fused norm and SiLU"
# `functional.normalize` bounds a pixel's length from below by this.
_LEAST_LENGTH = 1e-12


def plan_group_norms(model: nn.Module) -> Iterator[Change]:
    """For a model known to work on channels-last tensors."""
    return (Change(norm, group_norm, note=NOTE) for norm in model.modules() if type(norm) is nn.GroupNorm)


def plan_last_group_norm(norm: nn.Module | None, activation: nn.Module | None) -> Iterator[Change]:
    """A norm whose result goes only to this activation, which has no other use."""
    if type(norm) is nn.GroupNorm and type(activation) is nn.SiLU:
        yield Change(norm, _group_norm_silu, note=SILU_NOTE)
        yield Change(activation, pass_through)


def takes_terms(norm: nn.Module) -> bool:
    """Whether it may be called with the keywords of `group_norm`."""
    return runs(norm, group_norm)


def group_norm(
    norm: nn.GroupNorm,
    input: Tensor,
    *,
    silu: bool = False,
    modulation: tuple[Tensor, ...] | None = None,
    int8: bool = False,
) -> Any:
    """`modulation` is (scale, shift), each (N, C), for y * (1 + scale) + shift. `int8` gives codes."""
    weight: Tensor = norm.weight
    bias: Tensor = norm.bias
    if modulation:
        gain, shift = 1 + modulation[0].float(), modulation[1].float()
        weight, bias = weight * gain, shift.addcmul(bias, gain)
    if int8:
        return ck.group_norm_silu_int8(input, weight, bias, norm.num_groups, norm.eps, silu)
    if input.ndim == 4:
        return ck.group_norm_silu2d(input, weight, bias, norm.num_groups, norm.eps, silu)
    # Tokens, or frames: one picture, a single row high.
    row = input.reshape(*input.shape[:2], 1, -1)
    return ck.group_norm_silu2d(row, weight, bias, norm.num_groups, norm.eps, silu).view(input.shape)


def _group_norm_silu(norm: nn.GroupNorm, input: Tensor) -> Tensor:
    return group_norm(norm, input, silu=True)


def unit_length_silu(norm: Any, x: Tensor, **options: Any) -> Tensor:
    """Wan's RMS norm, which others have copied, and a SiLU. The options are those of the op."""
    bias = norm.bias.flatten() if isinstance(norm.bias, Tensor) else None
    return ck.rms_norm_silu_pad3d(x, norm.gamma.flatten(), bias, _LEAST_LENGTH**2 / x.shape[1], **options)
