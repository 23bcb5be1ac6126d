"""Stage 3, join: one all-reduce gives every rank the same norms, flags and errors."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..backends.base import move
from . import record
from .gather import Gathered
from .shards import find_shards
from .topology import ALONE, CPU, Group, Topology, record_device

_HEADER = 4  # failed ranks, fp64 seen, and two numbers that tell whether shards are missing
_MIRROR = 2.0**50
_MISSING = "a sharded parameter has a gradient on some ranks and none on others"


class Joined(NamedTuple):
    norms: Tensor
    marks: Tensor  # summed or, with the inf-norm, the largest
    wide: bool


def _balance(gathered: Gathered, p: float) -> tuple[float, float]:
    """Two numbers whose joined sum is known if the ranks of a mesh miss the same gradients."""
    plan = gathered.topology.plan
    absent = gathered.shards.absent if gathered.shards else []
    hashes = [(kind, 1 + pow(3, position, 65537)) for kind, position in absent]
    if record.by_maximum(p):
        mine = sum(code for kind, code in hashes if plan.everywhere[kind])
        return mine, _MIRROR - mine
    return sum(code * plan.weights[kind] for kind, code in hashes), 0


def _reduce(
    topology: Topology, p: float, header: Sequence[float], norms: Tensor, marks: Tensor | None
) -> Tensor:
    device = record_device(topology.groups[0], norms.device)
    parts = [
        torch.tensor(header, dtype=torch.float64, device=CPU)
        if device.type == "cpu"
        else _filled(header, device),
        record.encode_norms(move(norms, device), p),
    ]
    joined = torch.cat(parts if marks is None else [*parts, move(marks, device)])
    for group in topology.groups:
        joined = move(joined, record_device(group, joined.device))
        if record.by_maximum(p):  # as integers, because a float maximum may drop a NaN
            dist.all_reduce(joined.view(torch.int64), dist.ReduceOp.MAX, group)
        else:
            dist.all_reduce(joined, group=group)
    return joined


def _filled(values: Sequence[float], device: torch.device) -> Tensor:
    """Built on the device, since a captured graph could not repeat a copy from the host."""
    tensor = torch.zeros(len(values), dtype=torch.float64, device=device)
    for at, value in enumerate(values):
        if value:
            tensor[at].fill_(value)
    return tensor


def join(gathered: Gathered, p: float, norms: Tensor, marks: Tensor | None = None) -> Joined:
    """Join each of `norms`, and add up `marks`. Raises if another rank has failed."""
    wide = gathered.wide
    joined = _reduce(gathered.topology, p, [0, wide, *_balance(gathered, p)], norms, marks)
    balanced = _MIRROR if record.by_maximum(p) else 0
    if joined.is_cpu:
        failed, any_wide, left, right = joined[:_HEADER].tolist()
        if failed:
            ranks = record.describe_ranks(record.ranks_in(failed, dist.get_world_size()))
            raise RuntimeError(f"gradnorm failed on {ranks}, where the error names the cause")
        if left + right != balanced:
            raise RuntimeError(_MISSING)
        wide = bool(any_wide)
    else:  # the host learns of this at its next CUDA call, and no later kernel runs
        torch._assert_async(
            (joined[0] == 0) & (joined[2] + joined[3] == balanced),
            f"gradnorm failed on another rank, or {_MISSING}",
        )
    end = len(joined) - (0 if marks is None else len(marks))
    result = record.decode_norms(joined[_HEADER:end], p, len(norms))
    device = gathered.device
    return Joined(move(result, device), move(joined[end:], device), wide)


def require_order(gathered: Gathered, p: float) -> None:
    if p <= 0 and gathered.topology.groups:
        raise ValueError(f"across ranks norm_type must be above 0, not {p}")


def topology_of(items: Sequence[Any], group: Group, replicas: Group) -> Topology:
    """From the parameters alone, for when there are no gradients to go by."""
    shards = find_shards(items, ())
    if not shards and group is None and replicas is None:
        return ALONE
    return Topology.of(shards.layouts if shards else (), group, replicas)


def announce_failure(
    items: Sequence[Any],
    p: float,
    group: Group,
    replicas: Group = None,
    norms: int = 1,
    marks: int = 0,
) -> None:
    """Take part in the all-reduce that the other ranks are waiting in, so that they raise too."""
    try:
        topology = topology_of(items, group, replicas)
    except (TypeError, ValueError):
        return  # this is the failure itself, and the caller raises it
    if topology.groups:
        zeros = torch.zeros(norms + marks, dtype=torch.float64, device=CPU)
        p = p if 0 < p <= math.inf else 2.0
        _reduce(topology, p, [record.rank_code(), 0, 0, 0], zeros[:norms], zeros[norms:])
