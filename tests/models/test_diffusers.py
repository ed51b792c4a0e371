"""optimize() on small models from the real diffusers."""

import copy
import subprocess
import sys

import pytest
import torch

import kitchen_core as ck
import kitchen_models as km
from backends import poisoned_allocations
from kitchen_core._engine.recorder import recording
from kitchen_core._machine import discovery
from measures import nrmse, same_bits
from models.tiny import (
    INT8_ALWAYS,
    denoise,
    diffusers,
    flux,
    h3_inputs,
    h3_transformer,
    offload,
    op_counts,
    varied,
    wan,
    wan_inputs,
    wan_vae,
)

SPARSE_ALWAYS = km.Attention(tau=1.0, sparse_from=0, int8_from=0)


@pytest.mark.parametrize("attention", [INT8_ALWAYS, SPARSE_ALWAYS], ids=["dense", "sparse"])
def test_wan_matches_its_float_version(backend, attention):
    model, inputs = wan(), wan_inputs(frames=3 if attention.tau is None else 11)
    expected = denoise(model, inputs)
    km.optimize(model, attention=attention)
    model.to(backend.device, torch.float16)
    inputs = {name: x.to(backend.device, torch.float16) for name, x in inputs.items()}
    with backend.running() as calls:
        out = denoise(model, inputs)
    assert nrmse(out.cpu(), expected) < 0.01
    counts, sparse = op_counts(calls), 2 * (attention.tau is not None)
    assert (counts["int8_gemm"], counts["quantize_int8_activation"]) == (20, 14)
    assert (counts["sol_attn"], counts["int8_attention"]) == (sparse, 4 - sparse)
    assert any("rope" in name for name in counts)


def test_wan_vae_matches_its_float_version(backend):
    vae, video, latents = wan_vae(), torch.rand(1, 3, 5, 8, 8) * 2 - 1, torch.randn(1, 4, 3, 2, 2)
    with torch.no_grad():
        expected = vae.encode(video).latent_dist.mean, vae.decode(latents).sample
        km.optimize(vae.to(backend.device, torch.float16))
        with backend.running() as calls:
            encoded = vae.encode(video.to(backend.device, torch.float16)).latent_dist.mean
            decoded = vae.decode(latents.to(backend.device, torch.float16)).sample
    assert nrmse(encoded.cpu(), expected[0]) < 0.005
    assert nrmse(decoded.cpu(), expected[1]) < 0.005
    assert decoded.is_contiguous()
    assert set(op_counts(calls)) == {
        "attention",
        "fp16_conv3d",
        "rms_norm_silu_pad3d",
        "rms_norm_silu_pad3d_out",
    }


def test_pytorch_is_kept_for_convolutions_and_fp8_products_that_have_no_kernel(simulated, monkeypatch):
    for op in ("fp16_conv3d", "scaled_mm_fp8"):
        del discovery.kernels[op]
    monkeypatch.delenv("KITCHEN_STRICT", raising=False)
    vae, layer, latents, x = wan_vae(), torch.nn.Linear(16, 8), torch.randn(1, 4, 2, 2, 2), torch.randn(3, 16)
    with torch.no_grad(), recording() as calls:
        expected = vae.decode(latents).sample, layer(x)
        km.optimize(vae.half())
        km.quantize(layer, "fp8")
        with pytest.warns(ck.FallbackWarning, match="PyTorch in place of fp16_conv3d"):
            assert nrmse(vae.decode(latents.half()).sample, expected[0]) < 0.005
        with pytest.warns(ck.FallbackWarning, match="PyTorch in place of scaled_mm_fp8"):
            assert nrmse(layer(x), expected[1]) < 0.05
    assert {call.choice.backend for call in calls} == {"hip"}


@pytest.mark.parametrize("kind", ["batch", "timestep-per-token", "image", "fused-qkv", "no-cross-norm"])
def test_fused_wan_blocks_are_exact(kind):
    changes = {
        "image": {"image_dim": 16, "added_kv_proj_dim": 128},
        "no-cross-norm": {"cross_attn_norm": False},
    }
    model, inputs = wan(**changes.get(kind, {})), wan_inputs(batch=2)
    if kind == "timestep-per-token":
        inputs["timestep"] = torch.rand(2, 75) * 1000
    elif kind == "image":
        inputs["encoder_hidden_states"] = torch.randn(2, 512, 32)
        inputs["encoder_hidden_states_image"] = torch.randn(2, 5, 16)
    elif kind == "fused-qkv":
        model.fuse_qkv_projections()
    expected = denoise(model, inputs)
    report = km.optimize(model, linears=None, attention=None)
    assert report.changed == dict.fromkeys(["blocks.0", "blocks.1"], "fused block")
    assert 0 < nrmse(denoise(model, inputs), expected) < 2e-6


