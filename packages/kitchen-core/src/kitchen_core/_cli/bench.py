"""`kitchen bench`."""

import argparse
import json
from pathlib import Path

from kitchen_core._cli import benchmark, options
from kitchen_core._machine.device_option import Subparsers, add_device, chosen_device
from kitchen_core._machine.plugin import HOPPER


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("bench", help="time the kernels beside PyTorch and comfy-kitchen")
    parser.add_argument(
        "patterns", nargs="*", metavar="PATTERN", help="run the cases whose name holds one (* is a wildcard)"
    )
    parser.add_argument("--list", action="store_true", help="print the cases' names and run nothing")
    parser.add_argument("--without", action="append", default=[], metavar="CONTENDER", help="torch, peer...")
    parser.add_argument("--portable", action="store_true", help="on Hopper, also time the loops of a Radeon")
    parser.add_argument("--rounds", type=options.positive, default=benchmark.ROUNDS, help="timings of each")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every timing to this file")
    add_device(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    for pattern in arguments.patterns:
        if not benchmark.select([pattern]):
            raise SystemExit(f"kitchen bench: no case matches {pattern!r}; see `kitchen bench --list`")
    cases = benchmark.select(arguments.patterns)
    if arguments.list:
        print(*(case.name for case in cases), sep="\n")
        return 0
    if arguments.json and not arguments.json.parent.is_dir():
        raise SystemExit(f"kitchen bench: --json names {arguments.json}, whose folder does not exist")
    device = chosen_device(arguments.device)
    if device is None:
        raise SystemExit("kitchen bench needs a GPU, and torch sees none. `kitchen doctor` says why.")
    if arguments.portable and device.target != HOPPER:
        raise SystemExit(f"kitchen bench: --portable is for Hopper; {device.target} has no other loops")
    report = benchmark.run(
        cases, device, rounds=arguments.rounds, without=arguments.without, portable=arguments.portable
    )
    if arguments.json:
        arguments.json.write_text(json.dumps(report.as_json(), indent=1), encoding="utf-8")
    return int(report.failed)
