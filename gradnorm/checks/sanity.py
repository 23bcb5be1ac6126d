"""The checks of a whole training step."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import count
from operator import is_
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .. import arguments
from ..distributed.failures import sharing_failure
from ..distributed.flat_shards import sharding_of
from ..distributed.topology import Group, process_group
from ..master.grads import counterparts, data_parallel_group, masters_of
from ..pipeline import GradOf
from ..stepping.pairing import listed_optimizers
from ..tensors import dtensor_type, stepped_parameters
from . import local, replicas
from .asserts import named_buffers, tolerance
from .failure import CheckFailed
from .local import NO_GRADIENTS, NO_TENSORS, Named, Probe, any_values, device_of
from .outcome import Audience, conclude, conclude_as_failed, groups_of, refuse_capture
from .replicas import TensorsByGroup

MOMENTS = {
    "before_backward": ("weights", "zeroed", "lr"),
    "after_backward": ("have_grads", "finite"),
    "before_step": ("gradients", "weights", "optimizer"),
    "after_step": ("zeroed",),
}
_CHECKS = tuple(dict.fromkeys(check for checks in MOMENTS.values() for check in checks))


class SanityChecks:
    """Call each of the four moments once a step, on all ranks together.

    A moment that finds no gradients or no weights on any rank warns that it checked nothing.

    Args:
        model: a module, MasterGrads, parameters or named parameters. The first two are followed
            when their parameters are replaced.
        optimizer: its state is compared across `group`.
        scheduler: if given, the learning rates must be the ones that it set.
        group: the data-parallel ranks, whose copies must agree. DDP, FSDP and DTensors bring
            their own.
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
        buffers: whether "weights" compares the module's buffers too.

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
        buffers: bool = False,
    ) -> None:
        self.enabled = arguments.flag(enabled, "enabled")
        self._model = model if hasattr(model, "named_parameters") else None
        self._named = arguments.named_tensors(model, "model")
        self._sharding = sharding_of([model], list(self._named.values()))
        self._buffers = arguments.flag(buffers, "buffers")
        if self._buffers:
            named_buffers(model)
        if not self._named and group is None and notify is None:  # a pipeline stage may be empty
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
        if not self.enabled:
            return
        refuse_capture(moment)
        if next(self._calls[moment]) % self._every:
            return
        checks = set(MOMENTS[moment]) - self._without
        audience = Audience(self._groups(checks), device_of(self._named.values()))
        with sharing_failure(partial(conclude_as_failed, moment, audience)):
            if self._follow_model():
                audience.groups = self._groups(checks)
                audience.device = device_of(self._named.values())
            gradients = None
            if not checks.isdisjoint({"finite", "gradients"}):
                gradients = local.gradients(self._named, self._grad_of)
            probes = [*self._probes(checks, gradients), *map(_probe_of, self._added[moment])]
            plan = replicas.merged(self._plans(checks, gradients))
            comparisons = replicas.compared(plan, self._tolerance)
        if gradients is not None:
            looked, empty = gradients.any_values(), NO_GRADIENTS
        elif "weights" in checks:
            looked, empty = any_values(self._named.values()), NO_TENSORS
        else:
            looked, empty = bool(self._named), NO_TENSORS
        try:
            if not conclude(
                moment, probes=probes, comparisons=comparisons, audience=audience, looked=looked
            ):
                warnings.warn(f"{moment}: the model {empty}", stacklevel=3)
        except CheckFailed as failure:
            if not self._warn:
                raise
            warnings.warn(str(failure), stacklevel=3)

    def _follow_model(self) -> bool:
        """Reads the model again, and returns whether its parameters have changed."""
        if self._model is None:
            return False
        known = self._named.values()
        # From forward to backward, FSDP puts stand-ins in the place of the real parameters.
        sharded = self._sharding.groups or self._sharding.replica_groups
        if sharded or any(isinstance(p, dtensor_type() or ()) for p in known):
            stepped = stepped_parameters([self._optimizer])
            if masters_of(self._model) is None and set(map(id, known)) >= set(map(id, stepped)):
                return False
        named = dict(self._model.named_parameters())
        if list(named) == list(self._named) and all(map(is_, named.values(), known)):
            return False
        named = arguments.named_tensors(named, "model")
        if lost := self._tied.keys() - named.keys():
            raise ValueError(f"tied names {sorted(lost)}, which the model no longer has")
        self._named, self._sharding = named, sharding_of([self._model], list(named.values()))
        return True

    def _groups(self, checks: set[str]) -> list[Any]:
        """From the parameters alone, so that a rank that fails meets the others all the same."""
        groups = [group for _, group in self._tied.values()]
        if not checks.isdisjoint({"weights", "gradients", "optimizer"}):
            groups += self._copies(self._named, "")
        groups += groups_of(self._named.values(), self._group)
        groups += [*self._sharding.groups, *self._sharding.replica_groups]
        return groups + groups_of((), self._notify)

    def _probes(self, checks: set[str], gradients: local.Gradients | None) -> Iterator[Probe]:
        if "have_grads" in checks:
            yield local.have_grads(self._named, self._grad_of)
        if "finite" in checks and gradients is not None:
            yield local.finite(gradients)
        if "zeroed" in checks:
            yield from local.zeroed(self._named, self._grad_of)
        if "lr" in checks and self._scheduler is not None:
            yield from local.learning_rates(self._optimizer, self._scheduler)

    def _across(self, tensors: Named, owners: Named) -> TensorsByGroup:
        return replicas.plan(tensors, self._group, owners=owners, sharding=self._sharding)

    def _copies(self, tensors: Named, what: str) -> TensorsByGroup:
        """For tensors by the names of their parameters."""
        renamed = {what + name: tensor for name, tensor in tensors.items()}
        across = self._across(renamed, dict(zip(renamed, self._named.values())))
        return replicas.merged([replicas.tied_plan(tensors, self._tied, what), across])

    def _plans(
        self, checks: set[str], gradients: local.Gradients | None
    ) -> Iterator[TensorsByGroup]:
        if checks.isdisjoint({"weights", "gradients", "optimizer"}):
            return
        owner = masters_of(self._model)
        masters = counterparts(owner, self._named) if owner else {}
        if "weights" in checks:
            yield self._copies(self._named, "")
            if masters:
                yield self._copies(masters, "master or model copy of ")
            if self._buffers:
                yield from self._buffer_plans()
        if "gradients" in checks and gradients is not None:
            yield self._copies(dict(zip(*gradients)), "gradient of ")
        if "optimizer" in checks:
            names = {id(p): name for name, p in [*self._named.items(), *masters.items()]}
            state = replicas.optimizer_state(self._optimizer, names)
            yield self._across(state.tensors, state.flat_owners)

    def _buffer_plans(self) -> Iterator[TensorsByGroup]:
        buffers = named_buffers(self._model)
        if self._group is not None:
            yield self._across(buffers, buffers)
            return
        # FSDP shards no buffer, so all ranks that share the parameters hold a copy.
        sharing = [*self._sharding.groups, *self._sharding.replica_groups]
        for group in groups_of(self._named.values(), *sharing):
            yield replicas.plan(buffers, group, owners=buffers, sharding=self._sharding)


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
