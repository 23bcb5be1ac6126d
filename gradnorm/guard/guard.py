"""Decides, for each call of an optimizer's step, who judges it and whose code then runs."""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from .. import _C
from ..model.buffers import Buffers
from ..model.owners import weights_of
from ..stages import reads
from ..stepping.details import Details
from ..stepping.schedules import steps_taken_by
from ..stepping.seen import SeenGradients
from ..stepping.step import Stepper
from ..stepping.wrappers import unwrap
from ..tensors import presence, stepped_parameters, unwrapped
from ..torch_private import current_backward_id
from .absence import Debts
from .adamw import Borrowed
from .layout import has_other_ranks
from .scout import Scout
from .summary import Summary
from .watch import Watch, ids_of

_KEY = "_gradnorm_guard"
# Inner loops make an optimizer for each batch. Beyond so many in so many seconds, they get no log.
_MOST_LOGS, _SECONDS = 16, 30


@dataclass
class _Count:
    """The steps of some parameters, which go on if the program makes them a new optimizer."""

    steps: int


class Member:
    """What the guard knows of one optimizer. The optimizer holds it, so both are freed together."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.watch: Watch | None = None
        self.mates: list[weakref.ref[Optimizer]] = []  # the others that share its Watch
        self.decided: tuple[Details | None, SeenGradients, bytes] | None = None  # by one of them
        self.is_alone = False  # whether it was seen to have backward passes of its own
        self.former: Watch | None = None  # which knows the buffers, until there is a new Watch
        self.count: _Count | None = None
        self.groups = len(optimizer.param_groups)  # when the model was last looked for
        self.loose: tuple[Any, list[Tensor]] | None = None  # in no known module, and unused so far
        self.process = os.getpid()
        self.news = -1  # the scout's, then
        # For each Clipper of the user's: whether it holds any of the parameters, and its steps.
        self.clippers: weakref.WeakKeyDictionary[Stepper, tuple[bool, int]]
        self.clippers = weakref.WeakKeyDictionary()
        self.adamw: Borrowed | None = None
        # Whether it may change anything before its last call of a closure, as LBFGS and SAM do.
        self.needs_undo = isinstance(optimizer, LBFGS) or len(unwrap(optimizer).layers) > 1

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # a copy of the optimizer starts afresh, and a pickle needs no gradnorm


def member_of(optimizer: Optimizer) -> Member:
    member = vars(optimizer).get(_KEY)
    if not isinstance(member, Member) or member.process != os.getpid():
        member = vars(optimizer)[_KEY] = Member(optimizer)
    return member


def _gradients_of(optimizer: Optimizer) -> Sequence[Any]:
    return _C.gradients_of(stepped_parameters([optimizer]))


def has_own_clipper(optimizer: Optimizer) -> bool:
    """Whether a Clipper of the user's, or of an adapter, has judged this step."""
    if not Stepper.of_users:
        return False
    known, has_one = member_of(optimizer).clippers, False
    for stepper in list(Stepper.of_users):
        if stepper not in known:
            theirs = ids_of(stepper.model.parameters.pipeline.items)
            known[stepper] = not theirs.isdisjoint(ids_of(stepped_parameters([optimizer]))), 0
        (is_shared, steps), state = known[stepper], stepper.state
        has_one |= is_shared and (state.steps != steps or state.unfinished > 0)
        known[stepper] = is_shared, state.steps
    return has_one


