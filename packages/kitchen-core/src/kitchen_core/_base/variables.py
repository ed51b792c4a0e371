"""The environment variables that change how a call runs. Each is read when it is needed."""

import os

STRICT = "KITCHEN_STRICT"
FIRST_USE_CHECK = "KITCHEN_FIRST_USE_CHECK"


def is_strict() -> bool:
    return os.environ.get(STRICT, "0") not in ("", "0")


def checks_first_use() -> bool:
    return os.environ.get(FIRST_USE_CHECK) != "0"
