"""The one function that every step of a Clipper goes through: plan, measure, decide, commit."""

import math
from typing import Any, ClassVar, Protocol
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from ..backends.base import Action, Write
from ..backends.structs import Input
from ..distributed import wire
from ..distributed.failures import RanksDiffer, RanksFailed
from ..model.followed import FollowedModel
from ..policies.base import Fixed
from ..policies.tree import thresholds_in
from ..stages import reads
from ..stages.apply import apply
from ..stages.decide import Proposal
from ..stages.gather import gather, place_on
from ..stages.join import Groups, Joined, Terms, raise_unless_ok, read_header
from ..stages.late_faults import LateFaults
from ..stages.measure import ChunkNorms
from ..stages.statistics import join_no_tallies, join_tallies, measure_with_statistics
from ..tensors import is_capturing, move, unwrapped
from ..warn import warn_user
from .details import Details
from .optimizers import hand_over, step_unless_skipped
from .pairing import Pairings
from .plan import CLIP, CLOSURE, DECIDE, HAND_OVER, STEP, Call, Plan, plan_step
from .scaler import note_refused_step, note_skipped_step
from .schedules import note_steps
from .state import RunState

_NO_GRADIENTS = "the Clipper found no gradients; call it after backward()"


class GaveUp(RuntimeError):
    """Ends a run on every rank. The step that raises it has ended in order."""


class Observer(Protocol):
    """Watches steps from outside, and changes nothing that a step reads."""

    def prepare(self, plan: Plan) -> bool:
        """Look at a step that has changed nothing yet. It may refuse one that it cannot observe.

        Returns whether it wants a call of `sample`.
        """

    def sample(self, plan: Plan, chunks: ChunkNorms) -> Tensor | None:
        """Look at the gradients as they were read. Returns what to add to the all-reduce."""

    def observe(self, plan: Plan, details: Details, *, has_waited: bool) -> None:
        """Look at a finished step. `has_waited` says that the host has waited for the device."""

    def discard(self, *, others_went_on: bool) -> None:
        """Forget a step that has failed on this rank."""

    def look(self, has_waited: bool) -> None:
        """Count a step that ends without `observe`."""


