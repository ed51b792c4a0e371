"""Kitchen's kernels: FP8, INT8 and ConvRot quantizers, and AdaLN."""
