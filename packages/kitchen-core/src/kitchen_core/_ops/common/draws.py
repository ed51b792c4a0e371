"""Random tensors for samples. They name their dtype, since any thread may change the default."""

import torch
from torch import Tensor


def normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32)


def uniform(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.rand(shape, generator=generator, dtype=torch.float32)


def scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32)
