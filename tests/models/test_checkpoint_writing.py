"""The bytes that we write, and that a failed write harms nothing."""

import errno
import json
import os
import shutil
import signal
import stat
import struct
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from kitchen_core._cli import main
from kitchen_models import Checkpoint, CheckpointError, QuantizedWeight, convert_checkpoint, save_checkpoint
from kitchen_models._checkpoint import writer
from kitchen_models._checkpoint.container import DTYPES
from measures import VIEWS, same_bits


def golden(header, *data):
    return struct.pack("<Q", len(header)) + header + b"".join(data)


# Users keep such files for ever. Neither what we write nor how we read it may change.
GOLDEN = {
    "int8-convrot": golden(
        b'{"__metadata__":{"title":"gold"},'
        b'"fc.weight_scale":{"dtype":"F32","shape":[2,1],"data_offsets":[0,8]},'
        b'"fc.bias":{"dtype":"BF16","shape":[2],"data_offsets":[8,12]},'
        b'"fc.comfy_quant":{"dtype":"U8","shape":[71],"data_offsets":[12,83]},'
        b'"fc.weight":{"dtype":"I8","shape":[2,16],"data_offsets":[83,115]}}       ',
        struct.pack("<2f", 7 / 127, 3.5 / 127),
        b"\x80\x3f\x00\xc0",
        b'{"format": "int8_tensorwise", "convrot": true, "convrot_groupsize": 16}',
        # Rows 0 and, negated, 6 of the regular Hadamard matrix.
        bytes(127 if sign == "+" else 256 - 127 for sign in "+++-+++-+++----+" + "-+---+--+-++-+--"),
    ),
    "fp8": golden(
        b'{"__metadata__":{"title":"gold"},'
        b'"fc.weight_scale":{"dtype":"F32","shape":[],"data_offsets":[0,4]},'
        b'"fc.bias":{"dtype":"BF16","shape":[2],"data_offsets":[4,8]},'
        b'"fc.comfy_quant":{"dtype":"U8","shape":[27],"data_offsets":[8,35]},'
        b'"fc.weight":{"dtype":"F8_E4M3","shape":[2,16],"data_offsets":[35,67]}}',
        struct.pack("<f", 28 / 448),
        b"\x80\x3f\x00\xc0",
        b'{"format": "float8_e4m3fn"}',
        b"\x7e" + bytes(21) + b"\xf6" + bytes(9),
    ),
}
WEIGHT = torch.zeros(2, 16)
WEIGHT[0, 0], WEIGHT[1, 6] = 28, -14


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "in.safetensors"
    save_file({"fc.weight": WEIGHT, "fc.bias": torch.tensor([1.0, -2.0]).bfloat16()}, path, {"title": "gold"})
    return path


@pytest.mark.parametrize("to", GOLDEN)
def test_golden_bytes_are_written(source, tmp_path, to):
    convert_checkpoint(source, tmp_path / "out", to)
    assert (tmp_path / "out").read_bytes() == GOLDEN[to]


@pytest.mark.parametrize("to", GOLDEN)
def test_golden_bytes_are_read_and_saved_again(tmp_path, to):
    (tmp_path / "gold").write_bytes(GOLDEN[to])
    with Checkpoint(tmp_path / "gold") as checkpoint:
        assert torch.equal(checkpoint["fc.weight"].dequantize(torch.bfloat16), WEIGHT.bfloat16())
        save_checkpoint(checkpoint, tmp_path / "again", checkpoint.metadata)
    assert (tmp_path / "again").read_bytes() == GOLDEN[to]


def test_the_library_reads_every_dtype_and_view(tmp_path):
    state = {name: torch.ones(3, 1).to(dtype) for name, dtype in DTYPES.items()}
    state |= {name: view(torch.randn(3, 5)) for name, view in VIEWS.items()}
    state |= {"empty": torch.zeros(0, 4), "scalar": torch.tensor(2), "schlüssel": torch.nn.Parameter(WEIGHT)}
    save_checkpoint(state, tmp_path / "out")
    with Checkpoint(tmp_path / "out") as ours:
        for loaded in (load_file(tmp_path / "out"), ours):
            assert loaded.keys() == state.keys()
            assert all(same_bits(loaded[key], tensor.detach()) for key, tensor in state.items())


