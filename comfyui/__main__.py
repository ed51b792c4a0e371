"""`python ComfyUI/custom_nodes/kitchen doctor` is the `kitchen` command, on the packages of the node."""

import runpy
import sys
from pathlib import Path

_NODE = Path(__file__).resolve().parent
if (_NODE / "VERSION").exists():
    sys.path.insert(0, str(_NODE / (_NODE / "VERSION").read_text(encoding="utf-8").strip()))
runpy.run_module("kitchen_core", run_name="__main__")
