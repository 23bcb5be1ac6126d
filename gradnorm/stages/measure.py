"""Stage 2, measure: one read gives this rank's norm, and each tensor's if they are wanted."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._C import ROW_WORDS, Table
from ..backends import torch_ops
from ..backends.base import Norms
from ..tensors import move
from .gather import Gathered, Part, gather


class ChunkNorms(tuple[tuple[Table, Tensor], ...]):
    """Tables, each with the norm of every 64 KB of its tensors, which its read has left."""

    def first_by_address(self) -> dict[tuple[int, int], tuple[int, int]]:
        """Return by a tensor's address and bytes which table has it, and its first chunk there."""
        rows = [memoryview(table.rows()).cast("q") for table, _ in self]
        return {
            (words[at], words[at + 1]): (index, words[at + 2] & 0xFFFFFFFF)
            for index, words in enumerate(rows)
            for at in range(0, len(words), ROW_WORDS)
        }


class Measured(NamedTuple):
    total: Tensor  # float64; NaN or inf if any tensor holds one, counted or not
    rounded: Tensor  # the total in the dtype that users get
    norms: Tensor | None  # float64 by slot, counted or not; -0.0 without a gradient
    chunks: ChunkNorms = ChunkNorms()  # if they were asked for


def with_full_sums(gathered: Gathered, p: float) -> Gathered:
    """Replace Partial DTensors by copies that hold their sums, which takes a collective."""
    if not (gathered.shards and gathered.shards.partial):
        return gathered
    summed = gathered.shards.summed()
    return gather(summed, "auto", counted=gathered.counted, without_kernels=p <= 0)


def measure(
    gathered: Gathered,
    p: float,
    per_tensor: bool = False,
    *,
    keeps_chunks: bool = False,
    read: Callable[[Part, Norms], None] | None = None,
) -> Measured:
    """Read the gathered tensors once. `read` takes the place of each table's measure kernel."""
    if gathered.shards:
        gathered = with_full_sums(gathered, p)
    device, slots = gathered.device, len(gathered.tensors)
    # With one table the kernel writes the result itself, and no other launch is needed.
    alone = (
        len(gathered.parts) == 1 and not gathered.fallback and gathered.parts[0].device == device
    )
    rounded = None
    if alone and not gathered.has_fp64:
        rounded = torch.empty((), dtype=torch.float32, device=device)
    totals, shares, chunks = [], [], ChunkNorms()
    for part in gathered.parts:
        kernels, table_device, table, _ = part
        total, norms = torch.empty((), dtype=torch.float64, device=table_device), None
        if per_tensor:
            norms = (
                total.new_empty(slots) if len(table) == slots else total.new_full((slots,), -0.0)
            )
        out = Norms(total, per_tensor=norms, rounded=rounded)
        if read:
            read(part, out)
        elif (kept := kernels.measure(table, p, out, keeps_chunks)) is not None:
            chunks = ChunkNorms([*chunks, (table, kept)])
        if alone:
            return Measured(total, total if rounded is None else rounded, norms, chunks)
        totals.append(move(total, device))
        if norms is not None:
            shares.append(move(norms, device))

    norms = None
    if per_tensor:
        norms = sum(shares, torch.full((slots,), -0.0, dtype=torch.float64, device=device))
    with torch.no_grad():
        for slot in gathered.fallback:
            norm = move(torch_ops.norm(gathered.tensors[slot], p), device)
            if norms is not None:
                norms[slot] = norm
            counts = gathered.counted is None or gathered.counted[slot]
            totals.append(norm if counts else torch.where(norm < math.inf, 0.0, norm))
    if totals:
        total = torch_ops.combine(torch.stack(totals), p)
    else:
        total = torch.zeros((), dtype=torch.float64, device=device)
    return Measured(total, total if gathered.has_fp64 else total.float(), norms, chunks)
