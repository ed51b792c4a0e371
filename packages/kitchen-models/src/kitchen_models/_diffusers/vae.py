"""Kitchen's convolution and norms in diffusers' video VAEs: Wan's, Qwen-Image's and MiniMax H3's encoder.

Activations stay channels-last from end to end. Weights are reached only by calling the module that owns them,
which is when offloading brings them in.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import kitchen_core as ck
from kitchen_core._sdk import worth_calling
from kitchen_models._diffusers.override import class_name, override, stock_forward

# Qwen-Image's VAE is Wan's under other names.
_FAMILIES = ("Wan", "QwenImage", "MiniMaxH3Video")
_CHANNELS_LAST = torch.channels_last_3d
_HALVES = (torch.float16, torch.bfloat16)
_CACHED_FRAMES = 2
# Wan bounds a pixel's length from below by this.
_LEAST_LENGTH = 1e-12
_CONV, _NORM = "conv3d", "fused norm and SiLU"


def fuse(vae: nn.Module, prefix: str) -> Iterator[tuple[str, str]]:
    """Yields each module that it changes, and what that now runs."""
    modules: dict[str, Any] = dict(vae.named_modules(prefix=prefix))
    for name, module in modules.items():
        family = next((family for family in _FAMILIES if class_name(module).startswith(family)), None)
        kind = class_name(module).removeprefix(family) if family else None
        if kind == "CausalConv3d" and not name.endswith("quant_conv"):
            forward = _mirrored_conv if family == "MiniMaxH3Video" else _causal_conv
            override(module, forward, name.endswith(".conv_out"))
            module.weight.data = module.weight.data.contiguous(memory_format=_CHANNELS_LAST)
            yield name, _CONV
        elif kind == "Resample" and isinstance(module.resample, nn.Sequential):
            first, conv = modules[f"{name}.resample.0"], modules[f"{name}.resample.1"]
            if _doubles(first):
                override(first, _upsample)
            override(conv, _conv2d)
            conv.weight.data = conv.weight.data.contiguous(memory_format=torch.channels_last)
            yield f"{name}.resample.1", _CONV
        elif kind in ("ResidualBlock", "Encoder3d", "Decoder3d") and _has_silu(module):
            if kind == "ResidualBlock" and module.dropout.p == 0:
                override(module, _wan_block)
            module.nonlinearity = nn.Identity()
            for part in ("norm1", "norm2") if kind == "ResidualBlock" else ("norm_out",):
                override(getattr(module, part), _rms_norm_silu)
                yield f"{name}.{part}", _NORM
        elif kind == "AttentionBlock":
            override(module, _attention_block)
        elif kind == "ResnetBlock3d" and module.conv1.spatial_padding_mode == "reflect":
            override(module, _h3_block)
            for part in ("norm1", "norm2"):
                override(getattr(module, part), _group_norm_silu_pad)
                yield f"{name}.{part}", _NORM


def _has_silu(module: nn.Module) -> bool:
    return isinstance(getattr(module, "nonlinearity", None), nn.SiLU)


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Any, stride: Any, padding: Any
) -> Tensor:
    """The kernel is 16-bit, so an fp32 VAE keeps PyTorch's convolution unless autocast is on."""
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x, weight, residual = x.to(dtype), weight.to(dtype), None if residual is None else residual.to(dtype)
    if x.dtype in _HALVES and worth_calling("fp16_conv3d", x.device):
        return ck.fp16_conv3d(x, weight, bias, residual, stride, padding=padding)
    (front, _), height, width = padding
    x = functional.pad(x, (0, 0, 0, 0, front, 0)) if front else x
    out = functional.conv3d(x, weight, bias, stride, (0, height, width))
    return out if residual is None else out + residual


def _causal_conv(
    conv: Any,
    is_last: bool,
    x: Tensor,
    cache_x: Tensor | None = None,
    *,
    past_frames: int = 0,
    residual: Tensor | None = None,
) -> Tensor:
    """x may begin with `past_frames` frames of the chunk before. Zeros stand in for any that are missing."""
    width, _, height, _, front, _ = conv._padding
    if cache_x is not None and front:
        past_frames = cache_x.shape[2]
        joined = _after(cache_x, x)
        joined[:, :, past_frames:] = x
        x = joined
    padding = ((front - past_frames, 0), height, width)
    out = _convolve(x, conv.weight, conv.bias, residual, conv.stride, padding)
    return out.contiguous() if is_last else out


