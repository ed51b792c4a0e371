"""The blocks of image models: the UNets of DDPM and Stable Diffusion, AutoencoderKL, and Flux 2's VAE."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.autoencoders.vae import Decoder, Encoder
from diffusers.models.controlnets.controlnet import ControlNetModel
from diffusers.models.downsampling import Downsample2D
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.unets.unet_2d import UNet2DModel
from diffusers.models.unets.unet_2d_condition import UNet2DConditionModel
from diffusers.models.upsampling import Upsample2D
from torch import Tensor

from kitchen_models._diffusers import convolution, norms, residual_block
from kitchen_models._diffusers.override import Change, Fusion, Options, stock_forward
from kitchen_models._diffusers.twins import Twin, twin


def _fuse_model(model: Any, options: Options) -> Iterator[Change]:
    """Activations stay channels-last from the first convolution to the last."""
    if not options.convolutions:
        return
    if type(model) is not ControlNetModel:
        yield from norms.plan_last_group_norm(model.conv_norm_out, model.conv_act)
    for module in model.modules():
        if type(module) in (ResnetBlock2D, Upsample2D):
            yield from FUSIONS[type(module)](module, options._replace(contiguous=False))
    yield from convolution.plan_all(model, last=getattr(model, "conv_out", None))
    yield from norms.plan_group_norms(model)


def _fuse_resnet(block: Any, options: Options) -> Iterator[Change]:
    if options.convolutions and residual_block.fits(block) and not (block.up or block.down):
        yield Change(block, _resnet, (options.int8,))
        yield from residual_block.plan_parts(block, options.int8, options.contiguous)


def _resnet(
    block: Any, int8: bool, input_tensor: Tensor, temb: Tensor | None, *args: Any, **kwargs: Any
) -> Tensor:
    if (
        (temb is None) != (block.time_emb_proj is None)
        or (block.training and block.dropout.p)
        or not residual_block.is_intact(block)
    ):
        return stock_forward(block, input_tensor, temb, *args, **kwargs)
    item_bias = modulation = None
    if temb is not None:
        time = block.time_emb_proj(temb if block.skip_time_act else block.nonlinearity(temb))
        time = time.expand(len(input_tensor), -1)
        if block.time_embedding_norm == "scale_shift":
            modulation = time.chunk(2, 1)
        else:
            item_bias = time
    out = residual_block.forward(block, input_tensor, int8, item_bias, modulation)
    return out if block.output_scale_factor == 1 else out / block.output_scale_factor


def _conv_of(upsampler: Any) -> Any:
    return upsampler.conv if upsampler.name == "conv" else upsampler.Conv2d_0


def _fuse_upsampler(module: Any, options: Options) -> Iterator[Change]:
    is_plain = module.interpolate and module.norm is None and not module.use_conv_transpose
    if options.convolutions and module.use_conv and is_plain:
        yield Change(module, _upsample, (options.int8,), "upsampling in the convolution")
        yield from convolution.plan(_conv_of(module), contiguous=options.contiguous, int8=options.int8)


def _upsample(
    module: Any, int8: bool, hidden_states: Tensor, output_size: Any = None, *args: Any, **kwargs: Any
) -> Tensor:
    if output_size is not None and tuple(output_size) != tuple(2 * n for n in hidden_states.shape[2:]):
        return stock_forward(module, hidden_states, output_size, *args, **kwargs)
    return convolution.convolve_doubled(_conv_of(module), hidden_states, int8)


def _fuse_downsampler(module: Any, options: Options) -> Iterator[Change]:
    if options.convolutions and module.use_conv and module.padding == 0 and module.norm is None:
        yield Change(module, _downsample)


def _downsample(module: Any, hidden_states: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
    return convolution.convolve(module.conv, hidden_states, pad_after=True)


def twins() -> Iterator[Twin]:
    widths: dict[str, Any] = {"block_out_channels": (4, 8), "layers_per_block": 1, "norm_num_groups": 2}
    yield twin(Encoder(down_block_types=("DownEncoderBlock2D",) * 2, **widths), torch.randn(1, 3, 4, 6))
    yield twin(Decoder(up_block_types=("UpDecoderBlock2D",) * 2, **widths), torch.randn(1, 3, 2, 3))
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    inputs = torch.randn(2, 4, 4, 4), torch.tensor([3, 500])
    unet = UNet2DModel(in_channels=4, resnet_time_scale_shift="scale_shift", **blocks, **widths)
    yield twin(unet, *inputs, return_dict=False)
    yield twin(
        UNet2DConditionModel(mid_block_type=None, **blocks, **widths), *inputs, None, return_dict=False
    )


FUSIONS: dict[type, Fusion] = {
    **dict.fromkeys((Encoder, Decoder, UNet2DModel, UNet2DConditionModel, ControlNetModel), _fuse_model),
    ResnetBlock2D: _fuse_resnet,
    Upsample2D: _fuse_upsampler,
    Downsample2D: _fuse_downsampler,
}
