"""This wheel's subcommands of `kitchen`."""

from kitchen_core._sdk import Subparsers
from kitchen_models._cli import convert, doctor, inspect


def register(subparsers: Subparsers) -> None:
    inspect.register(subparsers)
    convert.register(subparsers)
    doctor.register(subparsers)
