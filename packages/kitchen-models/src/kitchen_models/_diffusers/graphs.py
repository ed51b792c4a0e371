"""Replays a denoiser's launches as one graph, for a GPU that would otherwise wait for Python."""

import warnings
from collections.abc import Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from kitchen_core._sdk import torch_private, warn_once
from kitchen_models._diffusers.override import Change, has_foreign_forward, stock_forward
from kitchen_models._linear import is_watched

NOTE = "graph replay"
# Guidance may call a model with two shapes in turn.
_MOST_SHAPES = 4
# A model may fill a table of its own in its first calls. One that goes on changing has state.
_MOST_CHANGES = 3
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)


class _Snapshot:
    """All that a forward may read of its model. A graph is right for as long as none of it changes."""

    def __init__(self, model: nn.Module) -> None:
        self.views: list[Iterable[Any]] = []
        self.tensors: list[Tensor] = []
        waiting, seen = [model], set[int]()
        while waiting:
            value: Any = waiting.pop()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, Tensor):
                self.tensors.append(value)
            elif isinstance(value, nn.Module) or "Processor" in type(value).__name__:
                waiting.append(vars(value))
            elif isinstance(value, (dict, list, set)):
                self.views.append(view := value.values() if isinstance(value, dict) else value)
                waiting += view
        self.values = list(chain.from_iterable(self.views))
        self.addresses = list(map(Tensor.data_ptr, self.tensors))

    def holds(self) -> bool:
        values = list(chain.from_iterable(self.views))
        if len(values) != len(self.values):
            return False
        if not all(map(is_, values, self.values)):
            # A call with a LoRA scale multiplies each adapter's, and divides it again.
            pairs = zip(values, self.values, strict=True)
            if not all(a is b or (type(a) is type(b) and type(a) in _PLAIN and a == b) for a, b in pairs):
                return False
            self.values = values
        return self.addresses == list(map(Tensor.data_ptr, self.tensors))


@dataclass
class _Graph:
    graph: Any
    inputs: list[Any]
    result: Any
    # The inputs that the model writes to.
    written: list[int]


class Graphs:
    """A model's, by what its arguments look like. None is for a call that has run once."""

    def __init__(self) -> None:
        self.known: dict[Hashable, _Graph | None] = {}
        self.snapshot: _Snapshot | None = None
        # How many calls in a row have changed the model.
        self.changes = 0
        self.has_failed = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model has other addresses."""
        return Graphs, ()


def _is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def _warn(model: nn.Module, reason: str) -> None:
    warn_once(f"{type(model).__name__} runs without a graph, as {reason}")


def _key(model: nn.Module, leaves: list[Any], structure: Any) -> tuple[Any, ...] | None:
    """None for arguments that a graph cannot take."""
    others = [leaf for leaf in leaves if not isinstance(leaf, _PLAIN)]
    device = next((leaf.device for leaf in others if isinstance(leaf, Tensor) and _is_on_gpu(leaf)), None)
    if device is None:
        return None
    for leaf in others:
        if type(leaf) is not Tensor:
            _warn(model, f"an argument is of type {type(leaf).__name__}")
            return None
        if leaf.device != device:
            _warn(model, f"its arguments are on both {device} and {leaf.device}")
            return None
    looks = (
        (type(leaf), leaf) if isinstance(leaf, _PLAIN) else (leaf.shape, leaf.stride(), leaf.dtype)
        for leaf in leaves
    )
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    return str(structure), *looks, device, autocast, torch.is_inference_mode_enabled()


def _runs_other_code(model: nn.Module) -> bool:
    """Offloading, caching and guidance do work in Python on every call, which a graph would skip."""
    parts = [part for part in model.modules() if part is not model]
    return any(is_watched(part) or has_foreign_forward(part) for part in parts)


def _rehearse(model: nn.Module, graphs: Graphs, key: Hashable, args: Any, kwargs: Any) -> Any:
    """Runs as usual, which also checks the kernels. Notes the call if a graph could do all that it did."""
    snapshot = graphs.snapshot = graphs.snapshot or _Snapshot(model)
    given = {id(leaf): leaf for leaf in tree_leaves((args, kwargs))}
    result = stock_forward(model, *args, **kwargs)
    graphs.changes = 0 if snapshot.holds() else graphs.changes + 1
    if graphs.changes:
        graphs.known, graphs.snapshot = {}, None
        if graphs.changes == _MOST_CHANGES:
            graphs.has_failed = True
            _warn(model, "each call changes its attributes")
    elif any(id(leaf) not in given for leaf in tree_leaves((args, kwargs))):
        _warn(model, "it stores something in a list or dict that it is given")
    elif opaque := [leaf for leaf in tree_leaves(result) if not isinstance(leaf, (Tensor, *_PLAIN))]:
        _warn(model, f"it returns an object of type {type(opaque[0]).__name__}, which cannot be copied")
    else:
        graphs.known = dict(list(graphs.known.items())[1 - _MOST_SHAPES :]) | {key: None}
    return result


@cache
def _capture_stream(device: torch.device) -> Any:
    """PyTorch's own is on whichever GPU was the first to capture."""
    return torch.cuda.Stream(device)


