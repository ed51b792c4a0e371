"""These run with `--comfyui=PATH`, in a Python that has that ComfyUI's requirements."""

import importlib

import pytest
import torch

from in_comfyui.starting import start
from kitchen_models import comfyui


@pytest.fixture(scope="session")
def harness(pytestconfig):
    if not (root := pytestconfig.getoption("--comfyui")):
        pytest.skip("needs a ComfyUI: pass --comfyui=PATH")
    return start(root)


@pytest.fixture
def comfy(harness):
    # As its server runs every node.
    with torch.inference_mode():
        yield importlib.import_module("comfy")
    comfyui.uninstall()


@pytest.fixture
def folder(harness, tmp_path, monkeypatch):
    """Where the loaders look for models."""
    names = importlib.import_module("folder_paths").folder_names_and_paths
    for kind in ("diffusion_models", "checkpoints"):
        monkeypatch.setitem(names, kind, ([str(tmp_path)], {".safetensors"}))
    return tmp_path
