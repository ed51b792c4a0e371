"""Tiny float models, on which a family's fusions are compared with the diffusers that is installed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import kitchen_core as ck
from kitchen_core._sdk import recording, torch_private

# In fp32 the two differ by a hundredth of this, and any slip in the wiring by a hundred times more.
_TOLERANCE = 1e-4


class Twin(NamedTuple):
    model: nn.Module
    # Calls the model, on the same inputs each time.
    run: Callable[[], Any]


def twin(model: nn.Module, *args: Any, **kwargs: Any) -> Twin:
    """In fp32, whatever torch's default is."""
    inputs = torch_private.tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, args)
    return Twin(model.float(), lambda: model(*inputs, **kwargs))


def vae_twin(vae: Any, *shape: int) -> Twin:
    picture = torch.randn(shape).float()

    def round_trip() -> tuple[Tensor, Tensor]:
        latents = vae.encode(picture).latent_dist.mean
        return latents, vae.decode(latents).sample

    return Twin(vae.float(), round_trip)


def tokens(count: int, width: int = 32) -> Tensor:
    return torch.randn(2, count, width)


def rotation(*shape: int) -> tuple[Tensor, Tensor]:
    """(cos, sin), with each angle twice."""
    angles = torch.randn(*shape[:-1], shape[-1] // 2).repeat_interleave(2, -1)
    return angles.cos(), angles.sin()


def complex_rotation(*shape: int) -> Tensor:
    return torch.exp(1j * torch.randn(shape).float())


@contextmanager
def apart() -> Iterator[None]:
    """On the CPU's references, whatever the caller has set, and with no trace left in its random numbers."""
    from diffusers.models.attention_dispatch import attention_backend

    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.no_grad(),
        torch_private.without_autocast(),
        ck.use_backend("eager"),
        recording(),
        attention_backend("native"),
    ):
        torch.default_generator.manual_seed(0)
        yield


def differs(twin: Twin, fuse: Callable[[nn.Module], None]) -> bool:
    """Norms start as ones and zeros, which would hide one that is skipped or swapped."""
    for parameter in twin.model.eval().parameters():
        if parameter.squeeze().ndim <= 1:
            parameter.add_(0.3 * torch.randn_like(parameter))
    expected = torch_private.tree_leaves(twin.run())
    fuse(twin.model)
    found = torch_private.tree_leaves(twin.run())
    return len(found) != len(expected) or not all(
        a.shape == b.shape and (a - b).norm() <= _TOLERANCE * b.norm()
        for a, b in zip(found, expected, strict=True)
    )
