"""A linear layer whose weight is INT8 or FP8."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

import kitchen_core as ck
from kitchen_core._sdk import FLOAT8S, FLOATS, checks, worth_calling
from kitchen_models import _peft
from kitchen_models._checkpoint.errors import CheckpointError
from kitchen_models._checkpoint.reader import split_state_dict
from kitchen_models._checkpoint.weight import FORMAT_NAMES, QuantizedWeight, stored_tensors

_NAME = "QuantizedLinear"


class QuantizedLinear(nn.Linear):
    """`nn.Linear` for inference, on INT8 or FP8 codes. `quantize` and `load` make these.

    `weight` holds the codes, and `state_dict()` is ComfyUI's layout. Results are in `compute_dtype`.
    A cast such as `.half()` changes that and the bias, and leaves the codes and their scales as they are.
    """

    weight_scale: Tensor
    input_scale: Tensor | None
    group_size: int | None
    full_precision: bool
    # PEFT reads this name too, for the dtype of its adapters.
    compute_dtype: torch.dtype

    def __init__(
        self, weight: QuantizedWeight, bias: Tensor | None = None, dtype: torch.dtype = torch.bfloat16
    ) -> None:
        if not isinstance(weight, QuantizedWeight):
            checks.refuse(_NAME, "weight", f"of type {type(weight).__name__}", "a QuantizedWeight")
        checks.tensor(_NAME, "weight.codes", weight.codes, FORMAT_NAMES, ndim=2)
        checks.one_of(_NAME, "dtype", dtype, FLOATS)
        rows, columns = weight.codes.shape
        super().__init__(columns, rows, bias=False, device="meta")
        if bias is not None:
            checks.tensor(_NAME, "bias", bias, FLOATS, shape=(rows,), device=weight.codes.device)
            self.bias = nn.Parameter(bias.to(dtype), requires_grad=False)
        set_weight(self, weight, dtype)

    def forward(self, input: Tensor, *, input_act: str | None = None) -> Tensor:
        """`input_act` is None or "gelu_tanh", which is applied to the input first. INT8 layers fuse it."""
        if input_act is not None:
            checks.one_of(_NAME, "input_act", input_act, (None, "gelu_tanh"))
        weight, dtype = self.weight, self._result_dtype(input)
        # Some models cast the input to the dtype of the first floating-point parameter.
        x = input.to(dtype) if input.dtype in FLOAT8S else input
        checks.tensor(_NAME, "input", x, FLOATS)
        if x.shape[-1:] != (self.in_features,):
            checks.refuse(_NAME, "input", f"of shape {tuple(x.shape)}", f"of shape (..., {self.in_features})")
        if weight.dtype == torch.int8 and not self.full_precision:
            group = self.group_size
            return ck.int8_linear(
                x, weight, self.weight_scale, self.bias, dtype, bool(group), group or 256, input_act
            )
        if input_act:
            x = functional.gelu(x, approximate="tanh")
        if self.full_precision or not worth_calling("scaled_mm_fp8", x.device):
            return functional.linear(x.to(dtype), self.dequantize(), self.bias)
        scale = x.new_ones((), dtype=torch.float32) if self.input_scale is None else self.input_scale
        codes = ck.quantize_per_tensor_fp8(x, scale).reshape(-1, self.in_features)
        out = ck.scaled_mm_fp8(codes, weight.T, scale, self.weight_scale.reshape(1, -1), self.bias, dtype)
        return out.view(*x.shape[:-1], self.out_features)

    def _result_dtype(self, x: Tensor) -> torch.dtype:
        if not x.is_meta and torch.is_autocast_enabled(x.device.type):
            return torch.get_autocast_dtype(x.device.type)
        return self.compute_dtype

    def dequantize(self) -> Tensor:
        """The weight in `compute_dtype`, with its rotation undone."""
        return _weight_of(self).dequantize(self.compute_dtype)

    @property
    def W_q(self) -> Tensor:
        """PEFT's sign that it must call `dequantize()`. Without it, DoRA would take the norm of the codes."""
        return self.weight

    def reset_parameters(self) -> None:
        """Codes have no random initial value."""

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {describe(_weight_of(self))}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedLinear":
        stored = (self.weight, self.weight_scale, self.input_scale)
        dtype = fn(self.weight.new_empty(0, dtype=self.compute_dtype)).dtype
        checks.one_of(_NAME, "dtype", dtype, FLOATS)

        def without_cast(tensor: Tensor) -> Tensor:
            if any(tensor is other for other in stored):
                probe = fn(tensor.new_empty(0))
                if probe.dtype != tensor.dtype:
                    return tensor.to(probe.device)
            return fn(tensor)

        super()._apply(without_cast, recurse)
        self.compute_dtype = dtype
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}comfy_quant"] = stored_tensors(_weight_of(self))["comfy_quant"]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A plain copy would truncate a float weight to codes, or ignore a different rotation."""
        errors = rest[-1]
        state = {key: value for key, value in state_dict.items() if key.startswith(prefix)}
        if f"{prefix}weight" in state:
            try:
                state = split_state_dict(state)
            except CheckpointError as error:
                errors.append(str(error))
                return
            found = state.pop(f"{prefix}weight")
            came = describe(found) if isinstance(found, QuantizedWeight) else str(found.dtype)
            if came != (own := describe(_weight_of(self))):
                errors.append(f"{prefix}weight is {came}, and the layer is {own}: use kitchen_models.load")
                return
            assert isinstance(found, QuantizedWeight)
            state |= {prefix + part: value for part, value in stored_tensors(found).items()}
        state.pop(f"{prefix}comfy_quant", None)
        super()._load_from_state_dict(state, prefix, *rest)


