"""`kitchen convert`."""

import argparse
import signal
import statistics
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import kitchen_core as ck
from kitchen_core._sdk import Subparsers
from kitchen_models._checkpoint.convert import convert_checkpoint, targets
from kitchen_models._cli import output
from kitchen_models._errors import CheckpointError


def register(subparsers: Subparsers) -> None:
    summary = "quantize or dequantize a checkpoint's linear layers"
    parser = subparsers.add_parser("convert", help=summary, description=f"{summary.capitalize()}.")
    parser.add_argument("source", metavar="IN", type=Path, help=output.PATH_HELP)
    parser.add_argument("target", metavar="OUT", type=Path, help="the safetensors file to write")
    goal = parser.add_mutually_exclusive_group(required=True)
    goal.add_argument("--to", choices=targets())
    goal.add_argument(
        "--fit", metavar="SIZE", help="choose each layer's bits for the least error within, say, 11GiB"
    )
    for option, text in (
        ("--include", "convert these layers although they are sensitive; '*' is all"),
        ("--exclude", "leave these layers alone, such as 'blocks.0' or 'ffn.*'"),
    ):
        parser.add_argument(
            option, metavar="PATTERN", action="append", default=[], help=f"{text} (repeatable)"
        )
    parser.add_argument(
        "--force", action="store_true", help="replace OUT if it exists, unless it is part of IN"
    )
    parser.add_argument("--quiet", action="store_true", help="print the summary alone")
    parser.set_defaults(run=run)


@contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """Lets the writer remove its partial file after `kill` or a closed terminal, as after Ctrl-C."""
    names = ("SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    # One that is ignored, as under nohup, stays so.
    taken = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


def run(arguments: argparse.Namespace) -> int:
    try:
        with _termination_as_interrupt():
            layers = convert_checkpoint(
                arguments.source,
                arguments.target,
                arguments.to or "int8-convrot",
                include=arguments.include,
                exclude=arguments.exclude,
                progress=not arguments.quiet,
                overwrite=arguments.force,
                fit=arguments.fit,
            )
    except (CheckpointError, ck.ArgumentError) as error:
        return output.failure("convert", error)
    except OSError as error:
        return output.failure("convert", f"{arguments.target} was not written: {error}")
    except KeyboardInterrupt:
        output.failure("convert", "interrupted")
        return 130

    if layers and not arguments.quiet:
        rows = [
            (
                layer.name,
                output.shape(layer.shape),
                layer.before,
                f"left alone: {layer.reason}" if layer.error is None else layer.after,
                "" if layer.error is None else f"{layer.error:.2%}",
            )
            for layer in layers
        ]
        output.table(("layer", "shape", "from", "to", "error"), rows)
        output.line()
    errors = {layer.name: layer.error for layer in layers if layer.error is not None}
    output.line(
        f"{arguments.target}: {output.size(arguments.target.stat().st_size)}, "
        f"{output.counted(len(errors), 'layer')} converted, {len(layers) - len(errors)} left alone"
    )
    if arguments.fit and errors:
        counts = Counter(layer.after for layer in layers if layer.error is not None)
        output.line(f"chosen: {', '.join(f'{count} in {name}' for name, count in counts.most_common())}")
    if errors:
        worst = max(errors, key=errors.__getitem__)
        median = statistics.median(errors.values())
        output.line(f"weight error: median {median:.2%}, worst {errors[worst]:.2%} ({worst})")
    return 0
