"""Lets PEFT merge an adapter into a quantized layer, and take it out again.

Left to itself it would round the update to the codes' dtype, and the adapter would vanish without a word.
It has no hook for this, so `merge` and `unmerge` are wrapped in its classes. Other layers merge as before.
"""

import functools
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from kitchen_core._sdk import checks
from kitchen_models._after_import import after_import
from kitchen_models._formats import QuantizedWeight, describe, format_of, moved
from kitchen_models._linear import QuantizedLinear, set_weight, weight_of

# On PEFT's layer: the weight and bias as they were before its first merge, in the host's memory.
_UNMERGED = "_kitchen_unmerged"


def install() -> None:
    after_import("peft", _adapt)


def _adapt(peft: Any) -> None:
    pending, seen = [peft.tuners.tuners_utils.BaseTunerLayer], set()
    while pending:
        kind = pending.pop()
        pending += kind.__subclasses__()
        for name, function in (("merge", _merge), ("unmerge", _unmerge)) if kind not in seen else ():
            if name in vars(kind):
                setattr(kind, name, _where_quantized(function, vars(kind)[name]))
        seen.add(kind)


def _where_quantized(ours: Callable[..., None], stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def method(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        layer = wrapper.get_base_layer()
        if not isinstance(layer, QuantizedLinear):
            return stock(wrapper, *args, **kwargs)
        if layer.weight.is_meta:
            checks.refuse(stock.__name__, "the layer", "offloaded", "in memory: merge before offloading")
        with torch.no_grad():
            return ours(wrapper, layer, functools.partial(stock, wrapper, *args, **kwargs))

    return method


@contextmanager
def _in_floats(layer: QuantizedLinear) -> Iterator[None]:
    """For as long as it lasts, the layer is a plain one in fp32."""
    codes = layer.weight
    layer.weight = nn.Parameter(weight_of(layer).dequantize(), requires_grad=False)
    cast(nn.Module, layer).__class__ = nn.Linear
    try:
        yield
    finally:
        layer.__class__ = QuantizedLinear
        layer.weight = codes


def _through_floats(wrapper: Any, layer: QuantizedLinear, stock: Callable[[], None]) -> None:
    """Rounding to the nearest code would undo any update of less than half a step, so it is stochastic."""
    before, old = list(wrapper.merged_adapters), weight_of(layer)
    with _in_floats(layer):
        stock()
        values = layer.weight.data
    if wrapper.merged_adapters != before:
        seed = 1 + zlib.crc32(repr((wrapper.merged_adapters, values[0, :8].tolist())).encode())
        _store(layer, format_of(old).requantize(values, old, seed))


def _merge(wrapper: Any, layer: QuantizedLinear, stock: Callable[[], None]) -> None:
    if not wrapper.merged_adapters:
        bias = None if layer.bias is None else layer.bias.to("cpu", copy=True)
        vars(wrapper)[_UNMERGED] = moved(weight_of(layer), torch.device("cpu"), copy=True), bias
    try:
        _through_floats(wrapper, layer, stock)
    finally:
        if not wrapper.merged_adapters:
            del vars(wrapper)[_UNMERGED]


def _unmerge(wrapper: Any, layer: QuantizedLinear, stock: Callable[[], None]) -> None:
    if _UNMERGED not in vars(wrapper):  # It was merged before the layer was quantized, or not at all.
        _through_floats(wrapper, layer, stock)
        return
    weight, bias = cast(tuple[QuantizedWeight, Tensor | None], vars(wrapper).pop(_UNMERGED))
    _store(layer, weight)
    if bias is not None:
        layer.bias.copy_(bias)
    wrapper.merged_adapters.clear()


def _store(layer: QuantizedLinear, weight: QuantizedWeight) -> None:
    """In place where it can be, since offloading holds on to the layer's tensors."""
    if describe(weight) != describe(weight_of(layer)):
        set_weight(layer, moved(weight, layer.weight.device), layer.compute_dtype)
        return
    for part, tensor in format_of(weight).pack(weight).items():
        own = getattr(layer, part)
        own.data.copy_(tensor.reshape(own.shape))
