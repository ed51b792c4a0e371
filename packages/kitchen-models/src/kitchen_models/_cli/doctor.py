"""Adds `--comfyui` to core's `kitchen doctor`."""

import argparse
import json
from pathlib import Path

from kitchen_core._sdk import Subparsers
from kitchen_models._cli import output


def register(subparsers: Subparsers) -> None:
    parser = subparsers.choices["doctor"]
    parser.add_argument(
        "--comfyui", metavar="PATH", type=Path, help="say what would be active in that ComfyUI"
    )
    usual = parser.get_default("run")
    parser.set_defaults(run=lambda arguments: (run if arguments.comfyui else usual)(arguments))


def run(arguments: argparse.Namespace) -> int:
    from kitchen_models.comfyui import _doctor

    try:
        report = _doctor.examine(arguments.comfyui)
    except (ValueError, OSError) as error:
        return output.failure("doctor", error)
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(_doctor.lines(report)))
    return 0
