"""`kitchen convert --fit`."""

import itertools

import pytest
import torch
from safetensors.torch import save_file

import kitchen_core as ck
import kitchen_models as km
from kitchen_core._cli import main
from kitchen_models._allocation import allocate
from kitchen_models._checkpoint import fitting

SHAPES = {
    "blocks.0.fc": (256, 512),
    "blocks.0.mod": (128, 256),
    "blocks.1.fc": (32, 256),
    "blocks.1.odd": (64, 48),
}


@pytest.fixture
def source(tmp_path):
    weights = {
        f"{name}.weight": torch.randn(shape).bfloat16()
        for name, shape in (SHAPES | {"head": (8, 256)}).items()
    }
    save_file(weights, tmp_path / "in")
    return tmp_path / "in"


def test_more_room_gives_less_error_and_the_size_is_never_passed(source, tmp_path):
    errors = []
    for size in range(90_000, 200_000, 18_000):
        layers = km.convert_checkpoint(source, tmp_path / "out", fit=size, overwrite=True)
        assert (tmp_path / "out").stat().st_size <= size
        assert {layer.name for layer in layers if layer.reason not in (None, "it fits as it is")} == {"head"}
        errors.append(sum((layer.error or 0) ** 2 for layer in layers))
    assert all(more < less for less, more in itertools.pairwise(errors))


def test_the_choice_is_near_the_best_of_all():
    weights = [torch.randn(shape) for shape in [(256, 256), (128, 256), (128, 256), (64, 256), (32, 256)]]
    table = {str(index): fitting.choices(weight, weight.bfloat16()) for index, weight in enumerate(weights)}
    least = sum(min(choice.cost for choice in own) for own in table.values())
    for spare in (10_000, 30_000, 50_000, 80_000):
        chosen = allocate(table, spare).values()
        fits = (
            all_ for all_ in itertools.product(*table.values()) if sum(c.cost for c in all_) <= least + spare
        )
        assert sum(choice.cost for choice in chosen) <= least + spare
        assert sum(c.squared_error for c in chosen) < 1.25 * min(
            sum(c.squared_error for c in all_) for all_ in fits
        )


def test_a_file_that_fits_is_left_as_it_is(source, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "choices", lambda *_: pytest.fail("it was measured"))
    assert all(layer.error is None for layer in km.convert_checkpoint(source, tmp_path / "out", fit="1 MiB"))


def test_the_command_prints_what_it_chose(source, tmp_path, capsys):
    assert main(["convert", str(source), str(tmp_path / "out"), "--fit", "0.11MB", "--exclude", "odd"]) == 0
    printed = capsys.readouterr().out
    assert "chosen: " in printed
    assert "left alone: excluded" in printed
    with km.Checkpoint(tmp_path / "out") as file:
        assert isinstance(file["blocks.0.mod.weight"], km.QuantizedWeight)


def test_a_size_that_cannot_be_reached_is_refused_with_the_least(source, tmp_path):
    with pytest.raises(
        km.CheckpointError, match=r"cannot be made to fit 1024 bytes: it needs \d+"
    ) as refusal:
        km.convert_checkpoint(source, tmp_path / "out", fit="1KiB")
    least = int(str(refusal.value).split()[-1])
    km.convert_checkpoint(source, tmp_path / "out", fit=least)
    assert (tmp_path / "out").stat().st_size == least


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fit": "big"}, "fit is 'big'"),
        ({"fit": -1}, "fit is -1"),
        ({"fit": 10**9, "to": "fp8"}, "to is 'fp8'"),
    ],
)
def test_bad_arguments(options, message, source, tmp_path):
    with pytest.raises(ck.ArgumentError, match=message):
        km.convert_checkpoint(source, tmp_path / "out", **options)
