"""Joins probes and comparisons into one verdict: a collective for each group, and one sync."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..backends.base import move
from ..stages.join import topology_of
from ..stages.topology import CPU, Group, record_device
from .compare import Comparison, Tolerance, everyones
from .failure import CheckFailed, Problem
from .local import Probe, known
from .replicas import Comparisons

Groups = list["dist.ProcessGroup"]


def audience(tensors: Iterable[Any], *groups: Group) -> Groups:
    """The groups that must hear of a failure: those that share these tensors, and those given."""
    shared = topology_of(list(tensors), None, None).groups
    return [group for group in (*groups, *shared) if group is not None]


def _joined(flags: list[Tensor | bool], device: torch.device) -> Tensor:
    failed = torch.full((), any(flag is True for flag in flags), device=device)
    for flag in flags:
        if isinstance(flag, Tensor):
            failed = failed | move(flag, device)
    return failed


def _exchange(probes: list[Probe], comparisons: Comparisons, groups: Groups) -> list[Problem]:
    rounds = [(group, comparisons.get(group)) for group in dict.fromkeys(groups)]
    if groups and groups[-1] is not rounds[-1][0]:  # the last must hear what later rounds found
        rounds.append((groups[-1], None))
    flags = [probe.failed for probe in probes]
    near = next((f.device for f in flags if isinstance(f, Tensor) and not f.is_cpu), CPU)
    outcomes = []
    for group, comparison in rounds:
        checksum = comparison.checksum() if comparison else None
        near = record_device(group, near if checksum is None else checksum.device)
        failed = _joined(flags, near).long()
        mine = torch.zeros_like(failed) if checksum is None else move(checksum, near)
        # The largest and the smallest checksum are equal only if all are.
        bounds = torch.stack([mine, ~mine, failed])
        dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
        outcomes.append((bounds[0] != ~bounds[1], bounds[2] != 0))
        flags = list(outcomes[-1])  # passed on to the next group
    if not _joined(flags, near):
        return []

    rank = dist.get_rank() if groups else None
    problems = [
        Problem(*fault, rank) for probe in probes if probe.failed for fault in probe.explain()
    ]
    for (group, comparison), (differ, failed) in zip(rounds, outcomes):
        if failed:
            problems = list(dict.fromkeys(chain(*everyones(problems, group).values())))
        if differ:
            problems += (comparison or Comparison({}, group, Tolerance())).problems()
    return problems


@contextmanager
def sharing_errors(check: str, groups: Groups) -> Iterator[None]:
    """After an error, meets the ranks that are waiting in `verdict`, so that they raise too."""
    try:
        yield
    except Exception as error:
        _exchange([known([(check, f"raised {error!r}")])], {}, groups)
        raise


def verdict(check: str, probes: list[Probe], comparisons: Comparisons, groups: Groups) -> None:
    """Raise CheckFailed if anything is wrong here or on a rank that `groups` lead to."""
    if problems := _exchange(
        probes, comparisons, [*(g for g in comparisons if g not in groups), *groups]
    ):
        raise CheckFailed(check, problems)
