"""ComfyUI's quantized safetensors files: reading, writing and converting."""
