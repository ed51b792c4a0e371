"""`kitchen doctor`."""

import argparse
import json
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from kitchen_core._cli import diagnosis
from kitchen_core._machine.device_option import Subparsers


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("doctor", help="say what each op runs on, and how to get what is missing")
    parser.add_argument("--json", action="store_true", help="print the same as JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    report = diagnosis.diagnose()
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(_lines(report)))
    return 0


def heading(system: dict[str, Any]) -> str:
    torch = system["torch"]
    runtime = (
        f"HIP {torch['hip']}" if torch["hip"] else f"CUDA {torch['cuda']}" if torch["cuda"] else "CPU only"
    )
    versions = f"Kitchen {system['kitchen']}, torch {torch['version']} ({runtime}), Python {system['python']}"
    variables = [f"{name}={value}" for name, value in system["environment"].items()]
    return "\n".join([versions, system["system"], *variables])


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield heading(report)
    yield "\nWheels"
    for name, wheel in report["wheels"].items():
        if wheel["reason"]:
            yield from _problem(wheel["reason"], wheel["fix"])
        else:
            yield _wrapped(f"{name} {wheel['version']}, built for {', '.join(wheel['targets'])}", "  ")
    for device in report["devices"]:
        gibibytes = device["memory_bytes"] / 2**30
        yield f"\nGPU {device['index']}: {device['name']}, {device['target']}, {gibibytes:.0f} GiB"
        yield f"  runtime: {device['runtime']}"
        alike = defaultdict(list)
        for name, op in device["ops"].items():
            alike[op["backend"], op["reason"], op["fix"]].append(name)
        for (backend, reason, fix), names in alike.items():
            yield from _problem(f"{backend}: {reason}", fix)
            yield _wrapped(", ".join(names), "    ")
    if report["notes"]:
        yield "\nNotes"
        for note in report["notes"]:
            yield from _problem(note["reason"], note["fix"])


def _problem(reason: str, fix: str | None) -> Iterator[str]:
    yield _wrapped(reason, "  ")
    for line in (fix or "").splitlines():
        yield f"    fix: {line}"  # Not wrapped, so that it can be copied.


def _wrapped(text: str, indent: str) -> str:
    return textwrap.fill(text, 100, initial_indent=indent, subsequent_indent="    ", break_on_hyphens=False)
