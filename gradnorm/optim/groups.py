"""Reads a parameter group's hyperparameters, or says which of them is not supported."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .. import _C, arguments
from ..backends.base import Settings
from ..tensors import is_capturing

# The options of torch's AdamW with their defaults. torch.distributed.checkpoint wants the same keys
# in a checkpoint and in the optimizer that loads it.
TORCH_OPTIONS = {
    "amsgrad": False,
    "maximize": False,
    "foreach": None,
    "capturable": False,
    "differentiable": False,
    "fused": None,
    "decoupled_weight_decay": True,
}
DEFAULT_PRECISION = "stochastic"
# torch.distributed.checkpoint reads only the keys that the loading optimizer has, and refuses a
# checkpoint that lacks one. So a saved group names its precision under a key that torch's AdamW has
# too, which takes any name for True.
SAVED_PRECISION = "decoupled_weight_decay"
_UNSUPPORTED = {"amsgrad": True, "differentiable": True, "decoupled_weight_decay": False}


class Loaded(str):
    """A precision that came with a state. The user did not choose it, so a load may change it."""


def _on_host(value: Any, name: str) -> float:
    number = value if type(value) is float else arguments.scalar(value, name)
    if isinstance(number, Tensor):
        raise ValueError(f"{name} is a tensor on {number.device}; only lr can be, so pass a number")
    return arguments.bounded(number, name, 0)


def _precision_named(given: Any) -> str:
    if (precision := str(given).strip().lower()) not in _C.UPDATE_STATE:
        raise ValueError(f"precision must be one of {list(_C.UPDATE_STATE)}, not {given!r}")
    return precision


def saved_precision(group: Mapping[str, Any]) -> str | None:
    name = group.get(SAVED_PRECISION)
    return _precision_named(name) if isinstance(name, str) else None


def chosen_precision(group: Mapping[str, Any], defaults: Mapping[str, Any]) -> str | None:
    """Return the precision that the user gave the group or the optimizer, or None."""
    for given in group.get("precision"), defaults["precision"]:
        if given not in (None, {}) and not isinstance(given, Loaded):
            return _precision_named(given)
    return None


def precision_of(group: Mapping[str, Any], defaults: Mapping[str, Any]) -> str:
    """Return a group's precision. A trainer may have put a saved group's keys in its place."""
    if isinstance(given := group.get("precision"), Loaded):
        return str(given)
    return chosen_precision(group, defaults) or saved_precision(group) or DEFAULT_PRECISION


def settings_of(group: Mapping[str, Any], defaults: Mapping[str, Any]) -> Settings:
    """Check a group and return its numbers. Every step does so, since users write to groups."""
    for option, refused in _UNSUPPORTED.items():
        if option in group and bool(group[option]) is refused:
            raise ValueError(
                f"gradnorm's AdamW does not support {option}={refused}; use torch.optim for that"
            )
    try:
        first, second = group["betas"]
    except (TypeError, ValueError):
        raise ValueError(f"betas must be two numbers, not {group['betas']!r}") from None
    beta1, beta2 = _on_host(first, "betas[0]"), _on_host(second, "betas[1]")
    if max(beta1, beta2) >= 1:
        raise ValueError(f"betas must be below 1, not {(beta1, beta2)}")
    if "initial_lr" in group and not isinstance(group["lr"], Tensor) and is_capturing():
        raise ValueError(
            "a CUDA graph cannot follow a scheduler's lr; pass lr as a tensor on the GPU"
        )
    return Settings(
        lr=arguments.scalar(group["lr"], "lr"),
        beta1=beta1,
        beta2=beta2,
        eps=_on_host(group["eps"], "eps"),
        weight_decay=_on_host(group["weight_decay"], "weight_decay"),
        maximize=bool(group.get("maximize")),
        precision=precision_of(group, defaults),
    )


def cleaned(group: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return a new group's hyperparameters as numbers, which schedulers need. A tensor lr stays."""
    read = settings_of(group, defaults)
    if isinstance(read.lr, float):
        arguments.bounded(read.lr, "lr", 0)
    return {
        "lr": group["lr"] if isinstance(group["lr"], Tensor) else read.lr,
        "betas": (read.beta1, read.beta2),
        "eps": read.eps,
        "weight_decay": read.weight_decay,
        "precision": chosen_precision(group, defaults),
    }
