"""Kitchen: fast kernels for diffusion models, with comfy-kitchen's API."""

from kitchen_core import _torch_version  # noqa: F401

# isort: split
from kitchen_core import _discovery
from kitchen_core._errors import (
    ArgumentError,
    BackendError,
    BackendNotFoundError,
    BackendNotImplementedError,
    FallbackWarning,
    NoCapableBackendError,
)
from kitchen_core._explain import Explanation, Step, explain
from kitchen_core._selection import (
    disable_backend,
    enable_backend,
    list_backends,
    set_backend_priority,
    use_backend,
)

__all__ = [
    "ArgumentError",
    "BackendError",
    "BackendNotFoundError",
    "BackendNotImplementedError",
    "Explanation",
    "FallbackWarning",
    "NoCapableBackendError",
    "Step",
    "disable_backend",
    "enable_backend",
    "explain",
    "list_backends",
    "set_backend_priority",
    "use_backend",
]
__version__ = _discovery.VERSION

# Last: a kernel wheel imports the ops above from this module.
_discovery.discover()
