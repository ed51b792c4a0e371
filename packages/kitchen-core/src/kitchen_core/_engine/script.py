"""Turns what one call allocated and launched into a function that does so again for other tensors."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from kitchen_core._base.torch_private import tree_leaves
from kitchen_core._machine import launch_trace, platform

Script = Callable[[Sequence[Any]], Any]


class _Unrepeatable(Exception):
    pass


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Writer:
    """Straight-line Python: a loop over templates would take longer than the launches do."""

    def __init__(self, args: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        self.constants: dict[str, Any] = {"platform": platform}
        self.tensors = {f"args[{i}]": value for i, value in enumerate(args) if isinstance(value, Tensor)}
        self.outputs = {f"out{i}": output for i, output in enumerate(outputs)}
        self.tensors |= self.outputs
        self.used: set[str] = set()
        self._sharers = Counter(map(_memory, self.tensors.values()))

    def name_of(self, tensor: Tensor) -> str:
        """A launcher takes only the address, so a view that starts where its base does is as good."""
        names = [name for name, known in self.tensors.items() if known is tensor]
        if not names and tensor.numel() and self._sharers[_memory(tensor)] == 1:
            names = [name for name, known in self.tensors.items() if known.data_ptr() == tensor.data_ptr()]
        if len(names) != 1:
            raise _Unrepeatable
        return names[0]

    def expression(self, value: Any) -> str:
        if isinstance(value, Tensor):
            self.used.add(name := self.name_of(value))
            return name
        if isinstance(value, (tuple, list)) and any(isinstance(leaf, Tensor) for leaf in tree_leaves(value)):
            return f"({', '.join(map(self.expression, value))},)"
        name = f"constant{len(self.constants)}"
        self.constants[name] = value
        return name

    def result(self, tensor: Tensor) -> str:
        """Its output is allocated in the shape that is returned."""
        name = self.name_of(tensor)
        output = self.outputs.get(name)
        if output is None or (output.dtype, output.numel()) != (tensor.dtype, tensor.numel()):
            raise _Unrepeatable
        self.outputs[name] = tensor
        return name


def write(trace: launch_trace.Trace, args: Sequence[Any], result: Any) -> Script | None:
    """None unless the kernels were handed just the call's own tensors, and wrote every output themselves."""
    writer = _Writer(args, trace.outputs)
    text = writer.expression
    try:
        launches = [f"machine.launch({', '.join(map(text, launch))})" for launch in trace.launches]
        returned = [writer.result(tensor) for tensor in (result if type(result) is tuple else (result,))]
    except _Unrepeatable:
        return None
    # An op with an empty output fills its others without a launch, though a later op's kernel may read them.
    if not launches or any(
        bool(out.numel()) != (name in writer.used) for name, out in writer.outputs.items()
    ):
        return None
    lines = [
        "machine = platform.current",
        f"empty = machine.allocator({text(trace.launches[0][1])})",
        *(
            f"{name} = empty({text(tuple(out.shape))}, {text(out.stride())}, {text(out.dtype)})"
            for name, out in writer.outputs.items()
            if name in writer.used or name in returned
        ),
        *launches,
        f"return {', '.join(returned)}{',' * (type(result) is tuple)}",
    ]
    exec("\n ".join(["def script(args):", *lines]), writer.constants)
    return writer.constants["script"]
