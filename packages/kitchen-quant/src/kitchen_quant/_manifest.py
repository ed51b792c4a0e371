"""The entry point: which ops this wheel has kernels for."""

from kitchen_core._sdk import Plugin
from kitchen_quant import _flat, _low_bit, _rows

PLUGIN = Plugin(
    package="kitchen_quant", interface=1, kernels=[*_flat.KERNELS, *_rows.KERNELS, *_low_bit.KERNELS]
)
