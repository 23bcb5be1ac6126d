"""The safe step of a training loop, in one read of the gradients and at most one write."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.compiler import is_compiling
from torch.optim import Optimizer

from . import arguments, checkpoint, stepping
from .arguments import Number
from .backends import backend_name, kernels_for
from .backends.base import Action, Write, move
from .policies.base import Policy, as_policy
from .report import Details, Report, describe_faults
from .skips import Skips
from .stages.apply import apply
from .stages.decide import State, advance, decide, divisor
from .stages.gather import Gathered
from .stages.join import topology_of
from .stages.measure import Measured
from .stages.roster import Entry, agree
from .stages.topology import Group
from .survey import GradOf, Survey, gradients_of


class Clipper:
    """Unscales, checks and clips the gradients of `model`, and decides whether to step.

    Args:
        model: a module, MasterGrads, parameters or named parameters.
        max_norm: a number, a 0-d tensor or one of `gradnorm.policies`.
        norm_type: the order of the norm, above 0.
        on_nonfinite: "skip" changes nothing, "poison" fills every gradient with NaN, and "raise"
            names the parameters.
        group: the ranks that together hold one copy of the gradients.
        counted: whether this rank's copy of a parameter enters the norm. Asked once, here.
        grad_of: a parameter's gradient, when it is not `parameter.grad`.
        per_parameter: whether reports give each parameter's norm.
        backend: "cuda", "triton", "cpu" or "torch".
        replicas: data-parallel ranks, which agree on overflow but do not add up their norms.
        max_consecutive_skips: more skipped steps in a row are an error. None allows any number.

    With `group`, `replicas` or DTensors, all ranks construct it together.
    """

    def __init__(
        self,
        model: Any,
        max_norm: Number | Policy = 1.0,
        norm_type: float | str = 2.0,
        on_nonfinite: str = "skip",
        group: Group = None,
        counted: Callable[[str, Any], bool] | None = None,
        grad_of: GradOf | None = None,
        per_parameter: bool = False,
        backend: str | None = None,
        *,
        replicas: Group = None,
        max_consecutive_skips: int | None = 100,
    ) -> None:
        self._named: dict[str, Any] = {}
        try:
            self._named = arguments.named_tensors(model, "model")
            self._policy = as_policy(max_norm)
            p = arguments.positive(norm_type, "norm_type")
            self._mode = arguments.choice(on_nonfinite, "on_nonfinite", ("skip", "raise", "poison"))
            self._grad_of = arguments.callback(grad_of, "grad_of")
            self._wants_norms = arguments.flag(per_parameter, "per_parameter")
            limit = max_consecutive_skips
            self._skips = Skips(
                None if limit is None else arguments.whole(limit, "max_consecutive_skips", 0)
            )
            if backend is not None and grad_of is None:
                for device in {parameter.device for parameter in self._named.values()}:
                    kernels_for(backend_name(backend), device)
            elif backend is not None:  # the gradients may be on any device
                backend_name(backend)
            counts = arguments.callback(counted, "counted") or (lambda name, parameter: True)
            each = self._wants_norms or self._policy.per_parameter
            own = Entry(
                {name: bool(counts(name, parameter)) for name, parameter in self._named.items()},
                any(t.dtype in (torch.float64, torch.complex128) for t in self._named.values()),
                f"norm_type={p}, {self._mode}, per_parameter={each}, {self._policy.name}",
                None,
            )
        except Exception as error:
            topology = topology_of(list(self._named.values()), group, replicas)
            agree(topology, Entry({}, False, "", f"{type(error).__name__}: {error}"))
            raise
        agreed = agree(topology_of(list(self._named.values()), group, replicas), own)
        if agreed.error:
            raise RuntimeError(f"cannot construct the Clipper: {agreed.error}")
        if not agreed.names:
            raise ValueError("model has no parameters; if it is a generator, it was already used")
        self._survey = Survey(self._named, own, agreed, p, each, group, replicas, backend)
        self._dtype = torch.float64 if agreed.wide else torch.float32
        initial = self._policy.initial_state(len(agreed.names))
        self._state: State = {key: value.clone() for key, value in initial.items()}
        self._move_state(self._survey.home)

    @property
    def skipped_steps(self) -> int:
        """How many steps have been skipped in all. Waits for the device."""
        return int(self._skips.counts["total"])

    def clip_(self, loss_scale: Number | None = None, unscale: bool = True) -> Report:
        """Clip in place. Step the optimizer only if the report's `skipped` is false.

        With `loss_scale` the norm is that of the unscaled gradients, and the same write takes the
        scale off, unless `unscale` is false.
        """
        if is_compiling():
            return torch.compiler.disable(self.clip_)(loss_scale, unscale)
        with self._sharing_errors():
            scale = arguments.loss_scale(loss_scale)
            unscale = arguments.flag(unscale, "unscale")
            gathered = self._survey.gather(gradients_of(self._named, self._grad_of))
            measured = self._survey.measure(gathered, [])
            if gathered.half and unscale and scale is not None:
                warnings.warn(
                    "unscaling fp16 gradients in place flushes small ones to zero; pass "
                    "unscale=False, or use gradnorm.MasterGrads",
                    stacklevel=2,
                )
        report = self._finish(gathered, measured, scale, unscale)
        self._skips.watch()
        return report

    def step(
        self, optimizer: Optimizer | Iterable[Optimizer], scaler: GradScaler | None = None
    ) -> Report:
        """Clip, then step unless the step is skipped.

        It replaces `scaler.unscale_`, the clip and `scaler.step`. Call `scaler.update()` after it.
        """
        if is_compiling():
            return torch.compiler.disable(self.step)(optimizer, scaler)
        report, optimizers, scaling, still_scaled = self._prepare(optimizer, scaler)
        seen = stepping.step_unless(report.skipped, optimizers, still_scaled)
        if scaling:
            scaling.finish(report.found_nonfinite, stepped=True)
        self._skips.watch(may_sync=seen)
        return report

    def state_dict(self) -> dict[str, Any]:
        """A copy of the policy's state and the skip counts. It is the same on every rank."""
        return checkpoint.stamped(
            "Clipper",
            policy=self._policy.name,
            names=list(self._survey.names) if self._policy.per_parameter else [],
            state={key: value.to("cpu", copy=True) for key, value in self._state.items()},
            skips={key: value.to("cpu", copy=True) for key, value in self._skips.counts.items()},
        )

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load all of it or, with a ValueError that says why, none."""
        checkpoint.require_like(state_dict, self.state_dict())
        for part, tensors in (("state", self._state), ("skips", self._skips.counts)):
            for key, tensor in tensors.items():
                tensor.copy_(state_dict[part][key])
        self._skips.restart()

    @contextmanager
    def _sharing_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._survey.announce_failure()
            raise

    def _move_state(self, device: torch.device) -> None:
        if self._skips.counts["run"].device != device:
            with torch.inference_mode(False):
                for tensors in (self._state, self._skips.counts):
                    tensors.update({key: move(value, device) for key, value in tensors.items()})

    def _prepare(
        self, optimizer: Any, scaler: GradScaler | None
    ) -> tuple[Report, list[Optimizer], stepping.Scaling | None, Tensor | None]:
        """All that comes before the step. Last is the loss scale, if fp16 gradients keep it."""
        with self._sharing_errors():
            optimizers = stepping.listed_optimizers(optimizer)
            scaling = None
            if scaler is not None and scaler.is_enabled():
                scaling = stepping.Scaling(scaler, optimizers)
            scale = scaling.scale if scaling else None
            gradients = gradients_of(self._named, self._grad_of)
            if scale is not None:
                buffered = self._named.values() if self._grad_of else None
                stepping.require_same_gradients(gradients, optimizers, buffered)
            gathered = self._survey.gather(gradients)
            if gathered.half and scale is not None and not all(map(stepping.is_fused, optimizers)):
                raise ValueError(
                    "fp16 gradients cannot be unscaled in place; give the optimizer the fp32 "
                    "parameters of gradnorm.MasterGrads(model), or use a fused optimizer"
                )
            measured = self._survey.measure(gathered, scaling.overflows if scaling else [])
        report = self._finish(gathered, measured, scale, not gathered.half)
        return report, optimizers, scaling, scale if gathered.half else None

    def _finish(
        self, gathered: Gathered, measured: Measured, loss_scale: Number | None, unscale: bool
    ) -> Report:
        """Join, decide and apply."""
        survey = self._survey
        norm, norms, present, faults = survey.join(gathered, measured)
        self._move_state(norm.device)
        scale = None if loss_scale is None else divisor(loss_scale, norm.device)
        if scale is not None:
            norm = norm / scale
            norms = norms / scale if norms is not None and survey.per_parameter else norms
        # Across ranks only the parameters' dtypes are agreed on, and all must judge alike.
        dtype = torch.float64 if gathered.wide and faults is None else self._dtype
        total = norm.to(dtype)
        nonfinite = ~(total < torch.inf)
        shown = norms if self._policy.per_parameter else None
        decision = self._policy.decide(self._state, norm, shown)
        verdict = decide(
            decision, norm, shown, nonfinite, scale if unscale else None, self._mode == "poison"
        )
        report = Report(
            total,
            decision.max_norm.to(dtype, copy=True),
            verdict.coefficient.to(dtype),
            nonfinite,
            verdict.skipped,
            Details(survey.names, survey.p, norms, present, faults, self._wants_norms),
        )
        if self._mode == "raise" and nonfinite:
            raise RuntimeError(f"{describe_faults(report)}; nothing was changed")
        if verdict.factor.ndim:
            write = Write(Action.SCALE_EACH, survey.own(verdict.factor))
        else:
            write = Write(Action.SCALE, verdict.factor)
        advance(self._state, decision, nonfinite)
        self._skips.count(verdict.skipped)
        apply(gathered, write)
        return report
