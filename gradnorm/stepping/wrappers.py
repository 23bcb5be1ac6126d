"""Finds out what an optimizer wraps, whose code runs in its step, and how it can skip a step."""

from collections.abc import Iterator
from functools import lru_cache
from types import FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from ..optim.base import ClippingOptimizer
from ..tensors import stepped_parameters
from ..torch_private import reads_found_inf, step_hooks_of

_SCALER_DEPTH = 4  # Lightning's is three attributes away: strategy, precision plugin, scaler


class Unwrapped(NamedTuple):
    """An optimizer that may wrap others, as those of accelerate, Fabric and Lightning do."""

    layers: list[Any]  # the optimizer, and all that are inside it
    # Each object and attribute that holds, or may yet hold, a GradScaler that the wrapper steps.
    places: list[tuple[Any, str]]
    opaque: bool  # whether it wraps something that could not be found

    def scaler(self) -> GradScaler | None:
        for holder, name in self.places:
            value = holder.get(name) if type(holder) is dict else getattr(holder, name, None)
            if isinstance(value, GradScaler):
                return value
        return None


def _attributes(item: Any) -> dict[str, Any]:
    """Return the items of a dict, or an object's own attributes, also those in slots."""
    if type(item) is dict:
        return {key: value for key, value in item.items() if isinstance(key, str)}
    slots = {
        name: getattr(item, name, None)
        for kind in type(item).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, MemberDescriptorType)
    }
    return slots | getattr(item, "__dict__", {})


def _may_hold_scaler(item: Any) -> bool:
    if isinstance(item, Tensor | nn.Module | type) or callable(item):
        return False
    return bool(_attributes(item))


def _layers(optimizer: Any, seen: set[int]) -> Iterator[Any]:
    seen.add(id(optimizer))
    yield optimizer
    held = {*map(id, stepped_parameters([optimizer]))}
    for value in _attributes(optimizer).values():
        items = value.values() if type(value) is dict else value
        for item in items if type(value) is dict or isinstance(value, list | tuple) else [value]:
            is_new = id(item) not in seen and isinstance(getattr(item, "param_groups", None), list)
            if is_new and not held.isdisjoint(map(id, stepped_parameters([item]))):
                yield from _layers(item, seen)


def unwrap(optimizer: Any) -> Unwrapped:
    layers = list(_layers(optimizer, set()))
    has_own_state = isinstance(layers[-1], Optimizer) and "state" in vars(layers[-1])
    is_wrapper = len(layers) > 1 or not has_own_state
    # A trainer may hand its scaler to a wrapper after the first step.
    places = [
        (layer, name)
        for layer in layers
        for name in dict.fromkeys([*_attributes(layer), *dir(type(layer))])
        if "scaler" in name.lower()
    ]
    holders = layers
    for _ in range(_SCALER_DEPTH if is_wrapper else 1):
        below = {}
        for holder in holders:
            for name, value in _attributes(holder).items():
                if isinstance(value, GradScaler):
                    return Unwrapped(layers, [(holder, name)], opaque=not has_own_state)
                if _may_hold_scaler(value):
                    below[id(value)] = value
        holders = list(below.values())
    return Unwrapped(layers, places, opaque=not has_own_state)


def _is_defined_in(function: Any, *packages: str) -> bool:
    """Judge by the function's globals, since `functools.wraps` copies another's `__module__`."""
    return bool(getattr(function, "__globals__", {}).get("__name__", "").startswith(packages))


@lru_cache(maxsize=64)
def is_library_code(step: Any) -> bool:
    """Whether a `step`, and every function that it wraps, is torch's or gradnorm's own."""
    inner = getattr(step, "__wrapped__", None)
    return _is_defined_in(step, "torch.", "gradnorm.") and (not inner or is_library_code(inner))


def runs_users_code(optimizer: Any) -> bool:
    """Whether a wrapper, a subclass or a hook could look at the gradients during the step."""
    if not (isinstance(optimizer, Optimizer) and is_library_code(type(optimizer).step)):
        return True
    # torch's schedulers put a function of their own around the step, which reads no gradient.
    own = vars(optimizer).get("step")
    if own is not None and not (type(own) is FunctionType and is_library_code(own)):
        return True
    return any(not _is_defined_in(hook, "gradnorm.") for hook in step_hooks_of(optimizer))


def is_fused(optimizer: Optimizer) -> bool:
    """Whether it will read `found_inf` and `grad_scale`, once they are set on this very object.

    A wrapper shows its inner optimizer's flag, and a loaded state_dict can turn `fused` off.
    """
    return reads_found_inf(optimizer) and all(each.get("fused") for each in optimizer.param_groups)


def skips_on_device(optimizer: Optimizer, *, all_on_gpu: bool = False) -> bool:
    """Whether it can be told to skip by a tensor on a GPU, which the host then need not read."""
    if isinstance(optimizer, ClippingOptimizer):
        return True
    if not is_fused(optimizer):
        return False
    # torch copies the flag to a CPU parameter without waiting for it, and so misses the skip.
    if not all_on_gpu and any(p.is_cpu for p in stepped_parameters([optimizer])):
        return False
    # On a skipped first step, fused SGD would leave its new momentum buffers unwritten.
    return not any(
        p.grad is not None and p not in optimizer.state
        for group in optimizer.param_groups
        if group.get("momentum")
        for p in group["params"]
    )
