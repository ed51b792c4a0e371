"""What works on a stock diffusers model works after Kitchen, or is refused before anything changes."""

import copy
import json
import pickle
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

import kitchen_core as ck
import kitchen_models as km
from kitchen_core._engine.recorder import recording
from measures import nrmse, same_bits
from models.tiny import INT8_ALWAYS, denoise, diffusers, flux, op_counts, varied, wan, wan_inputs, wan_vae

FORMATS = ["int8-convrot", "fp8"]


def flux_pipeline(model, pipeline_class=diffusers.FluxPipeline, **parts):
    absent = dict.fromkeys(("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return pipeline_class(scheduler=scheduler, transformer=model, **absent | parts)


def is_stock(model):
    return not any(isinstance(m, km.QuantizedLinear) or "forward" in vars(m) for m in model.modules())


def test_a_familys_own_feed_forward_is_not_taken_for_the_shared_one():
    model = diffusers.ZImageTransformer2DModel(
        in_channels=4, dim=96, n_layers=1, n_refiner_layers=1, n_heads=3, n_kv_heads=3, cap_feat_dim=8,
        axes_dims=[8, 12, 12], axes_lens=[64, 16, 16],
    ).eval()  # fmt: skip
    nn.init.normal_(model.x_pad_token), nn.init.normal_(model.cap_pad_token)
    inputs = {"x": [torch.randn(4, 1, 6, 6)], "t": torch.tensor([0.3]), "cap_feats": [torch.randn(5, 8)]}
    expected = denoise(model, inputs)[0]
    assert "layers.0.feed_forward.w2" in km.optimize(model).changed
    assert 0 < nrmse(denoise(model, inputs)[0], expected) < 0.02


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (
            lambda pipe: pipe.transformer_2.blocks[1].ffn.net[2].weight.data[0].fill_(torch.nan),
            "2.blocks.1.ffn.net.2",
        ),
        (
            lambda pipe: delattr(pipe.vae.decoder.mid_block.resnets[1], "norm2"),
            "vae.decoder.mid_block.resnets.1",
        ),
    ],
)
def test_a_refused_pipeline_is_unchanged(spoil, named):
    pipe = diffusers.WanPipeline(None, None, wan_vae(), diffusers.DDIMScheduler(), wan(), wan(), 0.5)
    spoil(pipe)
    with pytest.raises(ck.ArgumentError, match=named):
        km.optimize(pipe, attention=km.Attention(tau=1, dense_steps=1))
    assert all(map(is_stock, (pipe.transformer, pipe.transformer_2, pipe.vae)))
    assert not pipe.transformer._forward_pre_hooks


@pytest.mark.parametrize("attention", [INT8_ALWAYS, km.Attention(), km.Attention(tau=1, sparse_from=0)])
def test_perturbed_attention_guidance_skips_one_layer_and_no_other(attention):
    from diffusers.hooks import LayerSkipConfig, apply_layer_skip

    stock, inputs = flux()
    model, plain = copy.deepcopy(varied(stock)), denoise(stock, inputs)
    km.optimize(model.half(), linears=None, attention=attention)
    for each in (stock, model):
        for block in each.transformer_blocks:
            block.attn.is_cross_attention = False
        apply_layer_skip(each, LayerSkipConfig([0], "transformer_blocks", False, True, False))
    expected = denoise(stock, inputs)
    with recording() as calls:
        found = denoise(model, {name: x.half() for name, x in inputs.items()})
    assert nrmse(found - plain, expected - plain) < 0.1
    assert sum("att" in call.op.name for call in calls) == 1


class Watching(torch.overrides.TorchFunctionMode):
    seen = 0

    def __torch_function__(self, func, _types, args=(), kwargs=None):
        self.seen += func is functional.scaled_dot_product_attention
        return func(*args, **kwargs or {})


