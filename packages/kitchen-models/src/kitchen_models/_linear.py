"""A linear layer whose weight is quantized."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from kitchen_core._sdk import FLOAT8S, FLOATS, checks, int8_product
from kitchen_models._checkpoint.reader import split_state_dict
from kitchen_models._errors import CheckpointError
from kitchen_models._formats import FORMATS, Format, QuantizedWeight, describe, format_of, stored_tensors
from kitchen_models._input import Input

# What a layer keeps of a QuantizedWeight, beside its tensors.
_SETTINGS = ("group_size", "full_precision", "logical_shape", "options", "recode")
_NAME = "QuantizedLinear"


class Fused:
    """Asks a layer for residual + (x (weight + up down)^T + bias) * gate. `low_rank` is (down, up).

    It is no tuple, so that offloading hooks pass it on untouched.
    """

    def __init__(
        self, x: Input, residual: Tensor | None, gate: Tensor | None, low_rank: tuple[Tensor, Tensor] | None
    ) -> None:
        self.x, self.residual, self.gate, self.low_rank = x, residual, gate, low_rank


def is_watched(module: nn.Module) -> bool:
    """Whether a hook expects to see its input and its result as tensors."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def with_residual(y: Tensor, residual: Tensor | None, gate: Tensor | None) -> Tensor:
    """In the wider dtype of y and the residual, whatever the gate's."""
    if residual is None:
        return y
    if gate is None:
        return residual + y
    dtype = torch.promote_types(y.dtype, residual.dtype)
    return torch.addcmul(residual, y, gate if gate.dtype == dtype else gate.to(dtype))


class QuantizedLinear(nn.Linear):
    """`nn.Linear` for inference, on a quantized weight. `quantize` and `load` make these.

    `weight` holds the codes, and `state_dict()` is ComfyUI's layout. Results are in `compute_dtype`.
    A cast such as `.half()` changes that and the bias, and leaves the codes and their scales as they are.
    """

    weight_scale: Tensor
    input_scale: Tensor | None
    group_size: int | None
    full_precision: bool
    logical_shape: tuple[int, ...] | None
    options: Mapping[str, Any]
    recode: bool
    weight_format: str
    # PEFT reads this name too, for the dtype of its adapters.
    compute_dtype: torch.dtype

    def __init__(
        self, weight: QuantizedWeight, bias: Tensor | None = None, dtype: torch.dtype = torch.bfloat16
    ) -> None:
        if not isinstance(weight, QuantizedWeight):
            checks.refuse(_NAME, "weight", f"of type {type(weight).__name__}", "a QuantizedWeight")
        format_of(weight, _NAME)
        if len(weight.shape) != 2:
            checks.refuse(_NAME, "weight.codes", f"of shape {weight.shape}", "2-dimensional")
        checks.one_of(_NAME, "dtype", dtype, FLOATS)
        rows, columns = weight.shape
        super().__init__(columns, rows, bias=False, device="meta")
        if bias is not None:
            checks.tensor(_NAME, "bias", bias, FLOATS, shape=(rows,), device=weight.codes.device)
            self.bias = nn.Parameter(bias.to(dtype), requires_grad=False)
        set_weight(self, weight, dtype)

    def forward(self, input: Tensor | Fused, *, input_act: str | None = None) -> Tensor:
        """`input_act` is None or "gelu_tanh", which is applied to the input first. INT8 layers fuse it."""
        if isinstance(input, Fused):
            return self._fused(input)
        if input_act is not None:
            checks.one_of(_NAME, "input_act", input_act, (None, "gelu_tanh"))
        weight, format, dtype = weight_of(self), FORMATS[self.weight_format], self._result_dtype(input.device)
        # Some models cast the input to the dtype of the first floating-point parameter.
        x = input.to(dtype) if input.dtype in FLOAT8S else input
        checks.tensor(_NAME, "input", x, FLOATS)
        if x.shape[-1:] != (self.in_features,):
            checks.refuse(_NAME, "input", f"of shape {tuple(x.shape)}", f"of shape (..., {self.in_features})")
        if self.full_precision or not format.uses_kernels(x.device):
            return Format.linear(format, weight, x, self.bias, dtype, input_act)
        return format.linear(weight, x, self.bias, dtype, input_act)

    def _fused(self, call: Fused) -> Tensor:
        residual, gate, dtype = call.residual, call.gate, self._result_dtype(call.x.device)
        form = self._int8_form()
        if form is None:
            x = call.x.floats()
            y = QuantizedLinear.forward(self, x)
            if call.low_rank:
                down, up = call.low_rank
                y = y + functional.linear(functional.linear(x, down.to(x.dtype)), up.to(x.dtype)).to(y.dtype)
            return with_residual(y, residual, gate)
        product, group_size, *weight = form
        layer = call.x.codes(group_size), *weight, self._parameters["bias"], dtype
        # A gate for each token, or a wider residual, takes a pass of its own.
        if residual is not None and (residual.dtype != dtype or (gate is not None and gate.shape[-2] != 1)):
            return with_residual(product(*layer, low_rank=call.low_rank), residual, gate)
        return product(*layer, residual, gate, call.low_rank)

    def _int8_form(self) -> tuple[Any, ...] | None:
        """If it runs on the INT8 GEMM: the product, its input's rotation, and its weight's arguments."""
        format = FORMATS[self.weight_format]
        if self.full_precision:
            return None
        if format.is_int8_matrix:
            return (
                int8_product,
                self.group_size or 1,
                self._parameters["weight"],
                self._buffers["weight_scale"],
            )
        rotation = format.int8_rotation(weight := weight_of(self))
        return None if rotation is None else (partial(format.int8_product, weight), rotation)

    def _result_dtype(self, device: torch.device) -> torch.dtype:
        kind = device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            return torch.get_autocast_dtype(kind)
        return self.compute_dtype

    def dequantize(self) -> Tensor:
        """The weight in `compute_dtype`, with its rotation undone."""
        return weight_of(self).dequantize(self.compute_dtype)

    @property
    def W_q(self) -> Tensor:
        """PEFT's sign that it must call `dequantize()`. Without it, DoRA would take the norm of the codes."""
        return self.weight

    def reset_parameters(self) -> None:
        """Codes have no random initial value."""

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {how_it_runs(weight_of(self))}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedLinear":
        stored = [getattr(self, part) for part in ("weight", *FORMATS[self.weight_format].tensors)]
        dtype = fn(self.weight.new_empty(0, dtype=self.compute_dtype)).dtype
        # diffusers' layerwise casting keeps each layer in FP8 between calls. This one is as small already.
        if dtype.is_floating_point and dtype.itemsize == 1:
            stored, dtype = [*stored, self.bias], self.compute_dtype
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
        destination[f"{prefix}comfy_quant"] = stored_tensors(weight_of(self))["comfy_quant"]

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
            if came != (own := describe(weight_of(self))):
                errors.append(f"{prefix}weight is {came}, and the layer is {own}: use kitchen_models.load")
                return
            assert isinstance(found, QuantizedWeight)
            self.options = found.options
            state |= {prefix + part: value for part, value in stored_tensors(found).items()}
        state.pop(f"{prefix}comfy_quant", None)
        super()._load_from_state_dict(state, prefix, *rest)


