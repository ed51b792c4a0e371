"""What the video VAE ops share: (N, C, D, H, W) results with channels last, and an optional `out`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._ops.common.overlap import check_writable, same_view


def is_count(value: object, at_least: int = 0) -> bool:
    return isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool) and value >= at_least


def empty_volume(like: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last_3d)


def random_volume(generator: torch.Generator, dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator).to(dtype, memory_format=torch.channels_last_3d)


class VolumeOp:
    """Two ops: `<name>`, which allocates its result, and `<name>_out`, which takes it as a last argument."""

    def __init__(
        self,
        signature: str,
        check: Callable[..., None],
        shape: Callable[..., Sequence[int]],
        reference: Callable[..., None],
        samples: Callable[[torch.Generator], Iterator[Sample]],
    ) -> None:
        self.name, _, parameters = signature.removesuffix(")").partition("(")
        self._names = [parameter.split()[-1] for parameter in parameters.split(",")]
        self._check, self._shape = check, shape

        def outputs(*args: Any) -> Tensor:
            return empty_volume(args[0], shape(*args))

        self.allocating = Op(f"{signature} -> Tensor", "kitchen-vae", check, outputs, reference, samples)
        self.writing = Op(
            f"{self.name}_out({parameters}, Tensor(a!) out) -> ()",
            "kitchen-vae",
            self._check_with_out,
            lambda *_: None,
            lambda _, *args: reference(args[-1], *args[:-1]),
            lambda generator: (
                Sample(label, (*args, outputs(*args).zero_()), tolerance)
                for label, args, tolerance in samples(generator)
            ),
        )

    def __call__(self, *args: Any, out: Tensor | None) -> Tensor:
        if out is None:
            return self.allocating(*args)
        self._check_with_out(self.name, *args, out)
        if torch.is_grad_enabled():
            for name, value in zip([*self._names, "out"], [*args, out], strict=True):
                if isinstance(value, Tensor) and value.requires_grad:
                    raise RuntimeError(f"{self.name}: {name} requires grad; with `out`, use torch.no_grad()")
        self.writing.prechecked(*args, out)
        return out

    def _check_with_out(self, op: str, *args: Any) -> None:
        *inputs, out = args
        self._check(op, *inputs)
        checks.tensor(op, "out", out, (args[0].dtype,), shape=self._shape(*inputs), device=args[0].device)
        read = {
            name: value for name, value in zip(self._names, inputs, strict=True) if isinstance(value, Tensor)
        }
        # Each element of a residual is read just before the same element is written.
        if "residual" in read and same_view(out, read["residual"]):
            del read["residual"]
        check_writable(op, "out", out, **read)