def _set_sync_mode(mode: int | str) -> None:
    # PyTorch warns that it is a prototype.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode(mode)


@contextmanager
def _capturing(graph: Any, device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        # Autocast's cache of weights would be freed under the graph.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        stack.enter_context(torch.cuda.device(device))
        # After a capture that the driver has refused, PyTorch stays on the capture's stream.
        stack.callback(torch.cuda.set_stream, torch.cuda.current_stream())
        stack.enter_context(torch.cuda.graph(graph, stream=_capture_stream(device)))
        # A wait for the GPU then raises before the driver sees it, and the capture ends in order.
        stack.callback(_set_sync_mode, torch.cuda.get_sync_debug_mode())
        _set_sync_mode("error")
        yield


def _capture(model: nn.Module, leaves: list[Any], structure: Any) -> _Graph:
    # A tensor that is made in inference mode does not count the writes to it.
    with torch.inference_mode(False), torch.no_grad():
        inputs = tree_map_only(Tensor, Tensor.clone, leaves)
    versions = {index: own._version for index, own in enumerate(inputs) if isinstance(own, Tensor)}
    (args, kwargs), graph = tree_unflatten(inputs, structure), torch.cuda.CUDAGraph()
    with _capturing(graph, inputs[min(versions)].device):
        result = stock_forward(model, *args, **kwargs)
    written = [index for index, version in versions.items() if inputs[index]._version != version]
    return _Graph(graph, inputs, result, written)


def _forward(model: nn.Module, graphs: Graphs, /, *args: Any, **kwargs: Any) -> Any:
    """The first call with these arguments runs as usual. The second is captured."""
    run = partial(stock_forward, model, *args, **kwargs)
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch_private.under_function_mode():
        return run()
    leaves, structure = tree_flatten((args, kwargs))
    if graphs.has_failed or (key := _key(model, leaves, structure)) is None:
        return run()
    if graphs.snapshot and not graphs.snapshot.holds():
        graphs.known, graphs.snapshot = {}, None
    if key not in graphs.known:
        return run() if _runs_other_code(model) else _rehearse(model, graphs, key, args, kwargs)
    if (known := graphs.known[key]) is None:
        try:
            known = graphs.known[key] = _capture(model, leaves, structure)
        except RuntimeError as error:
            graphs.has_failed, graphs.known, graphs.snapshot = True, {}, None
            _warn(model, f"it cannot be captured: {error}")
    # Outside the handler, whose traceback holds the capture's memory.
    if known is None:
        return run()
    for own, given in zip(known.inputs, leaves, strict=True):
        if isinstance(own, Tensor):
            own.copy_(given)
    known.graph.replay()
    for index in known.written:
        leaves[index].copy_(known.inputs[index])
    return tree_map_only(Tensor, Tensor.clone, known.result)


def plan(model: nn.Module, wanted: bool) -> Change | None:
    """None where there is nothing to change."""
    if wanted:
        return Change(model, _forward, (Graphs(),), NOTE)
    return Change(model, None) if getattr(vars(model).get("forward"), "func", None) is _forward else None
