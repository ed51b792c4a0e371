"""Fits a family's numbers to measured times."""

from collections.abc import Callable, Sequence

import numpy

from simulator.timing.model import Fitted

_STEPS = 6
# Of a logarithm. The replay moves in small jumps, so a finer probe would measure those.
_PROBE = 0.1


def fit(ratios: Callable[[Fitted], Sequence[float]], start: Fitted, free: Sequence[str]) -> Fitted:
    """Least squares on the logarithms of `ratios`, which are modelled times over measured ones."""

    def numbers(logs: numpy.ndarray) -> Fitted:
        values = (float(f"{value:.3g}") for value in numpy.exp(logs))
        return start._replace(**dict(zip(free, values, strict=True)))

    def errors(logs: numpy.ndarray) -> numpy.ndarray:
        return numpy.log(ratios(numbers(logs)))

    logs = numpy.log([getattr(start, name) for name in free])
    here = errors(logs)
    for _ in range(_STEPS):
        slopes = [(errors(logs + _PROBE * axis) - here) / _PROBE for axis in numpy.eye(len(free))]
        # The cut-off leaves alone a number that no time depends on.
        step = numpy.linalg.lstsq(numpy.transpose(slopes), -here, rcond=0.02)[0].clip(-0.5, 0.5)
        there = errors(logs + step)
        if there @ there >= here @ here:
            break
        logs, here = logs + step, there
    return numbers(logs)
