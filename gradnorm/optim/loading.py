"""Takes a state_dict past torch's loader, which casts every tensor to its parameter's dtype."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..torch_private import is_flattened
from . import groups
from .groups import DEFAULT_PRECISION, SAVED_PRECISION, TORCH_OPTIONS
from .state import convert

# These say how this optimizer runs, and not what it has learnt, so loading leaves them as they are.
_OWN_OPTIONS = "fused", "foreach", "capturable"


@dataclass
class _Uncast:
    """Holds one parameter's state. torch's loader passes on objects that it does not know."""

    state: dict[str, Any]


def finish_saving(optimizer: Any, state_dict: dict[str, Any]) -> None:
    """Name each group's precision, and give FSDP1's state the form that it can gather."""
    states = state_dict["state"]
    for group, saved in zip(optimizer.param_groups, state_dict["param_groups"]):
        precision = groups.precision_of(group, optimizer.defaults)
        saved[SAVED_PRECISION] = True if precision == DEFAULT_PRECISION else precision
        # A flattened state needs each key of the loading group. An empty dict is a key of which a
        # distributed checkpoint holds nothing.
        saved["precision"] = {}
        for parameter, index in zip(group["params"], saved["params"]):
            state = states.get(index, {})
            if "remainder_high" in state and is_flattened(parameter):
                # FSDP1 takes one floating dtype for all state tensors. bf16 holds any byte.
                keys, dtype = ("remainder_high", "remainder_low"), state["exp_avg"].dtype
                states[index] = state | {key: state[key].to(dtype) for key in keys}


def hide_from_torch(_: object, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state_dict with each parameter's state where torch's loader leaves it alone."""
    saved = {index for group in state_dict["param_groups"] for index in group["params"]}
    states = {
        index: _Uncast(dict(own)) if index in saved else own
        for index, own in state_dict["state"].items()
    }
    return {**state_dict, "state": states}


def _precision_for(group: Mapping[str, Any], states: Mapping[Tensor, Any]) -> str:
    """Return the precision that holds all of a saved group. Not every state names its own."""
    own = [states[p] for p in group["params"] if p.dtype is torch.bfloat16 and states.get(p)]
    has_remainders = [isinstance(state.get("remainder_high"), Tensor) for state in own]
    named = groups.saved_precision(group)
    if named in ("fp32_weights", "fp32") and not all(has_remainders):
        raise ValueError(
            f"this state was saved with precision={named!r}, and has come without its remainders: "
            "torch.distributed.checkpoint reads only the tensors that the optimizer already has. "
            f"Construct it with precision={named!r}, or with another one to drop them"
        )
    if any(getattr(state.get("exp_avg"), "itemsize", 0) > 2 for state in own):
        return "fp32"
    return named or ("fp32_weights" if any(has_remainders) else DEFAULT_PRECISION)


def adopt(
    loaded: dict[str, Any], own_groups: Sequence[Mapping[str, Any]], defaults: Mapping[str, Any]
) -> None:
    """Check what torch's loader has made, and convert it to the precisions that were chosen."""
    states: dict[Tensor, Any] = loaded["state"]
    states.update({key: own.state for key, own in states.items() if isinstance(own, _Uncast)})
    lost: set[str] = set()
    for group, own in zip(loaded["param_groups"], own_groups, strict=True):
        if missing := {"lr", "betas", "eps", "weight_decay"} - group.keys():
            raise ValueError(f"this is not the state of an AdamW: it lacks {sorted(missing)}")
        chosen = groups.chosen_precision(own, defaults)
        precision = chosen or groups.Loaded(_precision_for(group, states))
        if not chosen and isinstance(group.get("precision"), groups.Loaded):  # from a pickle
            precision = group["precision"]
        group["precision"] = precision
        if not chosen and precision == DEFAULT_PRECISION:
            del group["precision"]
        kept = {option: own.get(option, defaults[option]) for option in _OWN_OPTIONS}
        group.update(TORCH_OPTIONS | group | kept)
        group["decoupled_weight_decay"] = True  # as torch's AdamW does with whatever it loads
        groups.settings_of(group, defaults)
        for parameter in group["params"]:
            lost |= convert(parameter, states.get(parameter, {}), precision)
    if lost:
        warnings.warn(
            f"the loaded state has more digits than this AdamW stores, and those of "
            f"{', '.join(sorted(lost))} are lost. For bf16 parameters, precision='fp32' keeps them",
            stacklevel=2,
        )
