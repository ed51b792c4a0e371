"""Takes out of a report what could identify its owner: folders, which hold names, and serial numbers."""

import re
from typing import Any

from kitchen_core._base.torch_private import tree_map_only

# From the start of a path to its last separator on that line. Folders' names can hold spaces, so whatever
# stands between two paths goes too.
_FOLDERS = re.compile(r"(?:\b[A-Za-z]:[\\/]|\\\\|(?<![\w/.:)])~?/(?=\S)|\b[\w+]+://)(?:.*[\\/])?")
_SERIAL = re.compile(r"\b(?:GPU|MIG)-[0-9a-fA-F-]{8,}")


def anonymous(data: Any) -> Any:
    return tree_map_only(str, lambda text: _SERIAL.sub("<serial>", _FOLDERS.sub("<folder>/", text)), data)
