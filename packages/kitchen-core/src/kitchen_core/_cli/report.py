"""`kitchen report`: one file to attach to a bug report."""

import argparse
import io
import json
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from kitchen_core._cli import benchmark, diagnosis, selftest
from kitchen_core._cli.anonymity import anonymous
from kitchen_core._cli.benchmark.card import Card
from kitchen_core._cli.benchmark.result import KITCHEN, Result
from kitchen_core._cli.benchmark.runner import run_on
from kitchen_core._engine.verification import summary
from kitchen_core._machine import platform
from kitchen_core._machine.device_option import Subparsers, add_device, chosen_device
from kitchen_core._machine.platform import Device

FORMAT = 1
_CASES = ["gemm/rdna", "attn/*attention/T4096-"]
_MODELLED = Path(__file__).with_name("modelled.json")


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("report", help="write doctor, selftest and a short bench into one file")
    parser.add_argument("file", nargs="?", type=Path, default=Path("kitchen-report.json"), metavar="FILE")
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")
    add_device(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    path: Path = arguments.file
    if path.exists() and not arguments.force:
        raise SystemExit(f"kitchen report: FILE is {path}, which exists; name another, or give --force")
    report: dict[str, Any] = {"format": FORMAT}
    # A faulty kernel can take the process with it, so the file is written after each part.
    for name, part in _parts(arguments):
        report[name] = anonymous(part)
        try:
            path.write_text(json.dumps(report, indent=1), encoding="utf-8")
        except OSError as error:
            raise SystemExit(f"kitchen report: FILE is {path}, which cannot be written: {error}") from None
    print(f"\nWrote {path}. It is plain text, and names no user, computer or folder.")
    return 0


def _parts(arguments: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    doctor = diagnosis.diagnose()
    yield "doctor", doctor
    device = chosen_device(arguments.device) if doctor["devices"] else None
    print("Checking the kernels.", flush=True)
    with redirect_stdout(io.StringIO()) as text:
        status = selftest.run(argparse.Namespace(device=arguments.device))
    yield "selftest", {"passed": status == 0, "lines": text.getvalue().splitlines()}
    yield "devices", [_timed(device)] if device else []


def _timed(device: Device) -> dict[str, Any]:
    about: dict[str, Any] = {
        "name": device.name,
        "target": device.target,
        "multiprocessors": device.multiprocessors,
    }
    card = Card(device)
    try:
        with card.current():
            about |= {"driver": platform.current.driver(device), "clock_mhz": card.clock_mhz()}
            bench = run_on(card, benchmark.select(_CASES), rounds=5, without=())
    except (OSError, RuntimeError) as error:  # A broken driver is just what this is run for.
        return about | {"times": [], "error": summary(error)}
    modelled = _modelled_ms(device)
    times = [_row(result, modelled) for result in bench.results if KITCHEN in result.timings]
    for row in times:
        if row["modelled_ms"]:
            print(f"{row['case']}: measured {row['measured_ms']:.3g} ms, modelled {row['modelled_ms']:.3g}")
    return about | {"times": times, "bench": bench.as_json()}


def _modelled_ms(device: Device) -> dict[str, float]:
    """By case. Empty for a card that the timing model lacks."""
    cards = json.loads(_MODELLED.read_text(encoding="utf-8"))
    return cards.get(f"{device.target} {device.multiprocessors}", {})


def _row(result: Result, modelled: dict[str, float]) -> dict[str, Any]:
    name = result.case.name
    return {"case": name, "measured_ms": result.timings[KITCHEN].ms, "modelled_ms": modelled.get(name)}
