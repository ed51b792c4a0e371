"""A layer whose weight other code reads stays in floats, and the model stays right."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

import kitchen_models as km
from measures import nrmse

formats = pytest.mark.parametrize("to", ["int8-convrot", "fp8"])


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(16, 16, bias=False), nn.Linear(16, 16)
        self.list = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
        nn.init.normal_(self.b.weight, std=0.2)

    def never_called(self):
        return self.b.weight * 2


class Product(Parent):
    def forward(self, x):
        return self.b(functional.linear(x, self.a.weight))


class Inherited(Product):
    @torch.no_grad()
    def forward(self, x):
        return super().forward(x)


class Helper(Parent):
    @property
    def matrix(self):
        layer = self.list[-1]
        weight = layer.weight.data
        return weight.T

    def forward(self, x):
        return self.b(x @ self.matrix)


class Loop(Parent):
    def forward(self, x):
        for index, layer in enumerate(self.list):
            x = x @ layer.weight + index
        return self.b(x)


class Fused(Parent):
    def forward(self, x):
        return x @ torch.cat([layer.weight[:4] for layer in (self.a, self.list[0])]).T


class Cast(Parent):
    def forward(self, x):
        return self.list(x.to(self.list[0].weight.dtype))


class CastToFirst(Parent):
    def forward(self, x):
        return self.a(x.to(next(self.parameters()).dtype))


class Harmless(Parent):
    def forward(self, x):
        weight = self.a.weight
        assert isinstance(weight, torch.Tensor)
        return self.a(x.to(weight.device).view(-1, self.a.weight.shape[1]))


@formats
@pytest.mark.parametrize(
    ("parent", "kept"),
    [
        (Product, {"a"}),
        (Inherited, {"a"}),
        (Helper, {"list.1"}),
        (Loop, {"list.0", "list.1"}),
        (Fused, {"a", "list.0"}),
        (Cast, {"list.0"}),
        (CastToFirst, {"a"}),
        (Harmless, set()),
    ],
)
def test_each_way_to_read_a_weight(tmp_path, to, parent, kept):
    model, x = parent(), torch.randn(8, 16)
    loaded, expected = copy.deepcopy(model), model(x)
    save_file(model.state_dict(), tmp_path / "float")
    km.convert_checkpoint(tmp_path / "float", tmp_path / "codes", to)
    for report in (km.quantize(model, to, include="*"), km.load(loaded, tmp_path / "codes")):
        assert report.kept.keys() == kept
        assert all(parent.__name__ in reason for reason in report.kept.values())
        assert len(report.changed) == 4 - len(kept)
    assert nrmse(model(x), expected) < 0.07
    assert nrmse(loaded(x), expected) < 0.07


@torch.no_grad()
def test_a_weight_whose_shape_is_read_is_not_packed():
    model, x = Harmless(), torch.randn(8, 256)
    model.a, model.b = nn.Linear(256, 256), nn.Linear(256, 256)
    expected = model(x)
    report = km.quantize(model, "w4a8", include=["a", "b"])
    assert "Harmless reads its weight's shape" in report.kept["a"]
    assert "b" in report.changed
    assert torch.equal(model(x), expected)


@formats
@torch.no_grad()
def test_torchs_transformer(to):
    model = nn.Transformer(32, 2, 1, 1, 64, batch_first=True).eval()
    x, padding = torch.randn(2, 6, 32), torch.arange(6) >= torch.tensor([[6], [4]])
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    expected = model(x, x, **masks)
    assert list(km.quantize(model, to).changed) == ["decoder.layers.0.linear1", "decoder.layers.0.linear2"]
    assert nrmse(model(x, x, **masks), expected) < 0.03


@formats
@torch.no_grad()
def test_t5_casts_its_activations_to_float_codes_only(to):
    transformers = pytest.importorskip("transformers")
    config = transformers.UMT5Config(vocab_size=8, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2)
    model, tokens = transformers.UMT5EncoderModel(config).eval(), torch.arange(8)[None]
    model.encoder.block[0].layer[1].DenseReluDense.wi_1.weight *= 5000
    expected = model(tokens)[0]
    kept = [name.rpartition(".")[2] for name in km.quantize(model, to).kept]
    assert kept == (["wo"] if to == "fp8" else [])
    assert nrmse(model(tokens)[0], expected) < 0.15
