"""The calls that are modelled, on empty tensors. `ops` is kitchen_core, or the peer under the same names."""

import inspect
import re
from typing import Any, NamedTuple

import torch


def _empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype)


def int8_linear(ops: Any, m: int, k: int, n: int, *, convrot: bool = True) -> None:
    weight = _empty(n, k, dtype=torch.int8)
    ops.int8_linear(_empty(m, k), weight, torch.ones(n, 1), out_dtype=torch.bfloat16, convrot=convrot)


def int8_linear_plain(ops: Any, m: int, k: int, n: int) -> None:
    int8_linear(ops, m, k, n, convrot=False)


def w4a8_linear(ops: Any, m: int, k: int, n: int) -> None:
    codes, scales = _empty(n, k // 2, dtype=torch.int8), _empty(n, k // 16, dtype=torch.float8_e4m3fn)
    ops.w4a8_int8_linear(_empty(m, k), codes, scales, torch.ones(n), torch.linspace(-1, 1, 16))


def w4a4_linear(ops: Any, m: int, k: int, n: int) -> None:
    ops.convrot_w4a4_linear(_empty(m, k), _empty(n, k // 2, dtype=torch.int8), torch.ones(n))


def fp16_linear(ops: Any, m: int, k: int, n: int) -> None:
    ops.fp16_linear(_empty(m, k, dtype=torch.float16), _empty(n, k, dtype=torch.float16))


def scaled_mm_fp8(ops: Any, m: int, k: int, n: int) -> None:
    a, b = (_empty(rows, k, dtype=torch.float8_e4m3fn) for rows in (m, n))
    ops.scaled_mm_fp8(a, b.t(), torch.tensor(1.0), torch.tensor(1.0), out_dtype=torch.bfloat16)


def int8_attention(ops: Any, heads: int, tokens: int, width: int) -> None:
    ops.int8_attention(*(_empty(1, heads, tokens, width) for _ in "qkv"))


def attention(ops: Any, heads: int, tokens: int, width: int) -> None:
    """In the memory order that models have: heads inside tokens."""
    ops.attention(*(_empty(1, tokens, heads, width).transpose(1, 2) for _ in "qkv"))


def na3d(ops: Any, frames: int, height: int, width: int, heads: int, span: int, window: int) -> None:
    """The window is `span` frames by `window` squared, and the heads are LTX's."""
    ops.na3d(*(_empty(1, frames, height, width, heads, 64) for _ in "qkv"), [span, window, window])


def fp16_conv3d(ops: Any, channels: int, frames: int, height: int, width: int) -> None:
    """3 x 3 x 3 with as many filters as channels, on an input that is already padded."""
    x = _empty(1, frames, height, width, channels, dtype=torch.float16).movedim(-1, 1)
    weight = _empty(channels, 3, 3, 3, channels, dtype=torch.float16).movedim(-1, 1)
    ops.fp16_conv3d(x, weight, None, None, [1, 1, 1])


_CALLS = {
    call.__name__: call
    for call in (
        int8_linear,
        int8_linear_plain,
        w4a8_linear,
        w4a4_linear,
        fp16_linear,
        scaled_mm_fp8,
        int8_attention,
        attention,
        na3d,
        fp16_conv3d,
    )
}
_SIZES = {name: inspect.getfullargspec(call).args[1:] for name, call in _CALLS.items()}
FORMS = ", ".join(f"{name}/{'x'.join(sizes).upper().replace('X', 'x')}" for name, sizes in _SIZES.items())


class Call(NamedTuple):
    name: str
    sizes: tuple[int, ...]

    @classmethod
    def parse(cls, text: str) -> "Call":
        name, _, sizes = text.partition("/")
        if name not in _SIZES or not re.fullmatch("x".join([r"[1-9]\d*"] * len(_SIZES[name])), sizes):
            raise ValueError(f"the call is {text!r}, and must be one of {FORMS}")
        return cls(name, tuple(map(int, sizes.split("x"))))

    def __str__(self) -> str:
        return f"{self.name}/{'x'.join(map(str, self.sizes))}"

    def __call__(self, ops: Any) -> None:
        _CALLS[self.name](ops, *self.sizes)
