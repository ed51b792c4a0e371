"""The file in which `kitchen tune` keeps its timings, by card, driver and version of Kitchen."""

import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

from kitchen_core._machine import discovery, platform
from kitchen_core._machine.platform import Device

FORMAT = 1
# A rival must be this much quicker to take a call, and so must a variant to replace the default.
MARGIN = 1.03


class Tuned(NamedTuple):
    """The outcome for one problem."""

    # The keywords that force our quickest variant. Empty for the default.
    variant: dict[str, Any]
    # Ours, with that variant, under "kitchen". Its rivals are "eager", "torch" and "peer".
    ms: dict[str, float]

    def loses_to(self, rival: str) -> bool:
        return self.ms.get(rival, math.inf) * MARGIN < self.ms["kitchen"]


# By card, then by the software that it was tuned with, then by Problem.key.
Cards = dict[str, dict[str, dict[str, Tuned]]]


class NewerFormatError(ValueError):
    pass


def card_of(device: Device) -> str:
    return f"{device.name}, {device.target}, {device.multiprocessors} multiprocessors"


def software_of(device: Device) -> str:
    return f"Kitchen {discovery.VERSION}, {platform.current.driver(device)}"


def read(path: Path) -> Cards:
    """Raises OSError or ValueError."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise NewerFormatError(f"its format is {stored['format']!r}, and this Kitchen reads {FORMAT}")
        return {
            card: {
                software: {key: _tuned(**entry) for key, entry in entries.items()}
                for software, entries in sections.items()
            }
            for card, sections in stored["cards"].items()
        }
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (AttributeError, LookupError, TypeError, RecursionError) as error:
        raise ValueError(f"it is not a tuning table ({type(error).__name__}: {error})") from error


def _tuned(variant: dict[str, Any], ms: dict[str, float]) -> Tuned:
    if not all(0 < time < math.inf for time in (ms["kitchen"], *ms.values())):
        raise ValueError(f"it holds the times {ms}")
    return Tuned(dict(variant.items()), ms)


def write(path: Path, cards: Cards) -> None:
    """The file is replaced whole, since another process may be reading it."""
    stored = {
        card: {
            software: {key: tuned._asdict() for key, tuned in sorted(entries.items())}
            for software, entries in sections.items()
        }
        for card, sections in cards.items()
    }
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f"{path.name}.{os.getpid()}")
    try:
        staged.write_text(json.dumps({"format": FORMAT, "cards": stored}, indent=1), encoding="utf-8")
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
