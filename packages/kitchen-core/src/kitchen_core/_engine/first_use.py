"""Checks a family of kernels on the user's card before its first call, and disables it if it is wrong."""

import threading
from concurrent.futures import Future

from kitchen_core._base.variables import checks_first_use
from kitchen_core._engine import dispatch, verification
from kitchen_core._engine.declaration import declared
from kitchen_core._machine.plugin import Gpu


class _Thread(threading.local):
    checking = False


_thread = _Thread()
_lock = threading.Lock()


def check(gpu: Gpu, family: str) -> None:
    """Take `family` out of `gpu.untrusted`, or put it in `gpu.disabled`."""
    if not checks_first_use():
        gpu.untrusted.discard(family)
        return
    if _thread.checking:
        return
    with _lock:
        if family not in gpu.untrusted or family in gpu.disabled:
            return
        # A new thread has none of the caller's state: no inference mode, autocast, default device, torch
        # mode, compiler hook, memory pool or recorder. A pool would refuse work once the main thread ends.
        outcome: Future[verification.Finding | None] = Future()
        threading.Thread(target=_find_failure, args=(gpu, family, outcome), name="kitchen-check").start()
        failure = outcome.result()
        if failure is None:
            gpu.untrusted.discard(family)
        else:
            dispatch.disable(gpu, family, str(failure))


def _find_failure(gpu: Gpu, family: str, outcome: "Future[verification.Finding | None]") -> None:
    _thread.checking = True
    findings = (
        finding
        for kernel in gpu.kernels
        if kernel.family == family
        for finding in verification.check(declared[kernel.op], kernel, gpu)
    )
    try:
        outcome.set_result(next((finding for finding in findings if not finding.passed), None))
    except BaseException as error:
        outcome.set_exception(error)
