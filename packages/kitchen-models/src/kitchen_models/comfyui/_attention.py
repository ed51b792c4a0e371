"""Kitchen's attention under the signature of ComfyUI's, and as the default of every model."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import kitchen_core as ck
from kitchen_core._sdk import (
    FLOATS,
    MAX_HEAD_DIM,
    int8_attention_like_q,
    runs_on_kernel,
    torch_wins,
    worth_calling,
)
from kitchen_models._attention import is_plain
from kitchen_models.comfyui import _layers, _settings, _tally
from kitchen_models.comfyui._hooking import MisfitError, Site, find

HOME = "comfy.ldm.modules.attention"
INT8_FROM = 1024
# ComfyUI takes these where PyTorch has no fused attention.
_UNFUSED = ("attention_basic", "attention_sub_quad", "attention_split")
_DEFAULTS = ("optimized_attention", "optimized_attention_masked")
_PARAMETERS = ("heads", "mask", "attn_precision", "skip_reshape", "skip_output_reshape")


@dataclass
class Call:
    """One of ComfyUI's, with q, k and v as (B, H, L, D)."""

    qkv: list[Tensor]
    mask: Tensor | None
    scale: float | None
    keeps_heads: bool
    may_quantize: bool
    # None for a VAE or a text encoder.
    options: dict[str, Any] | None

    @property
    def multiply_adds(self) -> int:
        return 2 * self.qkv[0].numel() * self.qkv[1].shape[2]

    def suits_int8(self, least_keys: int) -> bool:
        q, k, _ = self.qkv
        fits = self.may_quantize and k.shape[2] >= least_keys and q.shape[3] <= MAX_HEAD_DIM
        return fits and worth_calling("int8_attention", q.device)

    def run(self, attend: Callable[["Call"], Tensor]) -> Tensor:
        _tally.count(_tally.ATTENTION, self.multiply_adds)
        out = attend(self)
        self.qkv.clear()
        return out if self.keeps_heads else out.transpose(1, 2).flatten(2)


def _is_usual(mask: Tensor, scores: tuple[int, ...], device: torch.device) -> bool:
    fits = all(own in (1, whole) for own, whole in zip(mask.shape[::-1], scores[::-1], strict=False))
    return fits and 2 <= mask.ndim <= 4 and mask.dtype in (torch.bool, *FLOATS) and mask.device == device


def parse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: object = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    **kwargs: Any,
) -> Call | None:
    """None for a call that Kitchen cannot take."""
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return None
    if not skip_reshape:
        head_dim = q.shape[-1] // heads
        if any(x.ndim != 3 or x.shape[-1] % head_dim for x in (q, k, v)):
            return None
        q, k, v = (x.unflatten(-1, (-1, head_dim)).transpose(1, 2) for x in (q, k, v))
    if not is_plain(q, k, v, kwargs.get("enable_gqa", False)) or not q.dtype == k.dtype == v.dtype:
        return None
    if mask is not None and mask.ndim == 3:
        # ComfyUI's are (batch, queries, keys).
        mask = mask.unsqueeze(1)
    if mask is not None and not _is_usual(mask, (*q.shape[:3], k.shape[2]), q.device):
        return None
    may_quantize = kwargs.get("low_precision_attention") is not False
    return Call(
        [q, k, v],
        mask,
        kwargs.get("scale"),
        skip_output_reshape,
        may_quantize,
        kwargs.get("transformer_options"),
    )


def exact(call: Call) -> Tensor:
    return ck.attention(*call.qkv, scale=call.scale, attn_mask=call.mask)


def int8(call: Call) -> Tensor:
    q, k, v = call.qkv
    return int8_attention_like_q(q, k, v, call.scale, call.mask)


def int8_freeing(call: Call) -> Tensor:
    """Where the call holds the last references to q, k and v, they go before the result is allocated."""
    packed = ck.prequantize_int8_attention(*call.qkv, scale=call.scale, attn_mask=call.mask)
    call.qkv.clear()
    return ck.int8_attention_from_prequantized(packed)


def peeked(containers: tuple[Any, ...]) -> list[Any]:
    """The arguments of a call whose first three are ComfyUI's containers, each the one owner of a tensor."""
    return [*(container.peek() for container in containers[:3]), *containers[3:]]


def taken(containers: tuple[Any, ...]) -> list[Any]:
    return [*(container.take() for container in containers[:3]), *containers[3:]]


def _torch_fuses(call: Call) -> bool:
    q, k, v = call.qkv
    if not q.is_cuda:
        return False
    if torch.compiler.is_compiling():
        return True
    backends = torch.backends.cuda
    given = backends.SDPAParams(q, k, v, call.mask, 0.0, False, q.shape[1] != k.shape[1])
    return backends.can_use_flash_attention(given) or backends.can_use_efficient_attention(given)


def _is_known_to_be_quicker(call: Call) -> bool:
    """Only on NVIDIA GPUs has the kernel been timed against PyTorch's fused one."""
    if torch.version.hip or call.mask is not None or torch.compiler.is_compiling():
        return False
    return runs_on_kernel("attention", *call.qkv, 1.0, None, False, False)


def _default(stock: Any, wants_int8: bool) -> Callable[..., Tensor]:
    name = stock.__name__

    def choose(call: Call | None) -> Callable[[Call], Tensor] | str:
        """Or the reason to leave it to ComfyUI."""
        if call is None:
            return "it needs gradients, or has shapes beyond the kernels"
        q, k, v = call.qkv
        if reason := _layers.obstacle("attention", q):
            return reason
        if wants_int8 and call.options is not None and call.suits_int8(INT8_FROM):
            return int8
        if name not in (*_UNFUSED, "attention_pytorch"):
            return f"ComfyUI was told to use {name}"
        if name not in _UNFUSED and _torch_fuses(call) and not _is_known_to_be_quicker(call):
            return "PyTorch has a fused kernel for it"
        is_slower = torch_wins("attention", q, k, v, call.scale, call.mask, False, False)
        return "the tuning table has PyTorch faster" if is_slower and name not in _UNFUSED else exact

    def attend(in_containers: bool, *args: Any, **kwargs: Any) -> Tensor:
        call = parse(*(peeked(args) if in_containers else args), **kwargs)
        choice = choose(call)
        if call is None or isinstance(choice, str):
            _tally.count(_tally.ATTENTION, call.multiply_adds if call else 1, str(choice))
            del call
            return stock(*args, **kwargs)
        if in_containers:
            taken(args)
        return call.run(int8_freeing if in_containers and choice is int8 else choice)

    # ComfyUI's wrapper gives a node's override its turn first.
    default = find(f"{HOME}:wrap_attn")(
        functools.wraps(stock)(lambda *args, **kwargs: attend(False, *args, **kwargs))
    )
    default.container_function = functools.partial(attend, True)
    return default


def hook(site: Site) -> None:
    """Models import the default by value, so each of their modules gets the new one."""
    stock = find(f"{HOME}:optimized_attention")
    if (found := tuple(inspect.signature(stock).parameters))[3:8] != _PARAMETERS:
        raise MisfitError(f"optimized_attention takes ({', '.join(found)})")
    default = _default(stock, _settings.wants_int8_attention())

    def swap(old: object, new: object) -> None:
        for home, module in list(sys.modules.items()):
            for name in _DEFAULTS if home.startswith(("comfy.", "comfy_extras.")) else ():
                if vars(module).get(name) is old:
                    setattr(module, name, new)

    swap(stock, default)
    site.undo.callback(swap, default, stock)
