"""The safe step of a training loop, in one read of the gradients and at most one write."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from .. import arguments
from ..arguments import Number, Threshold
from ..backends.base import Write
from ..diagnose import files
from ..diagnose.finding import Finding
from ..diagnose.history import History
from ..diagnose.ledger import most_pressing
from ..distributed.topology import Group
from ..model.followed import FollowedModel
from ..model.parameters import first_reading
from ..model.settings import Settings
from ..pipeline import GradOf
from ..policies.base import Fixed, PerTensor, Policy
from ..policies.groups import DEFAULT
from ..policies.tree import clipping_part, with_clipping_part
from ..record.diagnosis import Diagnosis
from ..record.recorder import Recorder
from ..stepping.closures import calls_closure_first, step_with_closure
from ..stepping.pairing import listed_optimizers
from ..stepping.plan import CLIP, DECIDE, HAND_OVER, STEP, Call
from ..stepping.step import Stepper
from ..storage import old_pickles, pickles, state_dicts
from ..tracing import is_traced
from ..warn import warn_user
from .report import Report, describe_faults, report_of

# The settings that cannot be set, and the name that trainers give to max_norm.
_READ_ONCE = {each.name for each in fields(Settings)} - {"max_norm"} | {"max_grad_norm"}
_TRACED = (
    "a tracer cannot record a Clipper, whose state changes outside the graph. Call it outside the "
    "traced function, or trace gradnorm.clip_grad_norm_"
)


class Clipper:
    """Unscales, checks and clips the gradients of `model`, and decides whether to step.

    Across ranks, as under DDP or FSDP, all ranks construct it and call it together.

    Args:
        model: a module, MasterGrads, a pipeline stage, parameters, named parameters or parameter
            groups. The Clipper follows the model when parameters are added or replaced, and
            restores its buffers after a skip. A group with a "max_norm" is clipped on its own.
        max_norm: a number above 0, a 0-d tensor that is read at every step, a function of the step,
            or one of `gradnorm.policies`. "inf" only measures.
        norm_type: the order of the norm, above 0.
        on_nonfinite: "skip" changes nothing, "poison" fills every gradient with NaN, and "raise"
            names the parameters.
        group: the ranks that together hold one copy of the gradients. FSDP, DTensors and
            pipeline stages bring their own.
        counted: whether this rank's copy of `(name, parameter)` enters the norm. Asked once each.
        grad_of: the gradient of `(name, parameter)`, when it is not `parameter.grad`.
        per_parameter: whether reports give each parameter's norm.
        backend: "cuda", "triton", "cpu" or "torch". By default the best for the device.
        replicas: data-parallel ranks, which agree on overflow but do not add up their norms. By
            default those of a DDP module. False takes none, and saves the all-reduce.
        max_consecutive_skips: more skipped steps in a row are an error. None allows any number.
        restart_after: a policy whose learnt threshold has left under a quarter of the norm in so
            many more steps than it has not starts afresh. None turns that off.
        history: how many steps of each parameter's norm to keep, for `explain`. 0 keeps none.
        history_dir: a folder for a log of the whole run, which `gradnorm report` draws.
        statistics: whether reports give each gradient's largest magnitude and counts.
        micro_batches: whether to measure each backward pass on each rank too, so that `explain`
            can name the one that held a bad batch.

    Example:
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> optimizer = torch.optim.SGD(model.parameters())
        >>> clipper = gradnorm.Clipper(model, max_norm=1.0)
        >>> model(torch.tensor([3.0, 4.0])).backward()
        >>> report = clipper.step(optimizer)
        >>> report.total_norm, report.coefficient, report.skipped
        (tensor(5.), tensor(0.2000), tensor(False))
    """

    def __init__(
        self,
        model: Any,
        max_norm: Threshold | Policy = 1.0,
        norm_type: float | str = 2.0,
        on_nonfinite: str = "skip",
        group: Group = None,
        counted: Callable[[str, Any], bool] | None = None,
        grad_of: GradOf | None = None,
        per_parameter: bool = False,
        backend: str | None = None,
        *,
        replicas: "Group | Literal[False]" = None,
        max_consecutive_skips: int | None = 100,
        restart_after: int | None = 50,
        history: int | None = 256,
        history_dir: str | os.PathLike[str] | None = None,
        statistics: bool = False,
        micro_batches: bool = False,
    ) -> None:
        given: dict[str, Any] = {
            "max_norm": max_norm,
            "norm_type": norm_type,
            "on_nonfinite": on_nonfinite,
            "group": group,
            "counted": counted,
            "grad_of": grad_of,
            "per_parameter": per_parameter,
            "backend": backend,
            "replicas": replicas,
            "max_consecutive_skips": max_consecutive_skips,
            "restart_after": restart_after,
            "history": history,
            "history_dir": history_dir,
            "statistics": statistics,
            "micro_batches": micro_batches,
        }
        stepper = Stepper(FollowedModel(*first_reading(model, given)))
        self._parts = stepper, Recorder(stepper)

    @cached_property
    def _parts(self) -> tuple[Stepper, Recorder]:
        """Finish unpickling. That waits until now, since the model may hold this Clipper."""
        if pickles.KEY not in vars(self):
            raise AttributeError("Clipper.__init__ has not been called")
        parts = pickles.from_pickle(vars(self)[pickles.KEY])
        del vars(self)[pickles.KEY]
        return parts

    @property
    def _stepper(self) -> Stepper:
        return self._parts[0]

    @property
    def _recorder(self) -> Recorder:
        return self._parts[1]

    def __getstate__(self) -> dict[str, Any]:
        attributes = dict(vars(self))
        if parts := attributes.pop("_parts", None):
            attributes[pickles.KEY] = pickles.to_pickle(*parts)
        return attributes

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(old_pickles.converted(attributes))

    @property
    def max_norm(self) -> Threshold | Policy:
        """The threshold or the policy. A plain threshold can be set, from the next step on."""
        policy = self._stepper.model.parameters.settings.max_norm
        return policy.max_norm if type(policy) is Fixed else policy

    @max_norm.setter
    def max_norm(self, threshold: Threshold) -> None:
        parameters = self._stepper.model.parameters
        policy = parameters.settings.max_norm
        part = clipping_part(policy)
        if threshold is policy:
            return
        if isinstance(threshold, Policy) or type(part) not in (Fixed, PerTensor):
            raise ValueError(
                f"max_norm can be set only from one plain threshold to another, and this Clipper "
                f"has {policy.name}. Give the policy a tensor or a schedule as its threshold, or "
                "construct a new Clipper and load this one's state with strict=False"
            )
        old, part = part.max_norm, type(part)(threshold)  # type: ignore[attr-defined,call-arg]
        is_same = threshold is old or (type(old) is float and part.max_norm == old)  # type: ignore[attr-defined]
        if self._stepper.state.in_graphs and not is_same:
            raise RuntimeError(
                "a CUDA graph has captured this Clipper's threshold, and its replays would ignore "
                "a new one; construct it with a tensor on the GPU as max_norm, and fill that"
            )
        parameters.settings.max_norm = with_clipping_part(policy, part)
        if parameters.grouped:
            parameters.grouped.policies[DEFAULT] = part

    def __setattr__(self, name: str, value: Any) -> None:
        if type(self) is Clipper and name in _READ_ONCE:
            raise AttributeError(
                f"setting {name} on a Clipper would have no effect. Only max_norm can be set; for "
                "anything else, construct a new Clipper and load this one's state"
            )
        super().__setattr__(name, value)

    @property
    def skipped_steps(self) -> int:
        """How many steps have been skipped in all. Waits for the device."""
        return self._stepper.state.read_counters().skips

    def clip_(self, loss_scale: Number | None = None, unscale: bool = True) -> Report:
        """Clip in place. Step the optimizer only if the report's `skipped` is false.

        A spike is clipped even if it is to be skipped. NaN and inf stay, for a scaler to find.

        Args:
            loss_scale: a number or a tensor by which the gradients are scaled. The norm is that of
                the unscaled gradients.
            unscale: whether the same write takes the loss scale off.

        Returns:
            What was found and done.
        """
        if is_traced():
            if torch.compiler.is_dynamo_compiling():
                return torch.compiler.disable(self.clip_)(loss_scale, unscale)
            raise RuntimeError(_TRACED)
        return self._take(Call(CLIP, loss_scale, unscale))[0]

    def step(
        self,
        optimizer: Optimizer | Iterable[Optimizer],
        scaler: GradScaler | None = None,
        *,
        closure: Callable[[], Any] | None = None,
        zero_grad: bool = False,
    ) -> Report:
        """Clip, then step unless the step is skipped.

        Every gradient that the optimizer applies has been checked for NaN and inf and unscaled
        once, and is the tensor that was clipped. Where that cannot be made sure, it raises first.
        Afterwards the gradients are clipped and unscaled, with any optimizer.

        Args:
            optimizer: one optimizer, or several that share one norm and one decision.
            scaler: this call replaces its `unscale_` and `step`. Call `scaler.update()` after it,
                unless the optimizer is a wrapper that does so itself, such as accelerate's.
            closure: computes the gradients and returns the loss, as for LBFGS. They are clipped
                after each call of it, and a skip undoes the whole step.
            zero_grad: whether to end with `optimizer.zero_grad()`. gradnorm's AdamW then does not
                write the clipped gradients at all.

        Returns:
            What was found and done. With a closure, after its last call.
        """
        if is_traced():
            if torch.compiler.is_dynamo_compiling():
                return torch.compiler.disable(self.step)(
                    optimizer, scaler, closure=closure, zero_grad=zero_grad
                )
            raise RuntimeError(_TRACED)
        if type(zero_grad) is not bool:
            zero_grad = arguments.flag(zero_grad, "zero_grad")
        if closure is not None:
            optimizer = listed_optimizers(optimizer)
            if not all(map(calls_closure_first, optimizer)):
                report = report_of(step_with_closure(self._stepper, optimizer, scaler, closure))
                self._raise_if_asked(report)
                if zero_grad:
                    optimizer[0].zero_grad()
                self._recorder.look(has_waited=True)
                return report
            with torch.enable_grad():
                closure()
        return self._take(Call(STEP, None, True, optimizer, scaler, zero_grad))[0]

    def _take(self, call: Call) -> tuple[Report, Write]:
        stepper = self._parts[0]
        details, write = stepper.step(call)
        report = report_of(details)
        if stepper.must_raise:
            self._raise_if_asked(report)
        return report, write

    def _raise_if_asked(self, report: Report) -> None:
        if self._stepper.must_raise:
            raise self._recorder.give_up(f"{describe_faults(report)}; nothing was changed")

    def before_step(self, optimizer: Optimizer, scaler: GradScaler | None = None) -> Report:
        """Clip and decide, for a trainer that calls `optimizer.step()` itself.

        A skipped step loses its gradients, so that the optimizer does nothing. Finding that out
        costs one host sync.

        Args:
            optimizer: the one that the trainer is about to step.
            scaler: the trainer's, which is left as if its `unscale_` had been called.

        Returns:
            What was found and done.
        """
        return self._take(Call(HAND_OVER, optimizer=optimizer, scaler=scaler))[0]

    def note(self, loss: Tensor | float | None = None, label: Any = None) -> None:
        """Add a loss to the history, before its backward pass. It does not wait for the device.

        Args:
            loss: a number or a tensor, without the loss scale. Of many elements it takes the mean.
            label: what tells you the batch, such as its samples' ids. A finding about this batch
                gives it back as text, on this rank.
        """
        if is_traced():
            if torch.compiler.is_dynamo_compiling():
                return torch.compiler.disable(self.note)(loss, label)
            raise RuntimeError(_TRACED)
        if not isinstance(loss, Tensor | Real | None) or (
            isinstance(loss, Tensor) and loss.is_complex()
        ):
            raise TypeError(f"loss must be a real number or tensor, not {type(loss).__name__}")
        if journal := self._recorder.journal:
            journal.note(loss, label)
        return None

    def explain(self) -> Finding | None:
        """Return the latest fact, or else the latest hint that is still going on.

        It waits for the device, but for no other rank.

        Returns:
            None if there is neither. `certain` tells a fact from a hint, `step` is where it
            began, `suspects` are names of parameters, likeliest first, `kind` and `advice` say what
            it is and what to do, and `str()` describes it. `rank`, `micro_batch` and `label` name a
            batch that stood out.

        Example:
            >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
            >>> clipper = gradnorm.Clipper(model)
            >>> for step in range(16):
            ...     model.zero_grad()
            ...     model(torch.ones(2)).backward()
            ...     model[0].bias.grad *= 1000 if step == 15 else 1
            ...     report = clipper.clip_()
            >>> finding = clipper.explain()
            >>> finding.step, finding.suspects
            (15, ['0.bias'])
        """
        found = self.findings()
        if self._diagnosis.ledger.judged < 0:
            warn_user("explain() has no steps to look at yet")
        return most_pressing(found)

    def findings(self) -> list[Finding]:
        """Return all facts and hints so far. It waits for the device, but for no other rank.

        Returns:
            Findings like that of `explain`, oldest first.
        """
        return self._diagnosis.findings()

    def save_history(self, path: str | os.PathLike[str]) -> None:
        """Write the history for `gradnorm report`. Every rank has all ranks' norms.

        Args:
            path: the file, which is replaced in one go or not at all.
        """
        files.save(self._history(), Path(path).expanduser())

    def _history(self) -> History:
        return self._diagnosis.history()

    @property
    def _diagnosis(self) -> Diagnosis:
        if self._recorder.diagnosis is None:
            raise RuntimeError("this Clipper keeps no history; construct it with history=256")
        return self._recorder.diagnosis

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs. Settings are not part of it.

        Returns:
            A copy of the policy's state and of the counts of steps and skips, the same on every
            rank.
        """
        return state_dicts.as_state_dict(state_dicts.saved_of(self._stepper.state))

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Resume. Damaged or foreign state gets a ValueError that says why, and changes nothing.

        Args:
            state_dict: from `state_dict()`, of this release or an earlier one.
            strict: whether the state of another policy, norm_type or model is an error too.
                Otherwise the counts and whatever still fits are loaded, the rest starts afresh,
                and a warning says which.
        """
        strict, saved = arguments.flag(strict, "strict"), state_dicts.parse(state_dict)
        if diagnosis := self._recorder.diagnosis:
            diagnosis.flush()
        counters, notes = state_dicts.load(self._stepper.state, saved, strict=strict)
        self._recorder.restart(counters)
        if notes:
            warn_user(f"the Clipper resumes in part: {'; '.join(notes)}")


def decide_without_writing(clipper: Clipper, loss_scale: Number) -> tuple[Report, Write]:
    """Decide for a trainer that steps copies of the gradients. The write holds for one step."""
    return clipper._take(Call(DECIDE, loss_scale))


def has_other_ranks(clipper: Clipper) -> bool:
    """Whether other ranks wait for this one in each step."""
    return bool(clipper._stepper.model.parameters.pipeline.groups())


def parts_of(clipper: Clipper) -> tuple[Stepper, Diagnosis]:
    """For the guard, which calls the step itself."""
    return clipper._stepper, clipper._diagnosis


def adapt(clipper: Clipper) -> None:
    """Leave it to `number_latest_step` to look at each step."""
    if diagnosis := clipper._recorder.diagnosis:
        diagnosis.is_adapted = True


def number_latest_step(clipper: Clipper, number: int, cause: str | None) -> str | None:
    """Give the step just taken a trainer's number. Returns the `cause` of a skip, explained."""
    if not (diagnosis := clipper._recorder.diagnosis):
        return cause
    diagnosis.journal.renumber_latest(number)
    diagnosis.after_step(may_sync=bool(cause))
    finding = most_pressing(diagnosis.findings()) if cause else None
    return (
        diagnosis.in_brief(finding, f" In this step: {cause}")
        if finding and finding.ongoing
        else cause
    )
