"""The entry point: which ops this wheel has kernels for."""

from kitchen_attn._chunked import CHUNKED_KERNEL
from kitchen_attn._dense import DENSE_KERNELS
from kitchen_attn._rope import ROPE_KERNELS
from kitchen_attn._sol import SOL_KERNEL
from kitchen_core._plugin import Plugin

PLUGIN = Plugin("kitchen_attn", [SOL_KERNEL, CHUNKED_KERNEL, *DENSE_KERNELS, *ROPE_KERNELS])
