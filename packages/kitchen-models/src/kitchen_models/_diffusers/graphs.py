"""Replays a denoiser's launches as one graph, for a GPU that would otherwise wait for Python."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from kitchen_core._sdk import torch_private, warn_once
from kitchen_models._diffusers.override import Change, has_foreign_forward, stock_forward
from kitchen_models._linear import is_watched

NOTE = "graph replay"
# Guidance may call a model with two shapes in turn.
_MOST_SHAPES = 4
_PLAIN = (bool, int, float, str, type(None))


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
        is_same = len(values) == len(self.values) and all(map(is_, values, self.values))
        return is_same and self.addresses == list(map(Tensor.data_ptr, self.tensors))


@dataclass
class _Graph:
    graph: Any
    inputs: list[Any]
    result: Any


class Graphs:
    """A model's, by what its arguments look like. None is for a call that has run once."""

    def __init__(self) -> None:
        self.known: dict[Hashable, _Graph | None] = {}
        self.snapshot: _Snapshot | None = None
        self.has_failed = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model has other addresses."""
        return Graphs, ()


def _is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def _key(leaves: list[Any], structure: Any) -> Hashable | None:
    tensors = [leaf for leaf in leaves if not isinstance(leaf, _PLAIN)]
    if not tensors or not all(type(leaf) is Tensor and _is_on_gpu(leaf) for leaf in tensors):
        return None
    looks = (
        leaf if isinstance(leaf, _PLAIN) else (leaf.shape, leaf.stride(), leaf.dtype, leaf.device)
        for leaf in leaves
    )
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    return str(structure), *looks, autocast, torch.is_inference_mode_enabled()


def _runs_other_code(model: nn.Module) -> bool:
    """Offloading, caching and guidance do work in Python on every call, which a graph would skip."""
    parts = [part for part in model.modules() if part is not model]
    return any(is_watched(part) or has_foreign_forward(part) for part in parts)


def _capture(model: nn.Module, leaves: list[Any], structure: Any) -> _Graph:
    inputs, graph = tree_map_only(Tensor, Tensor.clone, leaves), torch.cuda.CUDAGraph()
    args, kwargs = tree_unflatten(inputs, structure)
    device = next(leaf.device for leaf in leaves if isinstance(leaf, Tensor))
    # Autocast's cache of weights would be freed under the graph.
    is_cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.cuda.device(device), torch.cuda.graph(graph):
            return _Graph(graph, inputs, stock_forward(model, *args, **kwargs))
    finally:
        torch.set_autocast_cache_enabled(is_cached)


def _forward(model: nn.Module, graphs: Graphs, /, *args: Any, **kwargs: Any) -> Any:
    """The first call with these arguments runs as usual, and checks the kernels. The second is captured."""
    run = partial(stock_forward, model, *args, **kwargs)
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch_private.under_function_mode():
        return run()
    leaves, structure = tree_flatten((args, kwargs))
    if graphs.has_failed or (key := _key(leaves, structure)) is None:
        return run()
    if graphs.snapshot and not graphs.snapshot.holds():
        graphs.known, graphs.snapshot = {}, None
    if key not in graphs.known or (graphs.known[key] is None and _runs_other_code(model)):
        graphs.known = dict(list(graphs.known.items())[1 - _MOST_SHAPES :]) | {key: None}
        return run()
    if (known := graphs.known[key]) is None:
        try:
            known = graphs.known[key] = _capture(model, leaves, structure)
        except RuntimeError as error:
            graphs.has_failed, graphs.known = True, {}
            warn_once(f"{type(model).__name__} runs without a graph, as it cannot be captured: {error}")
            return run()
        graphs.snapshot = _Snapshot(model)
    for own, given in zip(known.inputs, leaves, strict=True):
        if isinstance(own, Tensor):
            own.copy_(given)
    known.graph.replay()
    return tree_map_only(Tensor, Tensor.clone, known.result)


def plan(model: nn.Module, wanted: bool) -> Change | None:
    """None where there is nothing to change."""
    if wanted:
        return Change(model, _forward, (Graphs(),), NOTE)
    return Change(model, None) if getattr(vars(model).get("forward"), "func", None) is _forward else None
