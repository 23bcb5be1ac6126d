"""Compares the ranks of a group: first by one number each and, if those differ, in detail."""

from collections import Counter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..stages.record import describe_ranks
from ..stages.roster import digest
from ..stages.topology import record_device
from .failure import Problem
from .fingerprint import fingerprints, row_major
from .local import Named

_PIECE = 1 << 22


class Tolerance(NamedTuple):
    """With both at 0, every bit must agree."""

    rtol: float = 0.0
    atol: float = 0.0


def everyones(value: Any, group: "dist.ProcessGroup") -> dict[int, Any]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return dict(zip(dist.get_process_group_ranks(group), values))


def _majority(values: dict[int, Any]) -> tuple[list[int], list[int]]:
    """The ranks with the commonest value, and the others. The first rank breaks a tie."""
    ((common, _),) = Counter(values.values()).most_common(1)
    return [r for r in values if values[r] == common], [r for r in values if values[r] != common]


class Comparison:
    def __init__(self, tensors: Named, group: "dist.ProcessGroup", tolerance: Tolerance) -> None:
        self._tensors = {
            name: tensors[name] for name in sorted(tensors) if tensors[name] is not None
        }
        self._group, self._tolerance = group, tolerance
        self._forms = {name: f"{t.dtype} {list(t.shape)}" for name, t in self._tensors.items()}
        self._prints = fingerprints(list(self._tensors.values()), "auto")

    def checksum(self) -> Tensor:
        """Of names, shapes, dtypes and contents. Odd weights lose no bit of a fingerprint."""
        weights = torch.arange(1, 2 * len(self._prints) + 1, 2, device=self._prints.device)
        return (self._prints * weights).sum() + digest(self._forms)

    def problems(self) -> list[Problem]:
        """All ranks call it together, and get the same result."""
        mine = dict(zip(self._forms, zip(self._forms.values(), self._prints.tolist())))
        ranks = everyones(mine, self._group)
        problems, measured = [], []
        for name in sorted({name for held in ranks.values() for name in held}):
            forms = {rank: held.get(name, ["absent"])[0] for rank, held in ranks.items()}
            usual, odd = _majority(forms)
            text = f"but {forms[usual[0]]} on {describe_ranks(usual)}"
            problems += [Problem(name, f"is {forms[rank]}, {text}", rank) for rank in odd]
            if not odd:
                usual, odd = _majority({rank: held[name] for rank, held in ranks.items()})
                measured += self._measure(name, usual, odd) if odd else []
        return problems + [p for found in everyones(measured, self._group).values() for p in found]

    def _measure(self, name: str, usual: list[int], odd: list[int]) -> list[Problem]:
        mine = row_major(self._tensors[name])
        mine = mine.as_strided((mine.numel(),), (1,))
        theirs = mine.to(record_device(self._group, mine.device), copy=True)
        dist.broadcast(theirs.view(torch.uint8), usual[0], self._group)
        if dist.get_rank() not in odd:
            return []
        count, gaps = 0, []
        for pair in zip(mine.split(_PIECE), theirs.to(mine.device).split(_PIECE)):
            a, b = (piece.view(torch.uint8).view(len(piece), -1) for piece in pair)
            differs = (a != b).any(1)
            a, b = (
                piece.to(torch.complex128 if piece.is_complex() else torch.float64)
                for piece in pair
            )
            if any(self._tolerance):
                differs &= ~torch.isclose(a, b, *self._tolerance, equal_nan=True)
            count += int(differs.sum())
            gaps.append((a - b).abs().where(differs, 0).max())
        text = (
            f"differs from {describe_ranks(usual)} in {count:,} of {len(mine):,} elements, "
            f"by up to {torch.stack(gaps).max().item():.3g}"
        )
        return [Problem(name, text, dist.get_rank())] if count else []
