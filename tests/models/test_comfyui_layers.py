"""The parts of the node's hooks that need no ComfyUI. tests/in_comfyui has the rest."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import kitchen_models as km
from kitchen_core._cli import main
from kitchen_models.comfyui import _adapters, _loaders, _settings, _tally
from measures import nrmse, same_bits


class LoRAAdapter:
    def __init__(self, rows, columns, rank, alpha=None, dora=None):
        self.weights = torch.randn(rows, rank), torch.randn(rank, columns), alpha, None, dora, None

    def product(self):
        return self.weights[0] @ self.weights[1]


def test_loras_on_parts_of_a_weight_make_one_term():
    whole, rows, columns = LoRAAdapter(12, 8, 3, alpha=6), LoRAAdapter(4, 8, 2), LoRAAdapter(12, 5, 1)
    patches = [
        (0.5, whole, 1.0, None, None),
        (1.0, rows, 1.0, (0, 4, 4), None),
        (-2.0, columns, 1.0, (1, 3, 5), None),
    ]
    expected = whole.product()
    expected[4:8] += rows.product()
    expected[:, 3:] -= 2 * columns.product()
    x, y = torch.randn(2, 5, 8), torch.randn(2, 5, 12)
    term = _adapters.low_rank(patches, (12, 8), x, x.dtype)
    assert nrmse(_adapters.added(y, x, term), y + x @ expected.T) < 1e-6


@pytest.mark.parametrize(
    "other",
    [
        (1.0, LoRAAdapter(12, 8, 2, dora=torch.ones(12, 1)), 1.0, None, None),
        (1.0, LoRAAdapter(12, 8, 2), 0.5, None, None),
        (1.0, LoRAAdapter(12, 8, 2), 1.0, None, torch.neg),
        (1.0, LoRAAdapter(8, 12, 2), 1.0, None, None),
        (1.0, ("diff", (torch.ones(12, 8),)), 1.0, None, None),
    ],
    ids=["DoRA", "a merge", "a function", "another shape", "a difference"],
)
def test_any_other_patch_leaves_the_layer_to_comfyui(other):
    plain = (1.0, LoRAAdapter(12, 8, 2), 1.0, None, None)
    assert _adapters.low_rank([plain, other], (12, 8), torch.ones(1, 8), torch.float32) is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_loader_makes_what_convert_writes(dtype, tmp_path):
    shapes = {
        "img_in": (64, 64),
        "blocks.0.fc": (8, 256),
        "blocks.0.img_mod.1": (8, 64),
        "blocks.0.odd": (8, 10),
    }
    state = {f"{name}.weight": torch.randn(shape).to(dtype) for name, shape in shapes.items()}
    save_file(state, tmp_path / "in")
    km.convert_checkpoint(tmp_path / "in", tmp_path / "out", include="img_mod")
    assert _loaders.quantize(state, list(shapes), torch.device("cpu")) == 2
    expected = load_file(tmp_path / "out")
    assert state.keys() == expected.keys()
    assert all(same_bits(state[key], expected[key]) for key in state)


def test_the_line_gives_shares_and_the_chief_reason():
    _tally.work.clear()
    assert _tally.summary() is None
    for kind, work, reason in [
        ("linears", 9990, None),
        ("linears", 2, "few"),
        ("linears", 8, "most"),
        ("attention", 1, None),
    ]:
        _tally.count(kind, work, reason)
    assert _tally.summary() == "Kitchen ran 99% of linears (the rest: most); 100% of attention"


def test_a_setting_that_is_not_understood_is_refused(monkeypatch):
    monkeypatch.setenv("KITCHEN_COMFYUI_QUANTIZE", "fp8")
    with pytest.raises(ValueError, match="KITCHEN_COMFYUI_QUANTIZE is 'fp8'; it must be 0 or 1"):
        _settings.quantizes()


def test_doctor_refuses_a_folder_without_comfyui(tmp_path, capsys):
    assert main(["doctor", "--comfyui", str(tmp_path)]) == 1
    assert "which holds comfy/sd.py" in capsys.readouterr().err
