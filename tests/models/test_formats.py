"""A format is one class and one line. This one is packed, and has further tensors and options."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import kitchen_core as ck
import kitchen_models as km
from kitchen_core._cli import main
from kitchen_models._formats import FORMATS, Format, concatenate, pick_rows
from measures import nrmse, same_bits


class Nibbles(Format):
    name, labels = "nibbles", ("nibbles",)
    tensors = {"weight_step": (), "weight_zeros": ()}  # noqa: RUF012

    def check(self, parts, fields):
        rows, width = parts["weight"].shape
        return rows, 2 * width

    def read(self, tensors, fields):
        rows, width = tensors["weight"].shape
        settings = {"logical_shape": (rows, 2 * width), "options": {"middle": fields["middle"]}}
        return km.QuantizedWeight(format=self.name, **self.unpack(tensors), **settings)

    def descriptor(self, weight):
        return {"format": self.name, **weight.options}

    def label(self, weight):
        return self.name

    def words(self, weight):
        return [self.name]

    def dequantize(self, weight, dtype):
        codes = torch.stack((weight.codes & 15, weight.codes >> 4), -1).flatten(1).float()
        return ((codes - weight.options["middle"]) * weight.scale + weight.extras["weight_zeros"]).to(dtype)

    def pick_rows(self, weight, rows):
        raise NotImplementedError


def test_a_new_format_works_everywhere(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(FORMATS, "nibbles", Nibbles())
    tensors = {"weight_step": torch.rand(8, 1), "weight_zeros": torch.rand(8, 1)}
    weight = Nibbles().read(tensors | {"weight": torch.randint(256, (8, 16)).byte()}, {"middle": 7})
    path, x = tmp_path / "nibbles", torch.randn(3, 32)
    km.save_checkpoint({"0.weight": weight}, path)

    model = nn.Sequential(nn.Linear(32, 8, bias=False))
    km.quantize(model)
    for _ in range(2):
        assert km.load(model, path).changed == {"0": "nibbles"}
        assert same_bits(model(x), x @ weight.dequantize().T)
        model.half().float().load_state_dict(model.state_dict())
        save_file(model.state_dict(), path)
    assert set(model.state_dict()) == {"0.weight", "0.weight_step", "0.weight_zeros", "0.comfy_quant"}

    assert main(["inspect", str(path), "--layers"]) == 0
    assert "8x32   nibbles" in capsys.readouterr().out
    km.convert_checkpoint(path, tmp_path / "int8")
    km.load(model, tmp_path / "int8")
    assert set(model.state_dict()) == {"0.weight", "0.weight_scale", "0.comfy_quant"}
    assert nrmse(model[0].dequantize(), weight.dequantize()) < 0.01


@pytest.mark.parametrize("to", ["int8-convrot", "fp8"])
def test_rows_are_joined_and_picked_unchanged(to):
    layers = [nn.Linear(16, rows) for rows in (3, 5)]
    for layer in layers:
        km.quantize(layer, to)
    weights = [km.QuantizedWeight(x.weight, x.weight_scale, x.group_size) for x in layers]
    joined, values = concatenate(weights), torch.cat([weight.dequantize() for weight in weights])
    assert same_bits(joined.dequantize(), values)
    assert same_bits(pick_rows(joined, torch.tensor([6, 1])).dequantize(), values[[6, 1]])
    assert concatenate([joined, km.QuantizedWeight(*ck.quantize_int8_rowwise(values))]) is None
