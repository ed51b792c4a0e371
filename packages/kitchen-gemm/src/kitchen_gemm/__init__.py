"""Kitchen's kernels: INT8, FP8 and 16-bit GEMM."""
