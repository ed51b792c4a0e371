"""What the VAE ops share: (N, C, D, H, W) results with channels last, and an optional `out`."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from kitchen_core._base import checks
from kitchen_core._base.problem import Described
from kitchen_core._engine.calling import Op
from kitchen_core._engine.declaration import Sample
from kitchen_core._ops.common.overlap import check_writable, same_view


def is_count(value: object, at_least: int = 0) -> bool:
    return isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool) and value >= at_least


def empty_volume(like: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last_3d)


def one_frame(image: Tensor | None) -> Any:
    """(N, C, H, W) as (N, C, 1, H, W). None stays None."""
    return None if image is None else image.unsqueeze(2)


def random_values(generator: torch.Generator, dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32).to(dtype)


def random_volume(generator: torch.Generator, dtype: torch.dtype, *shape: int) -> Tensor:
    return random_values(generator, dtype, *shape).contiguous(memory_format=torch.channels_last_3d)


class VolumeOp:
    """Two ops: `<name>`, which allocates its result, and `<name>_out`, which takes it as a last argument."""

    def __init__(
        self,
        signature: str,
        check: Callable[..., None],
        shape: Callable[..., Sequence[int]],
        reference: Callable[..., None],
        samples: Callable[[torch.Generator], Iterator[Sample]],
        problem: Callable[..., Described] | None = None,
    ) -> None:
        self.name, _, parameters = signature.removesuffix(")").partition("(")
        self._names = [parameter.split()[-1] for parameter in parameters.split(",")]
        self._check, self._shape = check, shape

        def outputs(*args: Any) -> Tensor:
            return empty_volume(args[0], shape(*args))

        self.allocating = Op(
            f"{signature} -> Tensor", "kitchen-vae", check, outputs, reference, samples, problem
        )
        self.writing = Op(
            f"{self.name}_out({parameters}, Tensor(a!) out) -> ()",
            "kitchen-vae",
            self._check_with_out,
            lambda *_: None,
            lambda _, *args: reference(args[-1], *args[:-1]),
            # The two share their kernels.
            lambda generator: (
                sample._replace(args=(*sample.args, outputs(*sample.args).zero_()))
                for sample in islice(samples(generator), 1)
            ),
        )

    def prechecked(self, name: str, *args: Any, out: Tensor | None) -> Tensor:
        """Run for the function `name`, which has checked all but `out`."""
        if out is None:
            return self.allocating.prechecked(*args)
        self._check_out(name, args, out)
        if torch.is_grad_enabled():
            for argument, value in zip([*self._names, "out"], [*args, out], strict=True):
                if isinstance(value, Tensor) and value.requires_grad:
                    raise RuntimeError(f"{name}: {argument} requires grad; with `out`, use torch.no_grad()")
        self.writing.prechecked(*args, out)
        return out

    def on_one_frame(self, name: str, *args: Any, out: Tensor | None) -> Tensor:
        """The same, where `args` describe one frame, and `out` and the result are (N, C, H, W)."""
        if out is None:
            return self.allocating.prechecked(*args).squeeze(2)
        batch, channels, _, height, width = self._shape(*args)
        checks.tensor(name, "out", out, (args[0].dtype,), shape=(batch, channels, height, width))
        self.prechecked(name, *args, out=one_frame(out))
        return out

    def _check_with_out(self, op: str, *args: Any) -> None:
        self._check(op, *args[:-1])
        self._check_out(op, args[:-1], args[-1])

    def _check_out(self, op: str, inputs: Sequence[Any], out: Tensor) -> None:
        x = inputs[0]
        checks.tensor(op, "out", out, (x.dtype,), shape=self._shape(*inputs), device=x.device)
        read = {
            name: value for name, value in zip(self._names, inputs, strict=True) if isinstance(value, Tensor)
        }
        # Each element of a residual is read just before the same element is written.
        if "residual" in read and same_view(out, read["residual"]):
            del read["residual"]
        check_writable(op, "out", out, **read)
