"""Runs a function for one GPU in a process of its own, which a crash in torch or the driver alone can end."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from kitchen_core._machine import platform
from kitchen_core._machine.platform import Device

Result = TypeVar("Result")

# The search path is handed over, since ComfyUI's portable Python ignores PYTHONPATH.
_START = f"import sys; _, folder, *sys.path[:] = sys.argv; from {__name__} import serve; serve(folder)"


class CrashError(Exception):
    """The process ended with no result."""


def call(function: Callable[[Device], Result], device: Device) -> Result:
    """`function(device)`, where no other GPU is seen. What it prints goes to this process's sys.stdout."""
    alone = platform.current.alone(device)
    if alone is None:
        return function(device)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "task").write_bytes(pickle.dumps((alone.make, function)))
        with subprocess.Popen(
            [sys.executable, "-u", "-c", _START, folder, *sys.path],
            env=os.environ | alone.variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as child:
            assert child.stdout
            for line in child.stdout:
                print(line.decode(errors="replace").rstrip(), flush=True)
        # A driver may also crash as the process exits, when the work is done.
        if (answer := Path(folder, "answer")).exists():
            return pickle.loads(answer.read_bytes())
    raise CrashError(_ending(child.returncode))


def serve(folder: str) -> None:
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    make, function = pickle.loads(Path(folder, "task").read_bytes())
    with platform.installed(make()):
        devices = platform.current.devices()
        if not devices:
            raise SystemExit("torch does not see this GPU once the others are hidden")
        Path(folder, "answer").write_bytes(pickle.dumps(function(devices[0])))


def _ending(status: int) -> str:
    if status < 0:
        return signal.strsignal(-status) or f"signal {-status}"
    # Windows' own are known by their hexadecimal form: 0xC0000005 is an access violation.
    return f"exit status 0x{status:X}" if status > 255 else f"exit status {status}"
