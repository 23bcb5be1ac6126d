"""Joins probes and comparisons into one outcome: a collective for each group, and one sync."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..distributed.collectives import collective_device, compare_checksums, gather_objects
from ..distributed.shards import topology_of
from ..distributed.topology import Group
from ..tensors import CPU, move
from .compare import Comparison, Tolerance
from .failure import CheckFailed, Problem
from .local import Probe, known
from .replicas import Comparisons

Groups = list["dist.ProcessGroup"]


def audience(tensors: Iterable[Any], *groups: Group) -> Groups:
    """The groups that must hear of a failure: those that share these tensors, and those given."""
    shared = topology_of(list(tensors)).groups
    return [group for group in (*groups, *shared) if group is not None]


def _any(flags: list[Tensor | bool], device: torch.device) -> Tensor:
    failed = torch.full((), any(flag is True for flag in flags), device=device)
    for flag in flags:
        if isinstance(flag, Tensor):
            failed = failed | move(flag, device)
    return failed


def _exchange(probes: list[Probe], comparisons: Comparisons, groups: Groups) -> list[Problem]:
    rounds = [(group, comparisons.get(group)) for group in dict.fromkeys(groups)]
    if groups and groups[-1] is not rounds[-1][0]:  # it came early, and must hear of the rest
        rounds.append((groups[-1], None))
    flags = [probe.failed for probe in probes]
    near = next((f.device for f in flags if isinstance(f, Tensor) and not f.is_cpu), CPU)
    outcomes = []
    for group, comparison in rounds:
        checksum = comparison.checksum() if comparison else None
        near = collective_device(group, near if checksum is None else checksum.device)
        failed = _any(flags, near)
        mine = failed.new_zeros((), dtype=torch.int64) if checksum is None else move(checksum, near)
        outcomes.append(compare_checksums(mine, failed, group))
        flags = list(outcomes[-1])  # passed on to the next group
    if not _any(flags, near):
        return []

    rank = dist.get_rank() if groups else None
    problems = [
        Problem(*fault, rank) for probe in probes if probe.failed for fault in probe.explain()
    ]
    for (group, comparison), (differ, failed) in zip(rounds, outcomes):
        if failed:
            problems = list(dict.fromkeys(chain(*gather_objects(problems, group).values())))
        if differ:
            problems += (comparison or Comparison({}, group, Tolerance())).problems()
    return problems


def conclude_as_failed(check: str, groups: Groups, error: Exception) -> None:
    """For `sharing_failure`: meets the ranks that are waiting in `conclude`."""
    _exchange([known([(check, f"raised {error!r}")])], {}, groups)


def conclude(check: str, *, probes: list[Probe], comparisons: Comparisons, groups: Groups) -> None:
    """Raise CheckFailed if anything is wrong here or on a rank that `groups` lead to."""
    if problems := _exchange(
        probes, comparisons, [*(g for g in comparisons if g not in groups), *groups]
    ):
        raise CheckFailed(check, problems)
