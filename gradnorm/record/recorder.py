"""Observes each finished step: files it in the history, and ends a run that only skips."""

from torch import Tensor

from ..backends.structs import Counters
from ..delayed import PERIOD, DelayedCopy
from ..stages.measure import ChunkNorms
from ..stepping.details import Details
from ..stepping.plan import CLOSURE, Plan
from ..stepping.step import GaveUp, Stepper
from ..tensors import is_capturing
from .diagnosis import Diagnosis
from .samples import SLICES_PERIOD


class Recorder:
    """A Stepper's observer. It never waits for a GPU on a sound step."""

    def __init__(self, stepper: Stepper) -> None:
        state, settings = stepper.state, stepper.state.parameters.settings
        self._state, self._limit = state, settings.max_consecutive_skips
        self._period = PERIOD if self._limit is None else min(PERIOD, self._limit + 2)
        self.diagnosis = Diagnosis(stepper) if settings.history else None
        self.journal = self.diagnosis.journal if self.diagnosis else None
        self._passes = self.journal.passes if self.journal else None
        self.restart(Counters())
        stepper.observer = self

    def restart(self, counters: Counters) -> None:
        """Forget the earlier steps, now that these counters have been loaded."""
        self._calls, self._copy = 0, DelayedCopy()
        if self.diagnosis:
            self.diagnosis.restart(counters)

    def prepare(self, plan: Plan) -> bool:
        if self._passes:
            self._passes.check(self._state.parameters, plan)
        if self._state.steps % SLICES_PERIOD or not (diagnosis := self.diagnosis):
            return False
        is_in_graph = diagnosis.journal.has_captured_step or is_capturing()
        return not is_in_graph and diagnosis.samples.before_step(plan)

    def sample(self, plan: Plan, chunks: ChunkNorms) -> Tensor | None:
        return self.diagnosis.samples.after_read(plan, chunks) if self.diagnosis else None

    def observe(self, plan: Plan, details: Details, *, has_waited: bool) -> None:
        if self._passes:
            details.passes = self._passes.join(plan)
        if diagnosis := self.diagnosis:
            diagnosis.journal.record(plan, details.passes)
            if details.tail is not None:
                diagnosis.samples.after_join(details.tail)
            if diagnosis.samples.awaits_update and not is_capturing():
                diagnosis.samples.after_update(plan, details)
        if plan.call.ending is not CLOSURE:  # that step goes on, and its caller looks at its end
            self.look(has_waited)

    def discard(self, *, others_went_on: bool) -> None:
        if self._passes and others_went_on:
            self._passes.join_as_failed()
        if self.journal:
            self.journal.discard()

    def give_up(self, reason: str) -> GaveUp:
        """Return the error that ends a run, with what the history says of it."""
        if self.diagnosis is None:
            return GaveUp(f"{reason}. With a `history`, a Clipper says where that began.")
        return GaveUp(self.diagnosis.last_words(reason))

    def look(self, has_waited: bool) -> None:
        """Raise or warn if the counters or the history show trouble."""
        if diagnosis := self.diagnosis:
            diagnosis.calls += 1
            on_host = self._state.counters_on_host
            has_skipped = has_waited or (on_host and on_host[0] > diagnosis.skips)
            if (has_skipped or diagnosis.calls >= diagnosis.due) and not diagnosis.is_adapted:
                diagnosis.after_step(has_skipped=has_waited)
        self._calls += 1
        if self._limit is None:
            return
        counters = self._state.counters_on_host or (
            self._state.read_counters() if has_waited else self._earlier_counters()
        )
        if counters is not None and (skips_in_a_row := counters[1]) > self._limit:
            raise self.give_up(
                f"{skips_in_a_row} steps in a row were skipped, more than max_consecutive_skips="
                f"{self._limit}, so this run has stopped learning"
            )

    def _earlier_counters(self) -> Counters | None:
        """Return a GPU's counters of one period ago. The lag is fixed, so ranks raise together."""
        if self._calls % self._period or is_capturing():
            return None
        earlier = self._copy.take()
        self._copy.start(self._state.counters)
        return Counters(*earlier[0].tolist()) if earlier else None