def test_other_function_modes_see_the_attention_and_do_not_turn_ours_off():
    model, inputs = flux()
    km.optimize(model, attention=INT8_ALWAYS)
    with torch.device("cpu"), Watching() as outer, Watching() as inner, recording() as calls:
        denoise(model, inputs)
    assert outer.seen == inner.seen == op_counts(calls)["int8_attention"] == 2


@pytest.mark.parametrize("first", [False, True], ids=["afterwards", "beforehand"])
def test_a_wrapper_around_pytorchs_attention_still_runs_and_leads_to_ours(first, monkeypatch):
    (model, inputs), seen, native = flux(), [], functional.scaled_dot_product_attention

    def wrapper(query, key, value, **options):
        seen.append(1)
        return native(query, key, value, **options)

    steps = [
        lambda: km.optimize(model, attention=INT8_ALWAYS),
        lambda: monkeypatch.setattr(functional, "scaled_dot_product_attention", wrapper),
    ]
    for step in steps[::-1] if first else steps:
        step()
    seen.clear()
    with recording() as calls:
        denoise(model, inputs)
    assert len(seen) == op_counts(calls)["int8_attention"] == 2


def test_attention_that_never_reaches_pytorchs_is_reported(monkeypatch):
    model, inputs = flux()
    km.optimize(model, attention=INT8_ALWAYS)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", lambda value, **_: value)
    with pytest.warns(ck.FallbackWarning, match="FluxAttnProcessor does not use Kitchen's attention"):
        denoise(model, inputs)


@pytest.mark.parametrize("case", ["pipeline", "model", "interrupted"])
def test_dense_steps_start_again_even_if_time_runs_on(case):
    model, inputs = flux()
    pipe = flux_pipeline(model)
    pipe.set_progress_bar_config(disable=True)
    settings = km.Attention(tau=1, dense_steps=1, sparse_from=0, int8_from=0)
    km.optimize(model if case == "model" else pipe, attention=settings)

    def generate(sigmas, **more):
        with recording() as calls:
            pipe(
                prompt_embeds=inputs["encoder_hidden_states"],
                pooled_prompt_embeds=inputs["pooled_projections"],
                height=32, width=32, sigmas=sigmas, output_type="latent", **more,
            )  # fmt: skip
        return [call.op.name for call in calls if "att" in call.op.name]

    if case == "interrupted":
        with pytest.raises(ZeroDivisionError):
            generate([0.9, 0.8], callback_on_step_end=lambda _pipe, step, *_: {"unused": 1 / (1 - step)})
    else:
        generate([0.9, 0.8])
    assert generate([0.3, 0.2]) == ["int8_attention"] * 2 + ["sol_attn"] * 2


def test_every_model_of_a_pipeline_is_in_the_report():
    controlnet = diffusers.FluxControlNetModel(
        in_channels=4, num_layers=1, num_single_layers=0, attention_head_dim=32, num_attention_heads=2,
        joint_attention_dim=16, pooled_projection_dim=16,
    )  # fmt: skip
    pipe = flux_pipeline(
        flux()[0], diffusers.FluxControlNetPipeline, controlnet=[controlnet], text_encoder=t5()
    )
    report = km.optimize(pipe)
    assert report.changed["controlnet.nets.0.transformer_blocks.0"] == "fused block"
    assert "text_encoders=True" in report.kept["text_encoder"]
    assert is_stock(pipe.text_encoder)
    assert any(name.startswith("text_encoder.") for name in km.optimize(pipe, text_encoders=True).changed)


def pixart():
    model = diffusers.PixArtTransformer2DModel(
        num_attention_heads=2, attention_head_dim=16, num_layers=1, cross_attention_dim=32, sample_size=4
    )
    return model, {
        "hidden_states": torch.randn(1, 4, 4, 4), "encoder_hidden_states": torch.randn(1, 3, 32),
        "timestep": torch.tensor([7]),
    }  # fmt: skip


