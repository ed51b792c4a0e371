"""Any model's Conv2d and Conv3d on Kitchen's kernels.

Nothing is kept between calls. Weights stay as diffusers stores them, and each call repacks or quantizes them:
offloading to disk refuses a channels-last weight, and a copy would cost memory and miss a merged adapter.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import kitchen_core as ck
from kitchen_core._sdk import worth_calling
from kitchen_models._diffusers.override import Change, runs, stock_forward
from kitchen_models._steps.convolve import (
    in_steps,
    is_usual_3x3,
    kernel_dtype,
    obstacle,
    padding_of,
    per_axis,
    run,
)

NOTE, INT8_NOTE = "convolution", "INT8 convolution"
KINDS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# The INT8 kernel's limits.
_INT8_GROUP, _MOST_INT8_CHANNELS = 64, 4096


def delay(conv: Any, change: Change | None) -> str | None:
    """Why its kernel does not run as the model is now."""
    if conv.weight.dtype == torch.float32 and not (change and change.note == INT8_NOTE):
        return "float32: its kernel runs once the model is float16 or bfloat16"
    return None


def plan(module: Any, *, contiguous: bool = False, int8: bool = False) -> Iterator[Change]:
    """Nothing unless it is a convolution that a kernel can take, or an adapter around one.

    The result is channels-last unless `contiguous`, which code that may call `view` on it needs.
    """
    conv = module.get_base_layer() if hasattr(module, "get_base_layer") else module
    if not isinstance(conv, KINDS) or obstacle(conv):
        return
    if type(conv) in (nn.Conv2d, nn.Conv3d):
        int8 = int8 and conv is module and _fits_int8(conv)
        yield Change(conv, _plain, (contiguous,), INT8_NOTE if int8 else NOTE)
    else:
        yield Change(conv, _unusual, (contiguous,), NOTE)


def plan_all(model: nn.Module, last: nn.Module | None = None) -> Iterator[Change]:
    """For a model known to work on channels-last tensors. What comes out of `last` is contiguous."""
    for part, contiguous in ((last, True), (model, False)):
        for module in part.modules() if part is not None else ():
            yield from plan(module, contiguous=contiguous)


def takes_terms(conv: nn.Module) -> bool:
    """Whether it may be called with more than its input."""
    return runs(conv, _plain) and "_conv_forward" not in vars(conv)


def takes_int8(conv: Any, x: Tensor) -> bool:
    return takes_terms(conv) and _fits_int8(conv) and worth_calling("int8_conv2d", x.device)


def convolve(conv: nn.Module, x: Any, **terms: Any) -> Tensor:
    """`conv(x)` with the terms of `in_steps`. They join its kernel unless an adapter or a hook is on it."""
    return conv(x, **terms) if takes_terms(conv) else in_steps(conv, x, **terms)


def convolve_doubled(conv: nn.Module, x: Tensor, int8: bool = False) -> Tensor:
    """After a nearest-neighbour doubling of height and width."""
    if int8 and takes_int8(conv, x):
        return conv(x, upsample=True, int8=True)
    return convolve(conv, x, upsample=True)


def _fits_int8(conv: Any) -> bool:
    channels = conv.in_channels
    return is_usual_3x3(conv) and channels % _INT8_GROUP == 0 and channels <= _MOST_INT8_CHANNELS


def _plain(
    conv: Any, contiguous: bool, input: Any, *, int8: bool = False, padded: bool = False, **terms: Any
) -> Tensor:
    """With `int8` the input may be a norm's codes. With `padded` it has the layer's own padding already."""
    weight, bias = conv.weight, conv.bias
    if int8:
        codes, scale = ck.quantize_int8_conv_weight(weight, upsample=terms.get("upsample", False))
        out = ck.int8_conv2d(input, codes, scale, bias, **terms)
    elif padded:
        out = run(input, weight, bias, conv.stride, ((0, 0),) * len(conv.stride), **terms)
    elif (
        kernel_dtype(input, weight) is None
        # Seamless tiling and upscaling tricks set these three, at any time.
        or max(conv.dilation) != 1
        or conv.padding_mode != "zeros"
        or "_conv_forward" in vars(conv)
        or (terms.get("upsample") and not is_usual_3x3(conv))
    ):
        out = in_steps(lambda x: _unusual(conv, False, x), input, **terms)
    else:
        padding = padding_of(conv.padding, weight)
        if terms.pop("pad_after", False):
            padding = tuple((before, after + 1) for before, after in padding)
        out = run(input, weight, bias, conv.stride, padding, **terms)
    return out.contiguous() if contiguous else out


def _unusual(conv: nn.Module, contiguous: bool, /, *args: Any, **kwargs: Any) -> Any:
    """A subclass, or another kind of padding: its own code runs, up to PyTorch's convolution."""
    with _Convolving(contiguous):
        return stock_forward(conv, *args, **kwargs)


class _Convolving(TorchFunctionMode):
    def __init__(self, contiguous: bool) -> None:
        super().__init__()
        self.contiguous = contiguous

    def __torch_function__(
        self, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        out = _taken(*args, **kwargs) if func is functional.conv2d or func is functional.conv3d else None
        if out is None:
            return func(*args, **kwargs)
        return out.contiguous() if self.contiguous else out


def _taken(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    """PyTorch's signature. None leaves the call to PyTorch."""
    if groups != 1 or max(per_axis(dilation, weight)) != 1 or kernel_dtype(input, weight) is None:
        return None
    return run(input, weight, bias, per_axis(stride, weight), padding_of(padding, weight))
