"""Options that several commands share."""

import argparse
from typing import TypeAlias

from kitchen_core import _platform
from kitchen_core._platform import Device

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=int, metavar="INDEX", help="the GPU (default: the largest)")


def chosen_device(index: int | None) -> Device | None:
    """By default the GPU with most multiprocessors: an integrated one is often number 0."""
    devices = _platform.current.devices()
    if index is None:
        return max(devices, key=lambda device: device.multiprocessors, default=None)
    if not 0 <= index < len(devices):
        raise SystemExit(f"kitchen: --device is {index}, and torch sees {len(devices)} GPUs")
    return devices[index]
