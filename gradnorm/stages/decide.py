"""Stage 4, decide: from norm, threshold and loss scale to a factor, without leaving the device.

The drop-in functions need only the coefficient, which the apply kernel works out for itself.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import torch_ops
from ..policies.base import Decision, State
from ..tensors import move


class Factors(NamedTuple):
    coefficient: Tensor
    factor: Tensor  # what the gradients are multiplied by
    skipped: Tensor


def divisor(loss_scale: Tensor | float, device: torch.device) -> Tensor | float:
    """A scale on the device cannot be refused without a sync, so a bad one gives a NaN norm."""
    if not isinstance(loss_scale, Tensor):
        return loss_scale
    scale = move(loss_scale, device).double().view(())
    return torch.where((scale > 0) & (scale < math.inf), scale, math.nan)


def decide(
    decision: Decision,
    *,
    norm: Tensor,
    norms: Tensor | None,
    nonfinite: Tensor,
    scale: Tensor | float | None,
    poison: bool,
) -> Factors:
    """`scale` is the loss scale to take off. A skipped step gets the factor 1, and no write."""
    coefficient = decision.coefficient
    if coefficient is None:
        measured = norms if decision.max_norm.ndim and norms is not None else norm
        coefficient = torch_ops.coefficient(measured, decision.max_norm)
    coefficient = coefficient.double()
    invalid = coefficient.isnan()  # from a bad threshold on the device
    skipped = nonfinite | (invalid.any() if invalid.ndim else invalid)
    if decision.skip is not None:
        skipped = skipped | decision.skip

    def unless_skipped(value: Tensor) -> Tensor:
        value = value.masked_fill(skipped, 1)
        return value.masked_fill_(nonfinite, math.nan) if poison else value

    applied = unless_skipped(coefficient)
    factor = applied if scale is None else unless_skipped(coefficient / scale)
    return Factors(applied, factor, skipped)


def advance(state: State, decision: Decision, nonfinite: Tensor) -> None:
    """In place, so that a captured graph carries the state from one replay to the next."""
    updated = {key: torch.where(nonfinite, old, decision.state[key]) for key, old in state.items()}
    for key, new in updated.items():
        state[key].copy_(new)
