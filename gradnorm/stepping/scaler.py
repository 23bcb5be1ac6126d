"""Keeps a GradScaler informed of what the Clipper has done in its place.

The scaler holds a state for each optimizer, by its id, until its next `update`.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState

from ..stages.gather import gather
from ..stages.sharing import sharing_pairs
from ..tensors import move, unwrapped
from ..torch_private import loss_scale_of, optimizer_states_of, set_optimizer_states
from .pairing import Pairing, listed_optimizers
from .seen import SeenGradients
from .wrappers import Unwrapped, unwrap

# Marks an unscaled state that a Clipper has used. The next gradients may be those of a new batch.
_USED = "gradnorm.used"
# What each pairing's last call has unscaled. A scaler itself knows optimizers, and not gradients.
_unscaled: WeakKeyDictionary[GradScaler, WeakKeyDictionary[Pairing, SeenGradients]]
_unscaled = WeakKeyDictionary()


def _groups_of(optimizer: Any) -> set[int]:
    """Return the ids of the parameter groups, which an optimizer shares with its wrappers alone."""
    return set(map(id, getattr(optimizer, "param_groups", ())))


class _States(defaultdict[int, dict[str, Any]]):
    """Replaces a scaler's states, so that a wrapper that it has not seen yet counts as unscaled."""

    unscaled: list[tuple[set[int], dict[str, Any]]]

    def __missing__(self, key: int) -> dict[str, Any]:
        # The scaler asks by the optimizer's id, and only its own frame has the optimizer.
        asking = [each for each in sys._getframe(1).f_locals.values() if id(each) == key]
        groups = _groups_of(asking[0]) if asking else set()
        if not (states := [state for each, state in self.unscaled if each & groups]):
            return super().__missing__(key)
        if not groups <= {group for each, _ in self.unscaled for group in each}:
            raise RuntimeError(
                "only some of this optimizer's parameter groups were unscaled; give the scaler and "
                "the Clipper the same optimizer"
            )
        flags = [state["found_inf_per_device"] for state in states]
        found = {device: sum(each[device] for each in flags) for device in flags[0]}
        return self.setdefault(key, states[0] | {"found_inf_per_device": found})


