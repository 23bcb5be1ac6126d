"""Stage 3, join: one all-reduce gives every rank the same norms, flags and errors."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _C
from ..arguments import Number
from ..backends.structs import PackArguments, UnpackArguments, Wire, address, scalar
from ..distributed import wire as wires
from ..distributed.collectives import all_reduce
from ..distributed.failures import RanksDiffer, RanksFailed
from ..tensors import CPU, is_capturing, move, on_device, template
from .gather import Gathered, Place, place_on
from .measure import Measured

Groups = Sequence["dist.ProcessGroup"]


class Status(IntEnum):
    """What the joined header says, as Status in csrc/join.h does."""

    OK = 0
    FAILED = 1
    SETTINGS_DIFFER = 2
    GRADIENTS_DIFFER = 3


class Header(NamedTuple):
    status: int
    failed: float  # the code of the ranks that have failed
    has_fp64: bool
    has_any: bool  # whether any rank has a gradient


class Terms(NamedTuple):
    """What every rank must bring alike. If one does not, all raise."""

    wire: Wire
    size: int  # of the buffer
    limit: Number = 1.0
    loss_scale: Number = 1.0
    signature: int = 0  # a hash of anything else

    @property
    def by_maximum(self) -> bool:
        return not self.wire.exponent_step


class Joined(NamedTuple):
    buffer: Tensor
    header: Header | None  # None where reading it would make the host wait
    unchecked: Tensor | None  # the result on a GPU, if its faults have yet to be raised


def _absent_hash(gathered: Gathered, wire: Wire) -> float:
    """Return a hash of the DTensor gradients that are missing on this rank, or Partial.

    If all ranks of a mesh agree on them, the weighted hashes add up to 0, and the largest plain
    hash is also the smallest.
    """
    shards, reductions = gathered.shards, gathered.topology.reductions
    if shards is None or not (shards.absent or shards.partial):
        return 0.0
    hashes = [(layout, 1 + pow(3, position, 65537)) for layout, position in shards.absent]
    hashes += [(layout, 70001 * shards.layout_of.count(layout)) for layout in shards.partial]
    weights = reductions.weights if wire.exponent_step else reductions.everywhere
    return float(sum(code * weights[layout] for layout, code in hashes))


def _packed(place: Place, terms: Terms, **contents: float) -> Tensor:
    buffer = template(place.device, torch.float64).new_empty(terms.size)
    limit, loss_scale = (on_device(n, place.device) for n in (terms.limit, terms.loss_scale))
    arguments = PackArguments(
        terms.wire,
        buffer=buffer.data_ptr(),
        size=terms.size,
        rank_code=wires.rank_code(),
        signature=hash((terms.wire.p, terms.signature)),
        limit=scalar(limit),
        loss_scale=scalar(loss_scale),
        **contents,  # type: ignore[arg-type]
    )
    place.kernels.launch("pack", arguments, place.device)
    return buffer


def read_header(buffer: Tensor) -> Header:
    """Return the joined buffer's header. This waits for the device, if the buffer is on one."""
    on_host = buffer if buffer.is_cpu else buffer[: _C.HEADER_SIZE].cpu()
    return Header(*_C.read_header(on_host.data_ptr()))


def raise_unless_ok(header: Header) -> None:
    if header.status == Status.FAILED:
        ranks = wires.describe_ranks(wires.ranks_in(header.failed, dist.get_world_size()))
        raise RanksFailed(f"gradnorm failed on {ranks}, where the error names the cause")
    if header.status == Status.SETTINGS_DIFFER:
        raise RanksDiffer(
            "ranks differ in their settings (norm_type, max_norm, the loss scale or unscale), "
            "or the parameters of a Clipper changed on only "
            "some of them (construct a new Clipper on all), or they resumed its policy from "
            "different states, or an earlier step failed on only some of them (restore a "
            "checkpoint, and call load_state_dict on all). Nothing was changed"
        )
    if header.status == Status.GRADIENTS_DIFFER:
        raise RanksFailed(
            "a DTensor parameter has a gradient on some ranks and none on others, or a Partial "
            "one on only some"
        )


