"""The descriptors in a header's `_quantization_metadata`, and the layers that they belong to."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from kitchen_models._checkpoint.container import HEADER_KEY, KEY_LIMIT_CHARACTERS
from kitchen_models._errors import CheckpointError

# Without a limit, the ways to split a name would take the square of its length.
_PREFIX_LIMIT_PARTS = 12


def entries_of(headers: Sequence[str]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for text in dict.fromkeys(headers):
        try:
            header = json.loads(text) or {"layers": {}}
            layers, version = header["layers"].items(), str(header.get("format_version", "1.0"))
            disputed = [name for name, entry in layers if name in entries and entries[name] != entry]
        except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
            raise CheckpointError(f'{HEADER_KEY} is not JSON of the form {{"layers": {{...}}}}') from None
        if version.partition(".")[0] != "1":
            raise CheckpointError(f"{HEADER_KEY} has format_version {version:.40}; Kitchen reads 1.x")
        if any(len(name) > KEY_LIMIT_CHARACTERS for name, _ in layers):
            raise CheckpointError(f"{HEADER_KEY} has a name of more than {KEY_LIMIT_CHARACTERS} characters")
        if disputed:
            raise CheckpointError(f"the shards' {HEADER_KEY} disagree about {disputed[0]}")
        entries.update(layers)
    return entries


def splits(name: str) -> Iterator[tuple[str, str]]:
    """Each (prefix, rest) that splits the name after one of its first dots."""
    at = 0
    for _ in range(_PREFIX_LIMIT_PARTS):
        if not (at := name.find(".", at) + 1):
            return
        yield name[:at], name[at:]


def place(entries: Mapping[str, Any], stems: Collection[str]) -> tuple[dict[str, Any], list[str]]:
    """The entries by the stem of their keys, and the names that fit no single stem.

    Either side may carry a prefix that the other lacks. The prefix that places most entries is the one.
    """
    known = set(stems)
    by_suffix = defaultdict(list)
    for stem in stems if entries else ():
        for prefix, rest in splits(stem):
            if rest in entries:
                by_suffix[rest].append((("keys", prefix), stem))
    candidates = {}
    for name in entries:
        stripped = [(("header", prefix), rest) for prefix, rest in splits(name) if rest in known]
        candidates[name] = dict([(("", ""), name)] * (name in known) + by_suffix[name] + stripped)
    votes = Counter(prefix for options in candidates.values() for prefix in options)
    placed = {name: entries[name] for name in entries if name in known}
    unplaced = []
    for name, options in candidates.items():
        if name in known:
            continue
        most = max((votes[prefix] for prefix in options), default=0)
        best = [stem for prefix, stem in options.items() if votes[prefix] == most]
        if len(best) == 1:
            placed.setdefault(best[0], entries[name])
        else:
            unplaced.append(name)
    return placed, unplaced
