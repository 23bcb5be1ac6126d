"""The Clipper that the guard keeps for the optimizers of one backward pass."""

import weakref
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..clipper.clipper import Clipper, parts_of
from ..model.buffers import Buffers
from ..model.owners import weights_of
from ..model.sources import Stepped
from ..stages import reads
from ..stepping.details import Details
from ..stepping.plan import CLOSURE, DECIDE, Call, Guarded
from ..stepping.step import GaveUp, Stepper
from ..tensors import is_capturing, stepped_parameters
from .absence import Debt, Debts
from .layout import has_other_ranks, replicas_for
from .scout import Scout
from .summary import Summary, Tally

_MOST_SKIPS = 100  # in a row
_REFUSALS = ValueError, TypeError, RuntimeError


def ids_of(parameters: Sequence[Any]) -> set[int]:
    """Return the ids of the tensors that a module holds for these parameters."""
    return {id(getattr(each, "flat", each)) for each in weights_of(parameters)}


class _Team:
    """Several optimizers as one. It does not keep them alive, since they hold their Watch."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.members: list[Any] = [weakref.proxy(each) for each in optimizers]

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for each in self.members for group in each.param_groups]


class Watch:
    """Decides each step with a Clipper that has no threshold.

    Where that is refused it only records the steps, and where that is refused too it does nothing.

    Attributes:
        may_skip: whether its decisions hold on every rank.
        roots: the modules that are known to hold the parameters.
    """

    stepper: Stepper | None = None
    _debt: Debt | None = None

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        scout: Scout,
        summary: Summary,
        debts: Debts,
        *,
        folder: Path | None,
        first_step: int,
        earlier: Iterable[Buffers],
    ) -> None:
        self._team, self._folder, self._summary = _Team(optimizers), folder, summary
        self._debts = debts
        self._name = " and ".join(type(each).__name__ for each in optimizers)
        self._roots = scout.roots_of(stepped_parameters(optimizers))
        self._stage, self._first_step = scout.stage_of(self._roots), first_step
        self.roots, self.may_skip = self._roots.roots, True
        try:
            self._start(replicas_for(self._roots, optimizers, self._stage))
        except _REFUSALS as refusal:
            self._step_down(refusal)
        if self.stepper and self.may_skip:
            for each in earlier:
                self.stepper.model.buffers.start_from(each)

    def _start(self, replicas: Any) -> None:
        stepped = Stepped(self._roots, self._team, wrapper=self._roots)  # type: ignore[arg-type]
        stepped.stage = self._stage if self.may_skip else None
        clipper = Clipper(
            stepped,
            "inf",
            reads.order_of_first(),
            replicas=replicas,
            max_consecutive_skips=_MOST_SKIPS if self.may_skip else None,
            history_dir=self._folder,
        )
        stepper, diagnosis = parts_of(clipper)
        diagnosis.are_skips_taken = self.may_skip
        Stepper.of_users.discard(stepper)
        # This advice is for those who construct a Clipper.
        stepper.pairings.warnings.given |= {"lost updates", "max_norm"}
        stepper.state.count_from(self._first_step)
        self._tally = Tally(clipper, self._summary, is_guarding=self.may_skip)
        if self.may_skip and has_other_ranks() and self.roots and self._stage is None:
            module = [*stepper.model.parameters.local.holders.ddps, *self.roots][0]
            self._debt = self._debts.add(module, ids_of(stepped_parameters(self._team.members)))
        self.stepper, self._is_first = stepper, True

    def _step_down(self, refusal: Exception) -> None:
        """All ranks come here together, since a Clipper raises on all or on none."""
        if self.stepper:
            self._first_step = self.stepper.state.steps
        could_skip, self.may_skip, self.stepper = self.may_skip, False, None
        if self._debt:
            self._debts.cancel(self._debt)
        self._debt = None
        if could_skip:
            try:
                self._start(replicas=False)
            except _REFUSALS:
                self.stepper = None
        how = "only watches" if self.stepper else "leaves alone"
        self._summary.say(f"The guard {how} {self._name}, and will skip no step: {refusal}.")

    def decide(
        self,
        *,
        loss_scale: Tensor | None = None,
        whole_scale: Tensor | None = None,
        overflow: Tensor | None = None,
        repeat: int | None = None,
    ) -> Details | None:
        """Take the Clipper's step. Returns None if it is not to be obeyed.

        `loss_scale` is what the gradients are still multiplied by. `repeat` counts the calls of a
        closure whose step goes on until `end_repeats`.
        """
        while stepper := self.stepper:
            goes_on = repeat is not None and self.may_skip
            if goes_on and repeat:
                stepper.state.restore(self._before)
            elif goes_on:
                self._before: Any = stepper.state.snapshot()
            # The first step waits for the device, so that a refusal costs no steps under NCCL.
            waits = self._is_first and not is_capturing()
            guarded = Guarded(whole_scale, overflow, waits, self.may_skip)
            call = Call(CLOSURE if goes_on else DECIDE, loss_scale, optimizer=self._team.members)
            call.repeat, call.guarded = repeat or 0, guarded
            try:
                with self._debts.paid_by_step(self._debt) if self._debt else nullcontext():
                    details = stepper.step(call)[0]
            except _REFUSALS as refusal:
                if isinstance(refusal, GaveUp) or stepper.state.unfinished:
                    raise
                self._step_down(refusal)
                continue
            self._is_first = False
            if self._debt:
                self._debt.join = stepper.latest_join
            if whole_scale is None:  # under a loss scale, a program drops overflows as a routine
                dropped = self._tally.dropped
                dropped.collect(stepper.model.parameters, details, stepper.state.steps - 1)
                dropped.look(waits=False)
            self._tally.after_step(overflow)
            return details if self.may_skip else None
        return None

    def end_repeats(self, details: Details) -> None:
        assert self.stepper
        self.stepper.model.end_step(details.view("skipped"))
        self.stepper.observer.look(True)