@pytest.mark.parametrize(
    "build", [flux, pixart, lambda: (wan(), wan_inputs())], ids=["flux", "pixart", "wan"]
)
@pytest.mark.parametrize("linears", FORMATS)
@pytest.mark.parametrize("exclude", [(), "to_k"])
def test_projections_are_fused_after_quantizing(build, linears, exclude):
    model, inputs = build()
    km.quantize(model.eval(), linears, exclude=exclude)
    expected = denoise(model, inputs)
    model.fuse_qkv_projections()
    fused = [module for name, module in model.named_modules() if name.endswith("kv")]
    assert any(isinstance(layer, km.QuantizedLinear) for layer in fused) or exclude
    # Beside a float layer the others are dequantized, and their activations are no longer rounded.
    assert nrmse(denoise(model, inputs), expected) < (0.02 if exclude else 1e-6)
    model.unfuse_qkv_projections()
    assert same_bits(denoise(model, inputs), expected)


@pytest.mark.parametrize("linears", FORMATS)
@pytest.mark.parametrize("layer", ["to_qkv", "to_out.0"])
def test_a_lokr_adapter(linears, layer):
    stock, inputs = flux()
    model, plain, key = (
        copy.deepcopy(stock),
        denoise(stock, inputs),
        f"transformer.transformer_blocks.0.attn.{layer}",
    )
    adapter = {
        f"{key}.lokr_w1": torch.randn(24 if layer == "to_qkv" else 8, 8),
        f"{key}.lokr_w2": torch.randn(8, 8) / 4,
    }
    km.optimize(model, linears=linears)
    for each in (stock, model):
        each.load_lora_adapter(dict(adapter))
    assert nrmse(denoise(model, inputs) - plain, denoise(stock, inputs) - plain) < 0.1


@pytest.mark.parametrize("linears", FORMATS)
def test_layerwise_casting_leaves_the_codes(linears):
    model, inputs = flux()
    km.optimize(model, linears=linears)
    expected, layer = denoise(model, inputs), model.transformer_blocks[0].attn.to_q
    weight = layer.dequantize()
    model.enable_layerwise_casting(
        torch.float8_e5m2, torch.float32, skip_modules_pattern=("embed", "norm", "^proj_out")
    )
    assert same_bits(denoise(model, inputs), expected)
    assert same_bits(layer.dequantize(), weight)


@pytest.mark.parametrize("linears", FORMATS)
def test_a_control_lora_widens_the_first_layer(linears):
    stock, inputs = flux()
    stock.x_embedder = nn.Linear(16, 64)
    model, inputs["hidden_states"] = copy.deepcopy(stock), torch.randn(1, 20, 32)
    assert "x_embedder" in km.optimize(model, linears=linears, include="x_embedder").kept
    lora = {"lora_A": torch.randn(2, 32) / 4, "lora_B": torch.randn(64, 2)}
    for each in (stock, model):
        flux_pipeline(each).load_lora_weights(
            {f"transformer.x_embedder.{k}.weight": v for k, v in lora.items()}
        )
    assert nrmse(denoise(model, inputs), denoise(stock, inputs)) < 0.02


@pytest.mark.parametrize(
    ("linears", "saving", "loading"),
    [
        ("int8-convrot", {}, {}),
        ("fp8", {"max_shard_size": "16KB", "variant": "small"}, {"variant": "small"}),
        ("int8-convrot", {"safe_serialization": False}, {"device_map": "cpu", "use_safetensors": False}),
    ],
)
def test_a_saved_model_loads_with_the_same_bits(linears, saving, loading, tmp_path):
    wan().save_pretrained(tmp_path / "float")
    model = diffusers.WanTransformer3DModel.from_pretrained(tmp_path / "float", torch_dtype=torch.float16)
    km.quantize(model, linears)
    inputs = wan_inputs(torch.float16, side=4)
    # The second time, it saves a model that it loaded.
    for folder in (tmp_path / "first", tmp_path / "second"):
        model.save_pretrained(folder, **saving)
        loaded, notes = type(model).from_pretrained(
            folder, torch_dtype=torch.float16, output_loading_info=True, **loading
        )
        assert not any(notes.values())
        assert same_bits(denoise(loaded, inputs), denoise(model, inputs))
        model = loaded
    assert nrmse(denoise(copy.deepcopy(model).half(), inputs), denoise(model, inputs)) < 0.01
    km.load(model, tmp_path / "float")
    model.save_pretrained(tmp_path / "floats-again")
    assert "quantization_config" not in json.loads((tmp_path / "floats-again" / "config.json").read_text())


