"""The entry point: which ops this wheel has kernels for."""

from kitchen_attn import _chunked, _decode, _dense, _exact, _listed, _rope, _sol, _tokens, _windows
from kitchen_core._sdk import Plugin

PLUGIN = Plugin(
    package="kitchen_attn",
    interface=1,
    kernels=[
        kernel
        for part in (_sol, _chunked, _dense, _exact, _windows, _decode, _listed, _rope, _tokens)
        for kernel in part.KERNELS
    ],
)
