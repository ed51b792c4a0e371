"""The entry point: which ops this wheel has kernels for."""

from kitchen_attn import _chunked, _dense, _exact, _rope, _sol, _tokens
from kitchen_core._sdk import Plugin

PLUGIN = Plugin(
    package="kitchen_attn",
    interface=1,
    kernels=[kernel for part in (_sol, _chunked, _dense, _exact, _rope, _tokens) for kernel in part.KERNELS],
)