def _reduced(
    buffer: Tensor, groups: Groups, terms: Terms, near: torch.device, begun: Any = None
) -> Tensor:
    """All-reduce a packed buffer, in one collective on each group or, at a high order, in two."""
    wire = terms.wire
    if not terms.by_maximum or wire.p == math.inf:
        return all_reduce(buffer, groups, maximum=terms.by_maximum, near=near, begun=begun)

    def norms_in(packed: Tensor) -> list[Tensor]:
        first_name = _C.HEADER_SIZE + 1 + 2 * wire.names
        return [packed[_C.HEADER_SIZE :][:1], packed[first_name:][: wire.names * wire.per_name]]

    for group in groups:
        own = torch.cat(norms_in(buffer))
        buffer = all_reduce(buffer, [group], maximum=True, near=near, begun=begun)
        if buffer.is_cpu and read_header(buffer).status != Status.OK:
            continue  # a rank with another order would not come to the second collective
        peaks = torch.cat(parts := norms_in(buffer))
        # Relative to the largest, no power overflows, and one that vanishes does not matter.
        powers = ((move(own, peaks.device) / peaks) ** wire.p).nan_to_num_(nan=1.0)
        roots = all_reduce(powers, [group], maximum=False, near=near) ** (1 / wire.p)
        for part, root in zip(parts, roots.split([len(each) for each in parts])):
            part.mul_(root)
    return buffer


def join(
    gathered: Gathered,
    measured: Measured,
    terms: Terms,
    sources: Tensor | None,
    begun: list["dist.ProcessGroup"] | None = None,
    *,
    waits: bool = False,
    tail: Tensor | None = None,
) -> Joined:
    """All-reduce this rank's norms, and raise if another rank has failed.

    On a GPU the host reads the result only if it `waits`. Otherwise see late_faults.py.
    `tail` are numbers of 0 or more for the end of the buffer, which otherwise has zeros.
    """
    place = gathered.place()
    total = move(measured.total, place.device)
    norms = None if measured.norms is None else move(measured.norms, place.device)
    buffer = _packed(
        place,
        terms,
        total=total.data_ptr(),
        norms=address(norms),
        sources=address(sources),
        has_fp64=gathered.has_fp64,
        has_any=gathered.missing < len(gathered.tensors),
        absent=_absent_hash(gathered, terms.wire),
    )
    if tail is not None:
        buffer[-len(tail) :] = move(tail, place.device)
    reduced = _reduced(buffer, gathered.topology.groups, terms, gathered.near, begun)
    buffer = move(reduced, place.device)
    header = None
    if reduced.is_cpu or buffer.is_cpu or waits:
        header = read_header(buffer if buffer.is_cpu else reduced)
    if reduced.is_cpu or waits:
        raise_unless_ok(header)  # type: ignore[arg-type]
    return Joined(buffer, header, None if reduced.is_cpu or waits else reduced)


def unpack_total(gathered: Gathered, joined: Joined, wire: Wire) -> Measured:
    """Return the total of all ranks, for a caller that has no decide kernel to unpack it."""
    kernels, device = gathered.place()
    total = torch.empty_like(template(device, torch.float64))
    rounded = torch.empty_like(template(device, torch.float32))
    arguments = UnpackArguments(
        wire, joined.buffer.data_ptr(), total=total.data_ptr(), rounded=rounded.data_ptr()
    )
    kernels.launch("unpack", arguments, device)
    has_fp64 = joined.header.has_fp64 if joined.header else gathered.has_fp64
    return Measured(total, move(total if has_fp64 else rounded, gathered.device), None)


def join_header(gathered: Gathered, terms: Terms, *, groups: Groups) -> None:
    """Make sure that the ranks of `groups` agree, before a collective that not all might expect.

    To a rank that expects none, this looks like `join`. `groups` is the start of the topology's.
    It waits for the device.
    """
    packed = _packed(gathered.place(), terms, absent=_absent_hash(gathered, terms.wire))
    buffer = _reduced(packed, groups, terms, gathered.near)
    if not is_capturing() and read_header(buffer).status != Status.OK:
        rest = gathered.topology.groups[len(groups) :]
        raise_unless_ok(read_header(_reduced(buffer, rest, terms, gathered.near)))


def join_without_gradients(
    groups: Groups, terms: Terms, *, near: torch.device, failed: bool
) -> Tensor | None:
    """Take part in the all-reduce that the other ranks may be waiting in, and return its result."""
    if not groups:
        return None
    return _reduced(_packed(place_on(CPU), terms, failed=failed), groups, terms, near)
