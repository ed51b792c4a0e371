"""Every Conv2d and Conv3d that ComfyUI makes, and a UNet's residual blocks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from kitchen_models._steps import convolve as steps
from kitchen_models.comfyui import _layers, _norms, _tally
from kitchen_models.comfyui._hooking import Site, find

# On a convolution whose result may have its channels last. Other code may call `view`, so it gets a copy.
CHANNELS_LAST = "_kitchen_channels_last"
_OPS = "comfy.ops:disable_weight_init"


def _obstacle(conv: Any, x: Tensor) -> str | None:
    if x.ndim != len(conv.stride) + 2:
        return "its input has no batch axis"
    return _layers.obstacle("fp16_conv3d", x) or steps.obstacle(conv)


def _count(out: Tensor, weight: Tensor, reason: str | None) -> Tensor:
    _tally.count(_tally.CONVOLUTIONS, out.numel() * weight.shape[1:].numel(), reason)
    return out


def _run(conv: Any, x: Tensor, weight: Tensor, bias: Tensor | None, front: int = 0, **terms: Any) -> Tensor:
    padding = steps.padding_of(conv.padding, weight)
    if conv.padding_mode != "zeros":
        x = functional.pad(x, conv._reversed_padding_repeated_twice, conv.padding_mode)
        padding = steps.padding_of(0, weight)
    padding = ((padding[0][0] + front, padding[0][1]), *padding[1:])
    if x.dtype in steps.HALVES:
        return _count(steps.run(x, weight, bias, conv.stride, padding, **terms), weight, None)
    # A twin's: PyTorch's convolution, in the kernel's layout.
    out = steps.in_steps(lambda x: steps.run(x, weight, bias, conv.stride, padding), x, **terms)
    return out.movedim(1, -1).contiguous().movedim(-1, 1)


def convolve(conv: Any, x: Tensor, **terms: Any) -> Tensor:
    """`conv(x)` with the terms of `in_steps`. The result may have its channels last."""
    fits = _layers.is_bare(conv) and isinstance(conv, nn.Conv2d) and steps.is_usual_3x3(conv)
    if not fits or _obstacle(conv, x) or _layers.is_trained(conv):
        return steps.in_steps(conv, x, **terms)
    with _layers.weights(conv, x) as (weight, bias):
        return _run(conv, x, weight, bias, **terms)


def convolve_causally(conv: Any, x: Tensor, front: int, residual: Tensor | None = None) -> Tensor:
    """With `front` frames of zeros before x. A lone frame meets only the last taps."""
    with _layers.weights(conv, x) as (weight, bias):
        if x.shape[2] == 1:
            weight, front = weight[:, :, front:], 0
        return _run(conv, x, weight, bias, front, residual=residual)


def hook(site: Site) -> None:
    def forward(
        stock: Callable[..., Tensor],
        conv: Any,
        input: Tensor,
        weight: Tensor,
        bias: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        is_causal = kwargs == {"autopad": "causal_zero"}
        reason = _obstacle(conv, input)
        if args or not (is_causal or kwargs in ({}, {"autopad": None})):
            reason = "it has arguments that Kitchen does not know"
        elif type(weight) not in (Tensor, nn.Parameter) or weight.dtype != input.dtype:
            reason = reason or "its weight is of another type than its input"
        elif torch.is_grad_enabled() and weight.requires_grad:
            reason = "it needs gradients"
        if reason:
            return _count(stock(conv, input, weight, bias, *args, **kwargs), weight, reason)
        out = _run(conv, input, weight[:, :, -input.shape[2] :] if is_causal else weight, bias)
        return out if CHANNELS_LAST in vars(conv) else out.contiguous()

    for kind in ("Conv2d", "Conv3d"):
        site.wrapping(f"{_OPS}.{kind}._conv_forward", "self", "input", "weight", "bias")(forward)
    _layers.check_twin(
        lambda: find(f"{_OPS}.Conv3d")(2, 3, 3, padding=(0, 1, 1)),
        lambda conv: conv(torch.randn(1, 2, 1, 4, 4), autopad="causal_zero"),
        lambda _: None,
    )


def _is_plain_block(block: Any) -> bool:
    steps_in, steps_out = block.in_layers, block.out_layers
    return (
        not (
            block.updown
            or block.use_scale_shift_norm
            or block.skip_t_emb
            or (block.training and steps_out[2].p)
        )
        and all(
            type(part) is nn.Sequential and not _layers.is_overridden(part) for part in (steps_in, steps_out)
        )
        and (len(steps_in), len(steps_out)) == (3, 4)
        and all(_norms.takes_silu(part[0], part[1]) for part in (steps_in, steps_out))
    )


def hook_unet(site: Site) -> None:
    """A block's result is contiguous, since other nodes patch what passes between blocks."""
    _layers.require_casts()
    path = "comfy.ldm.modules.diffusionmodules.openaimodel:ResBlock"

    @site.wrapping(f"{path}._forward", "self", "x", "emb")
    def forward(stock: Callable[..., Tensor], block: Any, x: Tensor, emb: Tensor) -> Tensor:
        if x.ndim != 4 or _layers.obstacle("fp16_conv3d", x) or not _is_plain_block(block):
            return stock(block, x, emb)
        if _layers.is_trained(block) or (timestep := block.emb_layers(emb)).shape[:-1] != x.shape[:1]:
            return stock(block, x, emb)
        x = x.contiguous(memory_format=torch.channels_last)
        (norm1, _, conv1), (norm2, _, _, conv2) = block.in_layers, block.out_layers
        h = convolve(conv1, _norms.group_norm(norm1, x, True), item_bias=timestep.to(x.dtype))
        return convolve(
            conv2, _norms.group_norm(norm2, h, True), residual=block.skip_connection(x)
        ).contiguous()

    _layers.check_twin(
        lambda: find(path)(32, 8, 0.0, 64),
        lambda block: block(torch.randn(2, 32, 3, 4), torch.randn(2, 8)),
        lambda _: None,
    )