def how_it_runs(weight: QuantizedWeight) -> str:
    return describe(weight) + ", recoded to INT8" * weight.recode


def weight_of(layer: QuantizedLinear) -> QuantizedWeight:
    """It shares the layer's tensors as they are now. Offloading exchanges them, so do not keep it."""
    format = FORMATS[layer.weight_format]
    tensors = {part: getattr(layer, part) for part in ("weight", *format.tensors)}
    settings = {name: getattr(layer, name) for name in _SETTINGS}
    return QuantizedWeight(format=format.name, **format.unpack(tensors), **settings)


def storage_parts(layer: QuantizedLinear) -> tuple[str, ...]:
    """The entries of its state dict that belong to the weight."""
    return (*FORMATS[layer.weight_format].tensors, "comfy_quant")


def set_weight(linear: nn.Linear, weight: QuantizedWeight, dtype: torch.dtype) -> None:
    """Make the layer a QuantizedLinear where it stands, so that hooks and references to it stay good."""
    if isinstance(linear, QuantizedLinear) and hasattr(linear, "weight_format"):
        _forget_format(linear)
    linear.__class__ = QuantizedLinear
    layer, format = cast(QuantizedLinear, linear), format_of(weight)
    tensors = format.pack(weight)
    # After the bias: diffusers takes a module's dtype from its first floating-point parameter.
    del layer.weight
    layer.weight = nn.Parameter(weight.codes, requires_grad=False)
    for part in format.tensors:
        layer.register_buffer(part, tensors.get(part))
    for name in _SETTINGS:
        setattr(layer, name, getattr(weight, name))
    layer.weight_format = format.name
    layer.compute_dtype = dtype
    # Otherwise each call outside no_grad would join a graph that has no backward pass.
    layer.requires_grad_(False)


def set_float_weight(layer: QuantizedLinear, weight: Tensor) -> None:
    """Undo `set_weight`."""
    _forget_format(layer)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    cast(nn.Module, layer).__class__ = nn.Linear


def _forget_format(layer: QuantizedLinear) -> None:
    for name in (*FORMATS[layer.weight_format].tensors, *_SETTINGS, "weight_format", "compute_dtype"):
        delattr(layer, name)
