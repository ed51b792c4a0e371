"""What must hold of any bytes that are offered as a checkpoint. A breach raises."""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path

import torch
from torch import nn

import kitchen_models as km
from fuzz.files import Choices, build
from kitchen_models._cli import inspect
from measures import same_bits


def check(data):
    """Says how far the bytes got: "refused", "read" or "converted"."""
    choices = Choices(data)
    files, name = build(choices)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        folder.mkdir()
        for file, content in files.items():
            (folder / file).write_bytes(content)
        try:
            return _use(folder / name, Path(scratch, "out.safetensors"), len(data))
        finally:
            assert {path.name: path.read_bytes() for path in folder.iterdir()} == files, "the input changed"


def _use(path, target, variant):
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        status = inspect.run(argparse.Namespace(file=path, layers=True, device=None))
    assert printed.getvalue().replace("\n", "").isprintable(), "inspect printed a control character"
    try:
        entries = _read(path)
    except km.CheckpointError as refusal:
        message = str(refusal)
        entries = None
    assert status == (entries is None), "inspect and Checkpoint disagree"
    if entries is None:
        assert message.isprintable(), "a refusal holds a control character"
        return "refused"
    for width in (16, 64):
        _load(path, torch.float16 if variant % 2 else torch.float32, width)
    try:
        layers = km.convert_checkpoint(
            path, target, ("int8-convrot", "fp8", "bf16", "w4a8", "nvfp4")[variant % 5]
        )
    except km.CheckpointError:
        assert [file.name for file in target.parent.iterdir()] == ["model"], "a refusal left a file"
        return "read"
    written = _read(target)
    changed = {key for layer in layers if not layer.reason for key in (layer.name, f"{layer.name}.weight")}
    for key, old in entries.items():
        if key in changed:
            assert _values(written[key]).isfinite().all(), "convert wrote a NaN"
        elif key in written:
            assert same_bits(_values(written[key]), _values(old)), "convert changed what it should copy"
        else:
            assert key.endswith(("input_scale", "scale_input")), "convert lost a tensor"
    return "converted"


def _read(path):
    with km.Checkpoint(path) as checkpoint:
        entries = dict(checkpoint)
        assert all(_values(entry).shape == checkpoint.shape(key) for key, entry in entries.items())
    return entries


def _values(entry):
    return entry.dequantize() if isinstance(entry, km.QuantizedWeight) else entry


def _load(path, dtype, width):
    model = nn.Module()
    model.blocks = nn.ModuleList(nn.ModuleDict({"fc": nn.Linear(width, 16, dtype=dtype)}) for _ in range(2))
    before = list(model.parameters())
    try:
        report = km.load(model, path, strict=False)
    except km.CheckpointError:
        assert all(map(torch.Tensor.is_set_to, before, model.parameters())), (
            "a refused load changed the model"
        )
        return
    assert str(report).replace("\n", "").isprintable(), "a report holds a control character"
    for block in model.blocks:
        weight = block.fc.dequantize() if isinstance(block.fc, km.QuantizedLinear) else block.fc.weight
        assert weight.isfinite().all(), "load let a NaN or an infinity in"
        assert block.fc(torch.ones(2, width, dtype=dtype)).shape == (2, 16)
