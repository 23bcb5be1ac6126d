"""Decides, for each call of an optimizer's step, who judges it and whose code then runs."""

import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from .. import _C
from ..model.buffers import Buffers
from ..model.owners import weights_of
from ..stepping.details import Details
from ..stepping.schedules import steps_taken_by
from ..stepping.seen import SeenGradients
from ..stepping.step import Stepper
from ..stepping.wrappers import unwrap
from ..tensors import presence, stepped_parameters
from ..torch_private import current_backward_id
from .adamw import Borrowed
from .layout import has_other_ranks
from .scout import Scout
from .summary import Summary
from .watch import Watch

_KEY = "_gradnorm_guard"


class Member:
    """What the guard knows of one optimizer. The optimizer holds it, so both are freed together."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.watch: Watch | None = None
        self.mates: list[weakref.ref[Optimizer]] = []  # the others that share its Watch
        self.decided: tuple[Details | None, SeenGradients, bytes] | None = None  # by one of them
        self.is_alone = False  # whether it was seen to have backward passes of its own
        self.former: Watch | None = None  # which knows the buffers, until there is a new Watch
        self.steps: int | None = None
        self.news = -1  # the scout's, when the model was last looked for
        # For each Clipper of the user's: whether it holds any of the parameters, and its steps.
        self.clippers: weakref.WeakKeyDictionary[Stepper, tuple[bool, int]]
        self.clippers = weakref.WeakKeyDictionary()
        self.adamw: Borrowed | None = None
        # Whether it may change anything before its last call of a closure, as LBFGS and SAM do.
        self.needs_undo = isinstance(optimizer, LBFGS) or len(unwrap(optimizer).layers) > 1

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # a copy of the optimizer starts afresh, and a pickle needs no gradnorm


def member_of(optimizer: Optimizer) -> Member:
    if not isinstance(member := vars(optimizer).get(_KEY), Member):
        member = vars(optimizer)[_KEY] = Member(optimizer)
    return member


def _gradients_of(optimizer: Optimizer) -> Sequence[Any]:
    return _C.gradients_of(stepped_parameters([optimizer]))


def _ids_of(parameters: Sequence[Any]) -> set[int]:
    return {id(getattr(each, "flat", each)) for each in weights_of(parameters)}


def has_own_clipper(optimizer: Optimizer) -> bool:
    """Whether a Clipper of the user's, or of an adapter, has judged this step."""
    if not Stepper.of_users:
        return False
    known, has_one = member_of(optimizer).clippers, False
    for stepper in list(Stepper.of_users):
        if stepper not in known:
            theirs = _ids_of(stepper.model.parameters.pipeline.items)
            known[stepper] = not theirs.isdisjoint(_ids_of(stepped_parameters([optimizer]))), 0
        (is_shared, steps), state = known[stepper], stepper.state
        has_one |= is_shared and (state.steps != steps or state.unfinished > 0)
        known[stepper] = is_shared, state.steps
    return has_one


