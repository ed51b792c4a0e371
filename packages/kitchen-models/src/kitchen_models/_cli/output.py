"""What the checkpoint commands print."""

import errno
import os
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

from kitchen_models._errors import printable

PATH_HELP = "a safetensors file; or one of its shards, their index or their folder"


def size(count: int) -> str:
    for unit, factor in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{count} B"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


def shape(extents: Sequence[int]) -> str:
    return "x".join(map(str, extents))


def _print(text: str, stream: TextIO) -> None:
    """Names come from the file: escape its control characters, and what the console cannot encode."""
    encoding = stream.encoding or "utf-8"
    try:
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EINVAL):  # The second is Windows' word for it.
            raise
        # The reader has seen enough, as `head` does. Python flushes again at exit, which must not fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def line(text: str = "") -> None:
    _print(text, sys.stdout)


def table(heading: Sequence[str], body: Iterable[Sequence[str]]) -> None:
    rows = [heading, *body]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        line("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def failure(command: str, message: object) -> int:
    _print(f"kitchen {command}: {message}", sys.stderr)
    return 1
