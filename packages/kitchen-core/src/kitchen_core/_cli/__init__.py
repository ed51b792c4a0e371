"""The `kitchen` command.

Another wheel adds subcommands through the entry-point group `kitchen.commands`. Its entry is a function
`register(subparsers)` that adds parsers, each with `set_defaults(run=...)`. `run(arguments)` returns the
exit status.
"""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import metadata

from kitchen_core._cli import bench, demo, doctor, report, selftest, tune
from kitchen_core._machine import discovery


def main(argv: Sequence[str] | None = None) -> int:
    # Redirected on Windows, the output has a code page that lacks most letters of a path or a layer's name.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(prog="kitchen", description="Fast kernels for diffusion models.")
    parser.add_argument("--version", action="version", version=discovery.VERSION)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (doctor, demo, selftest, bench, tune, report):
        command.register(subparsers)
    for entry in metadata.entry_points(group=discovery.COMMANDS):
        try:
            discovery.load(entry)(subparsers)
        except Exception as error:  # A damaged wheel must not take `kitchen doctor` down with it.
            print(f"kitchen: skipping the commands of {entry.value}: {error}", file=sys.stderr)
    arguments = parser.parse_args(argv)
    return arguments.run(arguments)
