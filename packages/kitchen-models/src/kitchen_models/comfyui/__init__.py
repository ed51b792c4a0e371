"""Kitchen inside ComfyUI: what the custom node folder calls."""

from kitchen_models.comfyui._install import install, uninstall
from kitchen_models.comfyui._loaders import KitchenCheckpointLoader, KitchenDiffusionModelLoader
from kitchen_models.comfyui._node import KitchenAttention

__all__ = [
    "KitchenAttention",
    "KitchenCheckpointLoader",
    "KitchenDiffusionModelLoader",
    "install",
    "uninstall",
]
