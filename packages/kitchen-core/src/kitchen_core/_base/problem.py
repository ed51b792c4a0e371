"""What `kitchen tune` times: the sizes of a call that decide which way of running it is quickest."""

import math
from typing import NamedTuple

# The sizes and amounts of a Problem, or None for a call that is not to be tuned.
Described = tuple[tuple[int | str, ...], tuple[int, ...]] | None


class Problem(NamedTuple):
    op: str
    # What a model fixes, such as K and N. These must match exactly: 12288 has a slow stride that 12544 lacks.
    sizes: tuple[int | str, ...]
    # What varies with the picture and the prompt, such as rows. One timing serves a range of each.
    amounts: tuple[int, ...]

    @property
    def layer(self) -> str:
        return " ".join(map(str, (self.op, *self.sizes)))

    @property
    def key(self) -> str:
        """Each amount goes to the nearest half of an octave."""
        ranges = (round(2 ** (round(2 * math.log2(max(1, amount))) / 2)) for amount in self.amounts)
        return f"{self.layer} ~{'x'.join(map(str, ranges))}"
