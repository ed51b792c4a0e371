"""The fuzzer's target, on its seeds. tests/fuzz/run.py is the long run."""

from collections import Counter

from fuzz import files, target


def test_the_seeds_break_nothing_and_reach_every_outcome():
    outcomes = Counter(map(target.check, files.seeds(250)))
    assert outcomes["refused"] > 50
    assert outcomes["converted"] > 50
    assert outcomes["read"]
