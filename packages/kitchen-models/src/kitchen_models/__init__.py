"""Kitchen for whole models: quantized layers, checkpoints, diffusers and ComfyUI."""

from kitchen_models import _interface  # noqa: F401

# isort: split
from kitchen_models._attention_settings import Attention
from kitchen_models._checkpoint.convert import ConvertedLayer, convert_checkpoint
from kitchen_models._checkpoint.reader import Checkpoint
from kitchen_models._checkpoint.writer import save_checkpoint
from kitchen_models._diffusers import packed_layers as _packed_layers
from kitchen_models._diffusers import saving as _saving
from kitchen_models._diffusers.calibration import calibrate
from kitchen_models._diffusers.comparison import Comparison, compare
from kitchen_models._diffusers.optimize import optimize
from kitchen_models._diffusers.restore import restore
from kitchen_models._diffusers.single_file import from_single_file
from kitchen_models._distributed import ring_attention, ulysses_attention
from kitchen_models._errors import CheckpointError
from kitchen_models._formats import QuantizedWeight
from kitchen_models._linear import QuantizedLinear
from kitchen_models._load import load
from kitchen_models._lora import merging as _merging
from kitchen_models._quantize import quantize
from kitchen_models._report import Report

_merging.install()
_packed_layers.install()
_saving.install()

__all__ = [
    "Attention",
    "Checkpoint",
    "CheckpointError",
    "Comparison",
    "ConvertedLayer",
    "QuantizedLinear",
    "QuantizedWeight",
    "Report",
    "calibrate",
    "compare",
    "convert_checkpoint",
    "from_single_file",
    "load",
    "optimize",
    "quantize",
    "restore",
    "ring_attention",
    "save_checkpoint",
    "ulysses_attention",
]
