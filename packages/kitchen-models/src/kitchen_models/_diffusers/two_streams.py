"""The block in which text and image have their own weights, and attend together."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from kitchen_models._attention import Router
from kitchen_models._diffusers import steps
from kitchen_models._input import plain
from kitchen_models._steps.project import project


class Side(NamedTuple):
    x: Tensor
    first_norm: nn.Module
    second_norm: nn.Module
    mlp: nn.Module
    # Shift, scale and gate: for the attention, and then for the MLP.
    modulation: Sequence[Tensor]
    tables: steps.Tables = ()


def two_streams(
    router: Router | None,
    attn: Any,
    text: Side,
    image: Side,
    mask: Tensor | None = None,
    feed_forward: Callable[..., Tensor] = steps.feed_forward,
) -> tuple[Tensor, Tensor]:
    """The new text and image. The text comes first in the attention."""
    streams = [
        stream(
            attn, steps.normed(side.first_norm, side.x, side.modulation[1], side.modulation[0]), side.tables
        )
        for side, stream in ((text, steps.added_stream), (image, steps.own_stream))
    ]
    attended, length = steps.self_attention(router, attn, *streams, mask=mask), text.x.shape[1]
    text_x = project(attn.to_add_out, plain(attended[:, :length]), text.x, text.modulation[2])
    image_x = project(attn.to_out[0], plain(attended[:, length:]), image.x, image.modulation[2])
    del attended

    def mixed(side: Side, x: Tensor) -> Tensor:
        shift, scale, gate = side.modulation[3:]
        return feed_forward(side.mlp, steps.normed(side.second_norm, x, scale, shift), x, gate)

    return mixed(text, text_x), mixed(image, image_x)
