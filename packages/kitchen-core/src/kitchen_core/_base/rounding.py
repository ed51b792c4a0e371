"""Whole numbers, rounded up."""


def ceil_div(count: int, unit: int) -> int:
    return (count + unit - 1) // unit


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit
