"""A linear layer's input that is not computed yet, so that an INT8 layer can do so inside its quantizer."""

import torch
from torch import Tensor
from torch.nn import functional

import kitchen_core as ck
from kitchen_core._sdk import LEAD_UNIT, Activation, Int8Input, quantize_input


class Input:
    """Several layers may take one. It is quantized once for each size of rotation among them."""

    def __init__(self, call: Activation, *, once: bool = False) -> None:
        """With `once`, only one layer takes it, and the floats are freed as soon as there are codes."""
        self._call: Activation | None = call
        self._once = once
        self._codes: dict[int, Int8Input] = {}
        self._floats: Tensor | None = None
        self.device = call.x.device

    def codes(self, group_size: int) -> Int8Input:
        if group_size not in self._codes:
            call = self._call
            assert call is not None
            if call.lead is not None and (call.lead.shape[-1] % LEAD_UNIT or call.width % LEAD_UNIT):
                call = Activation(self.floats())
            self._codes[group_size] = quantize_input(Activation(*call[:5], group_size, *call[6:]))
            if self._once:
                self._call = self._floats = None
        return self._codes[group_size]

    @property
    def shape(self) -> torch.Size:
        """Of the tensor that it is made from."""
        assert self._call is not None
        return self._call.x.shape

    def tokens(self, some: slice) -> "Input":
        """Of a (B, L, width) input."""
        assert self._call is not None
        parts = (of_tokens(part, some) if isinstance(part, Tensor) else part for part in self._call)
        return Input(Activation._make(parts), once=self._once)

    def floats(self) -> Tensor:
        if self._floats is None:
            call = self._call
            assert call is not None
            self._floats = _normed(call) if call.act.endswith("norm") else _activated(call)
            self._call = Activation(self._floats) if self._once else call
        return self._floats


def of_tokens(x: Tensor, some: slice) -> Tensor:
    """A tensor that broadcasts over the tokens stays whole."""
    return x if x.ndim < 2 or x.shape[-2] == 1 else x[..., some, :]


def plain(x: Tensor) -> Input:
    return Input(Activation(x))


def activated(x: Tensor, act: str, partner: Tensor | None = None, lead: Tensor | None = None) -> Input:
    """cat(lead, act(x) * partner), for one layer."""
    return Input(Activation(x, act, partner=partner, lead=lead), once=True)


def _activated(call: Activation) -> Tensor:
    x = call.x
    if call.act == "gelu_tanh":
        x = functional.gelu(x, approximate="tanh")
    elif call.act != "none":
        x, partner = x.chunk(2, -1) if call.partner is None else (x, call.partner)
        x = (functional.silu(x) if call.act == "swiglu" else functional.gelu(x)) * partner
    return x if call.lead is None else torch.cat((call.lead, x), -1)


def _normed(call: Activation) -> Tensor:
    x, weight, scale, shift = call.x, call.weight, call.modulation, call.shift
    if weight is not None:
        scale = (weight.float() if scale is None else weight * (1 + scale.float())) - 1
    zeros = x.new_zeros(x.shape[-1]) if scale is None or shift is None else x
    norm = ck.adaln if call.act == "layer_norm" else ck.rms_adaln
    return norm(x, zeros if scale is None else scale, zeros if shift is None else shift, call.eps)