class Guard:
    """Gives each optimizer a Watch. Those that step on one backward pass share theirs."""

    def __init__(self, folder: Path, summary: Summary, on_pass: Callable[[], None]) -> None:
        self.folder, self.summary, self.scout = folder, summary, Scout(on_pass)

    def decide(self, optimizer: Optimizer, **figures: Any) -> Details | None:
        """Return the decision on the present gradients, or None if the guard has no say."""
        if has_own_clipper(optimizer) or self._is_inside_backward(optimizer):
            self.scout.done_with(optimizer)
            return None
        member, has_scaler = member_of(optimizer), figures.get("whole_scale") is not None
        if member.mates:
            decided, member.decided = member.decided, None
            if decided and _are_unchanged(_gradients_of(optimizer), *decided[1:]):
                return self._counted(optimizer, decided[0])
            mates = [mate() for mate in member.mates]
            if decided or has_scaler or any(not x or member_of(x).decided for x in mates):
                self._split([optimizer, *filter(None, mates)])
        if member.watch and not member.watch.has_model and member.news != self.scout.news:
            member.news = self.scout.news
            if self.scout.roots_of(stepped_parameters([optimizer])).roots:
                self._split([optimizer, *filter(None, (mate() for mate in member.mates))])
        if not (member.watch or self._start(optimizer, may_share=not has_scaler)):
            return None
        details = member.watch.decide(**figures)  # type: ignore[union-attr]
        for mate in filter(None, (each() for each in member.mates)):
            gradients = _gradients_of(mate)
            member_of(mate).decided = details, SeenGradients(gradients), presence(gradients)
        return details if figures.get("repeat") else self._counted(optimizer, details)

    def _counted(self, optimizer: Optimizer, details: Details | None) -> Details | None:
        member = member_of(optimizer)
        member.steps = (member.steps or 0) + 1
        return details

    def _is_inside_backward(self, optimizer: Optimizer) -> bool:
        if is_inside := current_backward_id() >= 0:
            self.summary.say(
                f"The guard leaves alone {type(optimizer).__name__}, which steps inside backward, "
                "before all gradients are known."
            )
        return is_inside

    def _split(self, optimizers: list[Optimizer]) -> None:
        for member in map(member_of, optimizers):
            member.is_alone, member.former = bool(member.mates), member.watch
            member.watch, member.mates, member.decided = None, [], None

    def _start(self, optimizer: Optimizer, *, may_share: bool) -> bool:
        member, scout = member_of(optimizer), self.scout
        roots = scout.roots_of(stepped_parameters([optimizer])).roots
        if not roots and _only_sets_up_state(optimizer):
            return False
        team = [optimizer]
        if may_share and not member.is_alone:
            team += self._mates_of(optimizer, roots)
        earlier: list[Buffers] = list(scout.buffers.values())
        earlier += [stepper.model.buffers for stepper in Stepper.of_users]
        if member.former and member.former.stepper:
            earlier.append(member.former.stepper.model.buffers)
        first_step = steps_taken_by(team) if member.steps is None else member.steps
        watch = Watch(
            team, scout, self.summary, folder=self.folder, first_step=first_step, earlier=earlier
        )
        for each in team:
            own = member_of(each)
            own.watch, own.former, own.steps, own.news = watch, None, first_step, scout.news
            own.mates = [weakref.ref(other) for other in team if other is not each]
            if watch.has_model:
                scout.done_with(each)
        return True

    def _mates_of(self, optimizer: Optimizer, roots: Sequence[Any]) -> list[Optimizer]:
        """Return the optimizers that seem to step on the same pass, as AdamW does beside Muon."""
        taken, mates = _ids_of(stepped_parameters([optimizer])), []
        inside = {id(p) for root in roots for p in root.parameters()}
        for other in list(self.scout.waiting.values()):
            if not getattr(other, "param_groups", None) or member_of(other).watch:
                continue
            own = _ids_of(stepped_parameters([other]))
            # Ranks must choose alike, and a rank may hold no part of a gradient.
            is_near = own <= inside if has_other_ranks() else any(presence(_gradients_of(other)))
            if is_near and own.isdisjoint(taken):
                mates.append(other)
                taken |= own
        return mates


def _are_unchanged(gradients: Sequence[Any], seen: SeenGradients, present: bytes) -> bool:
    return presence(gradients) == present and len(seen.unchanged_among(gradients)) == sum(present)


def _only_sets_up_state(optimizer: Optimizer) -> bool:
    """torch.distributed.checkpoint creates the state before any pass, by a step at rate 0."""
    rates = [group.get("lr") for group in optimizer.param_groups]
    is_off = all(isinstance(rate, float | int | Tensor) and not rate for rate in rates)
    return is_off or not any(presence(_gradients_of(optimizer)))


def is_adamws_own(step: Callable[..., Any], optimizer: Optimizer) -> bool:
    """Whether this is the step that torch has written for its AdamW."""
    return isinstance(optimizer, torch.optim.AdamW) and step.__module__ == "torch.optim.adam"
