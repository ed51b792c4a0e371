"""Says a thing once."""

import sys
import warnings

from kitchen_core._base.errors import FallbackWarning

_said: set[str] = set()


def warn_once(message: str) -> None:
    """Warn at the user's own line, however many of Kitchen's and torch's frames lie between."""
    if message in _said:
        return
    _said.add(message)
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("kitchen_", "torch.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FallbackWarning, stacklevel=level)
