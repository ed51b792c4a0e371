"""Runs any linear layer on an `Input`, with as much inside its GEMM as that layer allows."""

from torch import Tensor, nn

from kitchen_models._input import Input
from kitchen_models._linear import Fused, QuantizedLinear, is_watched, with_residual
from kitchen_models._lora.unmerged import low_rank, plain_adapters


def project(layer: nn.Module, x: Input, residual: Tensor | None = None, gate: Tensor | None = None) -> Tensor:
    """residual + layer(x) * gate. The layer is called, which is when offloading brings its weight in."""
    if type(layer) is QuantizedLinear:
        if not is_watched(layer):
            return layer(Fused(x, residual, gate, None))
    elif (adapters := plain_adapters(layer)) is not None:
        return layer.get_submodule("base_layer")(Fused(x, residual, gate, low_rank(adapters)))
    return with_residual(layer(x.floats()), residual, gate)
