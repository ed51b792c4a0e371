"""A quantized weight in memory, and what each format must be able to do with one."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import kitchen_core as ck
from kitchen_core._sdk import FLOATS, Int8Input, checks, rotation_for, round_up

Shape = tuple[int, ...]
# A layer's descriptor.
Fields = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """weight = Rot(codes * scale) in INT8 and FP8, whichever way the file spelt it."""

    # int8, float8_e4m3fn or float8_e5m2. (N, K), except for a convolution's, which has one scale.
    # In the other formats, the bytes of each row.
    codes: Tensor
    # fp32, of shape () or (N, 1).
    scale: Tensor
    # ConvRot's group size, or None where the weight is not rotated.
    group_size: int | None = None
    # FP8 only: fp32 of shape (), which divides the activations before their cast.
    input_scale: Tensor | None = None
    # The layer asks for a dequantized weight and float activations.
    full_precision: bool = False
    # The format's name. None means the one that such codes have by default: "int8" or "fp8".
    format: str | None = None
    # The weight's shape, where the codes are packed or padded.
    logical_shape: Shape | None = None
    # The format's further tensors, by the last part of their keys.
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    # Its further settings, such as the size of a scale's block.
    options: Mapping[str, Any] = field(default_factory=dict)
    # A format that decodes to floats runs as ConvRot INT8. No file stores this.
    recode: bool = False

    @property
    def shape(self) -> Shape:
        return self.logical_shape or tuple(self.codes.shape)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weight, with its rotation undone, rounded once to fp32, fp16 or bf16."""
        if dtype not in FLOATS:
            raise ck.ArgumentError(f"dequantize: dtype is {dtype}; it must be float32, float16 or bfloat16")
        if 0 in self.shape:
            return self.codes.new_empty(self.shape, dtype=dtype)
        return format_of(self).dequantize(self, dtype)


class Part(NamedTuple):
    """What a header says of one of a layer's tensors."""

    # As the file spells it.
    name: str
    dtype: torch.dtype
    shape: Shape


