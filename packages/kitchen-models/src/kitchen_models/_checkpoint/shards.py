"""Finds all the files of a model, from any one of them, their index or their folder."""

import json
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from kitchen_models._errors import CheckpointError

INDEX_LIMIT_BYTES = 100_000_000
_EXTENSIONS = (".safetensors", ".sft")
_INDEX = re.compile(r"\bindex(\.\w+)*\.json$", re.IGNORECASE)
# model-00001-of-00003.safetensors, model.1_of_3.fp16.sft
_COUNTED = re.compile(r"(.*?)(?<!\d)(\d{1,6})([-_. ]?of[-_. ]?(\d{1,6})(?!\d).*)", re.IGNORECASE | re.ASCII)
# model-00001.safetensors, model.part1.safetensors
_UNCOUNTED = re.compile(r"(.*(?:(?:part|shard|chunk)[-_. ]?|[-_.](?=0\d{2})))(\d{1,6})(\D*)", re.I | re.ASCII)

KeysOf = Callable[[Path], Collection[str]]


class Model(NamedTuple):
    files: tuple[Path, ...]
    index_file: Path | None = None
    # The keys that the index promises.
    listed: frozenset[str] = frozenset()


def find_model(path: Path, keys_of: KeysOf) -> Model:
    if os.path.isdir(path):  # noqa: PTH112 (pathlib raises for a name that is too long)
        return _only_model_in(path, keys_of)
    if path.suffix.lower() == ".json":
        return _read_index(path)
    require_file(path)
    # A link may have a name of its own, or lead to a cache that has none.
    name = path
    while True:
        model = _indexed_with(name) or Model(_named_like(name, keys_of))
        if len(model.files) > 1:
            return model
        if not name.is_symlink():
            return Model((path,))
        name = name.parent / name.readlink()


def belongings(path: Path, model: Model) -> list[Path]:
    """The model's files, and those that describe it. Some may not exist."""
    folders = {file.parent for file in (*model.files, model.index_file) if file}
    described = [file for folder in folders for file in (folder / "config.json", *_indexes_in(folder))]
    return [path, *model.files, *described, *(path.iterdir() if path.is_dir() else ())]


def require_file(path: Path, note: str = "") -> None:
    if not os.path.isfile(path):  # noqa: PTH113
        fault = "is not a regular file" if os.path.exists(path) else "does not exist"  # noqa: PTH110
        raise CheckpointError(f"{path} {fault}{note}")


def _visible(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except PermissionError:  # Its files may be readable all the same.
        return []


def _indexes_in(folder: Path) -> list[Path]:
    return [path for path in _visible(folder) if _INDEX.search(path.name) and path.is_file()]


def _safetensors_in(folder: Path) -> list[Path]:
    return [path for path in _visible(folder) if path.suffix.lower() in _EXTENSIONS]


def _only_model_in(folder: Path, keys_of: KeysOf) -> Model:
    indexes = [path for path in _indexes_in(folder) if re.search(r"\.(safetensors|sft)\.", path.name, re.I)]
    models = {index.name: _read_index(index) for index in indexes}
    seen = {file for model in models.values() for file in model.files}
    for file in _safetensors_in(folder):
        # A few are enough for the refusal, and a folder may hold thousands.
        if file not in seen and len(models) < 8:
            models[file.name] = model = find_model(file, keys_of) if file.is_file() else Model((file,))
            seen.update(model.files)
    if len(models) == 1:
        return next(iter(models.values()))
    if models:
        raise CheckpointError(f"{folder} holds {', '.join(models)}: name one")
    parts = [path.name for path in _visible(folder) if path.is_dir() and _safetensors_in(path)]
    advice = f". Name one of its folders that does: {', '.join(parts)}" if parts else ""
    raise CheckpointError(f"{folder} holds no safetensors file{advice}")


def _indexed_with(file: Path) -> Model | None:
    """The set that an index beside the file puts it in."""
    models = {}
    for index in _indexes_in(file.parent):
        try:
            model = _read_index(index)
        except PermissionError:
            continue
        except CheckpointError:
            if os.fsencode(file.name) in _start_of(index) and not _COUNTED.fullmatch(file.name):
                raise
            continue
        if len(model.files) > 1 and any(_same_name(file, other) for other in model.files):
            models[model.files] = model
    if len(models) > 1:
        names = " and ".join(str(model.index_file) for model in models.values())
        raise CheckpointError(f"{file} is a shard of both {names}: name one")
    return next(iter(models.values()), None)


def _same_name(file: Path, other: Path) -> bool:
    """Case may not count on this file system."""
    return file == other or (
        str(file).lower() == str(other).lower() and other.exists() and file.samefile(other)
    )


def _named_like(file: Path, keys_of: KeysOf) -> tuple[Path, ...]:
    """The shards that the file's name implies."""
    match = _COUNTED.fullmatch(file.name) or _UNCOUNTED.fullmatch(file.name)
    if not match:
        return (file,)
    start, digits, end = match.group(1, 2, 3)
    pattern = re.compile(rf"{re.escape(start)}(\d{{1,6}}){re.escape(end)}", re.IGNORECASE | re.ASCII)
    present = {
        int(found[1]): path for path in _visible(file.parent) if (found := pattern.fullmatch(path.name))
    }
    present[int(digits)] = file
    if match.re is _COUNTED:
        # A set that is numbered from 0 may have no last number.
        last = max(int(match[4]) - (0 in present), *present)
    else:
        # The steps of a training run are named alike too, but they share their keys.
        other = next((path for path in present.values() if path != file), None)
        if other is None or not set(keys_of(file)).isdisjoint(keys_of(other)):
            return (file,)
        last = max(present)
    numbers = range(0 if 0 in present else 1, last + 1)
    for number in numbers:
        if number not in present:
            present[number] = file.with_name(f"{start}{number:0{len(digits)}}{end}")
            require_file(present[number], f", and {file.name} is named as a shard of the same model")
    return tuple(present[number] for number in numbers)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(min(path.stat().st_size, INDEX_LIMIT_BYTES))


def _read_index(path: Path) -> Model:
    require_file(path)
    if path.stat().st_size > INDEX_LIMIT_BYTES:
        raise CheckpointError(f"{path} is larger than an index may be: {INDEX_LIMIT_BYTES} bytes")
    try:
        homes = json.loads(_start_of(path))["weight_map"]
        names = sorted({Path(name) for name in set(homes.values())})
    except json.JSONDecodeError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
        names = []
    if not names:
        raise CheckpointError(f"{path} is not an index of shards: JSON with a weight_map from keys to files")
    for name in names:
        if name.anchor or ".." in name.parts:
            raise CheckpointError(f"{path}: the shard {name} lies outside the index's folder")
    return Model(tuple(path.parent / name for name in names), path, frozenset(homes))
