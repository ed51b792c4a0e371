"""The entry point: which ops this wheel has kernels for."""

from kitchen_attn._rope import ROPE_KERNELS
from kitchen_core._plugin import Plugin

PLUGIN = Plugin("kitchen_attn", [*ROPE_KERNELS])
