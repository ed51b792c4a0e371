"""What the attention node puts into a model: ComfyUI's override of attention, and a wrapper of each step."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from kitchen_core._sdk import checks, torch_private, worth_calling
from kitchen_models._attention import may_be_sparse, sparse
from kitchen_models._attention_settings import DENSE, EXACT, Attention, Choice
from kitchen_models.comfyui import _attention, _tally
from kitchen_models.comfyui._attention import Call
from kitchen_models.comfyui._hooking import find

SLOT, _STEP = "optimized_attention_override", "kitchen_step"


@dataclass
class _Step:
    """One call of the model."""

    sigma: float
    phase: int
    # MiniMax H3's: where its text, references, audio and video lie.
    layout: Any
    long_calls: int = 0


def _time_at(level: float, settings: Attention) -> float:
    """The calibrated model's timestep, where `level` falls from 1 to 0.

    Timesteps run to 1 or to 1000, and a few models count them upward. A calibration may cover only a part.
    """
    times = settings.times
    return (level if times[0] > times[-1] else 1 - level) * (1 if max(times) <= 1 else 1000)


@dataclass(frozen=True)
class Override:
    """What Kitchen does not take goes to the override that held the one slot, or to ComfyUI's attention."""

    settings: Attention
    int8_from: int
    # Sampling stays dense above this.
    first_sigma: float
    previous: Any

    def __call__(self, default: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        call = _attention.parse(*args, **kwargs) if len(args) >= 3 else None
        if call and (attend := self._choose(call)):
            return call.run(attend)
        return self._pass_on(call, default, *args, **kwargs)

    def container_function(self, *args: Any, **kwargs: Any) -> Tensor:
        call = _attention.parse(*_attention.peeked(args), **kwargs)
        attend, tensors = call and self._choose(call), _attention.taken(args)
        if call and attend:
            del tensors
            return call.run(_attention.int8_freeing if attend is _attention.int8 else attend)
        return self._pass_on(call, find(f"{_attention.HOME}:optimized_attention"), *tensors, **kwargs)

    def _pass_on(
        self, call: Call | None, default: Callable[..., Tensor], *args: Any, **kwargs: Any
    ) -> Tensor:
        if not self.previous:
            return default(*args, **kwargs)
        counted = _tally.work[_tally.ATTENTION].total()
        out = self.previous(default, *args, **kwargs)
        if call and counted == _tally.work[_tally.ATTENTION].total():
            _tally.count(_tally.ATTENTION, call.multiply_adds, "another node's attention")
        return out

    def _choose(self, call: Call) -> Callable[[Call], Tensor] | None:
        q, k, _ = call.qkv
        choice: Choice = DENSE
        if self._is_sparse() and may_be_sparse(self.settings, q, k, call.mask, False):
            choice = self._scheduled(call.options or {})
        if not isinstance(choice, str) and call.may_quantize and worth_calling("sol_attn", q.device):
            return partial(self._sparse, choice)
        return _attention.int8 if choice != EXACT and call.suits_int8(self.int8_from) else None

    def _is_sparse(self) -> bool:
        return self.settings.tau is not None or bool(self.settings.layers)

    # ComfyUI's compile node drops its guards on the options, which would freeze the first step's choice.
    @torch_private.never_compiled
    def _scheduled(self, options: dict[str, Any]) -> Choice:
        step, layers = options.get(_STEP), list(self.settings.layers.values())
        if step is None:
            step = _Step(float(options["sigmas"][0]) if "sigmas" in options else 0.0, 0, None, len(layers))
        # A calibration lists its layers in the order of their calls.
        index, step.long_calls = step.long_calls, step.long_calls + 1
        choice = layers[index][step.phase] if index < len(layers) else self.settings.tau
        return DENSE if choice is None or (step.sigma > self.first_sigma and choice != EXACT) else choice

    def _sparse(self, tau: float, call: Call) -> Tensor:
        (q, k, v), settings, options = call.qkv, self.settings, call.options or {}
        layout: Any = options.get("minimax_h3_layout") or getattr(options.get(_STEP), "layout", None)
        if settings.exact_tokens is None and getattr(layout, "seq_len", None) == q.shape[2]:
            video = min(start for start, _, kind in layout.segments if kind == "video")
            settings = replace(settings, exact_tokens=slice(video))
        return sparse(settings, tau, q, k, v, call.mask, call.scale)

    def step(
        self,
        executor: Any,
        x: Tensor,
        sigma: Tensor,
        c_concat: Any = None,
        c_crossattn: Any = None,
        control: Any = None,
        transformer_options: Any = (),
        **conditions: Any,
    ) -> Any:
        """Around ComfyUI's `apply_model`."""
        options, settings, step = dict(transformer_options), self.settings, None
        # ComfyUI's own node only picks a dense backend, and drops whatever held the slot.
        if "set_model_optimized_attention" in getattr(options.get(SLOT), "__qualname__", ""):
            options[SLOT] = replace(self, previous=options[SLOT])
        if self._is_sparse():
            sampling, phase = executor.class_obj.model_sampling, 0
            if settings.times:
                level = float(sampling.timestep(sigma[:1])) / float(sampling.timestep(sampling.sigma_max))
                phase = settings.phase_at(_time_at(level, settings))
            layout = (conditions.get("minimax_payload") or {}).get("layout")
            step = options[_STEP] = _Step(float(sigma[0]), phase, layout)
        out = executor(x, sigma, c_concat, c_crossattn, control, options, **conditions)
        # Fewer calls are normal: caching and guidance skip layers.
        if step and 0 < len(settings.layers) < step.long_calls:
            came = f"for {len(settings.layers)} layers"
            checks.refuse(
                "KitchenAttention", "calibration", came, f"for this model, which has {step.long_calls}"
            )
        return out
