"""The environment variables that change how a call runs."""

import os
from pathlib import Path

STRICT = "KITCHEN_STRICT"
FIRST_USE_CHECK = "KITCHEN_FIRST_USE_CHECK"
TUNING = "KITCHEN_TUNING"
RECORD = "KITCHEN_RECORD"


def is_strict() -> bool:
    return os.environ.get(STRICT, "0") not in ("", "0")


def checks_first_use() -> bool:
    return os.environ.get(FIRST_USE_CHECK) != "0"


def tuning_file() -> Path:
    # Unlike Path's, this expansion does not raise for a user without a home.
    return Path(os.path.expanduser(os.environ.get(TUNING) or "~/.kitchen/tuning.json"))  # noqa: PTH111


def record_file() -> str | None:
    return os.environ.get(RECORD)
