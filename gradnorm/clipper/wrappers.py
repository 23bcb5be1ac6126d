"""Looks inside optimizers that wrap others, as those of accelerate, Fabric and Lightning do."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from ..tensors import stepped_parameters

_SCALER_DEPTH = 4  # Lightning's is three attributes away: strategy, precision plugin, scaler


class Unwrapped(NamedTuple):
    layers: list[Any]  # the optimizer, and all that are inside it
    holder: Any  # the object whose attribute is a GradScaler that the wrapper steps by itself
    attribute: str
    opaque: bool  # whether it wraps something that could not be found

    def scaler(self) -> GradScaler | None:
        return None if self.holder is None else getattr(self.holder, self.attribute)


def _attributes(item: Any) -> dict[str, Any]:
    leads_nowhere = isinstance(item, Tensor | nn.Module | type) or callable(item)
    return {} if leads_nowhere else getattr(item, "__dict__", {})


def _layers(optimizer: Any, seen: set[int]) -> Iterator[Any]:
    seen.add(id(optimizer))
    yield optimizer
    held = {*map(id, stepped_parameters([optimizer]))}
    for value in list(getattr(optimizer, "__dict__", {}).values()):
        for item in value if isinstance(value, list | tuple) else [value]:
            is_new = id(item) not in seen and isinstance(getattr(item, "param_groups", None), list)
            if is_new and not held.isdisjoint(map(id, stepped_parameters([item]))):
                yield from _layers(item, seen)


def unwrap(optimizer: Any) -> Unwrapped:
    layers = list(_layers(optimizer, set()))
    has_own_state = isinstance(layers[-1], Optimizer) and "state" in vars(layers[-1])
    holders = layers if len(layers) > 1 or not has_own_state else []
    for _ in range(_SCALER_DEPTH):
        below = {}
        for holder in holders:
            for name, value in (vars(holder) if holder in layers else _attributes(holder)).items():
                if isinstance(value, GradScaler):
                    return Unwrapped(layers, holder, attribute=name, opaque=not has_own_state)
                if _attributes(value):
                    below[id(value)] = value
        holders = list(below.values())
    return Unwrapped(layers, None, attribute="", opaque=not has_own_state)
