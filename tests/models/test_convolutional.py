"""optimize() on small VAEs and UNets from the real diffusers."""

import copy

import pytest
import torch
from safetensors.torch import save
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import kitchen_models as km
from backends import poisoned_allocations
from kitchen_core._engine.recorder import recording
from measures import nrmse, same_bits
from models.tiny import denoise, diffusers, offload, op_counts, varied

pytestmark = pytest.mark.usefixtures("_without_gradients")
FLOAT32_NOISE = 2e-5


@pytest.fixture
def _without_gradients():
    with torch.no_grad():
        yield


def image_vae(model_class=diffusers.AutoencoderKL, width=8, **changes):
    config = {
        "block_out_channels": (width, width), "down_block_types": ("DownEncoderBlock2D",) * 2,
        "up_block_types": ("UpDecoderBlock2D",) * 2, "layers_per_block": 1, "norm_num_groups": 4,
        "latent_channels": 4, "sample_size": 8,
    }  # fmt: skip
    return varied(model_class(**config | changes))


def ltx_vae(model_class, **changes):
    config = {
        "latent_channels": 4, "block_out_channels": (8, 16), "decoder_block_out_channels": (16, 32),
        "layers_per_block": (1, 1, 1), "decoder_layers_per_block": (1, 1, 1), "patch_size": 1,
        "spatio_temporal_scaling": (True, False), "decoder_spatio_temporal_scaling": (True, False),
        "decoder_inject_noise": (False,) * 3, "upsample_residual": (False,) * 2, "upsample_factor": (1, 1),
    }  # fmt: skip
    return model_class(**config | changes)


def noisy_ltx_vae():
    vae = ltx_vae(
        diffusers.AutoencoderKLLTXVideo,
        timestep_conditioning=True,
        decoder_block_out_channels=(8, 8),
        decoder_inject_noise=(False, False, True),
    )
    for name, parameter in vae.named_parameters():
        if "per_channel_scale" in name:
            parameter.normal_()
    return vae


def hunyuan_vae():
    return diffusers.AutoencoderKLHunyuanVideo(
        latent_channels=4, block_out_channels=(8, 8, 16, 16), layers_per_block=1, norm_num_groups=2
    )


def hunyuan_rms_vae(model_class):
    return model_class(
        latent_channels=4, block_out_channels=(8, 16, 16), layers_per_block=1, spatial_compression_ratio=4,
        temporal_compression_ratio=2,
    )  # fmt: skip


IMAGE, VIDEO, CLIP = (2, 3, 8, 12), (2, 3, 5, 8, 8), (1, 3, 5, 16, 16)
# Each with the shape of its input, and whether its norms are fused.
VAES = {
    "kl": (lambda: image_vae(block_out_channels=(8, 16)), IMAGE, True),
    "flux-2": (lambda: image_vae(diffusers.AutoencoderKLFlux2), IMAGE, True),
    "hunyuan-video": (hunyuan_vae, CLIP, True),
    "hunyuan-1.5": (lambda: hunyuan_rms_vae(diffusers.AutoencoderKLHunyuanVideo15), CLIP, True),
    "hunyuan-refiner": (lambda: hunyuan_rms_vae(diffusers.AutoencoderKLHunyuanImageRefiner), CLIP, True),
    "hunyuan-image": (lambda: diffusers.AutoencoderKLHunyuanImage(3, 3, 4, (32, 64), 1, 2, 8), IMAGE, True),
    "ltx": (lambda: ltx_vae(diffusers.AutoencoderKLLTXVideo), VIDEO, True),
    "ltx-timestep": (noisy_ltx_vae, VIDEO, True),
    "ltx-2": (
        lambda: ltx_vae(
            diffusers.AutoencoderKLLTX2Video, down_block_types=("LTX2VideoDownBlock3D",) * 2,
            downsample_type=("spatiotemporal", "spatial"), block_out_channels=(16, 32),
            spatio_temporal_scaling=(True, True), decoder_spatio_temporal_scaling=(True, True),
            upsample_factor=(2, 2), upsample_residual=(True, True), decoder_causal=False,
        ), VIDEO, True,
    ),
    # Its convolutions are of a subclass.
    "cogvideox": (
        lambda: diffusers.AutoencoderKLCogVideoX(
            block_out_channels=(8,) * 4, latent_channels=4, layers_per_block=1, norm_num_groups=2
        ), VIDEO, False,
    ),
    "tiny": (
        lambda: diffusers.AutoencoderTiny(
            encoder_block_out_channels=(8, 8), decoder_block_out_channels=(8, 8), num_encoder_blocks=(1, 1),
            num_decoder_blocks=(1, 1),
        ), IMAGE, False,
    ),
}  # fmt: skip


