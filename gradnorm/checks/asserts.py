"""Each check on its own."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

from .. import arguments
from ..distributed.failures import sharing_failure
from ..distributed.topology import Group, process_group
from ..master.grads import masters_of, share_gradients
from ..pipeline import GradOf
from . import local, replicas
from .compare import Tolerance
from .local import Named, Probe
from .outcome import audience, conclude, conclude_as_failed


def named_parameters(model: Any) -> Named:
    if masters := masters_of(model):
        share_gradients(masters)
    return arguments.named_tensors(model, "model")


def tolerance(rtol: float, atol: float) -> Tolerance:
    return Tolerance(arguments.bounded(rtol, "rtol", 0), arguments.bounded(atol, "atol", 0))


def _check_locally(
    check: str, model: Any, group: Group, probe: Callable[[Named], Iterable[Probe]]
) -> None:
    groups = audience((), process_group(group))
    with sharing_failure(partial(conclude_as_failed, check, groups)):
        named = named_parameters(model)
        groups[:] = audience(named.values(), *groups)
        probes = list(probe(named))
    conclude(check, probes=probes, comparisons={}, groups=groups)


def _check_copies(
    check: str, tensors: Callable[[], Named], *, group: Group, rtol: float, atol: float
) -> None:
    group = process_group(dist.group.WORLD if group is None else group)
    groups = audience((), group)
    with sharing_failure(partial(conclude_as_failed, check, groups)):
        named = tensors()
        plan = replicas.plan(named, group)
        groups[:] = [*plan, *audience(named.values(), group)]
        comparisons = replicas.compared(plan, tolerance(rtol, atol))
    conclude(check, probes=[], comparisons=comparisons, groups=groups)


def assert_finite(model: Any, *, group: Group = None, grad_of: GradOf | None = None) -> None:
    """Raise CheckFailed if a gradient holds NaN or inf.

    Args:
        model: a module, MasterGrads, parameters or named parameters.
        group: ranks that make this call together, and all raise CheckFailed if it fails on any.
            The ranks of DTensors do so without it.
        grad_of: gives the gradient of `(name, parameter)`, when it is not `parameter.grad`.

    Example:
        >>> weight = torch.nn.Parameter(torch.zeros(2))
        >>> weight.grad = torch.tensor([1.0, torch.nan])
        >>> gradnorm.checks.assert_finite({"weight": weight})
        Traceback (most recent call last):
        gradnorm.checks.failure.CheckFailed: assert_finite failed:
          'weight' has NaN in its gradient
    """
    _check_locally(
        "assert_finite", model, group, lambda named: [local.finite(local.gradients(named, grad_of))]
    )


def assert_zeroed(model: Any, *, group: Group = None, grad_of: GradOf | None = None) -> None:
    """Raise CheckFailed unless every gradient, and every buffer of `grad_of`, is zero or absent.

    Args:
        model: a module, MasterGrads, parameters or named parameters.
        group: ranks that make this call together, and all raise CheckFailed if it fails on any.
            The ranks of DTensors do so without it.
        grad_of: gives the gradient of `(name, parameter)`, when it is not `parameter.grad`.
    """
    _check_locally("assert_zeroed", model, group, lambda named: local.zeroed(named, grad_of))


def assert_all_have_grads(
    model: Any, *, group: Group = None, grad_of: GradOf | None = None
) -> None:
    """Raise CheckFailed unless every trainable parameter has a gradient.

    Args:
        model: a module, MasterGrads, parameters or named parameters.
        group: ranks that make this call together, and all raise CheckFailed if it fails on any.
            The ranks of DTensors do so without it.
        grad_of: gives the gradient of `(name, parameter)`, when it is not `parameter.grad`.
    """
    _check_locally(
        "assert_all_have_grads", model, group, lambda named: [local.have_grads(named, grad_of)]
    )


def assert_lr_synced(optimizer: Optimizer, scheduler: Any, *, group: Group = None) -> None:
    """Raise CheckFailed unless every parameter group has the scheduler's learning rate.

    Args:
        optimizer: the optimizer whose parameter groups are checked.
        scheduler: anything with `get_last_lr()`.
        group: ranks that make this call together, and all raise if it fails on any.
    """
    _check_locally(
        "assert_lr_synced", (), group, lambda _: local.learning_rates(optimizer, scheduler)
    )


def assert_synced(named_tensors: Any, group: Group, *, rtol: float = 0, atol: float = 0) -> None:
    """Raise CheckFailed unless the tensors agree across ranks.

    Args:
        named_tensors: a module, a dict, pairs or tensors. A DTensor is compared with its replicas.
        group: the ranks that should agree. As in torch.distributed, None is the world.
        rtol: the relative tolerance. With both tolerances at 0, every bit must agree.
        atol: the absolute tolerance.
    """
    _check_copies(
        "assert_synced",
        lambda: arguments.named_tensors(named_tensors, "named_tensors", repeats=True),
        group=group,
        rtol=rtol,
        atol=atol,
    )


def assert_optimizer_synced(
    optimizer: Optimizer, group: Group, *, rtol: float = 0, atol: float = 0
) -> None:
    """Raise CheckFailed unless the optimizer's state and learning rates agree across ranks.

    Args:
        optimizer: this rank's optimizer.
        group: the ranks that should agree. As in torch.distributed, None is the world.
        rtol: the relative tolerance. With both tolerances at 0, every bit must agree.
        atol: the absolute tolerance.
    """
    _check_copies(
        "assert_optimizer_synced",
        lambda: replicas.optimizer_state(optimizer, {}),
        group=group,
        rtol=rtol,
        atol=atol,
    )
