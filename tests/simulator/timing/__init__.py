"""Models the time of launches on a Radeon. See docs/timing-model.md."""

from simulator.timing.cards import CARDS, Card
from simulator.timing.model import Estimate, estimate, milliseconds
from simulator.timing.traces import Trace, trace

__all__ = ["CARDS", "Card", "Estimate", "Trace", "estimate", "milliseconds", "trace"]
