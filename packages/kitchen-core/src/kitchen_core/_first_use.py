"""Checks a family of kernels on the user's card before its first call, and disables it if it is wrong."""

import os
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from kitchen_core import _dispatch, _platform, _verify
from kitchen_core._plugin import Gpu

if TYPE_CHECKING:
    from kitchen_core._op import Op

SWITCH = "KITCHEN_FIRST_USE_CHECK"


class _Thread(threading.local):
    checking = False


_thread = _Thread()
_lock = threading.Lock()


def enabled() -> bool:
    return os.environ.get(SWITCH) != "0"


def check(gpu: Gpu, family: str, ops: Mapping[str, "Op"]) -> None:
    """Take `family` out of `gpu.untrusted`, or put it in `gpu.disabled`. Graph capture puts both off."""
    if not enabled():
        gpu.untrusted.discard(family)
        return
    if _thread.checking or _platform.current.capturing(gpu.device):
        return
    with _lock:
        if family not in gpu.untrusted or family in gpu.disabled:
            return
        # A new thread has none of the caller's state: no inference mode, autocast, default device, torch
        # mode, compiler hook, memory pool or recorder.
        with ThreadPoolExecutor(1, "kitchen-check") as pool:
            failure = pool.submit(_first_failure, gpu, family, ops).result()
        if failure is None:
            gpu.untrusted.discard(family)
        else:
            _dispatch.disable(gpu, family, str(failure))


def _first_failure(gpu: Gpu, family: str, ops: Mapping[str, "Op"]) -> _verify.Finding | None:
    _thread.checking = True
    for kernel in gpu.kernels:
        if kernel.family == family:
            for finding in _verify.check(ops[kernel.op], kernel, gpu):
                if not finding.passed:
                    return finding
    return None
