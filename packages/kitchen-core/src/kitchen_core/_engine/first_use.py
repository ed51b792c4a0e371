"""Checks a family of kernels on the user's card before its first call, and disables it if it is wrong."""

import threading
from concurrent.futures import ThreadPoolExecutor

from kitchen_core._base.variables import checks_first_use
from kitchen_core._engine import dispatch, verification
from kitchen_core._engine.declaration import declared
from kitchen_core._machine import platform
from kitchen_core._machine.plugin import Gpu


class _Thread(threading.local):
    checking = False


_thread = _Thread()
_lock = threading.Lock()


def check(gpu: Gpu, family: str) -> None:
    """Take `family` out of `gpu.untrusted`, or put it in `gpu.disabled`. Graph capture puts both off."""
    if not checks_first_use():
        gpu.untrusted.discard(family)
        return
    if _thread.checking or platform.current.capturing(gpu.device):
        return
    with _lock:
        if family not in gpu.untrusted or family in gpu.disabled:
            return
        # A new thread has none of the caller's state: no inference mode, autocast, default device, torch
        # mode, compiler hook, memory pool or recorder.
        with ThreadPoolExecutor(1, "kitchen-check") as pool:
            failure = pool.submit(_first_failure, gpu, family).result()
        if failure is None:
            gpu.untrusted.discard(family)
        else:
            dispatch.disable(gpu, family, str(failure))


def _first_failure(gpu: Gpu, family: str) -> verification.Finding | None:
    _thread.checking = True
    for kernel in gpu.kernels:
        if kernel.family == family:
            for finding in verification.check(declared[kernel.op], kernel, gpu):
                if not finding.passed:
                    return finding
    return None
