"""The entry point: which ops this wheel has kernels for."""

from kitchen_core._sdk import Plugin
from kitchen_vae import _conv, _int8, _norm

PLUGIN = Plugin(package="kitchen_vae", interface=1, kernels=[*_conv.KERNELS, *_norm.KERNELS, *_int8.KERNELS])
