"""Any file of a model leads to all of it, or to a refusal."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file

from kitchen_models import Checkpoint, CheckpointError

KEYS = {"a", "b", "c"}
NUMBERED = [
    "m-{:05}-of-00003.safetensors", "m-{:05}-of-00003.fp16.safetensors", "m-{}-of-3.SAFETENSORS",
    "m_{:02}_of_03-bf16.sft", "{}of3.safetensors", "wan2.2-14b-{:05}-of-000003.safetensors",
    "m.part{}.safetensors", "m-{:05}.safetensors", "m_shard_{}.sft",
]  # fmt: skip


def write(folder, names, index=None):
    homes = dict(zip(sorted(KEYS), names, strict=True))
    for key, name in homes.items():
        save_file({key: torch.ones(1)}, folder / name)
    if index:
        (folder / index).write_text(json.dumps({"weight_map": homes}, indent=1), encoding="utf-8-sig")
    return homes


def keys_of(path):
    with Checkpoint(path) as checkpoint:
        return set(checkpoint)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("pattern", NUMBERED)
def test_shards_are_found_by_their_names(tmp_path, pattern, first):
    names = [pattern.format(first + number) for number in range(3)]
    write(tmp_path, names)
    assert all(keys_of(tmp_path / name) == KEYS for name in [*names, "."])
    (tmp_path / names[1]).unlink()
    for name in (names[0], names[2], "."):
        with pytest.raises(CheckpointError, match=f"{names[1]} does not exist"):
            Checkpoint(tmp_path / name)


@pytest.mark.parametrize("index", ["m.safetensors.index.json", "m.safetensors.index.fp16.json", "index.json"])
def test_shards_of_any_name_are_found_by_their_index(tmp_path, index):
    names = ["front.safetensors", "mittelstück.bin", "back.safetensors"]
    write(tmp_path, names, index)
    assert all(keys_of(tmp_path / name) == KEYS for name in [*names, index, "."])
    save_file({"own": torch.ones(1)}, tmp_path / "whole.safetensors")
    assert keys_of(tmp_path / "whole.safetensors") == {"own"}
    with pytest.raises(CheckpointError, match=r"whole\.safetensors: name one"):
        Checkpoint(tmp_path)


def test_the_steps_of_a_training_run_are_no_shards(tmp_path):
    for step in (1, 2):
        save_file({"a": torch.full((1,), step)}, tmp_path / f"lora-{step:06}.safetensors")
    with Checkpoint(tmp_path / "lora-000002.safetensors") as checkpoint:
        assert checkpoint["a"] == 2


@pytest.mark.skipif(os.name != "posix", reason="links")
def test_links_into_a_cache_and_out_of_it(tmp_path):
    cache, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    for folder in (cache, snapshot):
        folder.mkdir()
    write(cache, ["e3b0", "c442", "98fc"])
    for number, blob in enumerate(cache.iterdir(), 1):
        (snapshot / NUMBERED[0].format(number)).symlink_to(blob)
    (tmp_path / "mine.safetensors").symlink_to(snapshot / NUMBERED[0].format(2))
    assert keys_of(snapshot / NUMBERED[0].format(1)) == keys_of(tmp_path / "mine.safetensors") == KEYS


def test_a_layer_may_span_shards(tmp_path):
    header = {"_quantization_metadata": '{"layers": {"fc": {"convrot": true, "convrot_groupsize": 4}}}'}
    save_file({"fc.weight": torch.ones(2, 4, dtype=torch.int8)}, tmp_path / "1-of-2.sft", {"format": "pt"})
    save_file({"fc.weight_scale": torch.ones(2)}, tmp_path / "2-of-2.sft", header)
    with Checkpoint(tmp_path) as checkpoint:
        assert (checkpoint["fc.weight"].group_size, checkpoint.metadata) == (4, {"format": "pt"})


def test_broken_indexes(tmp_path):
    index = tmp_path / "m.safetensors.index.json"
    homes = write(tmp_path, ["x.sft", "y.sft", "z.sft"], index.name)
    sound = index.read_text(encoding="utf-8-sig")
    save_file({"a": torch.ones(1)}, tmp_path / "twin")
    for text, message in [
        (json.dumps({"weight_map": homes | {"lost": "x.sft"}}), "lists lost, which no shard holds"),
        (json.dumps({"weight_map": homes | {"d": "twin"}}), "is in .* as well"),
        (json.dumps({"weight_map": homes | {"d": "../x.sft"}}), "outside the index's folder"),
        (json.dumps({"weight_map": homes | {"d": "n" * 300}}), "does not exist"),
        (json.dumps({"weight_map": ["x.sft"]}), "not an index"),
        (sound.replace('"z.sft"', '"z.sft",'), "not valid JSON: .* line [56]"),
    ]:
        index.write_text(text)
        for path in (index, tmp_path / "x.sft"):
            with pytest.raises(CheckpointError, match=message):
                Checkpoint(path)
    assert keys_of(tmp_path / "twin") == {"a"}


def test_a_pipelines_folder_names_its_models(tmp_path):
    for name in ("transformer", "vae", "scheduler"):
        (tmp_path / name).mkdir()
    for name in ("transformer", "vae"):
        save_file({"a": torch.ones(1)}, tmp_path / name / "model.safetensors")
    (tmp_path / "model_index.json").write_text("{}")
    with pytest.raises(CheckpointError, match=r"folders that does: transformer, vae$"):
        Checkpoint(tmp_path)
