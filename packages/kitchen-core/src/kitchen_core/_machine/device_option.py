"""The `--device` option, for the commands of every wheel."""

import argparse
from collections.abc import Iterable
from typing import TypeAlias

from kitchen_core._machine import platform
from kitchen_core._machine.platform import Device

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def add_device(parser: argparse.ArgumentParser, default: str = "the largest") -> None:
    parser.add_argument("--device", type=int, metavar="INDEX", help=f"the GPU (default: {default})")


def largest_first(devices: Iterable[Device]) -> list[Device]:
    """By multiprocessors: an integrated GPU is often number 0, and may claim more memory than a card."""
    return sorted(devices, key=lambda device: -device.multiprocessors)


def chosen_device(index: int | None) -> Device | None:
    devices = platform.current.devices()
    if index is None:
        return next(iter(largest_first(devices)), None)
    if not 0 <= index < len(devices):
        raise SystemExit(f"kitchen: --device is {index}, and torch sees {len(devices)} GPUs")
    return devices[index]
