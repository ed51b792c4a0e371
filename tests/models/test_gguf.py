"""GGUF files that the gguf package wrote, and the layers that diffusers loads from them."""

import copy
import struct
import tracemalloc

import pytest
import torch
from torch import nn

import kitchen_models as km
from kitchen_core._cli import main
from low_bit import GGUF_IDS, gguf_values, random_weight
from measures import nrmse
from models.low_bit_files import gguf, write_gguf
from models.tiny import denoise, diffusers, flux, op_counts, wan, wan_inputs


def test_every_type_reads_as_the_gguf_package_decodes_it(tmp_path, capsys):
    blocks = {name: random_weight(name, 3, 512).data for name in GGUF_IDS}
    floats = torch.randn(2, 3, 4, 5, 6)
    others = {
        "f32": floats,
        "f16": (floats, "F16"),
        "bf16": (floats, "BF16"),
        "table": (blocks["Q4_K"], "Q4_K"),
    }
    path = write_gguf(
        tmp_path / "m.gguf", {f"{name}.weight": (data, name) for name, data in blocks.items()} | others
    )
    with km.Checkpoint(path) as file:
        for name, data in blocks.items():
            assert torch.equal(file[f"{name}.weight"].dequantize(), gguf_values(data, GGUF_IDS[name]))
        assert torch.equal(file["table"], gguf_values(blocks["Q4_K"], 12))
        for name, dtype in (("f32", torch.float32), ("f16", torch.float16), ("bf16", torch.bfloat16)):
            assert torch.equal(file[name], floats.to(dtype))
        assert file.metadata == {"general.architecture": "test"}
    assert main(["inspect", str(path)]) == 0
    assert "gguf-IQ4_XS" in capsys.readouterr().out