def encode(vae, x):
    encoded = vae.encode(x, return_dict=False)[0]
    return encoded.mode() if hasattr(encoded, "logvar") else encoded


def decode(vae, latents):
    # LTX may add noise, which is drawn in the latents' dtype.
    noise = torch.Generator().manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        randn = torch.randn
        patch.setattr(torch, "randn", lambda shape, **like: randn(shape, generator=noise).to(like["dtype"]))
        more = [torch.tensor([0.05, 0.7])] if vae.config.get("timestep_conditioning") else []
        return vae.decode(latents, *more).sample


class OutsideOurOps(TorchDispatchMode):
    """Lists PyTorch's own convolutions and attention. One of Kitchen's ops is opaque to it."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        if func.namespace == "aten" and any(word in func.name() for word in ("conv", "scaled_dot")):
            self.found.append(func.name())
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", VAES)
def test_every_vae_in_both_directions(name):
    build, shape, has_fused_norms = VAES[name]
    vae, x = varied(build()), torch.rand(shape) * 2 - 1
    latents = encode(vae, x)
    # A random encoder's are almost constant, and a GroupNorm would magnify their rounding.
    noise = torch.randn_like(latents)
    picture = decode(vae, noise)
    stock = copy.deepcopy(vae).half()
    km.optimize(vae)
    # In float32 a mistake in the wiring cannot hide behind rounding.
    assert nrmse(encode(vae, x), latents) < FLOAT32_NOISE
    assert nrmse(decode(vae, noise), picture) < FLOAT32_NOISE
    vae.half()
    for step, given, expected in ((encode, x, latents), (decode, noise, picture)):
        with recording() as calls, OutsideOurOps() as outside:
            found = step(vae, given.half())
        assert nrmse(found, expected) < 2 * nrmse(step(stock, given.half()), expected)
        assert found.is_contiguous() or not expected.is_contiguous()
        assert not outside.found
        assert any("norm" in op for op in op_counts(calls)) == has_fused_norms


@pytest.mark.parametrize("name", ["kl", "flux-2", "hunyuan-video", "ltx"])
def test_tiled_and_sliced(name):
    build, shape, _ = VAES[name]
    vae, x = varied(build()), torch.rand(2, *shape[1:-2], 24, 16)
    vae.enable_slicing()
    vae.enable_tiling(*(() if len(shape) == 4 else (16, 16, None, 8, 8)))
    latents = encode(vae, x)
    noise = torch.randn_like(latents)
    picture = decode(vae, noise)
    km.optimize(vae)
    runs = []
    vae.decoder.register_forward_hook(lambda *_: runs.append(1))
    assert nrmse(encode(vae, x), latents) < FLOAT32_NOISE
    assert nrmse(decode(vae, noise), picture) < FLOAT32_NOISE
    assert len(runs) > len(x)


def unet(width=16, **changes):
    config = {
        "block_out_channels": (width, width), "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"), "layers_per_block": 1, "norm_num_groups": 4,
        "cross_attention_dim": 16, "attention_head_dim": 2,
    }  # fmt: skip
    return varied(diffusers.UNet2DConditionModel(**config | changes))


def unet_inputs(dtype=torch.float32, side=6):
    return {
        "sample": torch.randn(2, 4, side, side).to(dtype),
        "timestep": torch.tensor([5, 800]),
        "encoder_hidden_states": torch.randn(2, 7, 16).to(dtype),
    }


def halved(inputs):
    return {name: x.half() if x.is_floating_point() else x for name, x in inputs.items()}


@pytest.mark.parametrize(
    ("changes", "side"),
    [
        ({}, 6),
        # The upsampler is then told a size that is not twice its input's.
        ({"use_linear_projection": True}, 7),
        ({"resnet_time_scale_shift": "scale_shift", "mid_block_scale_factor": 2, "downsample_padding": 0}, 6),
        (
            {
                "down_block_types": ("ResnetDownsampleBlock2D",) * 2,
                "up_block_types": ("ResnetUpsampleBlock2D",) * 2,
            },
            6,
        ),
        ({"act_fn": "gelu"}, 6),
    ],
)
def test_unets(changes, side):
    model, inputs = unet(**changes), unet_inputs(side=side)
    expected = denoise(model, inputs)
    km.optimize(model, linears=None)
    assert 0 < nrmse(denoise(model, inputs), expected) < FLOAT32_NOISE
    with OutsideOurOps() as outside:
        found = denoise(model.half(), halved(inputs))
    assert nrmse(found, expected) < 0.005
    assert found.is_contiguous()
    assert not outside.found


def test_a_unet_that_no_family_knows():
    model = varied(
        diffusers.UNet3DConditionModel(
            block_out_channels=(8, 8), down_block_types=("DownBlock3D",) * 2,
            up_block_types=("UpBlock3D",) * 2,
            layers_per_block=1, norm_num_groups=4, cross_attention_dim=16, attention_head_dim=4,
        )
    )  # fmt: skip
    inputs = unet_inputs() | {"sample": torch.randn(2, 4, 3, 4, 4)}
    expected = denoise(model, inputs)
    km.optimize(model.half(), linears=None)
    with OutsideOurOps() as outside:
        assert nrmse(denoise(model, halved(inputs)), expected) < 0.005
    assert not outside.found


@pytest.mark.parametrize("switch", [True, "int8"])
def test_a_vae_and_a_unet_on_the_kernels(backend, switch):
    vae, model = (
        image_vae(width=64),
        unet(width=64, down_block_types=("DownBlock2D",) * 2, up_block_types=("UpBlock2D",) * 2),
    )
    latents, inputs = torch.randn(1, 4, 2, 3), unet_inputs(side=2)
    expected = decode(vae, latents), denoise(model, inputs)
    reports = km.optimize(vae.half(), vae=switch), km.optimize(model.half(), unet=switch)
    with backend.running() as calls:
        picture = decode(vae.to(backend.device), backend.place(latents.half()))
        noise = denoise(model.to(backend.device), backend.place(halved(inputs)))
    for found, wanted in zip((picture, noise), expected, strict=True):
        assert nrmse(found.cpu(), wanted) < (0.05 if switch == "int8" else 0.01)
    notes = [note for report in reports for name, note in report.changed.items() if "encoder" not in name]
    counts = op_counts(calls)
    assert counts["int8_conv2d"] == notes.count("INT8 convolution") == (13 + 17 if switch == "int8" else 0)
    assert counts["attention"] == 3


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": (2, 4), "padding": "same"},
        {"kernel_size": 3, "padding": (0, 2), "stride": (2, 1), "bias": False},
        {"kernel_size": 3, "padding": 1, "padding_mode": "circular"},
        {"kernel_size": 4, "padding": "valid", "stride": 4},
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_any_plain_convolution(options):
    model, x = nn.Sequential(nn.Conv2d(3, 5, **options)), torch.randn(2, 3, 8, 9)
    expected = model(x)
    assert km.optimize(model.half()).changed == {"0": "convolution"}
    with OutsideOurOps() as outside:
        found = model(x.half())
    assert not outside.found
    assert found.is_contiguous()
    assert nrmse(found, expected) < 2e-3
    assert nrmse(model(x[0].half()), expected[0]) < 2e-3


def test_the_report_names_each_convolution_that_is_left():
    model = nn.Sequential(
        nn.Conv2d(4, 4, 3, groups=2), nn.Conv3d(4, 4, 3, dilation=2), nn.ConvTranspose2d(4, 4, 2)
    ).half()
    model.append(nn.Conv2d(4, 4, 1))
    report = km.optimize(model, unet="int8")
    assert not report.changed
    assert [reason.split()[-1] for reason in report.kept.values()] == [
        "dilation", "dilation", "ConvTranspose2d", "bfloat16", "models",
    ]  # fmt: skip
    changed = km.optimize(unet().half(), linears=None, attention=None, unet=False).changed
    assert set(changed.values()) == {"fused block"}


def convolutions(model):
    return [module for module in model.modules() if isinstance(module, nn.Conv2d)]


def tile_seamlessly(model):
    for conv in convolutions(model):
        conv.padding_mode = "circular"


def tile_sideways(model):
    for conv in convolutions(model):

        def wrapping(x, weight, bias, conv=conv):
            x = functional.pad(x, (conv.padding[1],) * 2 + (0, 0), "circular")
            return functional.conv2d(x, weight, bias, conv.stride, (conv.padding[0], 0))

        conv._conv_forward = wrapping


def add_convolution_lora(model):
    from peft import LoraConfig

    torch.manual_seed(0)
    targets = ["conv1", "conv2", "conv", "conv_shortcut"]
    model.add_adapter(LoraConfig(r=2, lora_alpha=2, target_modules=targets, init_lora_weights=False))


def hook_the_parts(model):
    for name, module in model.named_modules():
        if name.endswith(("conv2", "0.resnets.0.norm1")):
            module.register_forward_hook(lambda _module, _args, out: out / 2)


@pytest.mark.parametrize("alter", [tile_seamlessly, tile_sideways, add_convolution_lora, hook_the_parts])
@pytest.mark.parametrize("first", [False, True], ids=["afterwards", "beforehand"])
def test_what_users_do_to_convolutions_still_works(alter, first):
    stock, inputs = unet(downsample_padding=0), unet_inputs()
    model, plain = copy.deepcopy(stock), denoise(stock, inputs)
    alter(stock)
    expected = denoise(stock, inputs)
    steps = [lambda: km.optimize(model, linears=None, unet="int8"), lambda: alter(model)]
    for step in steps[::-1] if first else steps:
        step()
    assert nrmse(denoise(model.half(), halved(inputs)), expected) < 0.005 < 0.05 < nrmse(plain, expected)


def test_weights_stay_as_they_were_and_new_ones_count():
    vae, other, latents = (
        image_vae(width=64).half(),
        image_vae(width=64).half(),
        torch.randn(1, 4, 2, 2).half(),
    )
    saved = save(vae.state_dict())
    for model in (vae, other):
        km.optimize(model, vae="int8")
    decode(vae, latents)
    assert save(vae.state_dict()) == saved
    vae.load_state_dict(other.state_dict())
    assert same_bits(decode(vae, latents), decode(other, latents))


@pytest.mark.parametrize("kind", ["sequential", "block_level", "leaf_level"])
def test_an_int8_unet_is_offloaded(kind, tmp_path):
    model, inputs = unet(width=64).half(), unet_inputs(torch.float16, side=2)
    km.optimize(model, unet="int8")
    with recording() as expected_calls:
        expected = denoise(model, inputs)
    with poisoned_allocations(), recording() as calls:
        offload(model, kind, torch.device("cpu"), tmp_path)
        gone = model.down_blocks[0].resnets[0].conv1.weight
        assert gone.is_meta or gone.isnan().all()
        assert same_bits(denoise(model, inputs), expected)
    assert op_counts(calls) == op_counts(expected_calls)


@pytest.mark.parametrize("switch", [True, "int8"])
def test_a_decoder_compiles_as_one_graph(switch):
    vae, latents = image_vae(width=64).half(), torch.randn(1, 4, 2, 2).half()
    km.optimize(vae, vae=switch)
    with recording() as expected_calls:
        expected = vae.decoder(latents)
    torch.compiler.reset()
    with recording() as calls:
        assert (
            nrmse(torch.compile(vae.decoder, fullgraph=True, backend="aot_eager")(latents), expected) < 1e-3
        )
    assert op_counts(calls) == op_counts(expected_calls)


def test_the_report_says_when_a_pipeline_upcasts_its_vae():
    absent = dict.fromkeys(("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"))
    pipe = diffusers.StableDiffusionXLPipeline(
        vae=image_vae().half(), unet=unet().half(), scheduler=diffusers.DDIMScheduler(), **absent
    )
    assert "force_upcast" in km.optimize(pipe).kept["vae"]
    assert "vae" not in km.optimize(pipe.to(torch.bfloat16)).kept
