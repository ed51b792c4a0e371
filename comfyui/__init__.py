"""Kitchen's custom node. Copy or link this folder to ComfyUI/custom_nodes/kitchen."""

import importlib.util
import sys

if importlib.util.find_spec("kitchen_models") is None:
    raise ImportError(f"Kitchen's wheels are not installed for {sys.executable}: see docs/comfyui.md")

from kitchen_models.comfyui import KitchenAttention, install

NODE_CLASS_MAPPINGS = {"KitchenAttention": KitchenAttention}
NODE_DISPLAY_NAME_MAPPINGS = {"KitchenAttention": "Kitchen Attention"}

install()
