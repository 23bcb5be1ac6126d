"""Each check on its own."""

from collections.abc import Callable
from functools import partial
from inspect import GEN_CLOSED, getgeneratorstate, isgenerator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from .. import arguments
from ..distributed.failures import sharing_failure
from ..distributed.flat_shards import sharding_of
from ..distributed.topology import Group, process_group
from ..master.grads import module_of
from ..pipeline import GradOf
from ..tensors import stepped_parameters
from . import local, replicas
from .compare import Tolerance
from .failure import CheckFailed, Problem
from .local import NO_GRADIENTS, NO_TENSORS, Named, Probe, any_values, device_of
from .outcome import Audience, conclude, conclude_as_failed, groups_of, refuse_capture


class _Findings(NamedTuple):
    probes: list[Probe]
    looked: bool  # whether this rank had anything to check


def tolerance(rtol: float, atol: float) -> Tolerance:
    return Tolerance(arguments.bounded(rtol, "rtol", 0), arguments.bounded(atol, "atol", 0))


def named_buffers(model: Any) -> Named:
    if not isinstance(module := module_of(model), nn.Module):
        raise TypeError(f"buffers=True needs a module, not a {type(model).__name__}")
    return dict(module.named_buffers())


def _spent(source: Any, name: str) -> list[Probe]:
    """This fails even beside ranks that have something to check, unlike an empty model."""
    spent = isgenerator(source) and getgeneratorstate(source) == GEN_CLOSED
    return [local.known([(name, "is a generator that was already used")])] if spent else []


def _check_locally(
    check: str, model: Any, find: Callable[[Named], _Findings], *, group: Group, empty: str
) -> None:
    """`empty` says what is wrong with `model` if no rank has anything to check."""
    refuse_capture(check)
    audience = Audience(groups_of((), process_group(group)))
    with sharing_failure(partial(conclude_as_failed, check, audience)):
        spent, named = _spent(model, "model"), arguments.named_tensors(model, "model")
        audience.device = device_of(named.values())
        audience.groups = groups_of(named.values(), *audience.groups)
        probes, looked = find(named)
    if not conclude(check, probes=spent + probes, comparisons={}, audience=audience, looked=looked):
        raise CheckFailed(check, [Problem("model", empty if named else NO_TENSORS)])


def _check_copies(
    check: str,
    source: Any,
    read: Callable[[], tuple[Named, Named]],
    *,
    group: Group,
    rtol: float,
    atol: float,
) -> None:
    """`read` gives the tensors of `source`, and the parameters that they belong to."""
    refuse_capture(check)
    group = process_group(dist.group.WORLD if group is None else group)
    audience = Audience(groups_of((), group))
    with sharing_failure(partial(conclude_as_failed, check, audience)):
        spent, (named, owners) = _spent(source, "named_tensors"), read()
        stepped = stepped_parameters([source]) if hasattr(source, "param_groups") else ()
        parameters = stepped or tuple(named.values())
        audience.device = device_of(parameters)
        sharding = sharding_of([source], parameters)
        plan = replicas.plan(named, group, owners=owners, sharding=sharding)
        audience.groups = [*plan, *groups_of(named.values(), group)]
        comparisons = replicas.compared(plan, tolerance(rtol, atol))
    looked = any_values(named.values())
    if not conclude(check, probes=spent, comparisons=comparisons, audience=audience, looked=looked):
        raise CheckFailed(check, [Problem("named_tensors", NO_TENSORS)])


def assert_finite(model: Any, *, group: Group = None, grad_of: GradOf | None = None) -> None:
    """Raise CheckFailed if a gradient holds NaN or inf, or if no rank has a gradient.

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

    def find(named: Named) -> _Findings:
        gradients = local.gradients(named, grad_of)
        return _Findings([local.finite(gradients)], looked=gradients.any_values())

    _check_locally("assert_finite", model, find, group=group, empty=NO_GRADIENTS)


def assert_zeroed(model: Any, *, group: Group = None, grad_of: GradOf | None = None) -> None:
    """Raise CheckFailed unless every gradient, and every buffer of `grad_of`, is zero or absent.

    Args:
        model: a module, MasterGrads, parameters or named parameters.
        group: ranks that make this call together, and all raise CheckFailed if it fails on any.
            The ranks of DTensors do so without it.
        grad_of: gives the gradient of `(name, parameter)`, when it is not `parameter.grad`.
    """

    def find(named: Named) -> _Findings:
        return _Findings(list(local.zeroed(named, grad_of)), looked=bool(named))

    _check_locally("assert_zeroed", model, find, group=group, empty=NO_TENSORS)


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

    def find(named: Named) -> _Findings:
        trainable = any(parameter.requires_grad for parameter in named.values())
        return _Findings([local.have_grads(named, grad_of)], looked=trainable)

    empty = "has no trainable parameters, so there was nothing to check"
    _check_locally("assert_all_have_grads", model, find, group=group, empty=empty)


def assert_lr_synced(optimizer: Optimizer, scheduler: Any, *, group: Group = None) -> None:
    """Raise CheckFailed unless every parameter group has the scheduler's learning rate.

    Args:
        optimizer: the optimizer whose parameter groups are checked.
        scheduler: anything with `get_last_lr()`.
        group: ranks that make this call together, and all raise if it fails on any.
    """
    refuse_capture("assert_lr_synced")
    audience = Audience(groups_of((), process_group(group)))
    with sharing_failure(partial(conclude_as_failed, "assert_lr_synced", audience)):
        audience.device = device_of(stepped_parameters([optimizer]))
        probes = list(local.learning_rates(optimizer, scheduler))
    conclude("assert_lr_synced", probes=probes, comparisons={}, audience=audience, looked=True)


def assert_synced(
    named_tensors: Any, group: Group, *, rtol: float = 0, atol: float = 0, buffers: bool = False
) -> None:
    """Raise CheckFailed unless the tensors agree across ranks, or if no rank holds any.

    Args:
        named_tensors: a module, a dict, pairs or tensors. A DTensor or a shard of FSDP1 is
            compared with its replicas.
        group: the ranks that should agree. As in torch.distributed, None is the world.
        rtol: the relative tolerance. With both tolerances at 0, every bit must agree.
        atol: the absolute tolerance.
        buffers: whether a module's buffers are compared too, and not only its parameters.
    """

    def read() -> tuple[Named, Named]:
        named = arguments.named_tensors(named_tensors, "named_tensors", repeats=True)
        if arguments.flag(buffers, "buffers"):
            named |= named_buffers(named_tensors)
        return named, named

    _check_copies("assert_synced", named_tensors, read, group=group, rtol=rtol, atol=atol)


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
        optimizer,
        lambda: replicas.optimizer_state(optimizer, {}),
        group=group,
        rtol=rtol,
        atol=atol,
    )