class Format(ABC):
    """A way to store a weight. It has no state: its methods are given the weight."""

    name: str
    # The descriptor's names for it.
    labels: tuple[str, ...]
    # The codes that are in this format where nothing names one. Empty, if it must be named.
    default_for: tuple[torch.dtype, ...] = ()
    # Its tensors beside `weight`, each with any other spellings. The first is the field `scale`,
    # `input_scale` is the field of that name, and the rest are `extras`.
    tensors: Mapping[str, tuple[str, ...]]
    # Whether the same tensors may be rotated or not, so that a layer is unreadable without its descriptor.
    may_be_rotated = False
    # A model may cast its activations to the dtype of any other codes.
    has_int8_codes = True
    # Whether the codes have the weight's shape.
    keeps_shape = True
    # The op that multiplies by it.
    product = "int8_gemm"
    # Whether the INT8 GEMM takes its `weight` and `weight_scale` as they are.
    is_int8_matrix = False
    # The value of `to` that makes it, if Kitchen can.
    target: str | None = None
    # A file may hold both axes padded to a multiple of this, and only the model knows the true shape.
    padding = 1
    # Whether ComfyUI has a layout for it.
    is_comfy_layout = True
    # Whether `recode` changes how it runs.
    recodes = False

    # Files

    @abstractmethod
    def check(self, parts: Mapping[str, Part], fields: Fields) -> Shape:
        """The weight's shape, from headers alone. Raises RefusedError. `parts` are by their names here."""

    @abstractmethod
    def read(self, tensors: Mapping[str, Tensor], fields: Fields) -> QuantizedWeight:
        """From tensors that `check` has passed. The codes may be on the meta device, the rest never.

        A RefusedError for a bad value starts with the name of its tensor.
        """

    @abstractmethod
    def descriptor(self, weight: QuantizedWeight) -> dict[str, Any]:
        """`comfy_quant`, but for `full_precision_matrix_mult`."""

    def bias_is_shifted(self, fields: Fields) -> bool:
        """Whether the file's bias is made for an input that has a constant added."""
        return False

    def bias_shift(self, weight: QuantizedWeight) -> Tensor:
        """Then what the bias needs to serve the input as it is."""
        raise NotImplementedError

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        """The tensors as a file or a layer holds them."""
        tensors = {"weight": weight.codes, next(iter(self.tensors)): weight.scale, **weight.extras}
        return tensors if weight.input_scale is None else tensors | {"input_scale": weight.input_scale}

    def unpack(self, tensors: Mapping[str, Tensor | None]) -> dict[str, Any]:
        """The inverse of `pack`, as fields of a QuantizedWeight."""
        scale, *others = self.tensors
        extras = {part: tensors[part] for part in others if tensors.get(part) is not None}
        input_scale = extras.pop("input_scale", None)
        return {
            "codes": tensors["weight"],
            "scale": tensors[scale],
            "input_scale": input_scale,
            "extras": extras,
        }

    # Words

    @abstractmethod
    def label(self, weight: QuantizedWeight) -> str:
        """One word, for the commands' tables."""

    @abstractmethod
    def words(self, weight: QuantizedWeight) -> list[str]:
        """Everything about the weight's format that changes the result."""

    # Arithmetic

    @abstractmethod
    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor: ...

    def bound(self, weight: QuantizedWeight) -> float:
        """No value is larger than this, where that is quicker to tell than by dequantizing."""
        return math.inf

    @abstractmethod
    def pick_rows(self, weight: QuantizedWeight, rows: Tensor | slice) -> QuantizedWeight:
        """The result shares no small tensor with the weight: safetensors refuses to save those."""

    def concatenate(self, weights: Sequence[QuantizedWeight]) -> QuantizedWeight | None:
        """Their rows end to end, if one weight can hold them unchanged."""
        return None

    def linear(
        self, weight: QuantizedWeight, x: Tensor, bias: Tensor | None, dtype: torch.dtype, act: str | None
    ) -> Tensor:
        """act(x) W^T + bias, in `dtype`. This form dequantizes; a format's own calls its kernels."""
        return functional.linear(activated(x, act).to(dtype), weight.dequantize(dtype), bias)

    def int8_rotation(self, weight: QuantizedWeight) -> int | None:
        """For a weight that is expanded for the INT8 GEMM: the group in which its input is rotated."""
        return None

    def int8_product(
        self,
        weight: QuantizedWeight,
        x: Int8Input,
        bias: Tensor | None,
        dtype: torch.dtype,
        residual: Tensor | None = None,
        gate: Tensor | None = None,
        low_rank: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Core's function of that name, for such a weight."""
        raise NotImplementedError

    def requantize(self, values: Tensor, old: QuantizedWeight, seed: int) -> QuantizedWeight:
        """fp32 values in `old`'s form, rounded stochastically.

        A format that cannot gets INT8, to the nearest code: the old values are not on its grid, so no update
        is rounded away.
        """
        group = rotation_for(values.shape[1])
        if group == 1:
            return QuantizedWeight(*ck.quantize_int8_rowwise(values), full_precision=old.full_precision)
        codes, scale = ck.quantize_int8_convrot_weight(values, group)
        return QuantizedWeight(codes, scale, group, full_precision=old.full_precision)

    def looks_padded(self, weight: QuantizedWeight) -> bool:
        """Whether a file's weight ends in a row or a column of zeros that may not be the model's."""
        return False

    def uses_kernels(self, device: torch.device) -> bool:
        """False where PyTorch's product with the dequantized weight would be the quicker."""
        return True

    # Only for a format that has a `target`

    def obstacle(self, shape: Shape) -> str | None:
        """Why a matrix of this shape cannot be quantized."""
        return None

    def is_target(self, weight: QuantizedWeight) -> bool:
        """Whether a weight in this format is already what `quantize` would make."""
        return True

    def quantize(self, values: Tensor, old: QuantizedWeight | None = None) -> QuantizedWeight:
        """`old` is the weight that the values came from, for any setting that carries over."""
        raise NotImplementedError

    def outline(self, shape: Shape, old: QuantizedWeight | None = None) -> QuantizedWeight:
        """What `quantize` would give, on the meta device."""
        raise NotImplementedError


# By `name`, and by `target`.
FORMATS: dict[str, Format] = {}
TARGETS: dict[str, Format] = {}


def register(format: Format) -> None:
    FORMATS[format.name] = format
    if format.target:
        TARGETS[format.target] = format


def format_for_codes(dtype: torch.dtype) -> Format | None:
    for format in FORMATS.values():
        if dtype in format.default_for:
            return format
    return None


def format_of(weight: QuantizedWeight, op: str = "QuantizedWeight") -> Format:
    if weight.format is not None:
        checks.one_of(op, "weight.format", weight.format, FORMATS)
        return FORMATS[weight.format]
    format = format_for_codes(weight.codes.dtype) if isinstance(weight.codes, Tensor) else None
    if format is None:
        checks.tensor(op, "weight.codes", weight.codes, [d for f in FORMATS.values() for d in f.default_for])
    assert format
    return format


def activated(x: Tensor, act: str | None) -> Tensor:
    return functional.gelu(x, approximate="tanh") if act else x


def describe(weight: QuantizedWeight) -> str:
    return ", ".join(format_of(weight).words(weight) + ["float activations"] * weight.full_precision)


def fitted(weight: QuantizedWeight, shape: Sequence[int]) -> QuantizedWeight:
    """With the model's shape, if its own is that with padding."""
    unit = format_of(weight).padding
    is_padded = unit > 1 and weight.shape == tuple(round_up(extent, unit) for extent in shape)
    return replace(weight, logical_shape=tuple(shape)) if is_padded else weight


def pick_rows(weight: QuantizedWeight, rows: Tensor | slice) -> QuantizedWeight:
    return format_of(weight).pick_rows(weight, rows)


def concatenate(weights: Sequence[QuantizedWeight]) -> QuantizedWeight | None:
    """The weights' rows end to end, or None where their formats, rotations or widths differ."""
    kinds = {(format_of(w), w.shape[1:], w.group_size, w.full_precision) for w in weights}
    return format_of(weights[0]).concatenate(weights) if len(kinds) == 1 else None


def moved(weight: QuantizedWeight, device: torch.device, copy: bool = False) -> QuantizedWeight:
    format = format_of(weight)
    tensors = {part: tensor.to(device, copy=copy) for part, tensor in format.pack(weight).items()}
    return replace(weight, **format.unpack(tensors))


def stored_tensors(weight: QuantizedWeight) -> dict[str, Tensor]:
    """The layer as ComfyUI stores it, by the last part of each key. Files written so must open for ever."""
    format = format_of(weight)
    descriptor = format.descriptor(weight)
    if weight.full_precision:
        descriptor["full_precision_matrix_mult"] = True
    text = torch.tensor(list(json.dumps(descriptor).encode()), dtype=torch.uint8, device="cpu")
    return format.pack(weight) | {"comfy_quant": text}
