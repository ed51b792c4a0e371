"""Traces comfy-kitchen as a black box: its own Python and launchers choose and start its kernels."""

import contextlib
import ctypes
import hashlib
import importlib
import importlib.metadata
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.dlpack import DLDeviceType

from simulator import build, native
from simulator.timing.calls import Call
from simulator.timing.cards import Card
from simulator.timing.traces import Trace, tracing


def _load_runtime(target: str, wgps: int) -> None:
    ctypes.CDLL(native.library()._name, ctypes.RTLD_GLOBAL)
    with tempfile.TemporaryDirectory() as folder:
        library, versions = Path(folder, "libamdhip64.so.7"), Path(folder, "versions")
        versions.write_text("hip_6.0 { hipGetDevicePropertiesR0600; }; hip_4.2 { *; };")
        source = Path(__file__).with_name("peer_runtime.cpp")
        link = f"-Wl,-soname,{library.name},--version-script,{versions}"
        compiler = os.environ.get("CXX", "c++")
        subprocess.run([compiler, "-std=c++20", "-shared", "-fPIC", link, source, "-o", library], check=True)
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL).peerDescribeDevice(target.encode(), wgps)


def _as_rocm(capsule: Any) -> Any:
    """A DLTensor starts with its data's address, and then its kind of device."""
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_int32.from_address(address + 8).value = DLDeviceType.kDLROCM
    return capsule


def _ops(target: str) -> SimpleNamespace:
    """Its HIP backend, made to take CPU tensors."""
    hip: Any = importlib.import_module("comfy_kitchen.backends.hip")
    if hip._C is None:
        raise RuntimeError(f"comfy-kitchen's HIP library did not load: {hip._EXT_ERROR}")

    def hand_over(tensor: torch.Tensor) -> Any:
        native.declare("a tensor", tensor)
        return _as_rocm(tensor.__dlpack__())

    hip._dl, hip._stream, hip._gfx_arch = hand_over, lambda _: 0, lambda *_: target
    torch.cuda.device = contextlib.nullcontext
    torch.cuda.current_device = lambda: 0

    def int8_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
        hip.sage_int8_sdpa(q, k, v, attention_scale=q.shape[-1] ** -0.5, attn_mask=None)

    return SimpleNamespace(**vars(hip) | {"int8_attention": int8_attention})


def _trace(release: Path | None, card: Card, calls: Sequence[Call], wgps: int) -> list[list[Trace]]:
    if release:
        sys.path.insert(0, str(release))
    _load_runtime(card.target, wgps)
    ops, found = _ops(card.target), []
    for call in calls:
        with tracing(card) as (machine, traces):
            machine.launch(lambda _, call=call: call(ops), machine.devices()[0], ())
            native.check(machine.pending_error)
        found.append(traces)
    return found


def installed() -> str:
    return importlib.metadata.version("comfy-kitchen")


def _folder(release: str) -> Path | None:
    if release == installed():
        return None
    folder = Path(os.environ.get("KITCHEN_PEER_RELEASES", ""), release)
    if not (folder / "comfy_kitchen").is_dir():
        raise FileNotFoundError(
            f"comfy-kitchen {release} is not in {folder.resolve()}. Name a folder in KITCHEN_PEER_RELEASES, "
            f"and run: pip install --no-deps --target $KITCHEN_PEER_RELEASES/{release} "
            f"comfy-kitchen=={release}"
        )
    return folder


def trace_peer(release: str, card: Card, calls: Sequence[Call], told_wgps: int = 0) -> list[list[Trace]]:
    """Each call's launches. `told_wgps` misinforms the peer, to steer its choice of tile."""
    here = Path(__file__)
    sources = [here.with_name(name).read_text() for name in ("calls.py", "peer.py", "traces.py")]

    def kept(call: Call) -> Path:
        key = repr((release, card, call, told_wgps, build.library().name, sources))
        return build.CACHE / f"peer-{hashlib.sha256(key.encode()).hexdigest()[:16]}"

    if missing := [call for call in calls if not kept(call).exists()]:
        # The peer remembers its device, so it gets a process of its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found = process.submit(_trace, _folder(release), card, missing, told_wgps or card.wgps).result()
        for call, traces in zip(missing, found, strict=True):
            kept(call).write_bytes(pickle.dumps(traces))
    return [pickle.loads(kept(call).read_bytes()) for call in calls]
