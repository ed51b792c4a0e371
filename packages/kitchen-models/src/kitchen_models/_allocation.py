"""Spends a budget, of bytes or of work, on the layers where it removes the most error."""

import heapq
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

_Key = TypeVar("_Key")


class Option(NamedTuple):
    cost: float
    squared_error: float
    value: Any


def allocate(table: Mapping[_Key, Sequence[Option]], spare: float) -> dict[_Key, Option]:
    """From the cheapest options, take the steps that remove most error for their cost, while they fit."""
    keys, options = list(table), list(table.values())
    chosen = [min(own, key=lambda option: option[:2]) for own in options]
    steps: list[tuple[float, int, float, int]] = []

    def offer(place: int) -> None:
        now = chosen[place]
        for index, other in enumerate(options[place]):
            if other.squared_error < now.squared_error:
                gain = (other.squared_error - now.squared_error) / max(other.cost - now.cost, 1e-12)
                heapq.heappush(steps, (gain, place, now.squared_error, index))

    for place in range(len(keys)):
        offer(place)
    while steps:
        _, place, error, index = heapq.heappop(steps)
        extra = options[place][index].cost - chosen[place].cost
        if chosen[place].squared_error == error and extra <= spare:
            chosen[place], spare = options[place][index], spare - extra
            offer(place)
    return dict(zip(keys, chosen, strict=True))
