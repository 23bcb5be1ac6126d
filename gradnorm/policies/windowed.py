"""Policies that keep a window of the latest norms."""

import math

import torch
from torch import Tensor

from ..arguments import Number, bounded, integer
from .base import Decision, Policy, State, as_policy, zeros


def _pushed(window: Tensor, norm: Tensor) -> Tensor:
    return torch.cat([window[1:], norm.view(1)])


class AutoClip(Policy):
    """Clips to a percentile of the last `history` norms, this one included (arXiv 2007.14469)."""

    def __init__(self, percentile: float = 10.0, history: int = 1000) -> None:
        self.percentile = bounded(percentile, "percentile", 0, 100)
        self.history = integer(history, "history", 1)

    def initial_state(self, parameters: int) -> State:
        return {"norms": zeros(self.history) + math.inf}  # free places sort last

    def decide(self, state: State, norm: Tensor, norms: Tensor | None) -> Decision:
        window = _pushed(state["norms"], norm)
        last = (window < math.inf).sum().clamp(min=1) - 1
        place = last.double() * self.percentile / 100
        low, high = window.sort().values.gather(
            0, torch.stack([place.floor(), place.ceil()]).long()
        )
        return Decision(low.lerp(high, place.frac()), {"norms": window})


class SkipSpikes(Policy):
    """Skips a step whose norm is over `sigmas` deviations above the mean of the last `window`.

    Other steps are clipped by `max_norm`, a number or a policy, which never sees a spike. The
    window does, so that a lasting rise stops being skipped.
    """

    def __init__(
        self,
        max_norm: Number | Policy = 1.0,
        sigmas: float = 6.0,
        window: int = 128,
        warmup_steps: int = 64,
    ) -> None:
        self.inner = as_policy(max_norm)
        if isinstance(self.inner, SkipSpikes):
            raise ValueError("max_norm already skips spikes")
        self.per_parameter = self.inner.per_parameter
        self.sigmas, self.window = bounded(sigmas, "sigmas", 0), integer(window, "window", 2)
        self.warmup_steps = integer(warmup_steps, "warmup_steps", 2)
        if self.warmup_steps > self.window:
            raise ValueError(f"warmup_steps ({warmup_steps}) must not exceed window ({window})")

    @property
    def name(self) -> str:
        return f"SkipSpikes({self.inner.name})"

    def initial_state(self, parameters: int) -> State:
        return {
            **self.inner.initial_state(parameters),
            "spikes.norms": zeros(self.window) + math.nan,
        }

    def decide(self, state: State, norm: Tensor, norms: Tensor | None) -> Decision:
        inner = dict(state)
        window = inner.pop("spikes.norms")
        mean = window.nanmean()
        bound = mean + self.sigmas * (window - mean).square().nanmean().sqrt()
        # The margin keeps the rounding of the mean from making a spike of a constant norm.
        spike = (norm > bound * (1 + 1e-12)) & (window[-self.warmup_steps] >= 0)
        decision = self.inner.decide(inner, norm, norms)
        kept = {key: torch.where(spike, old, decision.state[key]) for key, old in inner.items()}
        return decision._replace(
            state={**kept, "spikes.norms": _pushed(window, norm)},
            skip=spike if decision.skip is None else spike | decision.skip,
        )
