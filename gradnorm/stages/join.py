"""Stage 3, join: one all-reduce gives every rank the same norms, flags and errors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..distributed import wire
from ..distributed.collectives import all_reduce, collective_device
from ..distributed.failures import RanksFailed
from ..distributed.names import Names
from ..distributed.topology import Topology
from ..tensors import CPU, move, upload
from .gather import Gathered
from .measure import Measured

_MIRROR = 2.0**50
_MISSING = "a sharded parameter has a gradient on some ranks and none on others"


class Header(NamedTuple):
    """The start of the all-reduce's buffer."""

    failed: float = 0  # the codes of the ranks that have failed
    has_fp64: float = 0
    absent: float = 0  # see `_header`
    mirrored: float = 0


class Joined(NamedTuple):
    """The same on every rank. Figures are in the order of all ranks' names."""

    total: Tensor
    has_fp64: bool
    norms: Tensor | None = None
    present: Tensor | list[bool] | None = None  # whether there was a gradient
    faults: Tensor | None = None  # across ranks: the codes of those that held NaN or inf


def _header(gathered: Gathered, p: float) -> Header:
    """`absent` is a hash of the DTensor gradients that are missing here.

    If all ranks of a mesh miss the same ones, the weighted hashes sum to 0, and the largest hash
    and the largest `mirrored` add up to _MIRROR.
    """
    plan = gathered.topology.plan
    absent = gathered.shards.absent if gathered.shards else []
    hashes = [(layout, 1 + pow(3, position, 65537)) for layout, position in absent]
    if wire.by_maximum(p):
        mine = sum(code for layout, code in hashes if plan.everywhere[layout])
        return Header(has_fp64=gathered.has_fp64, absent=mine, mirrored=_MIRROR - mine)
    weighted = sum(code * plan.weights[layout] for layout, code in hashes)
    return Header(has_fp64=gathered.has_fp64, absent=weighted)


def _filled(values: Sequence[float], device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.tensor(values, dtype=torch.float64, device=CPU)
    # Built on the device, since a captured graph could not repeat a copy from the host.
    tensor = torch.zeros(len(values), dtype=torch.float64, device=device)
    for at, value in enumerate(values):
        if value:
            tensor[at].fill_(value)
    return tensor


def _exchange(
    topology: Topology, p: float, *, header: Header, norms: Tensor, flags: Sequence[Tensor]
) -> Tensor:
    device = collective_device(topology.groups[0], norms.device)
    parts = [_filled(header, device), wire.encode_norms(move(norms, device), p)]
    parts += [move(part, device) for part in flags]
    return all_reduce(torch.cat(parts), topology.groups, maximum=wire.by_maximum(p))


def _raise_if_any_failed(buffer: Tensor, p: float) -> Header | None:
    """Returns the joined header if the host can read it."""
    balanced = _MIRROR if wire.by_maximum(p) else 0
    if not buffer.is_cpu:  # the host learns of this at its next CUDA call, and no later kernel runs
        torch._assert_async(
            (buffer[0] == 0) & (buffer[2] + buffer[3] == balanced),
            f"gradnorm failed on another rank, or {_MISSING}",
        )
        return None
    header = Header(*buffer[: len(Header._fields)].tolist())
    if header.failed:
        ranks = wire.describe_ranks(wire.ranks_in(header.failed, dist.get_world_size()))
        raise RanksFailed(f"gradnorm failed on {ranks}, where the error names the cause")
    if header.absent + header.mirrored != balanced:
        raise RanksFailed(_MISSING)
    return header


def join(
    gathered: Gathered, measured: Measured, *, p: float, names: Names | None, per_parameter: bool
) -> Joined:
    """Raises if another rank has failed."""
    total, _, own = measured
    present = [t is not None for t in gathered.tensors] if per_parameter else None
    if not gathered.topology.groups:
        return Joined(total, gathered.has_fp64, norms=own, present=present)
    norms, flags = [total.view(1)], []
    if names and own is not None:
        finite = own < math.inf
        flags.append(names.by_name(torch.full_like(own, wire.rank_code()).masked_fill_(finite, 0)))
        if present is not None:
            layouts = gathered.shards.layout_of if gathered.shards else None
            adds = gathered.topology.counted_here(names.measured, layout_of=layouts, slots=len(own))
            assert adds is not None
            adds_here, held = upload(adds + bytes(present), own.device).view(2, len(own))
            norms.append(names.by_name(own.masked_fill(finite & (adds_here == 0), 0)))
            flags.append(names.by_name(held.double()))
    sent = torch.cat(norms) if len(norms) > 1 else norms[0]
    buffer = _exchange(gathered.topology, p, header=_header(gathered, p), norms=sent, flags=flags)
    header = _raise_if_any_failed(buffer, p)
    end = len(buffer) - sum(map(len, flags))
    decoded = wire.decode_norms(buffer[len(Header._fields) : end], p, len(sent))
    decoded, summed = move(decoded, gathered.device), move(buffer[end:], gathered.device)
    joined = Joined(decoded[0], bool(header.has_fp64) if header else gathered.has_fp64)
    if len(flags) < 2:
        return joined._replace(faults=summed if flags else None)
    faults, holders = summed.view(2, -1)
    return joined._replace(norms=decoded[1:], present=holders, faults=faults)


def join_as_failed(
    topology: Topology, *, p: float, names: Names | None, per_parameter: bool
) -> None:
    """Take part in the all-reduce that the other ranks are waiting in, so that they raise too."""
    if topology.groups:
        count = len(names.all) if names else 0
        norms, flags = (
            torch.zeros(size + count * per_parameter, dtype=torch.float64, device=CPU)
            for size in (1, count)
        )
        p = p if 0 < p <= math.inf else 2.0
        _exchange(topology, p, header=Header(failed=wire.rank_code()), norms=norms, flags=[flags])
