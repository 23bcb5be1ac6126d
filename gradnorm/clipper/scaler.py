"""Keeps a GradScaler informed. This is the only file that touches its private state."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState

from ..tensors import move
from .wrappers import Unwrapped


class Scaling:
    """What an enabled GradScaler has done to these optimizers' gradients in this step."""

    def __init__(self, scaler: GradScaler, optimizers: Sequence[Unwrapped]) -> None:
        if scaler._scale is None:
            raise RuntimeError("the scaler has scaled no loss; call scaler.scale(loss).backward()")
        self._scaler, self._device = scaler, scaler._scale.device
        # The scaler knows an optimizer by its id, which may be that of any layer of a wrapper.
        states = dict(scaler._per_optimizer_states)
        known = [[states[id(x)] for x in each.layers if id(x) in states] for each in optimizers]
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
        """Leave what scaler.unscale_() would have."""
        for layer in optimizer.layers:
            self._scaler._per_optimizer_states[id(layer)] = self._unscaled(nonfinite)

    @contextmanager
    def stepping(self, optimizer: Unwrapped, nonfinite: Tensor) -> Iterator[None]:
        """Around a step, after which the scaler is as scaler.step() leaves it.

        Meanwhile it takes every optimizer as unscaled, since a wrapper may call it with any.
        """
        self.mark_unscaled(optimizer, nonfinite)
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
