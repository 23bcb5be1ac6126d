"""Looks inside optimizers that wrap others, as those of accelerate, Fabric and Lightning do."""

from collections.abc import Iterator
from types import MemberDescriptorType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from ..tensors import stepped_parameters

_SCALER_DEPTH = 4  # Lightning's is three attributes away: strategy, precision plugin, scaler


class Unwrapped(NamedTuple):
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
    """The items of a dict, or an object's own attributes, also those in slots."""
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


def _leads_on(item: Any) -> bool:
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
                if _leads_on(value):
                    below[id(value)] = value
        holders = list(below.values())
    return Unwrapped(layers, places, opaque=not has_own_state)