def h3_vae():
    return varied(
        diffusers.AutoencoderKLMiniMaxH3(
            block_out_channels=(8, 16, 16), layers_per_block=1, spatial_downsample_factors=(2, 2, 1),
            temporal_downsample_factors=(2, 2, 1), norm_num_groups=4, decoder_num_layers=1,
            decoder_num_attention_heads=1,
        )
    )  # fmt: skip


VAES = {
    "wan-2.1": wan_vae,
    "wan-2.2": lambda: wan_vae(is_residual=True, patch_size=2, in_channels=12, out_channels=12),
    "qwen-image": lambda: wan_vae(diffusers.AutoencoderKLQwenImage),
    "h3": h3_vae,
}


@pytest.mark.parametrize("name", VAES)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.float16, 5e-3)])
def test_every_vae_keeps_its_causal_padding_and_cache(name, dtype, error):
    vae, video = VAES[name](), torch.rand(2, 3, 9, 16, 16) * 2 - 1

    def round_trip(video):
        latents = vae.encode(video).latent_dist.mean
        return latents, latents if name == "h3" else vae.decode(latents).sample

    with torch.no_grad():
        expected = round_trip(video)
        report = km.optimize(vae.to(dtype))
        with recording() as calls:
            found = round_trip(video.to(dtype))
    assert all(nrmse(a, b) < error for a, b in zip(found, expected, strict=True))
    assert ("fp16_conv3d" in op_counts(calls)) == (dtype == torch.float16)
    assert ("encoder.conv_in" in report.kept) == (dtype == torch.float32)
    assert any("norm" in op for op in op_counts(calls))
    # As a user who forgets no_grad does.
    assert nrmse(round_trip(video[:1].to(dtype))[1], expected[1][:1]) < error


def test_a_tiled_decode_and_one_under_autocast():
    vae, latents = wan_vae(scale_factor_spatial=4), torch.randn(1, 4, 2, 5, 5)
    vae.enable_tiling(16, 16, 12, 12)
    with torch.no_grad():
        expected = vae.decode(latents).sample
        km.optimize(vae)
        assert nrmse(vae.decode(latents).sample, expected) < 1e-5
        with torch.autocast("cpu", torch.float16), recording() as calls:
            assert nrmse(vae.decode(latents).sample, expected) < 5e-3
    assert "fp16_conv3d" in op_counts(calls)


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32,), down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",),
        layers_per_block=1, cross_attention_dim=16, attention_head_dim=2,
    )  # fmt: skip
    return model, {
        "sample": torch.randn(1, 4, 6, 6), "timestep": 5, "encoder_hidden_states": torch.randn(1, 7, 16),
        "encoder_attention_mask": torch.arange(7)[None] < 4,
    }  # fmt: skip


def h3():
    return h3_transformer(), h3_inputs()


@pytest.mark.parametrize("build", [flux, unet, h3])
def test_other_denoisers(build):
    model, inputs = build()
    expected = denoise(varied(model), inputs)
    km.optimize(model, attention=INT8_ALWAYS)
    with recording() as calls:
        assert nrmse(denoise(model, inputs), expected) < 0.01
    assert op_counts(calls)["int8_attention"] == 2
    assert op_counts(calls)["int8_gemm"] >= 10


def test_a_pipeline_is_dense_in_the_first_steps_of_every_generation():
    vae = wan_vae(scale_factor_spatial=4, scale_factor_temporal=2)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.WanPipeline(None, None, vae, scheduler, wan(num_layers=1), wan(num_layers=1), 0.5)
    pipe.set_progress_bar_config(disable=True)
    prompt, negative = torch.randn(2, 1, 9, 32)

    def generate():
        return pipe(
            prompt_embeds=prompt, negative_prompt_embeds=negative, height=32, width=32, num_frames=3,
            num_inference_steps=4, output_type="pt", generator=torch.Generator().manual_seed(0),
        ).frames  # fmt: skip

    expected = generate()
    km.optimize(pipe, attention=km.Attention(tau=1.0, dense_steps=3, sparse_from=0, int8_from=10))
    report = km.optimize(pipe, attention=km.Attention(tau=1.0, dense_steps=1, sparse_from=0, int8_from=10))
    assert "transformer_2.blocks.0.attn1" in report.changed
    for _ in range(2):
        with recording() as calls:
            assert nrmse(generate(), expected) < 0.02
        # Guidance runs the model twice a step, and the second model takes over half-way.
        kinds = [call.op.name for call in calls if call.op.name in ("int8_attention", "sol_attn")]
        assert kinds == ["int8_attention"] * 2 + ["sol_attn"] * 6
        assert "rms_norm_silu_pad3d_out" in op_counts(calls)
    km.optimize(pipe, attention=None)
    with recording() as calls:
        generate()
    assert not {"int8_attention", "sol_attn"} & set(op_counts(calls))


