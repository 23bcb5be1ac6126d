"""Tells whether an optimizer rounds bf16 weights to nearest, which loses small updates."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from .adamw import AdamW
from .groups import precision_of

# Every `step` defined in these packages writes its result straight into the parameter.
_ROUND_TO_NEAREST = "torch.optim.", "transformers.optimization."
_USE_OURS = (
    "use gradnorm.optim.AdamW, or give the optimizer gradnorm.MasterGrads(model).parameters()"
)


def _remedy(optimizer: Optimizer, group: Mapping[str, Any]) -> str | None:
    """Return what to change if the group is known to round to nearest, or else None."""
    if isinstance(optimizer, AdamW):
        nearest = precision_of(group, optimizer.defaults) == "nearest"
        return "choose another precision than 'nearest'" if nearest else None
    if getattr(optimizer, "bf16_stochastic_round", None) is False:  # torchao
        return "pass bf16_stochastic_round=True"
    if group.get("kahan_sum") is False:  # optimi
        return "pass kahan_sum=True"
    # The module of `step` decides, and not the class: a subclass with a step of its own may keep
    # masters or round in its own way.
    module = getattr(getattr(optimizer.__class__, "step", None), "__module__", "")
    return _USE_OURS if f"{module}.".startswith(_ROUND_TO_NEAREST) else None


def rounds_to_nearest(optimizer: Optimizer) -> bool:
    return all(_remedy(optimizer, group) for group in optimizer.param_groups)


def lost_updates_warning(optimizer: Optimizer) -> str | None:
    """Return a warning's text if the optimizer is known to lose updates of its bf16 weights.

    It reads no tensor's values, so it causes no sync. An unknown optimizer gives None.

    Args:
        optimizer: the optimizer that holds the parameters, and not a wrapper around it.
    """
    for group in optimizer.param_groups:
        remedy = _remedy(optimizer, group)
        if remedy and any(p.dtype is torch.bfloat16 and p.requires_grad for p in group["params"]):
            return (
                f"{type(optimizer).__name__} rounds bf16 weights to nearest, so an update below "
                "0.2% to 0.4% of its weight is lost, and at a small learning rate most weights "
                f"never change; {remedy}"
            )
    return None
