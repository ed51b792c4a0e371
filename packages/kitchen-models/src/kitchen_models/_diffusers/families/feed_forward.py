"""The feed-forward that most of diffusers' transformers share."""

from collections.abc import Iterator
from typing import Any

from diffusers.models.activations import GELU
from diffusers.models.attention import FeedForward
from torch import Tensor, nn

from kitchen_models._diffusers.override import Change, Fusion, Options, stock_forward
from kitchen_models._linear import QuantizedLinear


def _fuse(module: Any, options: Options) -> Iterator[Change]:
    first, *rest = module.net
    if (
        type(first) is GELU
        and first.approximate == "tanh"
        and len(rest) == 2
        and type(rest[0]) is nn.Dropout
        and rest[0].p == 0
        and (isinstance(rest[1], QuantizedLinear) or rest[1] in options.to_quantize)
    ):
        yield Change(module, _gelu_mlp, note="GELU in the quantizer")


def _gelu_mlp(module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    first, _, last = module.net
    # An adapter around the last layer needs the activation itself.
    if not isinstance(last, QuantizedLinear):
        return stock_forward(module, hidden_states, *args, **kwargs)
    return last(first.proj(hidden_states), input_act="gelu_tanh")


FUSIONS: dict[type, Fusion] = {FeedForward: _fuse}
