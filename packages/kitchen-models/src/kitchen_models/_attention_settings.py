"""Which attention a model is to use, and the file that holds a calibrated choice."""

import json
import math
import os
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from kitchen_core._sdk import TOKEN_BUDGETS, checks
from kitchen_models._checkpoint.destination import Destination
from kitchen_models._errors import CheckpointError

FORMAT = 1
_FILE_LIMIT_BYTES = 1 << 22
DENSE, EXACT = "dense", "exact"
# Sol-Attn with that tau; or as `int8_from` says; or in 16 bits.
Choice = float | str


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Which attention a model uses. Short calls are exact and long ones INT8, or with a `tau` sparse."""

    # Sol-Attn's threshold. Larger is quicker and less exact.
    tau: float | None = None
    # The first steps of each generation, which lay out the picture, stay dense.
    dense_steps: int = 0
    # Conditioning tokens, which attend and are attended exactly: slice(512), or slice(-512, None) at the end.
    exact_tokens: slice | None = None
    token_aug: int = 0
    # Calls with fewer keys stay dense.
    sparse_from: int = 12288
    # Dense calls with fewer keys, or all of them with None, are exact, in 16 bits.
    # "auto" is from where INT8 is the quicker on the GPU at hand.
    int8_from: int | Literal["auto"] | None = "auto"
    # What `calibrate` gives in place of one tau. By attention module, in the order of their calls: a choice
    # for each phase of sampling.
    layers: Mapping[str, Sequence[Choice]] = field(default_factory=dict, hash=False)
    # The timestep at which each phase starts, and then the last one.
    times: Sequence[float] = ()

    def __post_init__(self) -> None:
        vars(self).update(token_aug=checks.plain(self.token_aug))
        if self.tau is not None and not _is_number(self.tau):
            checks.refuse("Attention", "tau", f"{self.tau!r:.80}", "a finite number or None")
        if self.int8_from not in (None, "auto") and (type(self.int8_from) is not int or self.int8_from < 0):
            checks.refuse(
                "Attention", "int8_from", repr(self.int8_from), "an integer of at least 0, 'auto' or None"
            )
        for name in ("dense_steps", "sparse_from", "token_aug"):
            if type(value := getattr(self, name)) is not int or value < 0:
                checks.refuse("Attention", name, repr(value), "an integer of at least 0")
        checks.one_of("Attention", "token_aug", self.token_aug, TOKEN_BUDGETS)
        tokens = self.exact_tokens
        if tokens is not None and not (
            isinstance(tokens, slice)
            and tokens.step in (None, 1)
            and all(end is None or type(end) is int for end in (tokens.start, tokens.stop))
        ):
            checks.refuse("Attention", "exact_tokens", repr(tokens), "a slice of integers, with no step")
        for name in (
            ("dense_steps", "exact_tokens", "token_aug") if self.tau is None and not self.layers else ()
        ):
            if value := getattr(self, name):
                checks.refuse("Attention", name, repr(value), "left out unless there is a tau")
        self._check_schedule()

    def _check_schedule(self) -> None:
        times, layers = self.times, self.layers
        for time in times if isinstance(times, (tuple, list)) else [times]:
            checks.finite("Attention", "a value of times", time)
        if (
            not isinstance(times, (tuple, list))
            or len(times) == 1
            or list(times) not in (sorted(times), sorted(times)[::-1])
        ):
            checks.refuse("Attention", "times", f"{times!r:.80}", "empty, or two or more timesteps in order")
        if not isinstance(layers, Mapping) or (layers and self.tau is not None):
            checks.refuse("Attention", "layers", f"{layers!r:.80}", "a mapping, and empty if there is a tau")
        for name, choices in layers.items():
            if (
                not isinstance(name, str)
                or not isinstance(choices, (tuple, list))
                or len(choices) != self.phases
            ):
                checks.refuse(
                    "Attention", f"layers[{name!r:.80}]", f"{choices!r:.80}", f"{self.phases} choices"
                )
            for choice in choices:
                if choice not in (DENSE, EXACT) and not _is_number(choice):
                    allowed = f"a finite number, {DENSE!r} or {EXACT!r}"
                    checks.refuse("Attention", f"a tau of layers[{name!r:.80}]", f"{choice!r:.80}", allowed)
        vars(self).update(times=tuple(times), layers={name: tuple(own) for name, own in layers.items()})

    @property
    def phases(self) -> int:
        return max(1, len(self.times) - 1)

    def phase_at(self, time: float) -> int:
        sign = -1 if self.times and self.times[-1] < self.times[0] else 1
        return bisect_right([sign * boundary for boundary in self.times[1:-1]], sign * time)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """As a small JSON file. One that exists is refused, unless `overwrite` is given."""
        stored = {"format": FORMAT} | {entry.name: getattr(self, entry.name) for entry in fields(self)}
        # The ComfyUI node goes by their order, which a JSON object does not keep.
        stored["layers"] = list(self.layers.items())
        if self.exact_tokens is not None:
            stored["exact_tokens"] = self.exact_tokens.start, self.exact_tokens.stop
        text = json.dumps(stored, indent=1).encode()
        with Destination(Path(path), overwrite, []).open(len(text)) as file:
            file.write(text)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Attention":
        """Raises CheckpointError for a file that `save` did not write."""
        try:
            with Path(path).open("rb") as file:
                return cls(**_fields_of(json.loads(file.read(_FILE_LIMIT_BYTES))))
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise CheckpointError(f"{path} is no calibration of attention: {error}") from None


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and -math.inf < value < math.inf


def _is_pair(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2


def _fields_of(stored: Any) -> dict[str, Any]:
    """From what a file holds."""
    if not isinstance(stored, dict):
        raise ValueError(f"it holds {stored!r:.40}, and not a JSON object")
    if (version := stored.pop("format", None)) != FORMAT:
        raise ValueError(f"its format is {version!r:.40}, and this Kitchen reads {FORMAT}")
    names = [entry.name for entry in fields(Attention)]
    for name in stored:
        if name not in names:
            checks.refuse("Attention", "a field", f"{name!r:.80}", checks.either(names))
    if (tokens := stored.get("exact_tokens")) is not None:
        if not _is_pair(tokens):
            checks.refuse("Attention", "exact_tokens", f"{tokens!r:.80}", "[start, stop] or null")
        stored["exact_tokens"] = slice(*tokens)
    if isinstance(pairs := stored.get("layers"), list):
        layers = stored["layers"] = {}
        for pair in pairs:
            if not _is_pair(pair) or not isinstance(pair[0], str) or pair[0] in layers:
                checks.refuse(
                    "Attention", "a layer", f"{pair!r:.80}", "[name, choices], with a name of its own"
                )
            layers[pair[0]] = pair[1]
    return stored
