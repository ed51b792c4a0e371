"""Kitchen's kernels: conv3d, GroupNorm and channel RMS norm."""
