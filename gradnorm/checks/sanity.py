"""The checks of a whole training step."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import count
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .. import arguments
from ..clipper.guard import listed_optimizers
from ..distributed.failures import sharing_failure
from ..distributed.topology import Group, process_group
from ..master.grads import counterparts, data_parallel_group, masters_of, share_gradients
from ..pipeline import GradOf
from . import local, replicas
from .asserts import named_parameters, tolerance
from .failure import CheckFailed
from .local import Named, Probe
from .outcome import audience, conclude, conclude_as_failed
from .replicas import Plan

MOMENTS = {
    "before_backward": ("weights", "zeroed", "lr"),
    "after_backward": ("have_grads", "finite"),
    "before_step": ("gradients", "weights", "optimizer"),
    "after_step": ("zeroed",),
}
_CHECKS = tuple(dict.fromkeys(check for checks in MOMENTS.values() for check in checks))


class SanityChecks:
    """Call each of the four moments once a step, on all ranks together.

    Args:
        model: a module, MasterGrads, parameters or named parameters.
        optimizer: its state is compared across `group`.
        scheduler: if given, the learning rates must be the ones that it set.
        group: the data-parallel ranks, whose copies must agree. DDP and DTensors bring their own.
        tied: for each tied weight here, its name and the group that shares it. Where ranks name it
            differently, give `(group, common name)`.
        notify: further ranks that should raise too, such as the other pipeline stages.
        grad_of: a parameter's gradient, when it is not `parameter.grad`.
        every: check the first step, and then every so many.
        on_failure: "raise" or "warn".
        without: checks to leave out, of "weights", "zeroed", "lr", "have_grads", "finite",
            "gradients" and "optimizer".
        rtol: the relative tolerance between ranks. With both at 0, every bit must agree.
        atol: the absolute tolerance.
        enabled: can be changed at any time, on all ranks alike.

    Example:
        >>> model = torch.nn.Linear(2, 1)
        >>> checks = gradnorm.checks.SanityChecks(model, torch.optim.SGD(model.parameters()))
        >>> checks.before_backward()
        >>> model(torch.ones(2)).backward()
        >>> checks.after_backward()
    """

    def __init__(
        self,
        model: Any,
        optimizer: Optimizer,
        scheduler: Any = None,
        *,
        group: Group = None,
        tied: Mapping[str, Any] | None = None,
        notify: Group = None,
        grad_of: GradOf | None = None,
        every: int = 1,
        on_failure: str = "raise",
        without: Iterable[str] = (),
        rtol: float = 0,
        atol: float = 0,
        enabled: bool = True,
    ) -> None:
        self.enabled = arguments.flag(enabled, "enabled")
        self._named, self._masters = named_parameters(model), masters_of(model)
        if not self._named:
            raise ValueError("model has no parameters; if it is a generator, it was already used")
        (self._optimizer,), self._scheduler = listed_optimizers([optimizer]), scheduler
        if scheduler is not None and not hasattr(scheduler, "get_last_lr"):
            raise TypeError(
                f"scheduler must have get_last_lr(), and a {type(scheduler).__name__} has none"
            )
        self._group = process_group(data_parallel_group(model) if group is None else group)
        self._notify = process_group(notify, "notify")
        self._tied: dict[str, tuple[str, Any]] = {}
        for name, sharing in (tied or {}).items():
            shared, label = sharing if isinstance(sharing, tuple) else (sharing, name)
            if name not in self._named or shared is None:
                raise ValueError(
                    f"tied needs a parameter of the model and its group, not {name!r}: {shared}"
                )
            self._tied[name] = label, process_group(shared, f"tied[{name!r}]")
        self._grad_of = arguments.callback(grad_of, "grad_of")
        self._every = arguments.integer(every, "every", 1)
        self._warn = arguments.choice(on_failure, "on_failure", ("raise", "warn")) == "warn"
        left_out = [without] if isinstance(without, str) else without
        self._without = {arguments.choice(check, "without", _CHECKS) for check in left_out}
        self._tolerance = tolerance(rtol, atol)
        self._calls = {moment: count() for moment in MOMENTS}
        self._added: dict[str, list[Callable[[], object]]] = {moment: [] for moment in MOMENTS}

    def add(self, moment: str, check: Callable[[], object]) -> None:
        """Add a check of your own.

        Args:
            moment: "before_backward", "after_backward", "before_step" or "after_step".
            check: takes no arguments, and fails by raising or by returning False or a message.
        """
        if not callable(check):
            raise TypeError(f"check must be a function with no arguments, not {check!r}")
        self._added[arguments.choice(moment, "moment", tuple(MOMENTS))].append(check)

    def before_backward(self) -> None:
        """Weights agree, gradients are zero or absent, and learning rates match the scheduler."""
        self._run("before_backward")

    def after_backward(self) -> None:
        """Every trainable parameter has a gradient, and none holds NaN or inf."""
        self._run("after_backward")

    def before_step(self) -> None:
        """Gradients, weights and optimizer state agree, the tied ones too."""
        self._run("before_step")

    def after_step(self) -> None:
        """Gradients are cleared, so call it after zero_grad()."""
        self._run("after_step")

    def _run(self, moment: str) -> None:
        if not self.enabled or next(self._calls[moment]) % self._every:
            return
        checks = set(MOMENTS[moment]) - self._without
        # From the parameters alone, so that a rank that fails below meets the others all the same.
        compares = not checks.isdisjoint({"weights", "gradients", "optimizer"})
        groups = [group for _, group in self._tied.values()]
        groups += self._copies(self._named, "") if compares else []
        groups += [*audience(self._named.values(), self._group), *audience((), self._notify)]
        with sharing_failure(partial(conclude_as_failed, moment, groups)):
            if self._masters:
                share_gradients(self._masters)
            probes = [*self._probes(checks), *map(_probe_of, self._added[moment])]
            comparisons = replicas.compared(replicas.merged(self._plans(checks)), self._tolerance)
        try:
            conclude(moment, probes=probes, comparisons=comparisons, groups=groups)
        except CheckFailed as failure:
            if not self._warn:
                raise
            warnings.warn(str(failure), stacklevel=3)

    def _probes(self, checks: set[str]) -> Iterator[Probe]:
        if "have_grads" in checks:
            yield local.have_grads(self._named, self._grad_of)
        if "finite" in checks:
            yield local.finite(local.gradients(self._named, self._grad_of))
        if "zeroed" in checks:
            yield from local.zeroed(self._named, self._grad_of)
        if "lr" in checks and self._scheduler is not None:
            yield from local.learning_rates(self._optimizer, self._scheduler)

    def _copies(self, tensors: Named, what: str) -> Plan:
        renamed = {what + name: tensor for name, tensor in tensors.items()}
        across = replicas.plan(renamed, self._group, self._named.values())
        return replicas.merged([replicas.tied_plan(tensors, self._tied, what), across])

    def _plans(self, checks: set[str]) -> Iterator[Plan]:
        masters = counterparts(self._masters, self._named) if self._masters else {}
        if "weights" in checks:
            yield self._copies(self._named, "")
            if masters:
                yield self._copies(masters, "master or model copy of ")
        if "gradients" in checks:
            yield self._copies(local.gradients(self._named, self._grad_of), "gradient of ")
        if "optimizer" in checks:
            names = {id(p): name for name, p in [*self._named.items(), *masters.items()]}
            yield replicas.plan(replicas.optimizer_state(self._optimizer, names), self._group)


def _probe_of(check: Callable[[], object]) -> Probe:
    name = getattr(check, "__name__", repr(check))
    try:
        result = check()
    except Exception as error:  # the other ranks must hear of it, whatever it is
        result = f"raised {error!r}"
    if result is None or isinstance(result, str):
        return local.known([(name, result)] if result else [])
    return Probe(
        ~result.all() if isinstance(result, Tensor) else not result,
        lambda: [(name, "returned False")],
    )
