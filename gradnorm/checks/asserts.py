"""Each check on its own.

`model` is a module, MasterGrads, parameters or named parameters. With a `group`, or with DTensors,
all their ranks call the check together, and all raise CheckFailed if it fails on any.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

from .. import arguments
from ..master import masters_of
from ..stages.topology import Group, process_group
from ..survey import GradOf
from . import local, replicas
from .compare import Tolerance
from .local import Named, Probe
from .verdict import audience, sharing_errors, verdict


def parameters_of(model: Any) -> Named:
    if masters := masters_of(model):
        masters._share_gradients()  # lets the model see the optimizer's zero_grad()
    return arguments.named_tensors(model, "model")


def tolerance(rtol: float, atol: float) -> Tolerance:
    return Tolerance(arguments.bounded(rtol, "rtol", 0), arguments.bounded(atol, "atol", 0))


def _check_locally(
    check: str, model: Any, group: Group, probe: Callable[[Named], Iterable[Probe]]
) -> None:
    groups = audience((), process_group(group))
    with sharing_errors(check, groups):
        named = parameters_of(model)
        groups[:] = audience(named.values(), *groups)
        probes = list(probe(named))
    verdict(check, probes, {}, groups)


def _check_copies(check: str, tensors: Callable[[], Named], group: Group, *limits: float) -> None:
    group = process_group(dist.group.WORLD if group is None else group)
    groups = audience((), group)
    with sharing_errors(check, groups):
        named = tensors()
        plan = replicas.plan(named, group)
        groups[:] = [*plan, *audience(named.values(), group)]
        comparisons = replicas.compared(plan, tolerance(*limits))
    verdict(check, [], comparisons, groups)


def assert_finite(model: Any, *, group: Group = None, grad_of: GradOf | None = None) -> None:
    """No gradient holds NaN or inf."""
    _check_locally("assert_finite", model, group, lambda named: [local.finite(named, grad_of)])


def assert_zeroed(model: Any, *, group: Group = None, grad_of: GradOf | None = None) -> None:
    """Every gradient, and every accumulator of `grad_of`, is zero or absent."""
    _check_locally("assert_zeroed", model, group, lambda named: local.zeroed(named, grad_of))


def assert_all_have_grads(
    model: Any, *, group: Group = None, grad_of: GradOf | None = None
) -> None:
    """Every trainable parameter has a gradient."""
    _check_locally(
        "assert_all_have_grads", model, group, lambda named: [local.have_grads(named, grad_of)]
    )


def assert_lr_synced(optimizer: Optimizer, scheduler: Any, *, group: Group = None) -> None:
    """Every parameter group has the learning rate that the scheduler last set."""
    _check_locally(
        "assert_lr_synced", (), group, lambda _: local.learning_rates(optimizer, scheduler)
    )


def assert_synced(named_tensors: Any, group: Group, *, rtol: float = 0, atol: float = 0) -> None:
    """The tensors are the same on all ranks of `group`: to the bit, unless a tolerance is given.

    A DTensor is compared with its replicas alone. As in torch.distributed, None is the world.
    """
    _check_copies(
        "assert_synced",
        lambda: arguments.named_tensors(named_tensors, "named_tensors", repeats=True),
        group,
        rtol,
        atol,
    )


def assert_optimizer_synced(
    optimizer: Optimizer, group: Group, *, rtol: float = 0, atol: float = 0
) -> None:
    """`assert_synced` for the optimizer's state and learning rates."""
    _check_copies(
        "assert_optimizer_synced",
        lambda: replicas.optimizer_state(optimizer, {}),
        group,
        rtol,
        atol,
    )
