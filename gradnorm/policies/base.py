"""What a policy is, and the one with a fixed threshold."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import arguments
from ..tensors import move

__all__ = ["Decision", "Fixed", "Policy", "State", "as_policy", "zeros"]

State = dict[str, Tensor]


class Decision(NamedTuple):
    """What a policy makes of one step.

    Attributes:
        max_norm: the threshold, 0-d or with an entry for each parameter.
        state: the policy's state after this step.
        coefficient: a factor to use in place of min(max_norm / (norm + 1e-6), 1).
        skip: a 0-d bool, which skips the step if it is true.
    """

    max_norm: Tensor
    state: State
    coefficient: Tensor | None = None
    skip: Tensor | None = None


class Policy(ABC):
    """A rule for the threshold. It holds settings only, and the Clipper holds its state."""

    per_parameter = False  # whether `decide` gets each parameter's norm

    @property
    def name(self) -> str:
        """Stored with the state, so that another policy's state is refused."""
        return type(self).__name__

    def initial_state(self, parameters: int) -> State:
        """Tensors whose shapes and dtypes never change. The Clipper moves them to its device."""
        return {}

    @abstractmethod
    def decide(self, state: State, norm: Tensor, norms: Tensor | None) -> Decision:
        """Take this step's float64 norms. Change no argument, and read no value on the host.

        If the norm is not finite, the result is thrown away.
        """


class Fixed(Policy):
    def __init__(self, max_norm: arguments.Number) -> None:
        checked = arguments.threshold(max_norm, "max_norm")
        # A tensor is read anew at every step, so that a schedule can change it in place.
        self.max_norm = max_norm if isinstance(max_norm, Tensor) else checked

    def decide(self, state: State, norm: Tensor, norms: Tensor | None) -> Decision:
        limit = arguments.threshold(self.max_norm, "max_norm")
        if isinstance(limit, Tensor):
            return Decision(move(limit, norm.device).double(), state)
        return Decision(torch.full_like(norm, limit), state)


def as_policy(max_norm: Any) -> Policy:
    if isinstance(max_norm, type) and issubclass(max_norm, Policy):
        raise TypeError(f"max_norm must be a policy, not its class; write {max_norm.__name__}()")
    return max_norm if isinstance(max_norm, Policy) else Fixed(max_norm)


def zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float64, device="cpu")
