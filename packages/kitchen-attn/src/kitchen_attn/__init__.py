"""Kitchen's kernels: Sol-Attn, dense INT8 attention and RoPE."""
