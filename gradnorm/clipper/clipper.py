"""The safe step of a training loop, in one read of the gradients and at most one write."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.compiler import is_compiling
from torch.optim import Optimizer

from .. import arguments, checkpoint
from ..arguments import Number
from ..backends import backend_name, kernels_for
from ..backends.base import Action, Write
from ..distributed.failures import sharing_failure
from ..distributed.names import Description, Names, agree
from ..distributed.shards import topology_of
from ..distributed.topology import Group
from ..pipeline import GradOf, Pipeline, gradients_of
from ..policies.base import Policy, State, as_policy
from ..stages.apply import apply
from ..stages.decide import advance, decide, divisor
from ..stages.gather import Gathered
from ..stages.measure import Measured
from ..tensors import CPU, FP64_DTYPES, move
from .optimizers import is_fused, listed_optimizers, require_same_gradients, step_unless
from .report import Details, Report, describe_faults
from .scaler import Scaling
from .skips import Skips


class Clipped(NamedTuple):
    report: Report
    optimizers: list[Optimizer]
    scaling: Scaling | None
    remaining_scale: Tensor | None  # the loss scale that fp16 gradients still carry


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

        def agreed_on(own: Description) -> Description:
            return agree(topology_of(list(self._named.values()), group, replicas), own)

        with sharing_failure(
            lambda error: agreed_on(Description({}, error=f"{type(error).__name__}: {error}"))
        ):
            self._named = arguments.named_tensors(model, "model")
            self._policy = as_policy(max_norm)
            p = arguments.positive(norm_type, "norm_type")
            self._mode = arguments.choice(on_nonfinite, "on_nonfinite", ("skip", "raise", "poison"))
            self._grad_of = arguments.callback(grad_of, "grad_of")
            self._wants_norms = arguments.flag(per_parameter, "per_parameter")
            limit = max_consecutive_skips
            self._skips = Skips(
                None if limit is None else arguments.integer(limit, "max_consecutive_skips", 0)
            )
            if backend is not None and grad_of is None:
                for device in {parameter.device for parameter in self._named.values()}:
                    kernels_for(backend_name(backend), device)
            elif backend is not None:  # the gradients may be on any device
                backend_name(backend)
            counts = arguments.callback(counted, "counted") or (lambda name, parameter: True)
            each = self._wants_norms or self._policy.per_parameter
            own = Description(
                {name: bool(counts(name, parameter)) for name, parameter in self._named.items()},
                has_fp64=any(t.dtype in FP64_DTYPES for t in self._named.values()),
                settings=f"norm_type={p}, {self._mode}, per_parameter={each}, {self._policy.name}",
            )
        agreed = agreed_on(own)
        if agreed.error:
            raise RuntimeError(f"cannot construct the Clipper: {agreed.error}")
        if not agreed.counted:
            raise ValueError("model has no parameters; if it is a generator, it was already used")
        parameters = tuple(self._named.values())
        self._device = parameters[0].device if parameters else CPU
        self._names = Names(own, agreed, self._device)
        self._pipeline = Pipeline(
            items=parameters,
            of_parameters=True,
            p=p,
            backend=backend,
            group=group,
            replicas=replicas,
            counted=None if all(own.counted.values()) else bytes(own.counted.values()),
            names=self._names,
            per_parameter=each,
        )
        self._dtype = torch.float64 if agreed.has_fp64 else torch.float32
        initial = self._policy.initial_state(len(agreed.counted))
        self._state: State = {key: value.clone() for key, value in initial.items()}
        self._move_state(self._device)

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
        with sharing_failure(self._pipeline.join_as_failed):
            scale = arguments.loss_scale(loss_scale)
            unscale = arguments.flag(unscale, "unscale")
            gathered = self._gather(gradients_of(self._named, self._grad_of))
            measured = self._pipeline.measure(gathered)
            if gathered.has_fp16 and unscale and scale is not None:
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
        seen = step_unless(report.skipped, optimizers, still_scaled)
        if scaling:
            scaling.finish(report.found_nonfinite, stepped=True)
        self._skips.watch(may_sync=seen)
        return report

    def before_step(self, optimizer: Optimizer, scaler: GradScaler | None = None) -> Report:
        """Unscale and clip for a trainer that steps the optimizer, and its scaler, by itself.

        A skipped step loses its gradients, so that the optimizer does nothing.
        """
        report, _, scaling, remaining_scale = self._prepare(optimizer, scaler)
        skipped = bool(report.skipped)
        if scaling and (skipped or remaining_scale is None):
            scaling.finish(report.found_nonfinite, stepped=False)
        if skipped:
            optimizer.zero_grad(set_to_none=True)
        self._skips.watch(may_sync=skipped)
        return report

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_survey" not in state:
            vars(self).update(state)
            return
        # Pickled by release 0.1.0.
        survey, skips = vars(state["_survey"]), vars(state["_skips"])
        counted = dict(zip(state["_named"], survey["_counted"] or ()))
        Clipper.__init__(
            self,
            state["_named"],
            state["_policy"],
            norm_type=survey["p"],
            on_nonfinite=state["_mode"],
            counted=lambda name, _: counted.get(name, True),
            grad_of=state["_grad_of"],
            per_parameter=state["_wants_norms"],
            backend=survey["_backend"],
            max_consecutive_skips=skips["limit"],
        )
        self.load_state_dict(
            self.state_dict() | {"state": state["_state"], "skips": skips["counts"]}
        )

    def state_dict(self) -> dict[str, Any]:
        """A copy of the policy's state and the skip counts. It is the same on every rank."""
        return checkpoint.stamped(
            "Clipper",
            policy=self._policy.name,
            names=list(self._names.all) if self._policy.per_parameter else [],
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

    def _gather(self, gradients: list[Any]) -> Gathered:
        gathered = self._pipeline.gather(gradients, write=True)
        if gathered.missing == len(gradients) and not gathered.topology.groups:
            warnings.warn(
                "the Clipper found no gradients. Call it after backward(), and construct it "
                "after anything that replaces the model's parameters",
                stacklevel=3,
            )
            gathered.device = self._device
        return gathered

    def _move_state(self, device: torch.device) -> None:
        if self._skips.counts["run"].device != device:
            with torch.inference_mode(False):
                for tensors in (self._state, self._skips.counts):
                    tensors.update({key: move(value, device) for key, value in tensors.items()})

    def _prepare(self, optimizer: Any, scaler: GradScaler | None) -> Clipped:
        """All that comes before the optimizers step."""
        with sharing_failure(self._pipeline.join_as_failed):
            optimizers = listed_optimizers(optimizer)
            scaling = None
            if scaler is not None and scaler.is_enabled():
                scaling = Scaling(scaler, optimizers)
            scale = scaling.scale if scaling else None
            gradients = gradients_of(self._named, self._grad_of)
            if scale is not None:
                buffered = self._named.values() if self._grad_of else None
                require_same_gradients(gradients, optimizers, buffered)
            gathered = self._gather(gradients)
            if gathered.has_fp16 and scale is not None and not all(map(is_fused, optimizers)):
                raise ValueError(
                    "fp16 gradients cannot be unscaled in place; give the optimizer the fp32 "
                    "parameters of gradnorm.MasterGrads(model), or use a fused optimizer"
                )
            measured = self._pipeline.measure(gathered)
            for flag in scaling.overflows if scaling else ():
                seen = move(flag, measured.total.device).view(()) > 0
                measured = measured._replace(
                    total=measured.total + torch.where(seen, math.inf, 0.0)
                )
        report = self._finish(gathered, measured, scale, not gathered.has_fp16)
        remaining = scale if gathered.has_fp16 else None
        return Clipped(report, optimizers, scaling=scaling, remaining_scale=remaining)

    def _finish(
        self, gathered: Gathered, measured: Measured, loss_scale: Number | None, unscale: bool
    ) -> Report:
        """Join, decide and apply."""
        pipeline = self._pipeline
        norm, _, norms, present, faults = pipeline.join(gathered, measured)
        self._move_state(norm.device)
        scale = None if loss_scale is None else divisor(loss_scale, norm.device)
        if scale is not None:
            norm = norm / scale
            norms = norms / scale if norms is not None and pipeline.per_parameter else norms
        # Across ranks only the parameters' dtypes are agreed on, and all must judge alike.
        dtype = torch.float64 if gathered.has_fp64 and faults is None else self._dtype
        total = norm.to(dtype)
        nonfinite = ~(total < torch.inf)
        shown = norms if self._policy.per_parameter else None
        decision = self._policy.decide(self._state, norm, shown)
        factors = decide(
            decision,
            norm=norm,
            norms=shown,
            nonfinite=nonfinite,
            scale=scale if unscale else None,
            poison=self._mode == "poison",
        )
        report = Report(
            total,
            decision.max_norm.to(dtype, copy=True),
            factors.coefficient.to(dtype),
            nonfinite,
            factors.skipped,
            Details(
                self._names.all,
                pipeline.p,
                norms=norms,
                present=present,
                faults=faults,
                wanted=self._wants_norms,
            ),
        )
        if self._mode == "raise" and nonfinite:
            raise RuntimeError(f"{describe_faults(report)}; nothing was changed")
        if factors.factor.ndim:
            write = Write(Action.SCALE_EACH, self._names.by_slot(factors.factor))
        else:
            write = Write(Action.SCALE, factors.factor)
        advance(self._state, decision, nonfinite)
        self._skips.count(factors.skipped)
        apply(gathered, write)
        return report
