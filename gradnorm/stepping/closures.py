"""Steps an optimizer that computes gradients inside its step, such as LBFGS or SAM."""

import copy
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from ..master.weight import follow_model, masters_held_by, reconcile
from ..stages.fingerprint import fingerprints
from ..tensors import stepped_parameters, unwrapped
from ..torch_private import version_of
from .details import Details
from .plan import CLOSURE, Call
from .step import Stepper
from .wrappers import unwrap


class Skipped(Exception):
    """Raised inside the closure, to leave the optimizer's step halfway."""


class Undo:
    """A copy of an optimizer's weights and state, from before its step."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.parameters, self._masters = stepped_parameters([optimizer]), masters_held_by(optimizer)
        follow_model(self._masters)  # or a skip would undo a write to `.data`
        self.weights = [parameter.detach().clone() for parameter in self.parameters]
        states = {id(x.state): x.state for x in unwrap(optimizer).layers if hasattr(x, "state")}
        self._states = [
            (state, {key: copy.deepcopy(value) for key, value in state.items()})
            for state in states.values()
        ]

    def restore(self) -> None:
        with torch.no_grad():
            for parameter, weight in zip(self.parameters, self.weights):
                parameter.copy_(weight)
        reconcile(self._masters)
        for state, before in self._states:
            state.clear()
            state.update(before)


def calls_closure_first(optimizer: Optimizer) -> bool:
    """Whether the optimizer calls a closure just once and first, so that the Clipper can."""
    return all(
        type(layer).__module__.startswith(
            ("torch.optim.", "gradnorm.", "accelerate.", "lightning.")
        )
        and not isinstance(layer, LBFGS)
        for layer in unwrap(optimizer).layers
    )


def _fingerprints(tensors: Sequence[Tensor]) -> list[int]:
    return fingerprints([tensor.detach() for tensor in unwrapped(tensors)], "auto").tolist()


def step_with_closure(
    stepper: Stepper, optimizers: list[Optimizer], scaler: Any, closure: Callable[[], Any]
) -> Details:
    """Take one step, which counts once, with the gradients of the closure's last call."""
    if len(optimizers) > 1 or (scaler is not None and scaler.is_enabled()):
        raise ValueError(
            "an optimizer that calls the closure by itself must come alone, and without a "
            "scaler; use bf16, or call clip_() inside the closure"
        )
    model, state, calls = stepper.model, stepper.state, count()
    model.follow(force=not model.source.is_predictable)
    # LBFGS takes dot products of all gradients, and would stop at a different call on each shard.
    is_lbfgs = any(isinstance(layer, LBFGS) for layer in unwrap(optimizers[0]).layers)
    if is_lbfgs and model.parameters.are_sharded():
        raise ValueError("LBFGS needs all gradients on each rank; use it on an unsharded model")
    state.follow(model.parameters)
    before = state.snapshot()

    def clip() -> Details:
        state.restore(before)
        return stepper.step(Call(CLOSURE, optimizer=optimizers, repeat=next(calls)))[0]

    state.unfinished += 1  # if this rank alone undoes its step, all raise in the next
    details = _step_or_undo(optimizers[0], closure, clip)
    model.end_step(details.view("skipped"))
    state.unfinished -= 1
    return details


def _step_or_undo(
    optimizer: Optimizer, closure: Callable[[], Any], clip: Callable[[], Details]
) -> Details:
    """Step, and clip after each call of the closure. A skip puts weights and state back."""
    undo = Undo(optimizer)
    parameters, weights = undo.parameters, undo.weights
    steps: list[Details] = []
    versions = list(map(version_of, parameters))
    moved: list[list[int]] = []  # the weights' fingerprints, if they moved before the first call

    def clipping_closure() -> Any:
        if not steps and versions != list(map(version_of, parameters)):
            moved.append(_fingerprints(parameters))
        with torch.enable_grad():
            loss = closure()
        steps[:] = [clip()]
        if steps[0].view("skipped"):
            raise Skipped
        return loss

    try:
        optimizer.step(clipping_closure)
        if not steps:
            raise RuntimeError(
                "the optimizer did not call the closure, so its step was undone; call backward() "
                "yourself, and pass no closure"
            )
        # SAM moves the weights before it calls the closure too, but takes that move back.
        if moved and _fingerprints(weights) != moved[0] == _fingerprints(parameters):
            raise RuntimeError(
                "the optimizer updated the weights before it called the closure, with gradients "
                "that were not clipped, so its step was undone; call backward() yourself, and pass "
                "no closure"
            )
    except BaseException as error:
        undo.restore()
        if not isinstance(error, Skipped):
            raise
    return steps[0]