def _after(past: Tensor | None, x: Tensor) -> Tensor:
    """The frames of `past`, followed by room for those of x."""
    batch, channels, frames, height, width = x.shape
    before = 0 if past is None else past.shape[2]
    shape = (batch, channels, before + frames, height, width)
    joined = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=_CHANNELS_LAST)
    if past is not None:
        joined[:, :, :before] = past
    return joined


def _conv2d(conv: Any, x: Tensor) -> Tensor:
    stride, padding = (1, *conv.stride), ((0, 0), *conv.padding)
    return _convolve(x[:, :, None], conv.weight[:, :, None], conv.bias, None, stride, padding)[:, :, 0]


def _doubles(module: nn.Module) -> bool:
    return isinstance(module, nn.Upsample) and (module.mode, module.scale_factor) == ("nearest-exact", (2, 2))


def _upsample(_module: nn.Upsample, x: Tensor) -> Tensor:
    """Copies each pixel four times, in 8-byte words where it can: torch moves one element at a time."""
    batch, channels, height, width = x.shape
    pixels = x.permute(0, 2, 3, 1).reshape(-1)
    if channels % 4 == 0 and not x.requires_grad:
        pixels = pixels.view(torch.int64)
    copies = pixels.view(batch, height, 1, width, 1, -1).expand(-1, -1, 2, -1, 2, -1).reshape(-1)
    return copies.view(x.dtype).view(batch, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)


def _attention_block(block: nn.Module, x: Tensor) -> Tensor:
    """On a channels-last input, torch 2.13 compiles the stock block wrongly for the CPU."""
    return stock_forward(block, x.contiguous()).contiguous(memory_format=_CHANNELS_LAST)


def _rms_norm_silu(norm: Any, x: Tensor, out: Tensor | None = None) -> Tensor:
    bias = norm.bias.flatten() if isinstance(norm.bias, Tensor) else None
    return ck.rms_norm_silu_pad3d(x, norm.gamma.flatten(), bias, _LEAST_LENGTH**2 / x.shape[1], out=out)


def _wan_block(block: Any, x: Tensor, feat_cache: Any = None, feat_idx: Any = None) -> Tensor:
    """Each norm writes straight after the cached frames, and the last convolution adds the shortcut."""
    if feat_cache is None or torch.is_grad_enabled():
        return stock_forward(block, x, feat_cache, feat_idx)
    shortcut = block.conv_shortcut(x)
    for norm, conv, residual in ((block.norm1, block.conv1, None), (block.norm2, block.conv2, shortcut)):
        slot = feat_idx[0]
        feat_idx[0] += 1
        joined = _after(feat_cache[slot], x)
        past_frames = joined.shape[2] - x.shape[2]
        norm(x, out=joined[:, :, past_frames:])
        feat_cache[slot] = x = None  # type: ignore[assignment]
        feat_cache[slot] = joined[:, :, -_CACHED_FRAMES:].clone()
        x = conv(joined, past_frames=past_frames, residual=residual)
        del joined
    return x


def _mirrored_conv(
    conv: Any, is_last: bool, x: Tensor, *, padded: bool = False, residual: Tensor | None = None
) -> Tensor:
    if conv.spatial_padding and not padded:
        x = functional.pad(x, (conv.spatial_padding,) * 4 + (0, 0), conv.spatial_padding_mode)
    out = _convolve(x, conv.weight, conv.bias, residual, conv.stride, ((conv.temporal_padding, 0), 0, 0))
    return out.contiguous() if is_last else out


def _group_norm_silu_pad(norm: nn.GroupNorm, x: Tensor, margin: int) -> Tensor:
    pad = (margin, margin, margin, margin, 0)
    return ck.group_norm_silu_pad3d(x, norm.weight, norm.bias, norm.num_groups, norm.eps, pad)


def _h3_block(block: Any, hidden_states: Tensor) -> Tensor:
    x = hidden_states
    shortcut = x if block.conv_shortcut is None else block.conv_shortcut(x)
    x = block.conv1(block.norm1(x, block.conv1.spatial_padding), padded=True)
    return block.conv2(block.norm2(x, block.conv2.spatial_padding), padded=True, residual=shortcut)