def test_a_copy_is_independent():
    model, inputs = wan(num_layers=1), wan_inputs()
    km.optimize(model, attention=km.Attention(tau=1.0, dense_steps=1, int8_from=0))
    twin, expected = copy.deepcopy(model), denoise(model, inputs)
    model.to("meta")
    assert same_bits(denoise(twin, inputs), expected)


@pytest.mark.parametrize("attention", [INT8_ALWAYS, SPARSE_ALWAYS], ids=["dense", "sparse"])
def test_compiles_as_one_graph(attention):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, inputs = wan(num_layers=1).to(device), {name: x.to(device) for name, x in wan_inputs().items()}
    km.optimize(model, attention=attention)
    with recording() as expected_calls:
        expected = denoise(model, inputs)
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    with recording() as calls:
        assert nrmse(denoise(model, inputs), expected) < 1e-3
    assert op_counts(calls) == op_counts(expected_calls)


@torch.no_grad()
def test_the_vae_compiles_as_one_graph():
    vae, x = wan_vae().half(), torch.randn(1, 32, 1, 2, 2).half()
    km.optimize(vae)

    def middle(x):
        x = vae.decoder.mid_block(x, [None] * 4, [0])
        return vae.decoder.up_blocks[0].upsamplers[0](x)

    torch.compiler.reset()
    assert nrmse(torch.compile(middle, fullgraph=True, backend="aot_eager")(x), middle(x)) < 1e-3


def test_block_caching_works_and_can_be_removed():
    model, inputs = wan(), wan_inputs()
    km.optimize(model)
    expected = denoise(model, inputs)
    model.enable_cache(diffusers.FirstBlockCacheConfig())
    with model.cache_context("cond"), recording() as calls:
        for _ in range(2):
            assert nrmse(denoise(model, inputs), expected) < 1e-6
    assert op_counts(calls)["int8_gemm"] == 30
    model.disable_cache()
    km.optimize(model)
    assert same_bits(denoise(model, inputs), expected)


@pytest.mark.parametrize("kind", ["sequential", "block_level", "leaf_level"])
@pytest.mark.parametrize("linears", ["int8-convrot", "fp8"])
def test_survives_offloading(kind, linears, tmp_path):
    """To the meta device or the disk, so that on the CPU too a weight is gone until its module runs."""
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    model, vae = wan().half(), wan_vae().half()
    inputs = {name: x.to(device) for name, x in wan_inputs(torch.float16, side=4).items()}
    km.optimize(model, linears=linears, attention=INT8_ALWAYS)
    km.optimize(vae)

    @torch.no_grad()
    def run():
        return vae.decode(denoise(model, inputs)).sample

    model.to(device), vae.to(device)
    expected = run()
    with poisoned_allocations():
        for name, module in {"model": model, "vae": vae}.items():
            offload(module.cpu(), kind, device, tmp_path / name)
        for _ in range(2):
            for gone in (model.blocks[0].attn1.to_q.weight_scale, vae.decoder.conv_in.weight):
                assert gone.is_meta or gone.isnan().all()
            assert same_bits(run(), expected)


@pytest.mark.parametrize("kind", ["model", "block_level", "leaf_level"])
def test_survives_offloading_to_host_memory(gpu, kind):
    model, inputs = wan().half(), gpu.place(wan_inputs(torch.float16, side=4))
    km.optimize(model, attention=INT8_ALWAYS)
    expected = denoise(model.to(gpu.device), inputs)
    offload(model.cpu(), kind, gpu.device)
    assert model.blocks[0].attn1.to_q.weight.is_cpu
    assert same_bits(denoise(model, inputs), expected)


@pytest.mark.parametrize("kind", ["sequential", "block_level"])
def test_offloading_must_come_second(kind):
    model = wan()
    offload(model, kind, torch.device("cpu"))
    for call in (km.optimize, km.quantize):
        with pytest.raises(ck.ArgumentError, match="before you enable offloading"):
            call(model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"linears": "int8"}, "linears is 'int8'"),
        ({"attention": "sol"}, "attention is 'sol'"),
        ({"linears": None, "exclude": "ffn"}, "include or exclude is given"),
        ({"vae": "yes"}, "vae is 'yes'"),
        ({"target": "a/repo"}, "target is of type str"),
        ({"attention": km.Attention(tau=1, dense_steps=2)}, "attention.dense_steps is 2"),
    ],
)
def test_bad_arguments(arguments, message):
    model = torch.nn.Linear(16, 16)
    with pytest.raises(ck.ArgumentError, match=f"optimize: {message}"):
        km.optimize(**{"target": model} | arguments)
    assert type(model) is torch.nn.Linear


def test_importing_needs_no_extra():
    heavy = {"diffusers", "accelerate", "peft", "torch._dynamo"}
    script = f"import sys, kitchen_models; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
