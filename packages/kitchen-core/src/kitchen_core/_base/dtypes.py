"""The groups of dtypes that ops take, and the numbers by which kernels know them."""

import torch

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
FLOAT8S = (torch.float8_e4m3fn, torch.float8_e5m2)

# The values of kitchen::Dtype, which are also the dtype codes of the public ops.
DTYPE_CODES = {
    torch.float32: 0,
    torch.float16: 1,
    torch.bfloat16: 2,
    torch.float8_e4m3fn: 5,
    torch.float8_e5m2: 6,
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
