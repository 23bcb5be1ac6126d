"""Agrees on one list of parameter names, so that per-parameter figures can share an all-reduce."""

import hashlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .record import describe_ranks
from .topology import Topology, record_device


class Entry(NamedTuple):
    """What one rank brings."""

    names: dict[str, bool]  # and whether this rank counts each
    wide: bool
    settings: str  # those that shape the record
    error: str | None


def digest(value: Any) -> int:
    """62 bits that are the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest(), "big") >> 2


def _merged(entry: Entry, group: "dist.ProcessGroup") -> Entry:
    # Shards and replicas mostly hold the same names, and then there is nothing to send.
    code = digest(entry)
    bounds = torch.tensor([code, -code], device=record_device(group))
    dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
    if bounds.tolist() == [code, -code]:
        return entry
    entries: list[Any] = [None] * group.size()
    dist.all_gather_object(entries, entry, group)
    names: dict[str, bool] = {}
    for other in entries:
        for name, counted in other.names.items():
            names[name] = counted or names.get(name, False)
    errors = [other.error for other in entries if other.error]
    if len(settings := sorted({other.settings for other in entries})) > 1:
        errors.append(f"ranks differ in their settings: {' against '.join(settings)}")
    return Entry(names, any(other.wide for other in entries), settings[0], next(iter(errors), None))


def agree(topology: Topology, entry: Entry) -> Entry:
    """The union of all ranks' entries, in rank order. It has an error if any of them has."""
    if entry.error and topology.groups:
        entry = entry._replace(error=f"on {describe_ranks([dist.get_rank()])}: {entry.error}")
    for group in topology.groups:
        entry = _merged(entry, group)
    return entry
