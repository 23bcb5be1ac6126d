"""Agrees on one list of parameter names, so that per-parameter figures can share an all-reduce."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..tensors import remembered, upload_ints
from .collectives import collective_device, compare_checksums, digest, gather_objects
from .topology import Topology
from .wire import describe_ranks


class Description(NamedTuple):
    """The parameters and settings of a Clipper: on one rank or, once agreed, on all."""

    counted: dict[str, bool]  # each name, and whether it enters the norm
    parameter_group_of: dict[str, str]  # for names in a parameter group with its own max_norm
    other_names: tuple[str, ...] = ()  # of the model's parameters that are not the Clipper's
    has_fp64: bool = False
    settings: str = ""  # must be the same on every rank
    error: str | None = None
    taken_as_own: tuple[str, ...] = ()  # counted on each rank, since no wrapper averages them
    # The homes of a name's tensors, where known. With several, the name stands for several tensors.
    homes: tuple[tuple[str, int], ...] = ()
    stacks: tuple[tuple[str, int], ...] = ()  # DTensors that may hold experts, and how many


def _merged(own: Description, group: "dist.ProcessGroup", near: torch.device) -> Description:
    # Shards and replicas mostly hold the same names, and then there is nothing to send.
    checksum = torch.tensor(digest(own), device=collective_device(group, near))
    if not compare_checksums(checksum, torch.zeros_like(checksum), group).differ:
        return own
    everyones: list[Description] = list(gather_objects(own, group, near).values())
    counted: dict[str, bool] = {}
    for other in everyones:
        for name, counts in other.counted.items():
            counted[name] = counts or counted.get(name, False)
    errors = [other.error for other in everyones if other.error]
    if len(settings := sorted({other.settings for other in everyones})) > 1:
        errors.append(f"ranks differ in their settings: {' against '.join(settings)}")
    groups: dict[str, str] = {}
    for name, label in (pair for other in everyones for pair in other.parameter_group_of.items()):
        if groups.setdefault(name, label) != label:
            errors.append(f"ranks have {name!r} in different parameter groups")
    return Description(
        counted,
        parameter_group_of=groups,
        other_names=tuple(dict.fromkeys(name for other in everyones for name in other.other_names)),
        has_fp64=any(other.has_fp64 for other in everyones),
        settings=settings[0],
        error=next(iter(errors), None),
        taken_as_own=tuple(dict.fromkeys(n for other in everyones for n in other.taken_as_own)),
        homes=tuple(dict.fromkeys(pair for other in everyones for pair in other.homes)),
        stacks=tuple(dict.fromkeys(pair for other in everyones for pair in other.stacks)),
    )


def agree(topology: Topology, own: Description, near: torch.device) -> Description:
    """The union of all ranks' descriptions, in rank order. It has an error if any of them has."""
    if own.error and topology.groups:
        own = own._replace(error=f"on {describe_ranks([dist.get_rank()])}: {own.error}")
    for group in topology.groups:
        own = _merged(own, group, near)
    return own


class Names:
    """This rank's parameters, by slot, among those of all ranks."""

    def __init__(self, own: Description, agreed: Description) -> None:
        self.own, self.all = list(own.counted), list(agreed.counted)
        # A parameter that no rank counts still has a norm of its own.
        self.measured = bytes(own.counted[name] or not agreed.counted[name] for name in self.own)
        slots = {name: slot for slot, name in enumerate(self.own)}
        self.slot_of_name = [slots.get(name, -1) for name in self.all]
        position = {name: at for at, name in enumerate(self.all)}
        self.name_of_slot = [position[name] for name in self.own]
        self._sources: dict[tuple[bytes, torch.device], Tensor] = {}

    def by_name(self, values: Tensor) -> Tensor:
        """From this rank's slots to the order of all names, with 0 for those held elsewhere."""
        if self.own == self.all:
            return values[: len(self.own)]
        slots = self.sources(bytes(len(self.own)), values.device) >> 1
        return torch.cat([values, values.new_zeros(1, *values.shape[1:])])[slots]

    def sources(self, counts_here: bytes, device: torch.device) -> Tensor:
        """Return the table `sources` of PackArguments in csrc/join.h."""
        codes = (-1 if slot < 0 else 2 * slot + counts_here[slot] for slot in self.slot_of_name)
        return remembered(self._sources, (counts_here, device), lambda: upload_ints(codes, device))
