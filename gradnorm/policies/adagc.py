"""A threshold for each parameter."""

import torch
from torch import Tensor

from ..arguments import Threshold, bounded, integer, live_threshold
from ..backends.torch_ops import coefficient
from .base import BuiltIn, Decision, State, limit_like, zeros


class AdaGC(BuiltIn):
    """Clips each gradient to a running mean of its own clipped norm (arXiv 2502.11034).

    A norm of 0 leaves the mean as it is: an idle expert would otherwise need thousands of steps
    to win its threshold back.

    Args:
        ratio: the threshold, as a multiple of the mean.
        beta: the share of the mean that each step keeps.
        warmup_steps: for this many steps, and until its norm is first above 0, a gradient is
            clipped together with all others.
        max_norm: the threshold in that time: a number, a 0-d tensor or a function of the step.
    """

    per_parameter = True
    threshold_settings = ("max_norm",)
    nonnegative_state = ("steps", "gamma")

    def __init__(
        self,
        ratio: float = 1.04,
        beta: float = 0.99,
        warmup_steps: int = 100,
        max_norm: Threshold = 1.0,
    ) -> None:
        self.ratio, self.beta = bounded(ratio, "ratio", 1), bounded(beta, "beta", 0, 1)
        self.warmup_steps = integer(warmup_steps, "warmup_steps", 0)
        self.max_norm = live_threshold(max_norm, "max_norm")

    def initial_state(self, parameters: int) -> State:
        return {"steps": zeros(), "gamma": zeros(parameters)}

    def decide(self, state: State, norm: Tensor, norms: Tensor | None) -> Decision:
        assert norms is not None
        steps, gamma = state["steps"] + 1, state["gamma"]
        known, overall = gamma > 0, limit_like(norm, self.max_norm)
        adaptive = known & (steps > self.warmup_steps)
        limit = torch.where(adaptive, self.ratio * gamma, overall)
        factors = torch.where(
            adaptive, (limit / norms.abs()).clamp(max=1), coefficient(norm, overall)
        )
        clipped = factors * norms
        least = torch.where(known, gamma.minimum(clipped), clipped)
        updated = torch.where(adaptive, gamma.lerp(clipped, 1 - self.beta), least)
        gamma = torch.where(norms > 0, updated, gamma)
        return Decision(limit, {"steps": steps, "gamma": gamma}, coefficient=factors)