@pytest.mark.parametrize("recode", [False, True])
def test_flattened_tensors_and_lost_axes_load(recode, tmp_path, backend):
    model = nn.ModuleDict(
        {
            "straddles": nn.Linear(320, 8, False),
            "whole": nn.Linear(512, 4, False),
            "conv": nn.Conv2d(16, 16, 3, bias=False),
        }
    )
    model.table = nn.Parameter(torch.zeros(1, 1, 6))
    shapes = {f"model.diffusion_model.{name}.weight": layer.weight.shape for name, layer in model.items()}
    blocks = {key: random_weight("Q5_K", shape.numel() // 256, 256).data for key, shape in shapes.items()}
    tensors = {key: (data, "Q5_K") for key, data in blocks.items()} | {
        "model.diffusion_model.table": torch.ones(6)
    }
    report = km.load(model, write_gguf(tmp_path / "m.gguf", tensors, shapes), recode=recode)
    straddles, whole, conv = (gguf_values(blocks[key], 13).view(shape) for key, shape in shapes.items())
    assert (list(report.kept), model.table.tolist()) == (["conv"], [[[1] * 6]])
    assert torch.equal(model.conv.weight, conv)
    for layer, values in ((model.straddles, straddles), (model.whole, whole)):
        x = torch.randn(9, layer.in_features)
        with backend.running() as calls:
            found = layer.to(backend.device, torch.half)(backend.place(x.half()))
        assert nrmse(found.cpu(), x @ values.T) < 0.015
        assert ("int8_gemm" in op_counts(calls)) == recode


def wan_file(tmp_path):
    model = wan()
    tensors = {
        key: (value, "Q8_0" if "attn" in key else "Q4_1") if "blocks" in key and value.ndim == 2 else value
        for key, value in model.state_dict().items()
    }
    model.save_config(tmp_path)
    return model, write_gguf(tmp_path / "wan.gguf", tensors)


def test_optimize_takes_over_what_diffusers_loaded(tmp_path, backend):
    stock, path = wan_file(tmp_path)
    config = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
    model = type(stock).from_single_file(str(path), config=str(tmp_path), quantization_config=config).eval()
    inputs = wan_inputs(frames=1, side=8)
    expected = denoise(model, inputs)
    ours = km.from_single_file(type(stock), path, tmp_path, dtype=torch.float32)
    assert nrmse(denoise(ours, inputs), expected) < 1e-3

    report = km.optimize(model, unet=False, attention=None, recode=True)
    assert report.changed["blocks.0.ffn.net.2"] == "gguf-Q4_1, recoded to INT8"
    assert report.changed["blocks.0"] == "fused block"
    assert not [name for name in report.kept if name.startswith("blocks")]
    with backend.running() as calls:
        found = denoise(model.to(backend.device), backend.place(inputs))
    assert nrmse(found.cpu(), expected) < 0.015
    assert op_counts(calls)["recode_packed"] == 20


def test_a_model_that_was_taken_over_is_copied_saved_and_cast(tmp_path):
    stock, inputs = flux()
    stock.x_embedder, inputs["hidden_states"] = nn.Linear(32, 64), torch.randn(1, 20, 32)
    stock.register_to_config(in_channels=32, out_channels=4)
    stock.save_config(tmp_path)
    tensors = {
        key: (value, "BF16" if "to_q" in key else "Q8_0") if value.shape[1:] in ((32,), (64,)) else value
        for key, value in stock.state_dict().items()
    }
    model = type(stock).from_single_file(
        str(write_gguf(tmp_path / "flux.gguf", tensors)),
        config=str(tmp_path),
        quantization_config=diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32),
    )
    expected = denoise(model, inputs)
    changed = km.optimize(model, attention=None, exclude="*").changed
    assert changed["x_embedder"] == "dequantized: a Control LoRA widens its weight"
    assert changed["transformer_blocks.0.attn.to_q"] == "floats, as in its file"
    assert changed["transformer_blocks.0.attn.to_k"] == "gguf-Q8_0"
    model.save_pretrained(tmp_path / "folder")
    for each in (model, copy.deepcopy(model), type(stock).from_pretrained(tmp_path / "folder")):
        assert nrmse(denoise(each, inputs), expected) < 1e-3
    assert model.to(torch.bfloat16).transformer_blocks[0].attn.to_k.compute_dtype == torch.bfloat16


def test_a_split_file_is_read_whole_or_refused(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "test", split_max_tensors=1)
    for name in "ab":
        writer.add_tensor(name, torch.ones(4).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with km.Checkpoint(first := tmp_path / "m-00001-of-00002.gguf") as file:
        assert list(file) == ["a", "b"]
    with pytest.raises(km.CheckpointError, match=r"renamed\.gguf is one of 2 shards"):
        km.Checkpoint(first.rename(tmp_path / "renamed.gguf"))


def test_convert_leaves_nothing_that_comfyui_cannot_read(tmp_path):
    _, path = wan_file(tmp_path)
    layers = km.convert_checkpoint(path, tmp_path / "out", "w6a8", exclude="ffn")
    assert {layer.after for layer in layers if layer.before.startswith("gguf")} == {"w6a8", "bfloat16"}


def header(tensors=0, values=0, version=3):
    return struct.pack("<4sIQQ", b"GGUF", version, tensors, values)


def text(value):
    return struct.pack("<Q", len(value)) + value


def entry(extents, kind, offset=0, name=b"fc.weight"):
    return text(name) + struct.pack(f"<I{len(extents)}QIQ", len(extents), *extents, kind, offset)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (header()[:10], "the header needs 24 bytes"),
        (header(version=0x03000000), "little-endian"),
        (header(tensors=50_000) + bytes(25), "the header needs 1200024 bytes"),
        (header(values=1) + struct.pack("<Q", 2**62) + bytes(9), "the header needs"),
        (header(values=1) + text(b"k") + struct.pack("<IIQ", 9, 8, 2**40), "the header needs"),
        (
            header(values=1) + text(b"k") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000,
            "nested too deep",
        ),
        (header(1) + entry([256, 2**40], 12), "fc.weight ends at byte .* truncated"),
        (header(1) + entry([256, 4], 12) + bytes(500), "fc.weight ends at byte 672"),
        (
            header(1) + entry([256, 1], 16) + bytes(99),
            "fc.weight is of GGUF type 16; Kitchen reads floats and Q4_0",
        ),
        (header(1) + entry([100, 4], 8) + bytes(999), "fc.weight has shape .* not whole blocks"),
        (header(1) + entry([0, 2**63], 0), "impossible shape"),
        (
            header(2) + entry([8], 0) + entry([8], 0, 16, b"\x1b[2J") + bytes(99),
            r"\\x1b\[2J is listed twice, or overlaps",
        ),
    ],
    ids=range(12),
)
def test_a_damaged_file_gets_one_error_and_allocates_nothing(content, message, tmp_path):
    (tmp_path / "m.gguf").write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(km.CheckpointError, match=message):
            km.Checkpoint(tmp_path / "m.gguf")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