def test_every_setting_of_a_layer_is_stored(tmp_path):
    codes = WEIGHT.to(torch.float8_e5m2)
    weight = QuantizedWeight(codes, torch.rand(2, 1), input_scale=torch.tensor(0.5), full_precision=True)
    save_checkpoint({"fc.weight": weight}, tmp_path / "out")
    descriptor = json.loads(bytes(load_file(tmp_path / "out")["fc.comfy_quant"].tolist()))
    assert descriptor == {"format": "float8_e5m2_rowwise", "full_precision_matrix_mult": True}
    with Checkpoint(tmp_path / "out") as checkpoint:
        read = checkpoint["fc.weight"]
    assert (read.input_scale, read.full_precision) == (0.5, True)
    assert torch.equal(read.dequantize(), weight.dequantize())


CODES, ONE = WEIGHT.to(torch.int8), torch.tensor(1.0)


@pytest.mark.parametrize(
    ("state", "metadata", "message"),
    [
        ({"fc.weight": QuantizedWeight(CODES, ONE, 8)}, None, "not a power of 4"),
        ({"fc.weight": QuantizedWeight(CODES, torch.ones(16))}, None, "weight_scale has shape"),
        ({"fc.weight": QuantizedWeight(WEIGHT, ONE)}, None, "codes is of dtype torch.float32"),
        ({"fc": QuantizedWeight(CODES, ONE)}, None, "must end in .weight"),
        (
            {"fc.weight": QuantizedWeight(CODES, ONE), "fc.weight_scale": ONE},
            None,
            "both an entry and a part",
        ),
        ({"fc.weight": QuantizedWeight(WEIGHT.to(torch.float8_e5m2), ONE, 16)}, None, "defined for INT8"),
        ({"a" * 1025: ONE}, None, "the limit is 1024"),
        ({"\ud800": ONE}, None, "not valid Unicode"),
        ({3: ONE}, None, "not a string"),
        ({"step": 3}, None, "step is int"),
        ({"a": ONE, "b": torch.empty(2, device="meta")}, None, "meta device"),
        ({"a": ONE}, {"step": 3}, "strings to strings"),
        ({"a": ONE}, {"_quantization_metadata": "{}"}, "would override"),
    ],
)
def test_what_would_not_read_back_is_not_written(tmp_path, state, metadata, message):
    with pytest.raises(CheckpointError, match=message):
        save_checkpoint(state, tmp_path / "out", metadata)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def convert_fails(source, capsys):
    """Runs the command over an earlier OUT, and checks that the folder is as it was."""
    target = source.with_name("out.safetensors")
    target.write_bytes(b"earlier")

    def run(status, message, target=target):
        before = {path: path.read_bytes() for path in source.parent.iterdir()}
        assert main(["convert", str(source), str(target), "--to", "fp8", "--quiet", "--force"]) == status
        assert {path: path.read_bytes() for path in source.parent.iterdir()} == before
        assert message in capsys.readouterr().err

    return run


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt(convert_fails, monkeypatch, number):
    write = writer._write_bytes

    def write_then_signal(file, tensor):
        write(file, tensor)
        signal.raise_signal(number)

    monkeypatch.setattr(writer, "_write_bytes", write_then_signal)
    # A job in the background starts with SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        convert_fails(130, "interrupted")
    finally:
        signal.signal(signal.SIGINT, previous)


def test_a_disk_that_is_too_small_is_refused_at_once(convert_fails, monkeypatch, tmp_path):
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    convert_fails(1, f"needs {len(GOLDEN['fp8'])} bytes, and its disk has 100 free")


@pytest.mark.parametrize(("owner", "step"), [(writer, "_write_bytes"), (os, "fsync")])
def test_a_disk_that_fills_up(convert_fails, monkeypatch, owner, step):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(owner, step, full)
    convert_fails(1, "No space left")


def test_targets_that_are_refused(convert_fails, source, tmp_path):
    os.link(source, tmp_path / "alias")
    convert_fails(1, "is the input", source)
    convert_fails(1, "is the input", tmp_path / "alias")
    convert_fails(1, "is not a regular file", tmp_path)
    convert_fails(1, "does not exist", tmp_path / "missing" / "out")


