"""Kitchen for whole models: quantized layers, checkpoints, diffusers and ComfyUI."""

__all__: list[str] = []
