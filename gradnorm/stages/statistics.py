"""Stage 2 with statistics: the same read also gives each tensor's largest magnitude and counts."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import torch_ops
from ..backends.base import Norms
from ..distributed.collectives import all_reduce
from ..distributed.names import Names
from ..tensors import move, plain, unwrapped, upload
from .gather import Gathered, Part, gather
from .measure import Measured, measure, with_full_sums


class Tallies(NamedTuple):
    """One figure for each tensor. Tally in csrc/statistics.h has them in this order."""

    max_abs: Tensor  # float64; NaN if the tensor holds one
    zeros: Tensor  # int64, like the next two
    nonfinite: Tensor
    elements: Tensor  # 0 where there is no tensor

    def unscaled(self, loss_scale: Tensor | float) -> "Tallies":
        if isinstance(loss_scale, Tensor):
            loss_scale = move(loss_scale.detach(), self.max_abs.device).reshape(())
        return self._replace(max_abs=self.max_abs / loss_scale)


def _plain_tally(tensor: Tensor) -> Tensor:
    """Compute in plain torch the tallies that the kernels write for one tensor."""
    peak, values = torch_ops.norm(tensor, math.inf), tensor
    if tensor.layout is not torch.strided:
        values = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    nonzeros, finite = (plain(flags.sum()) for flags in (values != 0, values.isfinite()))
    elements = torch.full_like(finite, tensor.numel())
    bits = peak.view(torch.int64) & (2**63 - 1)  # a GPU's abs would leave a NaN its sign
    return torch.stack([bits, elements - nonzeros, values.numel() - finite, elements])


def measure_with_statistics(gathered: Gathered, p: float) -> tuple[Measured, Tallies]:
    """Return what `measure` gives with `per_tensor`, and this rank's tallies by slot."""
    gathered = with_full_sums(gathered, p)
    device, shape = gathered.device, (len(gathered.tensors), len(Tallies._fields))
    tallies = torch.zeros(shape, dtype=torch.int64, device=device)

    def read(part: Part, out: Norms) -> None:
        share = tallies if part.device == device else torch.zeros_like(tallies, device=part.device)
        part.kernels.statistics(part.table, p, out, share)
        if share is not tallies:
            tallies.add_(move(share, device))

    measured = measure(gathered, p, per_tensor=True, read=read)
    for slot in gathered.fallback:
        tallies[slot] = move(_plain_tally(gathered.tensors[slot].detach()), device)
    peaks, *counts = tallies.unbind(1)
    return measured, Tallies(peaks.view(torch.float64), *counts)


def join_tallies(gathered: Gathered, own: Tallies, names: Names) -> Tallies:
    """Join the shards' tallies, in the order of all ranks' names. Replicas count once."""
    groups, slots = gathered.topology.groups, len(own.zeros)
    own = Tallies(*(each[: len(names.own)] for each in own))  # later slots have no name
    if not groups:
        return own
    layouts = gathered.shards.layout_of if gathered.shards else None
    counted = gathered.topology.counted_here(names.measured, layout_of=layouts, slots=slots)
    assert counted is not None
    counts = upload(counted[: len(names.own)], own.zeros.device).bool()
    summed = torch.stack([names.by_name(each * counts) for each in own[1:]])
    # A replica that does not count may be the only one with a NaN, which must still show.
    peaks = own.max_abs.view(torch.int64) * (counts | (own.nonfinite > 0))
    largest = torch.stack([names.by_name(peaks), names.by_name(own.nonfinite)])
    reduce = partial(all_reduce, groups=groups, near=gathered.near)
    zeros, nonfinite, elements = move(reduce(summed, maximum=False), gathered.device)
    peaks, on_one_rank = move(reduce(largest, maximum=True), gathered.device)
    return Tallies(peaks.view(torch.float64), zeros, nonfinite.maximum(on_one_rank), elements)


def join_no_tallies(groups: Sequence[Any], names: int, near: torch.device) -> None:
    """Take part in `join_tallies` on a rank that has failed, where the others go on to it."""
    for rows, maximum in (3, False), (2, True):
        zeros = torch.zeros(rows, names, dtype=torch.int64, device="cpu")
        all_reduce(zeros, groups, maximum=maximum, near=near)


def count_zeros(tensors: Sequence[Tensor | None]) -> Tensor:
    """Count this rank's elements that are zero, as a 0-d int64 on the tensors' device."""
    return measure_with_statistics(gather(unwrapped(tensors), None), math.inf)[1].zeros.sum()
