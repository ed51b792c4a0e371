"""Puts each VAE that ComfyUI loads on the kernels, and tells ComfyUI what a decode then needs."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import kitchen_core as ck
from kitchen_core._sdk import MAX_EXACT_HEAD_DIM
from kitchen_models._steps.convolve import HALVES
from kitchen_models.comfyui import _layers, _norms, _tally, _wan
from kitchen_models.comfyui._convolutions import CHANNELS_LAST, convolve
from kitchen_models.comfyui._hooking import Site, find

IMAGE, WAN = "comfy.ldm.modules.diffusionmodules.model", "comfy.ldm.wan.vae"
_ATTENTIONS = ("normal_attention", "pytorch_attention", "xformers_attention")
# The peak of a decode, in tensors of the picture's size with the channels of the last upsampling's result.
_IMAGE_PEAK, _WAN_FRAME_PEAK, _WAN_VIDEO_PEAK = 3.2, 4, 42
_SPARE_BYTES = 256 << 20

# The modules of ComfyUI whose encoders and decoders have passed their check.
_checked: set[str] = set()
_loading: ContextVar[Any] = ContextVar("the VAE that is being made", default=None)


def _attention(stock: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One head, on (B, C, ...)."""
    reason = _layers.obstacle("attention", q)
    if q.shape[1] > MAX_EXACT_HEAD_DIM:
        reason = f"a head is wider than {MAX_EXACT_HEAD_DIM}"
    _tally.count(_tally.ATTENTION, 2 * q.numel() * k.shape[2:].numel(), reason)
    if reason:
        return stock(q.contiguous(), k.contiguous(), v.contiguous())
    return ck.attention(*(x.flatten(2).mT[:, None] for x in (q, k, v)))[:, 0].mT.reshape(q.shape)


def _resnet_block(block: Any, x: Tensor, temb: Tensor | None = None, *carried: Any, **named: Any) -> Tensor:
    fits = (
        x.ndim == 4
        and temb is None
        and not (block.training and block.dropout.p)
        and not _layers.is_trained(block)
    )
    if (
        not fits
        or _layers.obstacle("fp16_conv3d", x)
        or not all(_norms.takes_silu(norm, block.swish) for norm in (block.norm1, block.norm2))
    ):
        return _layers.stock_forward(block, x, temb, *carried, **named)
    h = convolve(block.conv1, _norms.group_norm(block.norm1, x, True))
    h = _norms.group_norm(block.norm2, h, True)
    if block.in_channels != block.out_channels:
        x = (block.conv_shortcut if block.use_conv_shortcut else block.nin_shortcut)(x)
    return convolve(block.conv2, h, residual=x)


def _upsample(module: Any, conv: str, x: Tensor, *carried: Any, **named: Any) -> Tensor:
    if x.ndim != 4 or _layers.obstacle("fp16_conv3d", x):
        return _layers.stock_forward(module, x, *carried, **named)
    return convolve(module.get_submodule(conv), x, upsample=True)


def _doubles(module: Any) -> bool:
    factor = module.scale_factor
    return set(factor if isinstance(factor, Sequence) else [factor]) == {2}


def _upsamples_first(steps: nn.Module) -> bool:
    if type(steps) is not nn.Sequential or len(steps) != 2 or type(first := steps[0]) is not nn.Upsample:
        return False
    return first.mode.startswith("nearest") and _doubles(first)


def _fuse(half: nn.Module) -> None:
    """An encoder or a decoder keeps its channels last, up to its last convolution."""
    _norms.put_on_kernels(half)
    for conv in [module for module in half.modules() if isinstance(module, (nn.Conv2d, nn.Conv3d))][:-1]:
        vars(conv)[CHANNELS_LAST] = True
    module: Any
    for module in half.modules():
        kind = f"{type(module).__module__}.{type(module).__name__}"
        if kind == f"{IMAGE}.ResnetBlock":
            _layers.give_forward(module, _resnet_block)
        elif kind == f"{IMAGE}.Upsample" and module.with_conv and _doubles(module):
            _layers.give_forward(module, _upsample, "conv")
        elif _upsamples_first(module):
            _layers.give_forward(module, _upsample, "1")
        elif _wan.is_block(module):
            _layers.give_forward(module, _wan.block_forward)
        elif _wan.is_conv(module):
            _layers.give_forward(module, _wan.conv_forward)


