"""Runs a Clipper's steps through the pipeline, and holds all that changes from step to step."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

from .. import _C, arguments
from ..arguments import Number
from ..backends.base import Kernels, Write
from ..backends.structs import Input
from ..distributed import wire
from ..distributed.failures import sharing_failure
from ..pipeline import Pipeline, gather_one, gradients_of
from ..policies import Policy
from ..policies.groups import DEFAULT
from ..policies.state import FlatState, carry_over, fields_of
from ..policies.tree import at_step, shape_of, thresholds_in, with_clipping_part
from ..stages.apply import apply
from ..stages.decide import Decider, Memory
from ..stages.gather import Gathered, Place, gather, place_on
from ..stages.join import Joined, read_header
from ..stages.measure import Measured
from ..stages.statistics import Tallies, join_tallies, measure_with_statistics
from ..stages.update import PendingClip
from ..tensors import CPU, device_of, move
from . import saved
from .counters import Watch
from .diagnosis import Diagnosis
from .guard import Guard, containers_of, listed_optimizers
from .parameters import Parameters, read_again
from .report import Details, Labels, Report, describe_faults, report_of
from .ring import Ring
from .scaler import scaling_for
from .sources import Source
from .stepping import Clipped, is_fused

_MOST_GUARDS = 4  # one Clipper may serve several optimizers in turn


def _pending_clip(guard: Guard, report: Report, write: Write) -> PendingClip:
    assert isinstance(write.value, Tensor)
    return PendingClip(write.value, guard.slot_of if write.value.ndim else None, report.skipped)


class Engine:
    def __init__(self, source: Source, parameters: Parameters) -> None:
        self.source, self.parameters, self.settings = source, parameters, parameters.settings
        settings, names = self.settings, parameters.names.all
        self.steps = 0  # on the host, for schedules; a graph's replays count on the device alone
        self._device = CPU
        self._warned: set[str] = set()
        fields = fields_of(self.policy(), names)
        self._state = FlatState({key: field.initial for key, field in fields.items()}, CPU)
        self.ring = Ring(settings.history, names, CPU) if settings.history else None
        warns = settings.restart_after is None and bool(fields)
        self.diagnosis = None
        if self.ring:
            self.diagnosis = Diagnosis(self.ring, settings, parameters.found.named)
        self.watch = Watch(
            settings.max_consecutive_skips, warns_of_heavy=warns, diagnosis=self.diagnosis
        )
        self._tallies: Tallies | None = None  # with statistics, between measure and decide
        self._forget()
        # Now, since the first step may be captured in a graph.
        self._decider_at(place_on(parameters.device, settings.backend), len(parameters.names.own))

    def _forget(self) -> None:
        """Drop all that is derived from ids and addresses."""
        self._guards: list[Guard] = []
        self._deciders: dict[tuple[Place, int], Decider] = {}
        self._retired: list[Decider] = []  # a captured graph may still use their tables
        self._containers: list[Any] | None = None
        self._contents: tuple[Any, ...] = ()
        self._labels: Labels | None = None

    def __getstate__(self) -> dict[str, Any]:
        copy = object.__new__(Engine)
        vars(copy).update(vars(self))
        copy._forget()
        return vars(copy) | {"_device": None}  # torch.load may move the tensors

    def policy(self) -> Policy:
        """The user's policy, with the groups bound in."""
        grouped, policy = self.parameters.grouped, self.settings.max_norm
        return policy if grouped is None else with_clipping_part(policy, grouped)

    # Following the model.

    def _read_again(self) -> None:
        old, old_policy = self.parameters, self.policy()
        new = read_again(self.source, old)
        self._containers = self.source.containers()
        self._contents = _C.contents_of(self._containers or [])
        if new is old:
            return
        self.parameters, self._guards, self._labels = new, [], None
        if new.agreed is old.agreed:
            return
        self._retire_deciders()
        fields = fields_of(self.policy(), new.names.all)
        carried = carry_over(
            self._state.tensors,
            fields,
            old_owners={key: f.owner for key, f in fields_of(old_policy, old.names.all).items()},
            old_names=old.names.all,
            names=new.names.all,
        )
        self._state = FlatState(
            {key: f.initial for key, f in fields.items()}, self._state.bytes.device
        )
        self._state.load(carried.state)
        if self.ring:
            self.ring.rename(new.names.all)

    def _guard_for(self, optimizer: Any) -> Guard:
        optimizers = listed_optimizers(optimizer)
        containers = containers_of(optimizers)
        if self._containers is not None and not self._model_is_unchanged():
            self._read_again()
        for guard in self._guards:
            if _C.has_contents(containers, guard.contents):
                # Parameters that the model lacked may have joined it since.
                if not guard.others or self._containers is not None:
                    return guard
                self._guards.remove(guard)
                break
        self._read_again()
        for each in optimizers:
            self.source.follow(each)
            unread = any(
                group.get("max_norm") is not None and not self.source.reads_threshold_of(group)
                for group in each.param_groups
            )
            if unread and "max_norm" not in each.defaults and self._first_time("max_norm"):
                warnings.warn(
                    'the optimizer has a parameter group with a "max_norm", which this Clipper '
                    "does not read. Construct it from optimizer.param_groups, or use PerGroup",
                    stacklevel=4,
                )
        self._guards = [Guard(optimizers, self.parameters), *self._guards][:_MOST_GUARDS]
        return self._guards[0]

    def _model_is_unchanged(self) -> bool:
        return self._containers is not None and _C.has_contents(self._containers, self._contents)

    def _first_time(self, warning: str) -> bool:
        is_first = warning not in self._warned
        self._warned.add(warning)
        return is_first

    # The decide kernel's tables.

    def _retire_deciders(self) -> None:
        self._retired += [each for each in self._deciders.values() if each.device != CPU]
        self._deciders = {}

    def _decider_at(self, place: Place, slots: int) -> Decider:
        if decider := self._deciders.get((place, slots)):
            return decider
        with torch.inference_mode(False):
            if place.device != self._device:
                self._retire_deciders()
                self._device = place.device
                self._state.move_to(place.device)
                self.watch.place(move(self.watch.tensor, place.device))
                if self.ring:
                    self.ring.rows = move(self.ring.rows, place.device)
            parameters = self.parameters
            decider = self._deciders[place, slots] = Decider(
                place,
                Memory(self.watch.tensor, self._state, self.ring.rows if self.ring else None),
                wire=parameters.pipeline.terms().wire,
                shape=shape_of(self.policy(), list(parameters.agreed.counted.values())),
                slot_of_name=parameters.names.slot_of_name,
                slots=slots,
                on_nonfinite=self.settings.on_nonfinite,
                restart_after=self.settings.restart_after,
            )
        return decider

    def _labels_now(self) -> Labels:
        if self._labels is None:
            parameters, grouped = self.parameters, self.parameters.grouped
            self._labels = Labels(
                parameters.names.all,
                p=self.settings.norm_type,
                has_norms=self.settings.per_parameter,
                has_history=self.ring is not None,
                groups=list(grouped.policies) if grouped else [],
                members=grouped.members if grouped and grouped.per_parameter else None,
            )
        return self._labels

    # One step.

    def _join_as_failed(self, error: Exception) -> None:
        self.parameters.pipeline.join_as_failed(error)

    def clip(self, loss_scale: Any, unscale: Any) -> Report:
        with sharing_failure(self._join_as_failed):
            if not self._model_is_unchanged():
                self._read_again()
            scale = None if loss_scale is None else arguments.loss_scale(loss_scale)
            unscale = unscale if type(unscale) is bool else arguments.flag(unscale, "unscale")
            policy, pipeline = at_step(self.policy(), self.steps), self.parameters.pipeline
            short = self._gather_one(write=True)
            if short and (scale is None or not short[1].has_fp16):
                return self._clip_one_table(short, policy, scale, unscale=unscale, write=True)[0]
            gathered = pipeline.gather(self._gradients(), write=True)
            measured = self._measure(pipeline, gathered, policy, scale)
            if gathered.has_fp16 and unscale and scale is not None:
                warnings.warn(
                    "unscaling fp16 gradients in place flushes small ones to zero; pass "
                    "unscale=False, or use gradnorm.MasterGrads",
                    stacklevel=3,
                )
        report, write = self._decide(pipeline, gathered, measured, policy=policy, unscale=unscale)
        apply(gathered, write)
        return report

    def decide(self, loss_scale: Any) -> tuple[Report, Write]:
        """`clip` without the write, which is returned. Its factors take the loss scale off."""
        with sharing_failure(self._join_as_failed):
            scale = arguments.loss_scale(loss_scale)
            policy, pipeline = at_step(self.policy(), self.steps), self.parameters.pipeline
            gathered = pipeline.gather(self._gradients(), write=False)
            measured = self._measure(pipeline, gathered, policy, scale)
        return self._decide(pipeline, gathered, measured, policy=policy, unscale=True)

    def clip_for(self, optimizer: Any, scaler: GradScaler | None, may_fold: bool = True) -> Clipped:
        """All that comes before the optimizers step."""
        with sharing_failure(self._join_as_failed):
            guard = self._guard_for(optimizer)
            scaling = scaling_for(scaler, guard.unwrapped)
            scale = scaling.scale if scaling else None
            policy, pipeline = at_step(self.policy(), self.steps), guard.pipeline
            may_be_short = not (guard.others or (scaling and scaling.overflows))
            short = self._gather_one(write=bool(guard.written)) if may_be_short else None
            gradients = short[1].tensors if short else self._gradients()
            others = guard.check(gradients, scaled=scale is not None, warned=self._warned)
            folding = guard.folding(gradients) if may_fold else []
            for each in folding if len(guard.optimizers) > 1 else ():
                each.validate()
            writes_all, writes_none = not (others or folding), folding and not guard.written
            if short and (writes_all or writes_none) and (scale is None or not short[1].has_fp16):
                report, write = self._clip_one_table(
                    short, policy, scale, unscale=True, write=writes_all
                )
                pending = _pending_clip(guard, report, write) if folding else None
                return Clipped(report, guard, scaling, None, folding=folding, pending=pending)
            gathered = pipeline.gather(
                gradients + others if others else gradients, write=writes_all
            )
            written: Gathered | None = gathered
            if folding:
                gradients = [
                    g if slot in guard.written else None for slot, g in enumerate(gradients)
                ]
            if not writes_all:
                written = None if writes_none else gather(gradients, pipeline.backend, write=True)
            keeps_scale = gathered.has_fp16 and scale is not None
            if keeps_scale and (folding or not all(map(is_fused, guard.optimizers))):
                raise ValueError(
                    "fp16 gradients cannot be unscaled in place; give the optimizer the fp32 "
                    "parameters of gradnorm.MasterGrads(model), or use one of torch's fused ones"
                )
            measured = self._measure(pipeline, gathered, policy, scale)
            for flag in scaling.overflows if scaling else ():
                overflow = torch.where(
                    move(flag, measured.total.device).view(()) > 0, math.inf, 0.0
                )
                measured = measured._replace(total=measured.total + overflow)
        report, write = self._decide(
            pipeline, gathered, measured, policy=policy, unscale=not keeps_scale
        )
        if written is not None:
            apply(written, write)
        pending = _pending_clip(guard, report, write) if folding else None
        remaining = scale if keeps_scale else None
        return Clipped(report, guard, scaling, remaining, folding=folding, pending=pending)

    def _gather_one(self, *, write: bool) -> tuple[Kernels, _C.OneTable] | None:
        pipeline, settings = self.parameters.pipeline, self.settings
        if not (
            pipeline.group is pipeline.replicas is pipeline.counted is settings.grad_of is None
        ):
            return None
        if settings.statistics:
            return None
        return gather_one(
            pipeline.items, of_parameters=True, p=pipeline.p, backend=pipeline.backend, write=write
        )

    def _clip_one_table(
        self,
        short: tuple[Kernels, _C.OneTable],
        policy: Policy,
        scale: Number | None,
        *,
        unscale: bool,
        write: bool,
    ) -> tuple[Report, Write]:
        """Measure, decide and apply on the short path."""
        kernels, table = short
        pipeline, device = self.parameters.pipeline, device_of(table.index)
        key = (kernels, device), len(pipeline.items)
        decider = self._deciders.get(key) or self._decider_at(Place(kernels, device), key[1])  # type: ignore[arg-type]
        if len(table) < key[1]:
            decider.own_norms.per_tensor.fill_(-0.0)  # type: ignore[union-attr]
        kernels.measure(table, pipeline.p, decider.own_norms)
        writable = table.writable() if write else None  # may refuse, so before any state changes
        fp64 = table.has_fp64 or self.parameters.agreed.has_fp64
        details = Details(self._labels or self._labels_now(), device)
        details.outcome = decider.decide(
            policy, decider.own_input, loss_scale=scale, unscale=unscale, fp64=fp64
        )
        report = self._concluded(details)
        if writable is not None:
            kernels.apply(writable, decider.write)
        return report, decider.write

    def _gradients(self) -> list[Any]:
        if self.settings.grad_of is None:
            return self.parameters.pipeline.tensors()
        return gradients_of(self.parameters.found.named, self.settings.grad_of)

    def _measure(
        self, pipeline: Pipeline, gathered: Gathered, policy: Policy, scale: Number | None
    ) -> Measured:
        pipeline.loss_scale = 1.0 if scale is None else scale
        if gathered.topology.groups:  # what the ranks compare; a tensor only if it comes first
            pipeline.limit, *rest = *thresholds_in(policy), 1.0
            limits = [limit for limit in rest if isinstance(limit, float)]
            # Ranks that resumed from different steps hold different states, and would clip unalike.
            pipeline.signature = hash((*limits, self.steps if self._state.tensors else 0))
        elif gathered.missing == len(gathered.tensors):
            self._warn_of_no_gradients()
            gathered.device = self.parameters.device
        if not self.settings.statistics:
            return pipeline.measure(gathered)
        pipeline.before_measure(gathered)
        measured, self._tallies = measure_with_statistics(gathered, pipeline.p)
        return measured

    def _warn_of_no_gradients(self) -> None:
        warnings.warn(
            "the Clipper found no gradients. Call it after backward(), and construct it from the "
            "model itself, so that it follows parameters that are replaced",
            stacklevel=5,
        )

    def _look_for_gradients(self, joined: Joined) -> None:
        """On a rank that has none. If that takes a sync, it is only done until some are seen."""
        header = joined.header
        if (
            header is None
            and "seen" not in self._warned
            and not torch.cuda.is_current_stream_capturing()
        ):
            header = read_header(joined.buffer)
        if header and not header.has_any:
            self._warn_of_no_gradients()
        elif header:
            self._warned.add("seen")

    def _decide(
        self,
        pipeline: Pipeline,
        gathered: Gathered,
        measured: Measured,
        *,
        policy: Policy,
        unscale: bool,
    ) -> tuple[Report, Write]:
        """Join and decide."""
        assert measured.norms is not None
        decider = self._decider_at(gathered.place(), len(gathered.tensors))
        details = Details(self._labels_now(), device=gathered.device)
        # Across ranks only the parameters' dtypes are agreed on, and all must judge alike.
        fp64 = self.parameters.agreed.has_fp64
        if gathered.topology.groups:
            joined = pipeline.join(gathered, measured)
            if gathered.missing == len(gathered.tensors):
                self._look_for_gradients(joined)
            norms = Input(buffer=joined.buffer.data_ptr())
            details.faults = wire.fault_codes(joined.buffer, pipeline.terms().wire)
        else:
            total, own = move(measured.total, decider.device), move(measured.norms, decider.device)
            norms, fp64 = (
                Input(total=total.data_ptr(), norms=own.data_ptr()),
                fp64 or gathered.has_fp64,
            )
        if self._tallies is not None:
            tallies, self._tallies = self._tallies, None
            joined_tallies = join_tallies(gathered, tallies, self.parameters.names)
            details.tallies = joined_tallies.unscaled(pipeline.loss_scale)
        if (known := len(self.parameters.names.own)) < len(gathered.tensors):
            details.others = list(pipeline.labels[known:]), measured.norms[known:]
        details.outcome = decider.decide(
            policy,
            norms,
            loss_scale=pipeline.loss_scale,
            unscale=unscale,
            fp64=fp64,
        )
        return self._concluded(details), decider.write

    def _concluded(self, details: Details) -> Report:
        self.steps += 1
        report = report_of(details)
        if self.settings.on_nonfinite == "raise" and report.found_nonfinite:
            raise self.watch.give_up(f"{describe_faults(report)}; nothing was changed")
        return report

    # Saving and restoring.

    def set_policy(self, policy: Policy, default: Policy) -> None:
        """`policy` differs from the one before only in `default`, its stateless clipping part."""
        self.settings.max_norm = policy
        if self.parameters.grouped:
            self.parameters.grouped.policies[DEFAULT] = default

    def snapshot(self) -> tuple[int, Tensor, Tensor]:
        return self.steps, self.watch.tensor.clone(), self._state.bytes.clone()

    def restore(self, snapshot: tuple[int, Tensor, Tensor]) -> None:
        self.steps, counters, state = snapshot
        self.watch.tensor.copy_(counters)
        if state.shape == self._state.bytes.shape:
            self._state.bytes.copy_(state)

    def to_save(self) -> saved.Saved:
        policy, names = self.policy(), self.parameters.names.all
        fields = fields_of(policy, names)
        by_name = any(field.name_dim is not None for field in fields.values())
        return saved.Saved(
            policy.name,
            self.settings.norm_type,
            names=names if by_name else [],
            owners={key: field.owner for key, field in fields.items()},
            state=self._state.tensors,
            counters=self.watch.read(),
        )

    def load(self, state_dict: Mapping[str, Any], *, strict: bool) -> list[str]:
        """Returns, in words, what was left out."""
        found, own = saved.parse(state_dict), self.to_save()
        if not own.names:  # version 1 lists them for any per-parameter policy
            found = found._replace(names=[])
        fields = fields_of(self.policy(), self.parameters.names.all)
        state, notes = saved.fitted(found, own, fields, strict=strict)
        self._state.load(state)
        self.watch.load(found.counters._replace(heavy_in_a_row=0) if notes else found.counters)
        self.steps = found.counters.steps
        if self.ring:
            self.ring.first_step = self.steps
        return notes
