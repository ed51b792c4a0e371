"""The causal convolutions and residual blocks of Wan's VAEs, which join each chunk to the one before."""

from typing import Any

from torch import Tensor, nn

from kitchen_models._steps import frames
from kitchen_models.comfyui import _convolutions, _layers, _norms


def is_conv(module: Any) -> bool:
    kind = f"{type(module).__module__}.{type(module).__name__}"
    return kind == "comfy.ldm.wan.vae.CausalConv3d" and isinstance(module._padding, int)


def is_block(module: Any) -> bool:
    if type(module).__name__ != "ResidualBlock" or not type(module).__module__.startswith("comfy.ldm.wan."):
        return False
    steps = list(module.residual)
    return (
        len(steps) == 7
        and all(_norms.has_silu(norm) and type(norm).__name__ == "RMS_norm" for norm in steps[0:4:3])
        and all(map(is_conv, steps[2::4]))
        and type(steps[5]) is nn.Dropout
        and not steps[5].p
    )


def _takes(conv: Any, x: Tensor) -> bool:
    return not (_layers.obstacle("fp16_conv3d", x) or _layers.is_trained(conv))


def conv_forward(
    conv: Any, x: Tensor, cache_x: Tensor | None = None, cache_list: Any = None, cache_idx: Any = None
) -> Tensor:
    """ComfyUI's own would join the frames with their channels first, and then zeros before them."""
    if not (conv._padding and _takes(conv, x)):
        return _layers.stock_forward(conv, x, cache_x, cache_list, cache_idx)
    if cache_list is not None:
        cache_x, cache_list[cache_idx] = cache_list[cache_idx], None
    past = 0 if cache_x is None else cache_x.shape[2]
    joined = x if cache_x is None else frames.joined(cache_x, x)
    del cache_x
    out = _convolutions.convolve_causally(conv, joined, max(conv._padding - past, 0))
    return out if _convolutions.CHANNELS_LAST in vars(conv) else out.contiguous()


def block_forward(
    block: Any, x: Tensor, feat_cache: Any = None, feat_idx: Any = None, **named: Any
) -> Tensor:
    """Each norm writes straight after the cached frames, and the last convolution adds the shortcut."""
    steps = block.residual
    fits = _takes(block, x) and not _layers.obstacle("rms_norm_silu_pad3d", x)
    if not fits or x.requires_grad or any(map(_layers.is_overridden, steps)):
        return _layers.stock_forward(block, x, feat_cache, feat_idx, **named)
    shortcut = block.shortcut(x)
    for norm, conv, residual in ((steps[0], steps[2], None), (steps[3], steps[6], shortcut)):
        joined = frames.after(None if feat_cache is None else feat_cache[feat_idx[0]], x)
        past = joined.shape[2] - x.shape[2]
        _norms.unit_length(norm, x, True, out=joined[:, :, past:])
        del x
        if feat_cache is not None:
            feat_cache[feat_idx[0]] = None
            feat_cache[feat_idx[0]] = joined[:, :, -conv._padding :].clone()
            feat_idx[0] += 1
        x = _convolutions.convolve_causally(conv, joined, max(conv._padding - past, 0), residual)
        del joined
    return x
