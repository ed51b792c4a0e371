"""Kitchen for whole models: quantized layers, checkpoints, diffusers and ComfyUI."""

from kitchen_models._checkpoint.errors import CheckpointError
from kitchen_models._checkpoint.reader import Checkpoint
from kitchen_models._checkpoint.weight import QuantizedWeight

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "QuantizedWeight",
]
