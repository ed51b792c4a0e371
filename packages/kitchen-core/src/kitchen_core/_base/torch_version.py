"""Imported first, so that a missing or old torch gives one clear error."""

_MINIMUM = (2, 7)
_NEEDED = "Kitchen needs torch {}.{} or later".format(*_MINIMUM)

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ImportError(
        f"{_NEEDED}, and none is installed. Install the build for your GPU: https://pytorch.org/get-started"
    ) from None

if tuple(int(part) for part in torch.__version__.split(".")[:2]) < _MINIMUM:
    raise ImportError(f"{_NEEDED}; this is torch {torch.__version__}")