def _halves(model: nn.Module) -> list[nn.Module]:
    halves = (
        half for name, half in model.named_modules() if name.rpartition(".")[2] in ("encoder", "decoder")
    )
    return [half for half in halves if type(half).__module__ in _checked]


def _put_on_kernels(model: nn.Module) -> None:
    for half in _halves(model):
        _fuse(half)
    known = [getattr(find(IMAGE), name, None) for name in _ATTENTIONS]
    for module in model.modules():
        if (stock := vars(module).get("optimized_attention")) is not None and stock in known:
            vars(module)["optimized_attention"] = partial(_attention, stock)


def _elements_needed(decoder: Any, shape: Sequence[int], scale: int) -> float | None:
    """For one item, of the decoders whose peak has been measured."""
    pixels, home = shape[-2] * shape[-1] * scale**2, type(decoder).__module__
    if home == IMAGE and len(shape) == 4:
        return _IMAGE_PEAK * pixels * decoder.up[0].block[0].in_channels
    if home == WAN and len(shape) == 5:
        width, frames = decoder.head[-1].in_channels, 4 * shape[2] - 3
        # The frames wait on the GPU, and are joined there.
        return pixels * (width * (_WAN_FRAME_PEAK if frames == 1 else _WAN_VIDEO_PEAK) + 8 * frames)
    return None


def _decode_bytes(
    stock: Callable[..., float],
    decoder: Any,
    scale: int,
    device: torch.device,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> float:
    theirs, elements = stock(shape, dtype), _elements_needed(decoder, shape, scale)
    has_kernels = all(
        _layers.has_kernel(op, device) for op in ("fp16_conv3d", "group_norm_silu_pad3d", "attention")
    )
    if elements is None or dtype not in HALVES or not has_kernels:
        return theirs
    return min(theirs, elements * dtype.itemsize + _SPARE_BYTES)


def hook(site: Site) -> None:
    _layers.require_casts()
    find(IMAGE)
    arguments = find("comfy.cli_args:args")

    @site.wrapping("comfy.sd:VAE.__init__", "self", "sd")
    def load(stock: Callable[..., None], vae: Any, *args: Any, **kwargs: Any) -> None:
        token = _loading.set(vae)
        try:
            stock(vae, *args, **kwargs)
        finally:
            _loading.reset(token)
        if not isinstance(model := getattr(vae, "first_stage_model", None), nn.Module):
            return
        _put_on_kernels(model)
        if (decoder := getattr(model, "decoder", None)) in _halves(model):
            scale = vae.spacial_compression_decode()
            vae.memory_used_decode = partial(
                _decode_bytes, vae.memory_used_decode, decoder, scale, vae.device
            )

    @site.wrapping("comfy.model_management:vae_dtype", "device", "allowed_dtypes")
    def vae_dtype(
        stock: Callable[..., torch.dtype], device: Any = None, allowed_dtypes: Any = ()
    ) -> torch.dtype:
        """On RDNA2 ComfyUI falls back to fp32, since PyTorch is slow in bf16 there. The kernels are not."""
        dtype, model = stock(device, allowed_dtypes), getattr(_loading.get(), "first_stage_model", None)
        if (
            dtype != torch.float32
            or arguments.fp32_vae
            or torch.bfloat16 not in allowed_dtypes
            or model is None
        ):
            return dtype
        return (
            torch.bfloat16
            if len(_halves(model)) == 2 and _layers.has_kernel("fp16_conv3d", device)
            else dtype
        )


def hook_family(
    home: str, make: Callable[[Any], nn.Module], run: Callable[[Any], Tensor], site: Site
) -> None:
    """`make` builds a tiny VAE from the module `home`, and `run` encodes and decodes with it."""
    _checked.add(home)
    site.undo.callback(_checked.discard, home)
    _layers.check_twin(lambda: make(find(home)), run, _put_on_kernels)
