"""Calls an op: through torch's dispatcher where torch must see it, and else directly."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import torch

from kitchen_core._base.torch_private import torch_is_watching
from kitchen_core._engine import dispatch, first_use, recorder, tuning
from kitchen_core._engine.declaration import LIBRARY, Declaration
from kitchen_core._engine.replay import replayed
from kitchen_core._engine.signature import is_plain
from kitchen_core._machine import launch_trace


class Op(Declaration):
    """A declaration that can be called."""

    def __post_init__(self) -> None:
        super().__post_init__()
        LIBRARY.impl(self.name, partial(replayed, self._check_and_run), "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, self._fake, lib=LIBRARY)
        if not self.written:
            torch.library.register_autograd(self.overload, self._backward, lib=LIBRARY)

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
        for index in self.tensors:
            value = args[index]
            if value is not None and not is_plain(value, grad):
                return True
        return args[0].is_meta or torch_is_watching()

    def _check_and_run(self, *args: Any) -> Any:
        self.check(self.name, *args)
        return self._run(args)

    def _run(self, args: Sequence[Any]) -> Any:
        choice = dispatch.choose(self, args)
        outputs = self.outputs(*args)
        gpu, kernel = choice.gpu, choice.kernel
        if gpu and kernel and kernel.family in gpu.untrusted and not recorder.current.dry:
            first_use.check(gpu, kernel.family)
            choice = dispatch.choose(self, args)
        if trace := launch_trace.current.trace:
            trace.outputs += self.results(outputs, args)
            trace.replayable &= bool(choice.kernel and choice.kernel.replayable)
        if recorder.current.calls is not None:
            recorder.current.calls.append(recorder.Call(self, args, choice))
            if recorder.current.dry:
                return outputs
        if self._nothing_to_write(outputs, args):
            return outputs
        if self.problem:
            tuning.record(self, args)
        if choice.kernel:
            choice.kernel.run(choice.gpu, outputs, *args, **(choice.tuned.variant if choice.tuned else {}))
            if self.written:
                # Autograd must learn of the write, in case another op saved the tensor for its backward pass.
                torch.autograd.graph.increment_version([args[i] for i in self.written if args[i] is not None])
            return outputs
        if choice.fallback:
            dispatch.report_fallback(self, args, choice.reason)
        self.run_reference(outputs, args)
        return outputs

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