def t5():
    import transformers

    config = transformers.T5Config(vocab_size=8, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    return transformers.T5EncoderModel(config).eval()


def test_a_saved_pipeline_loads_with_its_text_encoder(tmp_path):
    (model, inputs), text = flux(), torch.arange(6)[None]
    pipe = flux_pipeline(model, text_encoder_2=t5())
    km.optimize(pipe)
    assert km.quantize(pipe.text_encoder_2).changed
    pipe.save_pretrained(tmp_path, variant="mine")
    absent = {name: None for name, part in pipe.components.items() if part is None}
    loaded = diffusers.FluxPipeline.from_pretrained(tmp_path, variant="mine", **absent)
    assert (tmp_path / "text_encoder_2" / "model.mine.safetensors").exists()
    km.optimize(loaded)
    torch.testing.assert_close(loaded.transformer.state_dict(), model.state_dict(), rtol=0, atol=0)
    # PyTorch's own float layers sum in another order on weights that are mapped from a file.
    assert nrmse(denoise(loaded.transformer, inputs), denoise(model, inputs)) < 1e-4
    assert nrmse(loaded.text_encoder_2(text)[0], pipe.text_encoder_2(text)[0]) < 0.03


def test_an_optimized_model_can_be_pickled():
    model, inputs = wan(num_layers=1), wan_inputs(side=4)
    km.optimize(model, attention=km.Attention(tau=1, dense_steps=1))
    assert same_bits(denoise(pickle.loads(pickle.dumps(model)), inputs), denoise(model, inputs))


def test_a_saved_model_needs_kitchen_imported_in_either_order(tmp_path):
    model = flux()[0]
    km.quantize(model)
    model.save_pretrained(tmp_path)
    load = f"diffusers.FluxTransformer2DModel.from_pretrained({str(tmp_path)!r})"
    check = f"assert type({load}.transformer_blocks[0].attn.to_q) is kitchen_models.QuantizedLinear"
    refused = f"import diffusers, pytest\nwith pytest.raises(ValueError, match='got kitchen_models'): {load}"
    for script in (
        f"import kitchen_models, diffusers\n{check}",
        f"{refused}\nimport kitchen_models\n{check}",
    ):
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "extra", [{}, {"stray": torch.ones(1)}, {"__marker__": torch.empty(0)}], ids=["alone", "stray", "marker"]
)
def test_from_single_file_names_the_tensor_that_is_missing(extra, tmp_path):
    model, path = wan(), tmp_path / "wan.safetensors"
    state = model.state_dict() | extra
    del state["blocks.0.attn2.to_k.bias"]
    save_file(state, path)
    with pytest.raises(
        km.CheckpointError, match=r"lacks blocks\.0\.attn2\.to_k\.bias($|; it has no place .* stray$)"
    ):
        km.from_single_file(type(model), path, dict(model.config))


@pytest.mark.parametrize("prefix", ["", "_orig_mod.", "model.diffusion_model._orig_mod."])
def test_from_single_file_passes_over_markers_and_a_compiled_models_prefix(prefix, tmp_path):
    (model, inputs), path = flux(), tmp_path / "flux.safetensors"
    km.quantize(model)
    state = model.state_dict() | {"__index_timestep_zero__": torch.empty(0)}
    save_file({prefix + key: value for key, value in state.items()}, path)
    loaded = km.from_single_file(type(model), path, dict(model.config), dtype=torch.float32)
    assert same_bits(denoise(loaded, inputs), denoise(model, inputs))
