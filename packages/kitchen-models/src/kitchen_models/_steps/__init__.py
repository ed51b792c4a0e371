"""The fused steps of a block, which know nothing of diffusers or ComfyUI."""
