"""The entry point: which ops this wheel has kernels for."""

from kitchen_core._sdk import Plugin
from kitchen_gemm import _low_bit, _products

PLUGIN = Plugin(package="kitchen_gemm", interface=1, kernels=[*_products.KERNELS, *_low_bit.KERNELS])
