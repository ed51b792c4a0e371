"""The entry point: which ops this wheel has kernels for."""

from kitchen_attn import _chunked, _dense, _exact, _rope, _sol
from kitchen_core._sdk import Plugin

PLUGIN = Plugin(
    package="kitchen_attn",
    interface=1,
    kernels=[*_sol.KERNELS, *_chunked.KERNELS, *_dense.KERNELS, *_exact.KERNELS, *_rope.KERNELS],
)
