"""Keeps the norms that a script's own clip has read, for the guard of the optimizer's step.

A clip spreads one NaN to all gradients, and a clamp hides an inf. So the guard needs the norms from
before that write, and has no read of its own to make. They hold until anyone else writes.
"""

import math
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.torch_ops import combine
from ..tensors import is_capturing, is_wrapper, move, upload, upload_ints
from ..torch_private import version_of
from .gather import Gathered, gather
from .measure import ChunkNorms, Measured, measure

Key = tuple[int, int]  # a gradient's address and bytes


class _Read:
    """One read. It holds no gradient, and is forgotten when the first of them is freed."""

    def __init__(self, measured: Measured, p: float, keys: list[Any], first: Tensor) -> None:
        self.norms: Any = measured.norms
        self.chunks, self.p, self.keys = measured.chunks, p, keys
        self.factors: deque[Tensor] = deque(maxlen=8)  # what the writes since were worked out from
        self.is_used = False  # by a step
        self.has_write = False  # without one, the script may be about to mend a NaN through `.data`
        self.on_free = weakref.ref(first.untyped_storage(), self._forget)

    def _forget(self, _: object) -> None:
        for key in self.keys:
            if known.get(key, (None,))[0] is self:
                del known[key]


are_kept = False
known: dict[Key, tuple[_Read, int, int]] = {}  # a gradient's read, its slot there, and its version
# The latest clips that no step has followed up: the ids of their parameters, and the entries.
unused: deque[tuple[list[int], list[Any]]] = deque(maxlen=8)


def _keys_of(tensors: Sequence[Any]) -> list[Any]:
    """Return None for what has no memory of its own to be known by."""
    return [
        None
        if each is None or each.layout is not torch.strided or each.is_inference()
        else (address, each.nbytes)
        if (type(each) is Tensor or not is_wrapper(each)) and (address := each.data_ptr())
        else None
        for each in tensors
    ]


def _still_valid(keys: list[Any], gradients: Sequence[Any]) -> list[Any]:
    entries = map(known.get, keys)
    return [x if x and x[2] == version_of(each) else None for x, each in zip(entries, gradients)]


def _unread(gathered: Gathered, entries: list[Any], p: float) -> Measured | None:
    rest = [None if entry else each for entry, each in zip(entries, gathered.tensors)]
    if all(each is None for each in rest):
        return None
    return measure(gather(rest, gathered.backend), p, per_tensor=True, keeps_chunks=True)


class Clip:
    """One call of a drop-in. `gradients` are the script's, and `gathered` has their local parts."""

    def __init__(self, gradients: Sequence[Any], gathered: Gathered) -> None:
        self._gradients, self._gathered = gradients, gathered
        self._keys = _keys_of(gathered.tensors)
        self._entries = _still_valid(self._keys, gradients)

    @staticmethod
    def of(gradients: Sequence[Any], gathered: Gathered) -> "Clip | None":
        """Partial gradients are left out, since reading them takes a collective."""
        if not are_kept or is_capturing() or (gathered.shards and gathered.shards.partial):
            return None
        return Clip(gradients, gathered)

    def read(self, measured: Measured | None = None, p: float = 2.0) -> None:
        """Keep these norms, or else take them, for the gradients that have none from earlier."""
        new = [at for at, key in enumerate(self._keys) if key and not self._entries[at]]
        if new and (measured := measured or _unread(self._gathered, self._entries, p)):
            read = _Read(measured, p, self._keys, self._gathered.tensors[new[0]])
            for at in new:
                self._entries[at] = read, at

    def end(self, norm: Any = None, limit: Any = None, parameters: Sequence[Any] = ()) -> None:
        """The call has written what it will, by this total norm and this threshold."""
        if parameters:
            unused.append((list(map(id, parameters)), self._entries))
        for key, entry, gradient in zip(self._keys, self._entries, self._gradients):
            if entry:
                known[key] = entry[0], entry[1], version_of(gradient)
        factors = [norm] if isinstance(norm, Tensor) else []
        if isinstance(norm, float) and not math.isfinite(norm):
            factors.append(torch.full((), norm, device=self._gathered.device))
        if isinstance(limit, Tensor):  # one that is NaN or negative turns the gradients to NaN
            factors.append(torch.where(limit >= 0, 0.0, math.nan))
        for read in {entry[0] for entry in self._entries if entry}:
            read.factors += factors
            read.has_write |= limit is not None or norm is not None


def take(gradients: Sequence[Any], gathered: Gathered, p: float) -> Measured | None:
    """Return what `measure` would have before the script's clip, or None if none is known.

    The total is inf if a clip's factor came from NaN or inf in other gradients.
    """
    if not known or is_capturing() or (gathered.shards and gathered.shards.partial):
        return None
    keys, device = _keys_of(gathered.tensors), gathered.device
    entries = [x if x and x[0].has_write else None for x in _still_valid(keys, gradients)]
    for key in keys:
        known.pop(key, None)
    if not (reads := list(dict.fromkeys(entry[0] for entry in entries if entry))):
        return None
    for read in reads:
        read.is_used = True
    while unused and next(filter(None, unused[-1][1]), (reads[0],))[0].is_used:
        unused.pop()
    if any(read.p != p for read in reads):
        entries = [entry if entry and entry[0].p == p else None for entry in entries]

    rest, starts, start = _unread(gathered, entries, p), {}, len(keys)
    for read in reads:
        starts[read], start = start, start + len(read.norms)
    own = rest.norms if rest else torch.full((len(keys),), -0.0, dtype=torch.float64, device=device)
    index = [starts[entry[0]] + entry[1] if entry else at for at, entry in enumerate(entries)]
    parts = [move(each, device) for each in (own, *(read.norms for read in reads))]  # type: ignore[arg-type]
    counted = norms = torch.cat(parts).index_select(0, upload_ints(index, device))
    if gathered.counted is not None:  # NaN and inf show also in a copy that another rank counts
        counted = norms.where(upload(gathered.counted, device).bool() | ~norms.isfinite(), 0)
    total = combine(counted, p)
    for factor in {id(each): each for read in reads for each in read.factors}.values():
        total = total.where(move(factor, device).reshape(()).isfinite() | total.isnan(), math.inf)
    chunks = [pair for each in (*reads, rest) if each for pair in each.chunks]
    return Measured(total, total, norms, ChunkNorms(chunks))


def take_unused(parameters: set[int]) -> list[dict[int, Any]]:
    """Forget the clips of any of these, and return by parameter what no step has used of each."""
    clips = [*unused]
    unused.clear()
    unused.extend(clip for clip in clips if parameters.isdisjoint(clip[0]))
    found = (
        {key: x for key, x in zip(*clip) if x and key in parameters and not x[0].is_used}
        for clip in clips
    )
    return list(filter(None, found))


def order_of_first() -> float:
    """Return the order of the norm that the script clips by, or 2."""
    return next(iter(known.values()))[0].p if known else 2.0
