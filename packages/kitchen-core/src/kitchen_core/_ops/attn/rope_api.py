"""RoPE's 16 public functions. A `1` takes one tensor instead of two, and a final `_` works in place."""

from torch import Tensor

from kitchen_core._engine.functions import public
from kitchen_core._ops.attn.rope import ROPE, ROPE1, ROPE_IN_PLACE, rope_one, rope_pair
from kitchen_core._ops.common.forms import number, rms_eps


@public(ROPE, peer_keeps_layout=True)
def apply_rope(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    """Multiply each pair of channels (2p, 2p + 1) by its 2 x 2 matrix in `freqs_cis` (..., D/2, 2, 2)."""
    return rope_pair("apply_rope", xq, xk, freqs_cis)


@public(ROPE_IN_PLACE)
def apply_rope_(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    """`apply_rope` in place. Returns its own arguments."""
    return rope_pair("apply_rope_", xq, xk, freqs_cis)


@public(ROPE1, peer_keeps_layout=True)
def apply_rope1(x: Tensor, freqs_cis: Tensor) -> Tensor:
    """`apply_rope` for one tensor."""
    return rope_one("apply_rope1", x, freqs_cis)


@public(ROPE_IN_PLACE)
def apply_rope1_(x: Tensor, freqs_cis: Tensor) -> Tensor:
    """`apply_rope1` in place. Returns its own argument."""
    return rope_one("apply_rope1_", x, freqs_cis)


@public(ROPE, peer_keeps_layout=True)
def apply_rope_split_half(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    """Multiply each pair of channels (p, p + D/2) by its 2 x 2 matrix in `freqs_cis` (..., D/2, 2, 2)."""
    return rope_pair("apply_rope_split_half", xq, xk, freqs_cis)


@public(ROPE_IN_PLACE)
def apply_rope_split_half_(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    """`apply_rope_split_half` in place. Returns its own arguments."""
    return rope_pair("apply_rope_split_half_", xq, xk, freqs_cis)


@public(ROPE1, peer_keeps_layout=True)
def apply_rope_split_half1(x: Tensor, freqs_cis: Tensor) -> Tensor:
    """`apply_rope_split_half` for one tensor."""
    return rope_one("apply_rope_split_half1", x, freqs_cis)


@public(ROPE_IN_PLACE)
def apply_rope_split_half1_(x: Tensor, freqs_cis: Tensor) -> Tensor:
    """`apply_rope_split_half1` in place. Returns its own argument."""
    return rope_one("apply_rope_split_half1_", x, freqs_cis)


@public(ROPE, peer_keeps_layout=True)
def rms_rope(
    q: Tensor,
    k: Tensor,
    freqs_cis: Tensor,
    q_scale: Tensor | None,
    k_scale: Tensor | None = None,
    epsilon: float | None = 1e-6,
) -> tuple[Tensor, Tensor]:
    """RMS-normalize each head and scale it, then `apply_rope`. `k_scale` defaults to `q_scale`."""
    return rope_pair("rms_rope", q, k, freqs_cis, q_scale, k_scale, rms_eps(epsilon))


@public(ROPE_IN_PLACE)
def rms_rope_(
    q: Tensor,
    k: Tensor,
    freqs_cis: Tensor,
    q_scale: Tensor | None,
    k_scale: Tensor | None = None,
    epsilon: float | None = 1e-6,
) -> tuple[Tensor, Tensor]:
    """`rms_rope` in place. Returns its own arguments."""
    return rope_pair("rms_rope_", q, k, freqs_cis, q_scale, k_scale, rms_eps(epsilon))


@public(ROPE1, peer_keeps_layout=True)
def rms_rope1(x: Tensor, freqs_cis: Tensor, scale: Tensor | None, epsilon: float | None = 1e-6) -> Tensor:
    """`rms_rope` for one tensor."""
    return rope_one("rms_rope1", x, freqs_cis, scale, rms_eps(epsilon))


@public(ROPE_IN_PLACE)
def rms_rope1_(x: Tensor, freqs_cis: Tensor, scale: Tensor | None, epsilon: float | None = 1e-6) -> Tensor:
    """`rms_rope1` in place. Returns its own argument."""
    return rope_one("rms_rope1_", x, freqs_cis, scale, rms_eps(epsilon))


@public(ROPE, peer_keeps_layout=True)
def rms_rope_split_half(
    q: Tensor,
    k: Tensor,
    freqs_cis: Tensor,
    q_scale: Tensor | None,
    k_scale: Tensor | None = None,
    epsilon: float | None = 1e-6,
    rot_dim: int = 0,
) -> tuple[Tensor, Tensor]:
    """RMS-normalize each head and scale it, then `apply_rope_split_half`.

    `k_scale` defaults to `q_scale`. If `rot_dim` is not 0, only that many leading channels are rotated.
    """
    return rope_pair(
        "rms_rope_split_half", q, k, freqs_cis, q_scale, k_scale, rms_eps(epsilon), number(rot_dim)
    )


@public(ROPE_IN_PLACE)
def rms_rope_split_half_(
    q: Tensor,
    k: Tensor,
    freqs_cis: Tensor,
    q_scale: Tensor | None,
    k_scale: Tensor | None = None,
    epsilon: float | None = 1e-6,
    rot_dim: int = 0,
) -> tuple[Tensor, Tensor]:
    """`rms_rope_split_half` in place. Returns its own arguments."""
    return rope_pair(
        "rms_rope_split_half_", q, k, freqs_cis, q_scale, k_scale, rms_eps(epsilon), number(rot_dim)
    )


@public(ROPE1, peer_keeps_layout=True)
def rms_rope_split_half1(
    x: Tensor, freqs_cis: Tensor, scale: Tensor | None, epsilon: float | None = 1e-6
) -> Tensor:
    """`rms_rope_split_half` for one tensor."""
    return rope_one("rms_rope_split_half1", x, freqs_cis, scale, rms_eps(epsilon))


@public(ROPE_IN_PLACE)
def rms_rope_split_half1_(
    x: Tensor, freqs_cis: Tensor, scale: Tensor | None, epsilon: float | None = 1e-6
) -> Tensor:
    """`rms_rope_split_half1` in place. Returns its own argument."""
    return rope_one("rms_rope_split_half1_", x, freqs_cis, scale, rms_eps(epsilon))
