"""The GPUs, their runtime, and the wheels that hold kernels for them."""