def _weight_of(layer: QuantizedLinear) -> QuantizedWeight:
    scale = layer.weight_scale.reshape(-1, 1) if layer.weight_scale.ndim else layer.weight_scale
    return QuantizedWeight(layer.weight, scale, layer.group_size, layer.input_scale, layer.full_precision)


def describe(weight: QuantizedWeight) -> str:
    """Everything about a format that changes the result."""
    words = [str(weight.codes.dtype).removeprefix("torch.")]
    if weight.group_size:
        words.append(f"ConvRot {weight.group_size}")
    if bool(weight.scale.ndim) != bool(weight.group_size):
        words.append("row scales" if weight.scale.ndim else "one scale")
    if weight.input_scale is not None:
        words.append("input scale")
    if weight.full_precision:
        words.append("float activations")
    return ", ".join(words)


def set_weight(linear: nn.Linear, weight: QuantizedWeight, dtype: torch.dtype) -> None:
    """Make the layer a QuantizedLinear where it stands, so that hooks and references to it stay good."""
    linear.__class__ = QuantizedLinear
    layer = cast(QuantizedLinear, linear)
    tensors = stored_tensors(weight)
    # After the bias: diffusers takes a module's dtype from its first floating-point parameter.
    del layer.weight
    layer.weight = nn.Parameter(weight.codes, requires_grad=False)
    layer.register_buffer("weight_scale", tensors["weight_scale"])
    layer.register_buffer("input_scale", tensors.get("input_scale"))
    layer.group_size, layer.full_precision = weight.group_size, weight.full_precision
    layer.compute_dtype = dtype
    # Otherwise each call outside no_grad would join a graph that has no backward pass.
    layer.requires_grad_(False)
    _peft.guard_future_adapters(QuantizedLinear)


def set_float_weight(layer: QuantizedLinear, weight: Tensor) -> None:
    """Undo `set_weight`."""
    for name in ("weight_scale", "input_scale", "group_size", "full_precision", "compute_dtype"):
        delattr(layer, name)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    cast(nn.Module, layer).__class__ = nn.Linear
