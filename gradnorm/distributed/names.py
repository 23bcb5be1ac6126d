"""Agrees on one list of parameter names, so that per-parameter figures can share an all-reduce."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..tensors import move
from .collectives import collective_device, compare_checksums, digest, gather_objects
from .topology import Topology
from .wire import describe_ranks


class Description(NamedTuple):
    """The parameters and settings of a Clipper: on one rank or, once agreed, on all."""

    counted: dict[str, bool]  # each name, and whether it enters the norm
    has_fp64: bool = False
    settings: str = ""  # must be the same on every rank
    error: str | None = None


def _merged(own: Description, group: "dist.ProcessGroup") -> Description:
    # Shards and replicas mostly hold the same names, and then there is nothing to send.
    checksum = torch.tensor(digest(own), device=collective_device(group))
    if not compare_checksums(checksum, torch.zeros_like(checksum), group).differ:
        return own
    everyones: list[Description] = list(gather_objects(own, group).values())
    counted: dict[str, bool] = {}
    for other in everyones:
        for name, counts in other.counted.items():
            counted[name] = counts or counted.get(name, False)
    errors = [other.error for other in everyones if other.error]
    if len(settings := sorted({other.settings for other in everyones})) > 1:
        errors.append(f"ranks differ in their settings: {' against '.join(settings)}")
    return Description(
        counted,
        has_fp64=any(other.has_fp64 for other in everyones),
        settings=settings[0],
        error=next(iter(errors), None),
    )


def agree(topology: Topology, own: Description) -> Description:
    """The union of all ranks' descriptions, in rank order. It has an error if any of them has."""
    if own.error and topology.groups:
        own = own._replace(error=f"on {describe_ranks([dist.get_rank()])}: {own.error}")
    for group in topology.groups:
        own = _merged(own, group)
    return own


class Names:
    """This rank's parameters, by slot, among those of all ranks."""

    def __init__(self, own: Description, agreed: Description, device: torch.device) -> None:
        self.own, self.all = list(own.counted), list(agreed.counted)
        # A parameter that no rank counts still has a norm of its own.
        self.measured = bytes(own.counted[name] or not agreed.counted[name] for name in self.own)
        self._positions: Tensor | None = None
        if self.own != self.all:
            positions = {name: position for position, name in enumerate(self.all)}
            self._positions = torch.tensor(
                [positions[name] for name in self.own], dtype=torch.int64, device=device
            )

    def by_name(self, values: Tensor) -> Tensor:
        """From this rank's order to that of all names, with 0 for those held elsewhere."""
        if self._positions is None:
            return values
        self._positions = move(self._positions, values.device)
        return values.new_zeros(len(self.all)).index_copy_(0, self._positions, values)

    def by_slot(self, values: Tensor) -> Tensor:
        """From the order of all names to this rank's."""
        if self._positions is None:
            return values.contiguous()
        return values.index_select(0, move(self._positions, values.device))
