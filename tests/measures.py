"""Error measures, and awkward views of a tensor."""

import torch

# The relative error of rounding once to each format.
ROUNDING = {torch.float32: 2.0**-24, torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8}


def nrmse(actual, expected):
    """||actual - expected|| / ||expected||. A NaN fails any `<` against it."""
    actual, expected = actual.double(), expected.double()
    return ((actual - expected).norm() / expected.norm().clamp_min(1e-300)).item()


def cosine(actual, expected):
    return torch.cosine_similarity(actual.double().flatten(), expected.double().flatten(), 0, 1e-300).item()


def same_bits(a, b):
    def as_bytes(tensor):
        return tensor.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)

    if a is None or b is None:
        return a is b
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(as_bytes(a), as_bytes(b))


def offset(tensor):
    """The same values, contiguous, one element past an aligned address."""
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def transposed(tensor):
    """The same values with the order of the strides reversed."""
    axes = list(reversed(range(tensor.ndim)))
    return tensor.permute(axes).contiguous().permute(axes)


def stepped(tensor):
    """The same values in every second element."""
    return tensor.new_zeros(*tensor.shape, 2)[..., 0].copy_(tensor)


def padded(tensor, extra=16):
    """The same values in rows that are `extra` elements longer."""
    if tensor.ndim == 0:
        return tensor
    return tensor.new_zeros(*tensor.shape[:-1], tensor.shape[-1] + extra)[..., :-extra].copy_(tensor)


VIEWS = {
    "offset": offset,
    "transposed": transposed,
    "stepped": stepped,
    "padded": padded,
    "odd-pitch": lambda tensor: padded(tensor, 3),
}