posix = pytest.mark.skipif(os.name != "posix", reason="links and modes")
writers = pytest.mark.parametrize(
    "write",
    [
        lambda source, target, **options: convert_checkpoint(source, target, "fp8", **options),
        lambda source, target, **options: save_checkpoint(Checkpoint(source), target, **options),
    ],
    ids=["convert", "save"],
)


@writers
@pytest.mark.parametrize("earlier", [b"", b"another model"])
def test_a_file_is_replaced_only_when_asked(source, write, earlier):
    target = source.with_name("out")
    target.write_bytes(earlier)
    with pytest.raises(CheckpointError, match=r"out exists; .*--force"):
        write(source, target)
    assert target.read_bytes() == earlier
    write(source, target, overwrite=True)
    assert "fc.weight" in load_file(target)


def test_a_file_that_appears_during_the_work_is_not_replaced(source, monkeypatch):
    target = source.with_name("out")
    monkeypatch.setattr(os, "fsync", lambda _: target.write_bytes(b"theirs"))
    with pytest.raises(CheckpointError, match="out exists"):
        convert_checkpoint(source, target)
    assert target.read_bytes() == b"theirs"
    (kept,) = set(source.parent.iterdir()) - {source, target}
    assert "fc.weight" in load_file(kept)


@writers
def test_the_result_is_kept_if_another_program_has_the_file_open(source, monkeypatch, write):
    def refuse(*_):
        raise PermissionError(errno.EACCES, "Access is denied")

    target = source.with_name("out")
    target.write_bytes(b"in use")
    with target.open("rb"):
        if os.name == "posix":  # Only Windows minds.
            monkeypatch.setattr(type(target), "replace", refuse)
        with pytest.raises(CheckpointError, match="could not be replaced") as refusal:
            write(source, target, overwrite=True)
    (kept,) = set(source.parent.iterdir()) - {source, target}
    assert f"kept as {kept}" in str(refusal.value)
    assert "fc.weight" in load_file(kept)
    assert target.read_bytes() == b"in use"


@posix
@writers
@pytest.mark.parametrize("given", [".", "b.sft", "m.safetensors.index.json"])
def test_no_file_of_the_input_is_written_under_any_name(tmp_path, write, given):
    folder = tmp_path / "model"
    folder.mkdir()
    for name in "ab":
        save_file({f"{name}.weight": WEIGHT}, folder / f"{name}.sft")
    homes = {"weight_map": {"a.weight": "a.sft", "b.weight": "b.sft"}}
    (folder / "m.safetensors.index.json").write_text(json.dumps(homes))
    (folder / "config.json").write_text("{}")
    (tmp_path / "linked").symlink_to(folder)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for path in before:
        soft, hard = tmp_path / f"soft-{path.name}", tmp_path / f"hard-{path.name}"
        soft.symlink_to(path)
        os.link(path, hard)
        for alias in (path, soft, hard, tmp_path / "linked" / path.name, folder / ".." / "model" / path.name):
            with pytest.raises(CheckpointError, match="is the input"):
                write(folder / given, alias, overwrite=True)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@posix
@writers
@pytest.mark.parametrize("dangling", [False, True])
def test_a_link_stays_and_its_file_is_written(source, tmp_path, write, dangling):
    link, real = tmp_path / "link", tmp_path / "disk" / "real"
    real.parent.mkdir()
    if not dangling:
        real.write_bytes(b"earlier")
    link.symlink_to("disk/real")
    with pytest.raises(CheckpointError, match="link exists"):
        write(source, link)
    write(source, link, overwrite=True)
    assert link.is_symlink()
    assert "fc.weight" in load_file(real)


@posix
@writers
@pytest.mark.parametrize("mode", [0o600, 0o400, 0o664])
def test_a_replaced_file_keeps_its_mode_and_is_never_more_open(source, monkeypatch, write, mode):
    target, seen = source.with_name("out"), []
    target.touch()
    target.chmod(mode)
    monkeypatch.setattr(os, "fsync", lambda descriptor: seen.append(os.fstat(descriptor).st_mode & 0o077))
    write(source, target, overwrite=True)
    assert (stat.S_IMODE(target.stat().st_mode), seen) == (mode, [0])
