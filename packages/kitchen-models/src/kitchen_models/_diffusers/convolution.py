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

NOTE, INT8_NOTE = "convolution", "INT8 convolution"
KINDS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_HALVES = (torch.float16, torch.bfloat16)
# The kernels' limits.
_MOST_PADDED_TAPS = 10
_INT8_GROUP, _MOST_INT8_CHANNELS = 64, 4096


def obstacle(conv: Any) -> str | None:
    """Why no kernel can take a convolution, which is one of KINDS."""
    if not isinstance(conv, (nn.Conv2d, nn.Conv3d)):
        return f"no kernel for a {type(conv).__name__}"
    if conv.groups != 1 or set(conv.dilation) != {1}:
        return "no kernel for groups or dilation"
    if any(conv._reversed_padding_repeated_twice) and max(conv.kernel_size) > _MOST_PADDED_TAPS:
        return f"no kernel for padding with more than {_MOST_PADDED_TAPS} taps"
    return None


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
    """`conv(x)` with the terms of `_in_steps`. They join its kernel unless an adapter or a hook is on it."""
    return conv(x, **terms) if takes_terms(conv) else _in_steps(conv, x, **terms)


def convolve_doubled(conv: nn.Module, x: Tensor, int8: bool = False) -> Tensor:
    """After a nearest-neighbour doubling of height and width."""
    if int8 and takes_int8(conv, x):
        return conv(x, upsample=True, int8=True)
    return convolve(conv, x, upsample=True)


def run(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: tuple[tuple[int, int], ...],
    residual: Tensor | None = None,
    **terms: Any,
) -> Tensor:
    """With zeros (before, after) on each axis. fp32 outside autocast stays PyTorch's."""
    dtype = _kernel_dtype(x, weight)
    if dtype is None:
        uneven = [n - min(pair) for pair in padding[::-1] for n in pair]
        x = functional.pad(x, uneven) if any(uneven) else x
        pytorchs: Any = functional.conv2d if weight.ndim == 4 else functional.conv3d
        out = pytorchs(x, weight, bias, stride, [min(pair) for pair in padding])
        return out if residual is None else out + residual
    kernel: Any = ck.fp16_conv2d if weight.ndim == 4 else ck.fp16_conv3d
    residual = None if residual is None else residual.to(dtype)
    return kernel(x.to(dtype), weight.to(dtype), bias, residual, stride, padding=padding, **terms)


def _kernel_dtype(x: Tensor, weight: Tensor) -> torch.dtype | None:
    """None if the call is PyTorch's."""
    if x.is_meta or x.ndim != weight.ndim:
        return None
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
    else:
        dtype = x.dtype if x.dtype == weight.dtype else torch.float32
    return dtype if dtype in _HALVES and worth_calling("fp16_conv3d", x.device) else None


def _is_usual_3x3(conv: Any) -> bool:
    shape = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.padding_mode)
    return shape == ((3, 3), (1, 1), (1, 1), (1, 1), "zeros")


def _fits_int8(conv: Any) -> bool:
    channels = conv.in_channels
    return _is_usual_3x3(conv) and channels % _INT8_GROUP == 0 and channels <= _MOST_INT8_CHANNELS


def _in_steps(
    conv: Callable[[Tensor], Tensor],
    x: Tensor,
    *,
    upsample: bool = False,
    pad_after: bool = False,
    item_bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """What each term means."""
    if upsample:
        x = functional.interpolate(x, scale_factor=2.0)
    if pad_after:
        x = functional.pad(x, (0, 1, 0, 1))
    out = conv(x)
    if item_bias is not None:
        out = out + item_bias[:, :, None, None]
    return out if residual is None else out + residual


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
        _kernel_dtype(input, weight) is None
        # Seamless tiling and upscaling tricks set these three, at any time.
        or max(conv.dilation) != 1
        or conv.padding_mode != "zeros"
        or "_conv_forward" in vars(conv)
        or (terms.get("upsample") and not _is_usual_3x3(conv))
    ):
        out = _in_steps(lambda x: _unusual(conv, False, x), input, **terms)
    else:
        padding = _padding(conv.padding, weight)
        if terms.pop("pad_after", False):
            padding = tuple((before, after + 1) for before, after in padding)
        out = run(input, weight, bias, conv.stride, padding, **terms)
    return out.contiguous() if contiguous else out


def _per_axis(value: Any, weight: Tensor) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * ((weight.ndim - 2) // len(values))


def _padding(padding: Any, weight: Tensor) -> tuple[tuple[int, int], ...]:
    if padding == "same":
        return tuple(((taps - 1) // 2, taps // 2) for taps in weight.shape[2:])
    return tuple((n, n) for n in _per_axis(0 if padding == "valid" else padding, weight))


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
    if groups != 1 or max(_per_axis(dilation, weight)) != 1 or _kernel_dtype(input, weight) is None:
        return None
    return run(input, weight, bias, _per_axis(stride, weight), _padding(padding, weight))