class Stepper:
    """Takes a Clipper's steps. It holds the model, and what lasts from one step to the next."""

    # All but the guard's, which stands aside for them.
    of_users: ClassVar[WeakSet["Stepper"]] = WeakSet()
    observer: Observer
    latest_join: tuple[Groups, Terms, torch.device] | None = None  # of the all-reduce
    must_raise = False  # whether the latest step has found NaN or inf under on_nonfinite="raise"

    def __init__(self, model: FollowedModel) -> None:
        self.model, self.state, self.pairings = model, RunState(model.parameters), Pairings(model)
        self._has_seen_gradients, self._late_faults = False, LateFaults()  # both of all ranks
        self._committing: Plan | None = None  # set from a step's first change until it has ended
        self.of_users.add(self)

    def step(self, call: Call) -> tuple[Details, Write]:
        """Take one step. Nothing changes before the commit, so until then an error costs nothing.

        Returns the figures, and the write that takes the gradients to their clipped values.
        """
        state = self.state
        begun: list[dist.ProcessGroup] = []  # the groups whose all-reduce this rank has entered
        state.unfinished += 1
        try:
            if self._committing:  # a second interrupt kept the last step from tidying up
                self._abandon(self._committing)
            plan = plan_step(self.model, state, self.pairings, call)
            is_sampled = self.observer.prepare(plan)
            details = Details(state.labels, plan.device)
            # `held` keeps the norms alive, which the decide kernel reads by their addresses.
            norms, _held = self._measure(plan, details, begun, is_sampled)
            proposal = plan.decider.propose(
                plan.policy, norms, loss_scale=plan.loss_scale, unscale=plan.unscale, fp64=plan.fp64
            )
            self._committing = plan
            has_waited = self._commit(plan, proposal, details)
            self.observer.observe(plan, details, has_waited=has_waited)
        except BaseException as error:
            if skipped := self._after_failure(call, error, len(begun)):
                return skipped
            raise
        self._committing = None
        state.unfinished -= 1
        return details, proposal[2]

    def _measure(
        self, plan: Plan, details: Details, begun: list["dist.ProcessGroup"], is_sampled: bool
    ) -> tuple[Input, Any]:
        """Read the gradients once, join the ranks, and say where the norms are."""
        pipeline, decider = plan.pipeline, plan.decider
        overflows, guarded = plan.scaling.overflows if plan.scaling else (), plan.call.guarded
        if guarded and guarded.overflow is not None:
            overflows = [guarded.overflow]
        if plan.short:  # plain tensors on one device, in one process
            kernels, table = plan.short
            norms = decider.own_norms
            if len(table) < len(plan.gradients):
                norms.per_tensor.fill_(-0.0)  # type: ignore[union-attr]
            kept = kernels.measure(table, pipeline.p, norms, is_sampled)
            if is_sampled:
                self.observer.sample(plan, ChunkNorms([(table, kept)]))  # type: ignore[list-item]
            if plan.written is table:
                table.writable()  # this may refuse shared memory, while a GPU is already reading
            if overflows:
                norms.total.copy_(_with_overflows(norms.total, overflows))
            return decider.own_input, None

        gathered = plan.gathered
        assert gathered
        terms = self._terms(plan) if gathered.topology.groups else None
        is_empty = gathered.missing == len(gathered.tensors)
        if is_empty and not (terms or guarded):
            warn_user(_NO_GRADIENTS)
        tallies = None
        if self.model.parameters.settings.statistics:
            pipeline.before_measure(gathered, terms)
            measured, tallies = measure_with_statistics(gathered, pipeline.p)
        elif guarded and (earlier := reads.take(plan.gradients, gathered, pipeline.p)):
            pipeline.before_measure(gathered, terms)
            measured = earlier
        else:
            measured = pipeline.measure(gathered, terms, keeps_chunks=is_sampled)
        tail = self.observer.sample(plan, measured.chunks) if is_sampled else None
        measured = measured._replace(total=_with_overflows(measured.total, overflows))
        assert measured.norms is not None
        if (known := len(plan.gradients)) < len(gathered.tensors):
            details.others = list(pipeline.labels[known:]), measured.norms[known:]

        if terms:
            self.latest_join = gathered.topology.groups, terms, gathered.near
            late_faults, waits = self._late_faults, self._waits_anyway(plan.call)
            is_partial = gathered.shards is not None and bool(gathered.shards.partial)
            joined = pipeline.join(gathered, measured, terms, begun, waits=waits, tail=tail)
            details.tail = None if tail is None else joined.buffer[-len(tail) :]
            late_faults.is_trusted = not (is_partial or pipeline.taken_as_own)
            if joined.unchecked is not None:
                late_faults.add(joined.unchecked)
            details.faults = wire.fault_codes(joined.buffer, terms.wire)
            held, found = [joined.buffer], Input(buffer=joined.buffer.data_ptr())
        else:
            held = [move(each, decider.device) for each in (measured.total, measured.norms)]
            found = Input(total=held[0].data_ptr(), norms=held[1].data_ptr())
        if tallies:
            tallies = join_tallies(gathered, tallies, self.model.parameters.names)
            details.tallies = tallies.unscaled(1.0 if plan.loss_scale is None else plan.loss_scale)
        if is_empty and terms and not guarded:
            self._warn_unless_any_rank_has_gradients(joined)
        return found, held

    def _waits_anyway(self, call: Call) -> bool:
        """Whether the host reads this step's decision, and so can raise a rank's fault at once."""
        raises = self.model.parameters.settings.on_nonfinite == "raise"
        return call.guarded.waits if call.guarded else raises or call.ending not in (CLIP, STEP)

    def _terms(self, plan: Plan) -> Terms:
        """Return what all ranks must have alike in this step, for them to decide alike."""
        # The kernel can compare one threshold that is a tensor, which is the first.
        first, *rest = *thresholds_in(plan.policy), 1.0
        numbers = [limit for limit in rest if isinstance(limit, float)]
        call = plan.call
        asked = call.repeat, call.optimizer is None and not plan.unscale
        signature = hash((*numbers, *self.state.signature(), *asked))
        return plan.pipeline.terms(
            first, 1.0 if plan.loss_scale is None else plan.loss_scale, signature
        )

    def _warn_unless_any_rank_has_gradients(self, joined: Joined) -> None:
        """Called on ranks that have none. If looking takes a sync, it stops once some are seen."""
        header = joined.header
        if header is None and not (self._has_seen_gradients or is_capturing()):
            header = read_header(joined.buffer)
        if header and not header.has_any:
            raise_unless_ok(header)  # as the ranks that have failed do
            warn_user(_NO_GRADIENTS)
        elif header:
            self._has_seen_gradients = True

    def _commit(self, plan: Plan, proposal: Proposal, details: Details) -> bool:
        """Move the state on, restore the buffers, write the gradients, and step or skip.

        Returns whether the host has waited for the device to learn of a skip.
        """
        _, details.outcome, write, _ = proposal
        ending, model = plan.call.ending, self.model
        plan.decider.conclude(proposal)
        self.state.steps += 1
        if plan.has_schedule and plan.pairing:
            note_steps(plan.pairing.optimizers, self.state.steps)
        guarded = plan.call.guarded
        # A closure's step goes on.
        if model.is_watched and ending is not CLOSURE and (not guarded or guarded.may_skip):
            undoes = details.view("skipped")
            if guarded and guarded.overflow is not None:  # an overflow is part of a sound run
                undoes = undoes & (move(guarded.overflow, undoes.device) == 0)
            model.end_step(undoes)
        raises = model.parameters.settings.on_nonfinite == "raise"
        self.must_raise = raises and bool(details.view("found_nonfinite"))
        if self.must_raise:
            return True  # the Clipper raises, with gradients and scaler as they were

        if plan.short and plan.written is plan.short[1]:
            plan.short[0].apply(plan.short[1].writable(), write)
        elif plan.written is not None:
            apply(plan.written, write)  # type: ignore[arg-type]
        if ending is STEP:
            return step_unless_skipped(plan, details, write)
        return ending is HAND_OVER and hand_over(plan, details)

    def _after_failure(
        self, call: Call, error: BaseException, begun: int
    ) -> tuple[Details, Write] | None:
        """Tell the ranks that are still waiting, and keep the next step from going wrong.

        Returns a skipped step if the other ranks will raise only later. Otherwise this one raises.
        """
        state, plan, pipeline = self.state, self._committing, self.model.parameters.pipeline
        state.has_disagreed |= isinstance(error, RanksDiffer)
        ended_alike = isinstance(error, GaveUp | RanksFailed)  # on every rank
        buffer = getattr(error, "buffer", None) if ended_alike else None
        if plan and ended_alike:
            self._committing = None
        elif plan:
            self._abandon(plan)
        elif not ended_alike:
            buffer = pipeline.join_as_failed(begun=begun)
        # After the all-reduce the other ranks may have stepped. The count then stays raised on this
        # rank alone, so that all raise when they next compare it.
        if not begun or ended_alike:
            state.unfinished -= 1
        is_late = not self._waits_anyway(call) and self._late_faults.defer(error, buffer)
        if is_late:
            self._late_faults.add(buffer)  # type: ignore[arg-type]
            if self.model.parameters.settings.statistics:
                join_no_tallies(pipeline.groups(), len(state.labels.names), buffer.device)  # type: ignore[union-attr]
        has_joined = begun and begun == len(pipeline.groups_if_known()) and not ended_alike
        self.observer.discard(others_went_on=bool(has_joined or is_late))
        if is_late and isinstance(error, Exception):
            return self._skip_as_the_others_do(call, buffer)  # type: ignore[arg-type]
        if not (plan or call.guarded):
            note_refused_step(call.scaler, call.optimizer)
        return None

    def _skip_as_the_others_do(self, call: Call, buffer: Tensor) -> tuple[Details, Write]:
        """Count a skipped step, which the decide kernel makes of a buffer with a fault."""
        state, parameters = self.state, self.state.parameters
        place = place_on(buffer.device, parameters.settings.backend)
        slots = len(parameters.names.own)
        decider = state.deciders.get((place, slots)) or state.new_decider(place, slots)
        buffer = move(buffer, place.device)
        proposal = decider.propose(
            Fixed(math.inf),
            Input(buffer=buffer.data_ptr()),
            loss_scale=None,
            unscale=False,
            fp64=parameters.agreed.has_fp64,
        )
        decider.conclude(proposal)
        state.steps += 1
        details = Details(state.labels, place.device)
        details.outcome, details.faults = (
            proposal[1],
            wire.fault_codes(buffer, parameters.pipeline.terms().wire),
        )
        self.model.end_step(details.view("skipped"))
        note_skipped_step(call.scaler, call.optimizer)
        if call.zero_grad:
            for parameter in parameters.pipeline.items:
                getattr(parameter, "flat", parameter).grad = None
        self.observer.look(False)
        return details, proposal[2]

    def _abandon(self, plan: Plan) -> None:
        """Fill the gradients of a commit that did not end with NaN, so that no step applies them.

        They may have been scaled, in whole or in part, and an optimizer may have used them.
        """
        self.state.must_recount = True
        if plan.call.ending is not DECIDE and not plan.call.guarded:
            gradients = gather(unwrapped(plan.gradients), "auto", write=True)
            apply(gradients, Write(Action.SCALE, math.nan))
        if plan.scaling:
            plan.scaling.mark_scaled()
        self._committing = None


def _with_overflows(total: Tensor, overflows: Any) -> Tensor:
    """Add inf if `scaler.unscale_` saw an overflow, which a clamp may have hidden since."""
    for flag in overflows:
        total = total + torch.where(move(flag, total.device).view(()) > 0, math.inf, 0.0)
    return total
