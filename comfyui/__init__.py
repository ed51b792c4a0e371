"""Kitchen's custom node, for ComfyUI/custom_nodes/kitchen."""

import importlib.util
import sys
from pathlib import Path

_NODE = Path(__file__).resolve().parent
# The release's archive brings the packages. Their folder is named for the version, so that an archive
# unpacked over an older one mixes nothing with it.
if (_NODE / "VERSION").exists():
    sys.path.insert(0, str(_NODE / (_NODE / "VERSION").read_text(encoding="utf-8").strip()))
if importlib.util.find_spec("kitchen_models") is None:
    raise ImportError(
        f"{_NODE} holds no kernels, and Kitchen's wheels are not installed for {sys.executable}. "
        "Unpack the release's kitchen-comfyui.zip into that folder"
    )

import kitchen_models.comfyui as node  # noqa: E402

NODE_DISPLAY_NAME_MAPPINGS = {
    "KitchenAttention": "Kitchen Attention",
    "KitchenCheckpointLoader": "Kitchen Load Checkpoint (INT8)",
    "KitchenDiffusionModelLoader": "Kitchen Load Diffusion Model (INT8)",
}
NODE_CLASS_MAPPINGS = {name: getattr(node, name) for name in NODE_DISPLAY_NAME_MAPPINGS}

node.install()
