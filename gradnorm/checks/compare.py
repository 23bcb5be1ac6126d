"""Compares the ranks of a group: first by one number each and, if those differ, in detail."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..distributed.collectives import collective_device, digest, gather_objects
from ..distributed.wire import describe_ranks
from ..stages.fingerprint import fingerprints
from ..tensors import is_wrapper, row_major
from .failure import Problem
from .local import Named

_PIECE = 1 << 22


class Tolerance(NamedTuple):
    """With both at 0, every bit must agree."""

    rtol: float = 0.0
    atol: float = 0.0


def _majority(values: dict[int, Any]) -> tuple[list[int], list[int]]:
    """The ranks with the commonest value, and the others. The first rank breaks a tie."""
    ((common, _),) = Counter(values.values()).most_common(1)
    return [r for r in values if values[r] == common], [r for r in values if values[r] != common]


def _plain_parts(name: str, tensor: Any) -> Iterator[tuple[str, Tensor]]:
    """The tensor itself or, for a subclass such as a quantized one, those that hold its values."""
    if type(tensor) in (Tensor, torch.nn.Parameter):
        yield name, tensor
    elif not is_wrapper(tensor):
        yield name, tensor.detach().as_subclass(Tensor)
    elif hasattr(tensor, "trigger_wait"):  # the result of a collective that may still be running
        yield from _plain_parts(name, tensor.trigger_wait())
    else:
        keys = (
            tensor.__tensor_flatten__()[0]
            if hasattr(tensor, "__tensor_flatten__")
            else vars(tensor)
        )
        parts = {key: part for key in keys if isinstance(part := getattr(tensor, key), Tensor)}
        if not parts:
            raise TypeError(
                f"cannot find the values of {name!r}, a {type(tensor).__name__}; "
                "compare a plain copy of it"
            )
        for key, part in parts.items():
            yield from _plain_parts(f"{name} ({key})", part)


class Comparison:
    def __init__(self, tensors: Named, group: "dist.ProcessGroup", tolerance: Tolerance) -> None:
        held = (name for name in sorted(tensors) if tensors[name] is not None)
        self._tensors = dict(part for name in held for part in _plain_parts(name, tensors[name]))
        self._group, self._tolerance = group, tolerance
        self._forms = {name: f"{t.dtype} {list(t.shape)}" for name, t in self._tensors.items()}
        self._prints = fingerprints(list(self._tensors.values()), "auto")

    def checksum(self) -> Tensor:
        """Of names, shapes, dtypes and contents. Odd multipliers lose no bit of a fingerprint."""
        weights = torch.arange(1, 2 * len(self._prints) + 1, 2, device=self._prints.device)
        return (self._prints * weights).sum() + digest(self._forms)

    def problems(self, near: torch.device) -> list[Problem]:
        """All ranks call it together, and get the same result."""
        mine = dict(zip(self._forms, zip(self._forms.values(), self._prints.tolist())))
        ranks = gather_objects(mine, self._group, near)
        problems, measured = [], []
        for name in sorted({name for held in ranks.values() for name in held}):
            forms = {rank: held.get(name, ["absent"])[0] for rank, held in ranks.items()}
            majority, outliers = _majority(forms)
            text = f"but {forms[majority[0]]} on {describe_ranks(majority)}"
            problems += [Problem(name, f"is {forms[rank]}, {text}", rank) for rank in outliers]
            if not outliers:
                majority, outliers = _majority({rank: held[name] for rank, held in ranks.items()})
                measured += self._measure(name, majority, outliers, near=near) if outliers else []
        return problems + [
            p for found in gather_objects(measured, self._group, near).values() for p in found
        ]

    def _measure(
        self, name: str, majority: list[int], outliers: list[int], near: torch.device
    ) -> list[Problem]:
        mine = row_major(self._tensors[name])
        mine = mine.as_strided((mine.numel(),), (1,))
        theirs = mine.to(collective_device(self._group, near), copy=True)
        dist.broadcast(theirs.view(torch.uint8), majority[0], self._group)
        if dist.get_rank() not in outliers:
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
            f"differs from {describe_ranks(majority)} in {count:,} of {len(mine):,} elements, "
            f"by up to {torch.stack(gaps).max().item():.3g}"
        )
        return [Problem(name, text, dist.get_rank())] if count else []
