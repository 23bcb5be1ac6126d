"""Keeps a GradScaler informed. This is the only file that touches its private state."""

import gc
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState

from ..tensors import move
from .wrappers import Unwrapped

_by_id: WeakValueDictionary[int, Any] = WeakValueDictionary()


def _groups_of(optimizer: Any) -> set[int]:
    """The same for an optimizer and its wrappers, and for no other optimizer."""
    return set(map(id, getattr(optimizer, "param_groups", ())))


def _groups_by_key(key: int) -> set[int]:
    """The scaler keeps only an optimizer's id, so the optimizer is searched for, once."""
    if (found := _by_id.get(key)) is None:
        found = next((item for item in gc.get_objects() if id(item) == key), None)
        with suppress(TypeError):
            _by_id[key] = found
    return _groups_of(found)


def _covers(unscaled: set[int], groups: set[int]) -> bool:
    if unscaled & groups and not unscaled >= groups:
        raise RuntimeError(
            "only some of this optimizer's parameter groups were unscaled; give the scaler and "
            "the Clipper the same optimizer"
        )
    return bool(unscaled & groups)


class _States(defaultdict[int, dict[str, Any]]):
    """A scaler's states until its update, where a wrapper not seen so far counts as unscaled."""

    unscaled: list[tuple[set[int], dict[str, Any]]]

    def __missing__(self, key: int) -> dict[str, Any]:
        groups = _groups_by_key(key)
        if not _covers({group for each, _ in self.unscaled for group in each}, groups):
            return super().__missing__(key)
        flags = [state["found_inf_per_device"] for each, state in self.unscaled if each & groups]
        found = {device: sum(each[device] for each in flags) for device in flags[0]}
        return self.setdefault(key, {"stage": OptState.UNSCALED, "found_inf_per_device": found})


class Scaling:
    """What an enabled GradScaler has done to these optimizers' gradients in this step."""

    def __init__(self, scaler: GradScaler, optimizers: Sequence[Unwrapped]) -> None:
        if scaler._scale is None:
            raise RuntimeError("the scaler has scaled no loss; call scaler.scale(loss).backward()")
        self._scaler, self._device = scaler, scaler._scale.device
        # The scaler knows an optimizer by its id, which may be that of any layer of a wrapper.
        states = dict(scaler._per_optimizer_states)
        known = [[states[id(x)] for x in each.layers if id(x) in states] for each in optimizers]
        # Or that of a wrapper around it, or of a layer that could not be found.
        layers = {id(layer) for each in optimizers for layer in each.layers}
        for key in states.keys() - layers:
            if states[key]["stage"] is OptState.UNSCALED:
                for each, found in zip(optimizers, known):
                    if not found and _covers(_groups_by_key(key), _groups_of(each.layers[0])):
                        found.append(states[key])
        if any(state["stage"] is OptState.STEPPED for each in known for state in each):
            raise RuntimeError(
                "this optimizer has already stepped; call scaler.update() in between"
            )
        unscaled = [[s for s in each if s["stage"] is OptState.UNSCALED] for each in known]
        if any(unscaled) and not all(unscaled):
            raise RuntimeError("scaler.unscale_() was called for only some of these optimizers")
        any_unscaled = any(state["stage"] is OptState.UNSCALED for state in states.values())
        if any_unscaled and not any(unscaled) and any(each.opaque for each in optimizers):
            raise RuntimeError(
                "scaler.unscale_() was called, and gradnorm cannot tell whether it was for the "
                "optimizer inside this wrapper; pass that optimizer, or leave unscale_() out"
            )
        self.scale = None if any(unscaled) else scaler._scale  # what is still on the gradients
        # A clamp after unscale_() can hide an overflow that the scaler saw.
        self.overflows = [
            flag
            for each in unscaled
            for state in each
            for flag in state["found_inf_per_device"].values()
        ]

    def _unscaled(self, nonfinite: Tensor) -> dict[str, Any]:
        found = move(nonfinite.float(), self._device)
        return {"stage": OptState.UNSCALED, "found_inf_per_device": {self._device: found}}

    def mark_unscaled(self, optimizer: Unwrapped, nonfinite: Tensor) -> None:
        """Leave what scaler.unscale_() would have, for the optimizer and any wrapper of it."""
        states: Any = self._scaler._per_optimizer_states
        if not isinstance(states, _States):
            states = self._scaler._per_optimizer_states = _States(states.default_factory, states)
            states.unscaled = []
        states.unscaled.append((_groups_of(optimizer.layers[0]), self._unscaled(nonfinite)))
        self._mark_layers(optimizer, nonfinite)

    def _mark_layers(self, optimizer: Unwrapped, nonfinite: Tensor) -> None:
        for layer in optimizer.layers:
            self._scaler._per_optimizer_states[id(layer)] = self._unscaled(nonfinite)

    @contextmanager
    def stepping(self, optimizer: Unwrapped, nonfinite: Tensor) -> Iterator[None]:
        """Around a step, after which the scaler is as scaler.step() leaves it.

        Meanwhile it takes every optimizer as unscaled, since a wrapper may call it with any.
        """
        self._mark_layers(optimizer, nonfinite)
        scaler, states = self._scaler, self._scaler._per_optimizer_states
        factory, shadowed = states.default_factory, vars(scaler).get("unscale_")  # type: ignore[attr-defined]
        states.default_factory = lambda: self._unscaled(nonfinite)  # type: ignore[attr-defined]
        vars(scaler)["unscale_"] = lambda optimizer: None
        try:
            yield
        finally:
            states.default_factory = factory  # type: ignore[attr-defined]
            del vars(scaler)["unscale_"]
            if shadowed is not None:
                vars(scaler)["unscale_"] = shadowed
        for layer in optimizer.layers:  # in vain if the wrapper has called scaler.update()
            states[id(layer)]["stage"] = OptState.STEPPED


def scaling_for(scaler: GradScaler | None, optimizers: Sequence[Unwrapped]) -> Scaling | None:
    """For the scaler given, or else for one that a wrapper would use behind the Clipper's back."""
    if scaler is not None and not isinstance(scaler, GradScaler):
        remedy = "; pass a closure as closure=" if callable(scaler) else ""
        raise TypeError(f"scaler must be a GradScaler, not {type(scaler).__name__}{remedy}")
    chosen = scaler if scaler is not None and scaler.is_enabled() else None
    for each in optimizers:
        own = each.scaler()
        if own is not None and own.is_enabled() and own._scale is not None:
            if chosen not in (None, own):
                raise ValueError("this optimizer steps a GradScaler of its own; pass that one")
            chosen = own
    return None if chosen is None else Scaling(chosen, optimizers)
