"""What a call changed in a model."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from torch import nn

from kitchen_models._errors import printable


@dataclass(frozen=True)
class Report:
    """By module name: `changed` says what each now runs, and `kept` why it was left alone. Print it."""

    changed: dict[str, str] = field(default_factory=dict)
    kept: dict[str, str] = field(default_factory=dict)
    # Of all parameters and buffers.
    bytes_before: int = 0
    bytes_after: int = 0
    # After `load`, by key: the model's tensors that the file did not give, and the file's that had no place.
    missing: dict[str, str] = field(default_factory=dict)
    unused: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        sizes = f"weights: {self.bytes_before / 1e6:,.1f} MB -> {self.bytes_after / 1e6:,.1f} MB"
        lines = [*_lines("changed", self.changed), *_lines("kept", self.kept)]
        for title, notes in (("missing", self.missing), ("unused", self.unused)):
            lines += _lines(title, notes) if notes else ()
        return "\n".join([*map(printable, lines), sizes])


def _lines(title: str, notes: Mapping[str, str]) -> Iterator[str]:
    """One line for the modules that have the same note, and the same name but for its numbers."""
    groups = defaultdict(list)
    for name, note in notes.items():
        groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", name), note].append(name or "(the model)")
    rows = [
        (len(names), pattern if len(names) > 1 else names[0], note)
        for (pattern, note), names in groups.items()
    ]
    yield f"{title}: {len(notes)}"
    width = max((len(name) for _, name, _ in rows), default=0)
    for count, name, note in rows:
        yield f"{count:6}  {name:{width}}  {note}"


def size_bytes(models: Iterable[nn.Module]) -> int:
    tensors = {t for model in models for t in itertools.chain(model.parameters(), model.buffers())}
    return sum(tensor.nbytes for tensor in tensors)
