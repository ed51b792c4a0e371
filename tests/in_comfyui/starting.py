"""Imports a ComfyUI as its main.py would."""

import importlib
import sys
from pathlib import Path


def start(root, on_cpu=True):
    sys.path.insert(0, str(Path(root).resolve()))
    importlib.import_module("comfy.cli_args").args.cpu = on_cpu
    # nodes.py puts a folder on the path whose `utils` would hide this one.
    for name in ("utils.install_util", "execution"):
        importlib.import_module(name)
    return importlib.import_module("in_comfyui.harness")