class Guard:
    """Gives each optimizer a Watch. Those that step on one backward pass share theirs."""

    def __init__(self, folder: Path, summary: Summary, on_pass: Callable[[], None]) -> None:
        self.folder, self.summary, self.scout = folder, summary, Scout(on_pass)
        self.debts = Debts()
        self._counts: weakref.WeakKeyDictionary[Any, dict[frozenset[int], _Count]]
        self._counts = weakref.WeakKeyDictionary()  # by the first module, and the parameters' ids
        self._starts: deque[float] = deque(maxlen=_MOST_LOGS)  # the times of the latest Watches

    def decide(self, optimizer: Optimizer, **figures: Any) -> Details | None:
        """Return the decision on the present gradients, or None if the guard has no say."""
        reads.end_watch()
        if has_own_clipper(optimizer) or self._is_inside_backward(optimizer):
            self.scout.done_with(optimizer)
            return None
        member, has_scaler = member_of(optimizer), figures.get("whole_scale") is not None
        if member.mates:
            decided, member.decided = member.decided, None
            if decided and _are_unchanged(_gradients_of(optimizer), *decided[1:]):
                return self._count_step(optimizer, decided[0])
            mates = [mate() for mate in member.mates]
            if decided or has_scaler or any(not x or member_of(x).decided for x in mates):
                self._split([optimizer, *filter(None, mates)])
        if member.watch and id(optimizer) in self.scout.waiting:
            self._follow_new_modules(optimizer, member.watch)
        if not (member.watch or self._start(optimizer, may_share=not has_scaler)):
            return None
        details = member.watch.decide(**figures)  # type: ignore[union-attr]
        for mate in filter(None, (each() for each in member.mates)):
            gradients = _gradients_of(mate)
            member_of(mate).decided = details, SeenGradients(gradients), presence(gradients)
        return details if figures.get("repeat") else self._count_step(optimizer, details)

    def _count_step(self, optimizer: Optimizer, details: Details | None) -> Details | None:
        if count := member_of(optimizer).count:
            count.steps += 1
        return details

    def _is_inside_backward(self, optimizer: Optimizer) -> bool:
        if is_inside := current_backward_id() >= 0:
            self.summary.say(
                f"The guard leaves alone {type(optimizer).__name__}, which steps inside backward, "
                "before all gradients are known."
            )
        return is_inside

    def _split(self, optimizers: list[Optimizer], *, stay_apart: bool = True) -> None:
        for member in map(member_of, optimizers):
            member.is_alone, member.former = member.is_alone or stay_apart, member.watch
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
        counts = [self._count_of(each, roots) for each in team]
        first_step, now = max(count.steps for count in counts), time.monotonic()
        is_rare = len(self._starts) < _MOST_LOGS or now > self._starts[0] + _SECONDS
        self._starts.append(now)
        folder = self.folder if is_rare else None
        watch = Watch(
            team,
            scout,
            self.summary,
            self.debts,
            folder=folder,
            first_step=first_step,
            earlier=earlier,
        )
        for each, count in zip(team, counts):
            own, count.steps = member_of(each), first_step
            own.watch, own.former, own.count, own.news = watch, None, count, scout.news
            own.groups = len(each.param_groups)
            own.mates = [weakref.ref(other) for other in team if other is not each]
            self._stop_looking_if_done(each, watch)
        return True

    def _count_of(self, optimizer: Optimizer, roots: Sequence[Any]) -> _Count:
        if count := member_of(optimizer).count:
            return count
        known = self._counts.setdefault(roots[0], {}) if roots else {}
        count = known.setdefault(frozenset(ids_of(stepped_parameters([optimizer]))), _Count(0))
        count.steps = steps_taken_by([optimizer]) or count.steps
        return count

    def _follow_new_modules(self, optimizer: Optimizer, watch: Watch) -> None:
        """A head may first run in a later step, or come with a new group."""
        member = member_of(optimizer)
        # Ranks must start anew together, and each may use a loose head in other steps.
        is_shared = not (has_other_ranks() and watch.roots)
        has_grown = len(optimizer.param_groups) != member.groups
        if has_grown or (is_shared and member.news != self.scout.news):
            member.news, member.groups = self.scout.news, len(optimizer.param_groups)
            held = {id(p) for root in watch.roots for p in root.parameters()}
            loose = [p for p in weights_of(stepped_parameters([optimizer])) if id(p) not in held]
            team = [optimizer, *filter(None, (mate() for mate in member.mates))]
            if loose and ((has_grown and not is_shared) or self.scout.roots_of(loose).roots):
                return self._split(team, stay_apart=False)
        return self._stop_looking_if_done(optimizer, watch)

    def _stop_looking_if_done(self, optimizer: Optimizer, watch: Watch) -> None:
        """A parameter that has had a gradient, and is in no module that ran, is in none at all."""
        member = member_of(optimizer)
        if member.loose is None or member.loose[0] != (id(watch), member.groups):
            held = {id(p) for root in watch.roots for p in root.parameters()}
            own = weights_of(stepped_parameters([optimizer]))
            member.loose = (id(watch), member.groups), [p for p in own if id(p) not in held]
        waiting = [p for p in member.loose[1] if p.requires_grad and p.grad is None]
        member.loose = member.loose[0], waiting
        if watch.roots and not waiting:
            self.scout.done_with(optimizer)
        else:
            self.scout.settle(watch.roots)

    def _mates_of(self, optimizer: Optimizer, roots: Sequence[Any]) -> list[Optimizer]:
        """Return the optimizers that seem to step on the same pass, as AdamW does beside Muon."""
        taken, mates = ids_of(stepped_parameters([optimizer])), []
        inside = {id(p) for root in roots for p in root.parameters()}
        for other in list(self.scout.waiting.values()):
            if self.scout.thread_of.get(other) != threading.get_ident():
                continue
            if not getattr(other, "param_groups", None) or member_of(other).watch:
                continue
            own = ids_of(stepped_parameters([other]))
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
    gradients = [each for each in unwrapped(_gradients_of(optimizer)) if each is not None]
    return not gradients or (is_off and not any(each.any() for each in gradients))


def is_adamws_own(step: Callable[..., Any], optimizer: Optimizer) -> bool:
    """Whether this is the step that torch has written for its AdamW."""
    return isinstance(optimizer, torch.optim.AdamW) and step.__module__ == "torch.optim.adam"
