"""The entry point: which ops this wheel has kernels for."""

from collections.abc import Iterator
from dataclasses import replace

from kitchen_core._plugin import MATRIX_ISAS, Kernel, Plugin
from kitchen_vae import _conv, _norm
from kitchen_vae._tensors import into_out


def _with_out(kernel: Kernel) -> Iterator[Kernel]:
    yield kernel
    yield replace(kernel, op=f"{kernel.op}_out", run=into_out(kernel.run), tiled=False)


PLUGIN = Plugin(
    "kitchen_vae",
    [
        *_with_out(
            Kernel(
                "fp16_conv3d",
                "conv3d",
                _conv.convolve,
                _conv.declines,
                _conv.torch_is_faster,
                MATRIX_ISAS,
                tiled=True,
            )
        ),
        Kernel("group_norm_stats3d", "norm3d", _norm.stats, _norm.stats_declines),
        *_with_out(Kernel("group_norm_silu_pad3d", "norm3d", _norm.group_norm, _norm.group_norm_declines)),
        *_with_out(Kernel("rms_norm_silu_pad3d", "norm3d", _norm.rms_norm, _norm.rms_norm_declines)),
    ],
)
