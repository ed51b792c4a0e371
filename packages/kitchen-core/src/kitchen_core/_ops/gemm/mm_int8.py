"""The exact INT8 matrix product."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._engine.functions import public
from kitchen_core._ops.gemm import products


def _check(name: str, a: Tensor, b: Tensor) -> None:
    checks.tensor(name, "a", a, (torch.int8,), ndim=2)
    checks.tensor(name, "b", b, (torch.int8,), ndim=2, device=a.device)
    products.check_depth(name, "b", b, 0, a.shape[1])


def _outputs(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[1]), dtype=torch.int32)


def _reference(out: Tensor, a: Tensor, b: Tensor) -> None:
    products.reference(out, a, b.T)


def _samples(generator: torch.Generator) -> Iterator[Sample]:
    a, b = torch.randint(-128, 128, (2, 19, 80), generator=generator, dtype=torch.int8)
    yield Sample("ragged", (a, b.T), 0.0)


MM_INT8 = Op("mm_int8(Tensor a, Tensor b) -> Tensor", "kitchen-gemm", _check, _outputs, _reference, _samples)


@public(MM_INT8)
def mm_int8(a: Tensor, b: Tensor) -> Tensor:
    """int8 (M, K) times int8 (K, N), exactly, as int32. It is quickest when b is an (N, K) matrix's `.T`."""
    return MM_INT8(a, b)
