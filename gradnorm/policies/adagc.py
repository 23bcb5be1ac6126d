"""A threshold for each parameter."""

import torch
from torch import Tensor

from ..arguments import bounded, integer, positive
from ..backends.torch_ops import coefficient
from .base import Decision, Policy, State, zeros


class AdaGC(Policy):
    """Clips each gradient to `ratio` times a running mean of its clipped norm (arXiv 2502.11034).

    For the first `warmup_steps`, and until its own norm is first above 0, a gradient is clipped
    globally to `max_norm`. A norm of 0 leaves the mean as it is: an idle expert would otherwise
    need thousands of steps to win its threshold back.
    """

    per_parameter = True

    def __init__(
        self,
        ratio: float = 1.04,
        beta: float = 0.99,
        warmup_steps: int = 100,
        max_norm: float = 1.0,
    ) -> None:
        self.ratio, self.beta = bounded(ratio, "ratio", 1), bounded(beta, "beta", 0, 1)
        self.warmup_steps = integer(warmup_steps, "warmup_steps", 0)
        self.max_norm = positive(max_norm, "max_norm")

    def initial_state(self, parameters: int) -> State:
        return {"steps": zeros(), "gamma": zeros(parameters)}

    def decide(self, state: State, norm: Tensor, norms: Tensor | None) -> Decision:
        assert norms is not None
        steps, gamma = state["steps"] + 1, state["gamma"]
        known = gamma > 0
        adaptive = known & (steps > self.warmup_steps)
        limit = torch.where(adaptive, self.ratio * gamma, self.max_norm)
        factors = torch.where(
            adaptive, (limit / norms).clamp(max=1), coefficient(norm, self.max_norm)
        )
        clipped = factors * norms
        least = torch.where(known, gamma.minimum(clipped), clipped)
        updated = torch.where(adaptive, gamma.lerp(clipped, 1 - self.beta), least)
        gamma = torch.where(norms > 0, updated, gamma)
        return Decision(limit, {"steps": steps, "gamma": gamma}, coefficient=factors)
