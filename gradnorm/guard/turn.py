"""One call of an optimizer's step under the guard, or with gradnorm's kernel for AdamW."""

import os
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from ..optim.base import ClippingOptimizer
from ..stepping.closures import Skipped, Undo
from ..stepping.details import Details
from ..stepping.wrappers import is_library_code, skips_on_device
from ..tensors import is_readable, move, stepped_parameters
from ..torch_private import loss_scale_of, version_of, without_dynamo
from ..tracing import is_traced
from .adamw import Borrowed
from .guard import Guard, has_own_clipper, is_adamws_own, member_of
from .summary import Summary

Step = Callable[..., Any]


class Settings:
    """What is switched on in this process."""

    guard: Guard | None = None
    adamw = False
    summary = Summary()


os.register_at_fork(after_in_child=lambda: Settings.summary.clear())


class _Thread(threading.local):
    is_stepping = False  # a wrapper's step or a subclass's is guarded, and not those inside it
    scaler: Any = None  # the one whose `step` is running, until that reaches an optimizer


thread = _Thread()


class Turn:
    """Its methods are hidden from torch.compile, which still gets the optimizer's own code."""

    def __init__(self, step: Step, optimizer: Optimizer) -> None:
        self._step, self._optimizer, self._guard = step, optimizer, Settings.guard
        self._scaler, thread.scaler, thread.is_stepping = thread.scaler, None, True
        self._has_flag, self._scalers_flag = False, vars(optimizer).get("found_inf")
        self._calls, self._has_moved = 0, False
        self._undo: Undo | None = None
        self._details: Details | None = None
        self.loss: Any = None
        # torch's own optimizers call a closure once and first, so the guard can do that for them.
        self.calls_closure_first = is_library_code(step) and not isinstance(optimizer, LBFGS)

    def _decide(self, **more: Any) -> Details | None:
        if self._scaler:
            more["whole_scale"] = loss_scale_of(self._scaler)
            if isinstance(self._scalers_flag, Tensor):  # a fused optimizer unscales and skips
                more["loss_scale"] = vars(self._optimizer).get("grad_scale")
                more["overflow"] = self._scalers_flag.reshape(())
        return self._guard.decide(self._optimizer, **more) if self._guard else None

    @without_dynamo
    def needs_own_code(self) -> bool:
        """Decide. Returns False if the step is skipped, or gradnorm's kernel has taken it."""
        optimizer, details, ours = self._optimizer, self._decide(), None
        if Settings.adamw and is_adamws_own(self._step, optimizer):
            member = member_of(optimizer)
            member.adamw = member.adamw or Borrowed(optimizer)
            planned = member.adamw.plan(optimizer)
            ours, reason = (None, planned) if isinstance(planned, str) else (planned, None)
            Settings.summary.adamw[reason] += 1
            Settings.summary.note_if_due()
        if details and not details.outcome.is_known_sound():
            skipped = details.view("skipped")
            if not is_readable(skipped) and (ours or self._skips_on_device()):
                flag, theirs = skipped.float(), self._scalers_flag  # torch's kernels skip on 1
                if isinstance(theirs, Tensor):
                    flag = flag.maximum(move(theirs, flag.device).reshape(()))
                self._has_flag, vars(optimizer)["found_inf"] = True, flag
            elif skipped:
                return False
        if ours:
            ours()
        return not ours

    def _skips_on_device(self) -> bool:
        """A subclass's own step might use the gradients, whatever the flag says."""
        optimizer = self._optimizer
        is_fused = isinstance(optimizer, ClippingOptimizer) or is_library_code(self._step)
        return is_fused and skips_on_device(optimizer)

    def run(self, closure: Callable[[], Any]) -> None:
        thread.is_stepping = False  # it may step other optimizers
        try:
            with torch.enable_grad():
                self.loss = closure()
        finally:
            thread.is_stepping = True

    @without_dynamo
    def before_closures(self) -> None:
        optimizer = self._optimizer
        self._versions = list(map(version_of, stepped_parameters([optimizer])))
        if self._guard and member_of(optimizer).needs_undo and not has_own_clipper(optimizer):
            self._undo = Undo(optimizer)

    @without_dynamo
    def after_closure(self) -> None:
        """Raise out of the optimizer's step if the gradients are not finite."""
        versions = list(map(version_of, stepped_parameters([self._optimizer])))
        self._has_moved |= self._calls > 0 or versions != self._versions
        if self._undo or not self._calls:
            self._details = self._decide(repeat=self._calls if self._undo else None)
        self._calls += 1
        if self._details and self._details.view("skipped"):
            raise Skipped

    @without_dynamo
    def after_closures(self, *, is_skipped: bool) -> None:
        member = member_of(self._optimizer)
        if self._undo and is_skipped:
            self._undo.restore()
        if self._undo and self._details and member.watch:
            member.watch.end_repeats(self._details)
        if not is_skipped:
            member.needs_undo = self._has_moved or isinstance(self._optimizer, LBFGS)

    @without_dynamo
    def end(self) -> None:
        thread.is_stepping = False
        if self._has_flag and self._scalers_flag is None:
            del vars(self._optimizer)["found_inf"]
        elif self._has_flag:
            vars(self._optimizer)["found_inf"] = self._scalers_flag


@without_dynamo
def _begin(step: Step, optimizer: Optimizer) -> Turn | None:
    if thread.is_stepping and Settings.guard:
        Settings.guard.scout.done_with(optimizer)
    is_on = (Settings.guard or Settings.adamw) and not (thread.is_stepping or is_traced())
    return Turn(step, optimizer) if is_on else None


def guarded(step: Step) -> Step:
    """Return what takes the place of a class's own `step`, between torch's hooks."""

    @wraps(step)
    def guarded_step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if (turn := _begin(step, optimizer)) is None:
            return step(optimizer, *args, **kwargs)
        try:
            closure = kwargs.get("closure", args[0] if args else None)
            if not callable(closure):
                return step(optimizer, *args, **kwargs) if turn.needs_own_code() else None
            if turn.calls_closure_first:
                turn.run(closure)
                if turn.needs_own_code():
                    step(optimizer)
                return turn.loss
            return _step_with_closure(turn, closure, step, (optimizer, *args), kwargs)
        finally:
            turn.end()

    return guarded_step


def _step_with_closure(
    turn: Turn, closure: Callable[[], Any], step: Step, args: Any, kwargs: dict[str, Any]
) -> Any:
    def checked() -> Any:
        turn.run(closure)
        turn.after_closure()
        return turn.loss

    if "closure" in kwargs:
        kwargs = kwargs | {"closure": checked}
    else:
        args = args[0], checked, *args[2:]
    turn.before_closures()
    try:
        result = step(*args, **kwargs)
    except Skipped:
        turn.after_closures(is_skipped=True)
        return turn.loss
    turn.after_closures(is_skipped=False)
    return result
