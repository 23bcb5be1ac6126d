"""Policies that follow running averages of the norm."""

import torch
from torch import Tensor

from ..arguments import Threshold, bounded, flag, integer, live_threshold
from .base import BuiltIn, Decision, State, limit_like, zeros


class ClipMeter(BuiltIn):
    """Clips to a little above a running mean that a spike can barely move.

    Args:
        mom: the share of the mean that each step keeps.
        thresh: how far above the mean the threshold is, and a norm may count, as a share of it.
        min_max: whether a norm also counts as at most that far below the mean.
        mean: whether to clip to the mean itself.
        init: whether the mean starts at the first norm. Otherwise it starts at 1.
    """

    nonnegative_state = ("value",)
    elementwise_rule = True
    _read_once = ("init",)

    def __init__(
        self,
        mom: float = 0.9,
        thresh: float = 0.5,
        min_max: bool = False,
        mean: bool = False,
        init: bool = True,
    ) -> None:
        self.mom, self.thresh = bounded(mom, "mom", 0, 1), bounded(thresh, "thresh", 0)
        self.min_max, self.mean = flag(min_max, "min_max"), flag(mean, "mean")
        self.init = flag(init, "init")

    def initial_state(self, parameters: int) -> State:
        return {"value": zeros() + (not self.init)}

    def decide(self, state: State, norm: Tensor, norms: Tensor | None) -> Decision:
        value = torch.where(state["value"] > 0, state["value"], norm)  # 0 means that none was seen
        seen = norm.minimum(value * (1 + self.thresh))
        if self.min_max:
            seen = seen.maximum(value * (1 - self.thresh))
        value = value.lerp(seen, 1 - self.mom)
        return Decision(value if self.mean else value * (1 + self.thresh), {"value": value})


class ZClip(BuiltIn):
    """Pulls an unusually large norm back towards the running mean (arXiv 2504.02507).

    Args:
        alpha: the share of the mean and the variance that each step keeps.
        z_thresh: the z-score above which a norm is pulled back.
        warmup_steps: for this many steps it only learns the mean, and clips to `max_norm`.
        max_norm: a cap on the threshold: a number, a 0-d tensor or a function of the step.
    """

    threshold_settings = ("max_norm",)
    nonnegative_state = ("steps", "mean", "variance")
    elementwise_rule = True

    def __init__(
        self,
        alpha: float = 0.97,
        z_thresh: float = 2.5,
        warmup_steps: int = 25,
        max_norm: Threshold = 1.0,
    ) -> None:
        self.alpha, self.z_thresh = bounded(alpha, "alpha", 0, 1), bounded(z_thresh, "z_thresh", 0)
        self.warmup_steps = integer(warmup_steps, "warmup_steps", 1)
        self.max_norm = live_threshold(max_norm, "max_norm")

    def initial_state(self, parameters: int) -> State:
        return {"steps": zeros(), "mean": zeros(), "variance": zeros()}

    def decide(self, state: State, norm: Tensor, norms: Tensor | None) -> Decision:
        steps, mean, variance = state["steps"] + 1, state["mean"], state["variance"]
        warming = steps <= self.warmup_steps
        deviation = variance.sqrt()
        z = (norm - mean) / (deviation + 1e-6)
        spike = (z > self.z_thresh) > warming  # and not warming, in one operation
        target = torch.where(spike, mean.addcdiv(deviation, z, value=self.z_thresh**2), norm)
        # During the warm-up this is Welford's update of the mean and population variance.
        rate = torch.where(warming, steps.reciprocal(), 1 - self.alpha)
        new_mean = mean.lerp(target, rate)
        square = (target - new_mean) * (target - torch.where(warming, mean, new_mean))
        cap = limit_like(norm, self.max_norm)
        limit = torch.where(warming, cap, target.minimum(cap))
        return Decision(
            limit,
            {"steps": steps, "mean": new_mean, "variance": variance.lerp(square, rate)},
            # On most steps the threshold is the norm itself, and nothing needs to be written.
            coefficient=torch.where(norm <= limit, 1.0, limit / (norm + 1e-6)),
        )
