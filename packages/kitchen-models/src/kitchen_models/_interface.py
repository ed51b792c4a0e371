"""Imported first, so that a core which does not match gives one clear error."""

from kitchen_core._sdk import require

require("kitchen-models", interface=1)
