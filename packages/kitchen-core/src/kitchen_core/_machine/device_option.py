"""The `--device` option, for the commands of every wheel."""

import argparse
from typing import TypeAlias

from kitchen_core._machine import platform
from kitchen_core._machine.platform import Device

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=int, metavar="INDEX", help="the GPU (default: the largest)")


def chosen_device(index: int | None) -> Device | None:
    """By default the GPU with most multiprocessors: an integrated one is often number 0."""
    devices = platform.current.devices()
    if index is None:
        return max(devices, key=lambda device: device.multiprocessors, default=None)
    if not 0 <= index < len(devices):
        raise SystemExit(f"kitchen: --device is {index}, and torch sees {len(devices)} GPUs")
    return devices[index]
