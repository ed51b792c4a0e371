"""The ops of kitchen-attn: RoPE and attention."""
