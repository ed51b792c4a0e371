"""The exceptions and the warning that Kitchen raises."""

from collections.abc import Mapping


class ArgumentError(ValueError, TypeError):
    """An op was given bad input. It is the same on every backend."""


class BackendError(RuntimeError):
    """Base class of the failures to find a backend."""


class BackendNotFoundError(BackendError):
    """The backend is unknown, unavailable or disabled."""

    def __init__(self, backend_name: str, reason: str | None = None) -> None:
        super().__init__(backend_name, reason)
        self.backend_name = backend_name

    def __str__(self) -> str:
        reason = self.args[1]
        return f"backend {self.backend_name!r} cannot be used" + (f": {reason}" if reason else "")


class BackendNotImplementedError(BackendError):
    """The backend has no implementation of the op."""

    def __init__(self, backend_name: str, func_name: str) -> None:
        super().__init__(backend_name, func_name)
        self.backend_name = backend_name
        self.func_name = func_name

    def __str__(self) -> str:
        return f"backend {self.backend_name!r} does not implement {self.func_name}"


class NoCapableBackendError(BackendError):
    """No backend takes the call. `failures` maps each backend to its reason."""

    def __init__(self, func_name: str, failures: Mapping[str, str]) -> None:
        super().__init__(func_name, dict(failures))
        self.func_name = func_name
        self.failures = dict(failures)

    def __str__(self) -> str:
        reasons = "; ".join(f"{backend}: {reason}" for backend, reason in self.failures.items())
        return f"{self.func_name}: no backend takes this call ({reasons})"


class FallbackWarning(RuntimeWarning):
    """A call on a GPU ran on the PyTorch reference instead of a kernel."""
