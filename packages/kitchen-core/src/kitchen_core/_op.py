"""An op, declared once: schema, argument checks, outputs and eager reference."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from kitchen_core import _dispatch, _first_use, _selection, _trace

_LIBRARY = torch.library.Library("kitchen", "DEF")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

ops: dict[str, "Op"] = {}


class Sample(NamedTuple):
    """A tiny call, on CPU tensors, for checking a kernel against the reference on the user's card."""

    label: str
    args: tuple[Any, ...]
    # The largest ||kernel - reference|| / ||reference|| over each output, and each argument written to.
    tolerance: float


class Call(NamedTuple):
    op: "Op"
    args: Sequence[Any]
    choice: _dispatch.Choice


class _Recorder(threading.local):
    calls: list[Call] | None = None
    dry = False


_recorder = _Recorder()


@contextmanager
def recording(*, dry: bool = False) -> Iterator[list[Call]]:
    """Collect this thread's op calls. If `dry`, they run nothing and return unwritten outputs."""
    previous = _recorder.calls, _recorder.dry
    calls: list[Call] = []
    _recorder.calls, _recorder.dry = calls, dry
    try:
        yield calls
    finally:
        _recorder.calls, _recorder.dry = previous


def is_plain(value: Any, grad_enabled: bool) -> bool:
    """Whether this is a tensor whose memory tells all: no subclass, no gradient, no pending negation."""
    return type(value) in _PLAIN_TYPES and not ((grad_enabled and value.requires_grad) or value.is_neg())


def is_recording() -> bool:
    return _recorder.calls is not None


def torch_is_watching() -> bool:
    """Whether a dispatch mode, a tracer or a function transform expects to see each op."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


@dataclass(eq=False)
class Op:
    """Defines `torch.ops.kitchen.<name>`. All arguments are positional, and the first is a tensor."""

    schema: str
    # The wheel that holds its kernel.
    wheel: str
    # check(name, *args) raises ArgumentError. `name` is that of the function which the user called.
    check: Callable[..., None]
    # outputs(*args) allocates the result: a tensor, a tuple of them, or None if the op works in place.
    outputs: Callable[..., Any]
    # reference(outputs, *args) fills them, with plain PyTorch, on any device and in bounded memory.
    reference: Callable[..., None]
    # samples(generator) draws from that generator alone.
    samples: Callable[[torch.Generator], Iterable[Sample]]

    def __post_init__(self) -> None:
        self.name = self.schema.partition("(")[0]
        _LIBRARY.define(self.schema)
        self.overload = getattr(torch.ops.kitchen, self.name).default
        parameters = self.overload._schema.arguments
        self._tensors = [i for i, parameter in enumerate(parameters) if "Tensor" in str(parameter.type)]
        self.written = [i for i in self._tensors if (alias := parameters[i].alias_info) and alias.is_write]
        _LIBRARY.impl(self.name, self._check_and_run, "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, self._fake, lib=_LIBRARY)
        if not self.written:
            torch.library.register_autograd(self.overload, self._backward, lib=_LIBRARY)
        ops[self.name] = self
        _selection.declared.add(self.name)

    def __call__(self, *args: Any) -> Any:
        self.check(self.name, *args)
        return self.prechecked(*args)

    def prechecked(self, *args: Any) -> Any:
        """Run with arguments that the caller has checked, under its own name."""
        if torch.compiler.is_compiling() or self._needs_dispatcher(args):
            return self.overload(*args)
        return self._run(args)

    def outside_torch(self, *args: Any) -> Any:
        """Run with checked arguments that no schema can express, such as a generator in place of a list."""
        return self.outputs(*args) if args[0].is_meta else self._run(args)

    def _needs_dispatcher(self, args: Sequence[Any]) -> bool:
        """Whether torch must see this call. Its dispatcher costs more host time than all the rest."""
        grad = torch.is_grad_enabled()
        for index in self._tensors:
            value = args[index]
            if value is not None and not is_plain(value, grad):
                return True
        return args[0].is_meta or torch_is_watching()

    def _check_and_run(self, *args: Any) -> Any:
        self.check(self.name, *args)
        return self._run(args)

    def _run(self, args: Sequence[Any]) -> Any:
        choice = _dispatch.choose(self, args)
        outputs = self.outputs(*args)
        gpu, kernel = choice.gpu, choice.kernel
        untrusted = gpu and kernel and kernel.family in gpu.untrusted
        if gpu and kernel and untrusted and not _recorder.dry:
            _first_use.check(gpu, kernel.family, ops)
            choice = _dispatch.choose(self, args)
        if trace := _trace.current.trace:
            trace.outputs += self.results(outputs, args)
            # A replay would skip a first-use check that was put off.
            trace.replayable &= bool(kernel and kernel.replayable and not untrusted)
        if _recorder.calls is not None:
            _recorder.calls.append(Call(self, args, choice))
            if _recorder.dry:
                return outputs
        if self._nothing_to_write(outputs, args):
            return outputs
        if choice.kernel:
            choice.kernel.run(choice.gpu, outputs, *args)
            if self.written:
                # Autograd must learn of the write, in case another op saved the tensor for its backward pass.
                torch.autograd.graph.increment_version([args[i] for i in self.written if args[i] is not None])
            return outputs
        if choice.fallback:
            _dispatch.report_fallback(self, args, choice.reason)
        self.run_reference(outputs, args)
        return outputs

    def run_reference(self, outputs: Any, args: Sequence[Any]) -> None:
        # Autocast would round the reference's fp32 arithmetic to 16 bits.
        with torch.no_grad(), torch._C._DisableAutocast():
            self.reference(outputs, *args)

    def results(self, outputs: Any, args: Sequence[Any]) -> list[Tensor]:
        """Every tensor that a call writes."""
        returned = outputs if type(outputs) is tuple else (outputs,)
        return [t for t in (*returned, *(args[index] for index in self.written)) if t is not None]

    def _nothing_to_write(self, outputs: Any, args: Sequence[Any]) -> bool:
        first = outputs[0] if type(outputs) is tuple else outputs
        if first is not None and first.numel():
            return False
        return not any(result.numel() for result in self.results(outputs, args))

    def _fake(self, *args: Any) -> Any:
        self.check(self.name, *args)
        return self.outputs(*args)

    def _backward(self, _context: Any, *_gradients: Any) -> NoReturn:
        raise RuntimeError(
            f"{self.name} has no backward pass: Kitchen's ops are for inference. "
            "Detach its inputs, or call it under torch.no_grad()."
        )