class Scaling:
    """What an enabled GradScaler has done to these optimizers' gradients in this step."""

    def __init__(self, scaler: GradScaler, optimizers: Sequence[Unwrapped]) -> None:
        if (scale := loss_scale_of(scaler)) is None:
            raise RuntimeError("the scaler has scaled no loss; call scaler.scale(loss).backward()")
        self.scaler, self._device, self._optimizers = scaler, scale.device, optimizers
        # The scaler knows an optimizer by its id, which may be that of any layer of a wrapper.
        states = optimizer_states_of(scaler)
        known = [[states[id(x)] for x in each.layers if id(x) in states] for each in optimizers]
        own = [state for each in known for state in each]
        if any(state["stage"] is OptState.STEPPED or _USED in state for state in own):
            raise RuntimeError(
                "this optimizer's gradients were unscaled for an earlier step, or for one that "
                "raised; call scaler.update() before the next backward()"
            )
        unscaled = [[s for s in each if s["stage"] is OptState.UNSCALED] for each in known]
        if any(unscaled) and not all(unscaled):
            raise RuntimeError("scaler.unscale_() was called for only some of these optimizers")
        ours = set(map(id, own))
        self._foreign = {key: state for key, state in states.items() if id(state) not in ours}
        pending = [s for s in self._foreign.values() if s["stage"] is OptState.UNSCALED]
        if not any(unscaled) and any(state.get(_USED) != "step" for state in pending):
            raise RuntimeError(
                "scaler.unscale_() was called for another optimizer, and gradnorm cannot tell "
                "whether that wraps this one; give both calls the same object, call "
                "scaler.unscale_() for this one too, or step the other one first"
            )
        self.whole_scale = scale  # what backward had
        if any(each.places for each in optimizers):  # a wrapper may update it in its step
            self.whole_scale = scale.clone()
        self.scale = None if any(unscaled) else self.whole_scale  # what is still on the gradients
        # The flags of what `unscale_` found, if the user has called it.
        self.overflows = [
            flag
            for each in unscaled
            for state in each
            for flag in state["found_inf_per_device"].values()
        ]

    def note_unscaled(self, pairing: Pairing, gradients: Sequence[Any]) -> None:
        """Remember the gradients that this call has unscaled, in case another comes to them."""
        _unscaled.setdefault(self.scaler, WeakKeyDictionary())[pairing] = SeenGradients(gradients)

    def refuse_unscaled(self, pairing: Pairing, gradients: Sequence[Any]) -> None:
        """Raise if a gradient shares elements with one that another call has left unscaled."""
        unchanged = []
        for other, seen in _unscaled.get(self.scaler, {}).items() if self.scale is not None else ():
            if other.optimizers != pairing.optimizers:
                unchanged += seen.unchanged_among(other.gradients())
        both = unwrapped([*gradients, *unchanged]) if unchanged else []
        if not both or not gather(both, "auto", write=True).may_overlap():
            return
        for first, second, _ in sharing_pairs(both):
            if first < len(gradients) <= second:
                raise RuntimeError(
                    f"the gradient of {pairing.pipeline.labels[first]!r} was already unscaled for "
                    "another optimizer, and would be again. Pass both to one call, as a list"
                )

    def _unscaled_state(self, nonfinite: Tensor) -> dict[str, Any]:
        found = move(nonfinite.float(), self._device)
        flags = {self._device: found}
        return {"stage": OptState.UNSCALED, "found_inf_per_device": flags, _USED: "step"}

    def mark_unscaled(self, nonfinite: Tensor) -> None:
        """Leave what scaler.unscale_() would have, for the optimizers and any wrapper of them."""
        states = optimizer_states_of(self.scaler)
        if not isinstance(states, _States):
            states = _States(states.default_factory, states)
            states.unscaled = []
            set_optimizer_states(self.scaler, states)
        for each in self._optimizers:
            states.unscaled.append((_groups_of(each.layers[0]), self._unscaled_state(nonfinite)))
            for layer in each.layers:
                states[id(layer)] = self._unscaled_state(nonfinite)

    def around_step(
        self, step: Callable[[], None] | None, optimizer: Unwrapped, nonfinite: Tensor
    ) -> None:
        """Call `step` if there is one, and then leave the scaler as scaler.step() does.

        Meanwhile the scaler takes every optimizer as unscaled, since a wrapper may give it any.
        """
        states, own = optimizer_states_of(self.scaler), vars(self.scaler)
        for layer in optimizer.layers:
            states[id(layer)] = self._unscaled_state(nonfinite)
        factory, shadowed = states.default_factory, own.get("unscale_")
        try:
            states.default_factory = lambda: self._unscaled_state(nonfinite)
            own["unscale_"] = lambda optimizer: None
            if step:
                step()
        finally:
            states.default_factory = factory
            own.pop("unscale_", None)
            if shadowed is not None:
                own["unscale_"] = shadowed
        for layer in optimizer.layers:  # this has no effect if the wrapper has called `update`
            states[id(layer)]["stage"] = OptState.STEPPED

    def mark_scaled(self) -> None:
        """After an interrupted step, let the scaler take the next gradients as a new batch's."""
        states = optimizer_states_of(self.scaler)
        if isinstance(states, _States):
            states.unscaled = []
        layers = {id(layer) for each in self._optimizers for layer in each.layers}
        for key in layers | (states.keys() - self._foreign.keys()):
            # `update` demands a flag, and may be called before the next batch.
            no_overflow = {self._device: torch.zeros((), device=self._device)}
            states[key] = {"stage": OptState.READY, "found_inf_per_device": no_overflow}


def note_refused_step(scaler: Any, optimizer: Any) -> None:
    """Keep the user's `scaler.unscale_` from counting for the next batch, if the loop goes on."""
    try:
        optimizers = listed_optimizers(optimizer)
    except TypeError:
        return
    for each in [scaler, *(unwrap(one).scaler() for one in optimizers)]:
        if isinstance(each, GradScaler) and each.is_enabled():
            for state in optimizer_states_of(each).values():
                if state["stage"] is OptState.UNSCALED:
                    state.setdefault(_USED, "refusal")


def note_skipped_step(scaler: Any, optimizer: Any) -> None:
    """Leave the scaler as on the ranks that have skipped for this one's fault: without overflow."""
    is_enabled = isinstance(scaler, GradScaler) and scaler.is_enabled()
    if is_enabled and (scale := loss_scale_of(scaler)) is not None:
        flags = {scale.device: torch.zeros((), device=scale.device)}
        state = {"stage": OptState.STEPPED, "found_inf_per_device": flags}
        optimizer_states_of(scaler)[id(optimizer)] = state


def scaling_for(scaler: GradScaler | None, optimizers: Sequence[Unwrapped]) -> Scaling | None:
    """Return the Scaling of the scaler given, or else of one that a wrapper holds, or None."""
    if scaler is not None and not isinstance(scaler, GradScaler):
        remedy = "; pass a closure as closure=" if callable(scaler) else ""
        raise TypeError(f"scaler must be a GradScaler, not {type(scaler).__name__}{remedy}")
    chosen = scaler if scaler is not None and scaler.is_enabled() else None
    for each in optimizers:
        own = each.scaler()
        if own is not None and own.is_enabled() and loss_scale_of(own) is not None:
            if chosen not in (None, own):
                raise ValueError("this optimizer steps a GradScaler of its own; pass that one")
            chosen = own
    return None if chosen is None else Scaling(chosen, optimizers)
