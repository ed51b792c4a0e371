"""The entry point: which ops this wheel has kernels for."""

from kitchen_core._plugin import Plugin

PLUGIN = Plugin("kitchen_attn", [])
