"""Keeps the norms that a script's own clip has read, for the guard of the optimizer's step.

A clip spreads one NaN to all gradients, and a clamp hides an inf. So the guard needs the norms from
before that write, and has no read of its own to make. They hold until anyone else writes.
A version counter shows most writes. Where one could have gone past it, the guard reads again.
"""

import math
import struct
import weakref
from collections import deque
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from .. import _C, reader
from ..backends.torch_ops import combine
from ..tensors import is_capturing, is_wrapper, move, upload, upload_ints
from .gather import Gathered, gather
from .measure import ChunkNorms, Measured, measure


class _Read:
    """One read. It holds no gradient, and is forgotten when the first of them is freed."""

    def __init__(self, measured: Measured, p: float, keys: list[Any], first: Tensor) -> None:
        self.norms: Any = measured.norms
        # If each of them has counted, the total of so many gradients.
        self.total, self.size = measured.total, 0
        self.chunks, self.p, self.keys = measured.chunks, p, keys
        self.factors: deque[Tensor] = deque(maxlen=8)  # what the writes since were worked out from
        self.is_used = False  # by a step
        self.gaps = -1  # `_gaps`, when its clip ended
        self.has_write = False  # without one, the script may be about to mend a NaN through `.data`
        self.on_free = weakref.ref(first.untyped_storage(), self._forget)

    def _forget(self, _: object) -> None:
        for key in self.keys if known else ():
            if key in known and known[key][0][0] is self:
                del known[key]


are_kept = False
# By a gradient's address and size: its entry, which is a read and a slot there, and its version.
known: dict[bytes, tuple[tuple[_Read, int], int]] = {}
# The latest clips that no step has followed up: the ids of their parameters, and the entries.
unused: deque[tuple[list[int], list[Any]]] = deque(maxlen=8)
_gaps = 0  # counts the times that a gradient may have been written unseen, as through `.data`


def end_watch() -> None:
    """End the watch over the program's operators, which began as its latest clip returned."""
    global _gaps
    _gaps += not reader.watch_operators(False)


def _keys_of(gathered: Gathered) -> list[Any]:
    """Return None for what has no memory of its own to be known by."""
    keys: list[Any] = _C.memories_of(gathered.tensors)
    for slot in gathered.fallback:
        each = gathered.tensors[slot]
        if each.layout is torch.strided and not is_wrapper(each) and each.data_ptr():
            keys[slot] = struct.pack("qq", each.data_ptr(), each.nbytes)
    return keys


def _still_valid(keys: list[Any], gradients: Sequence[Any]) -> list[Any]:
    if not known:
        return [None] * len(keys)
    pairs = zip(map(known.get, keys), _C.versions_of(gradients))
    return [x[0] if x and x[1] == version >= 0 else None for x, version in pairs]


def _unread(gathered: Gathered, entries: list[Any], p: float) -> Measured | None:
    if entries.count(None) == gathered.missing:
        return None
    rest = [None if entry else each for entry, each in zip(entries, gathered.tensors)]
    return measure(gather(rest, gathered.backend), p, per_tensor=True, keeps_chunks=True)


class Clip:
    """One call of a drop-in. `gradients` are the script's, and `gathered` has their local parts."""

    def __init__(self, gradients: Sequence[Any], gathered: Gathered) -> None:
        end_watch()
        self._gradients, self._gathered = gradients, gathered
        self._keys = _keys_of(gathered)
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
            if len(new) + self._gathered.missing == len(self._keys) and not self._gathered.counted:
                read.size = len(new)
            for at in new:
                self._entries[at] = read, at

    def end(self, norm: Any = None, limit: Any = None, parameters: Sequence[Any] = ()) -> None:
        """The call has written what it will, by this total norm and this threshold."""
        if parameters:
            unused.append((list(map(id, parameters)), self._entries))
        values = zip(self._entries, _C.versions_of(self._gradients))
        known.update(compress(zip(self._keys, values), self._entries))
        factors = [norm] if isinstance(norm, Tensor) else []
        if isinstance(norm, float) and not math.isfinite(norm):
            factors.append(torch.full((), norm, device=self._gathered.device))
        if isinstance(limit, Tensor):  # one that is NaN or negative turns the gradients to NaN
            factors.append(torch.where(limit >= 0, 0.0, math.nan))
        for read in {entry[0] for entry in self._entries if entry}:
            read.factors += factors
            read.has_write |= limit is not None or norm is not None
            read.gaps = _gaps if read.gaps < 0 else read.gaps
        reader.watch_operators(True)


def _by_slot(entries: list[Any], reads: list[_Read], rest: Measured | None, device: Any) -> Tensor:
    """Return the norms in the order of `entries`. `rest` has those that are in none of `reads`."""
    starts, start = {}, len(entries)
    for read in reads:
        starts[read], start = start, start + len(read.norms)
    index = [starts[entry[0]] + entry[1] if entry else at for at, entry in enumerate(entries)]
    if index == [*range(len(entries), start)] and len(reads) == 1:
        return move(reads[0].norms, device)
    own: Any = rest.norms if rest else reads[0].norms.new_full((len(entries),), -0.0)
    parts = [move(each, device) for each in (own, *(read.norms for read in reads))]
    return torch.cat(parts).index_select(0, upload_ints(index, device))


def take(gradients: Sequence[Any], gathered: Gathered, p: float) -> Measured | None:
    """Return what `measure` would have before the script's clip, or None if none is known.

    The total is inf if a clip's factor came from NaN or inf in other gradients.
    """
    if not known or is_capturing() or (gathered.shards and gathered.shards.partial):
        return None
    keys, device = _keys_of(gathered), gathered.device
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

    rest = _unread(gathered, entries, p)
    norms = _by_slot(entries, reads, rest, device)
    count = len({*entries} - {None})
    is_same = not (rest or gathered.counted) and len(reads) == 1
    if is_same and reads[0].size == count == len(keys) - gathered.missing:
        total = move(reads[0].total, device)
    elif gathered.counted:  # NaN and inf show also in a copy that another rank counts
        counts = upload(gathered.counted, device).bool() | ~norms.isfinite()
        total = combine(norms.where(counts, 0), p)
    else:
        total = combine(norms, p)
    for factor in {id(each): each for read in reads for each in read.factors}.values():
        if factor is not total:
            is_sound = move(factor, device).reshape(()).isfinite()
            total = total.where(is_sound | total.isnan(), math.inf)
    if any(read.gaps != _gaps for read in reads):
        now: Any = measure(gathered, p, per_tensor=True)
        is_spoiled = total.isfinite() & ~now.total.isfinite()
        total, norms = now.total.where(is_spoiled, total), now.norms.where(is_spoiled, norms)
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
    return next(iter(known.values()))[0][0].p if known else 2.0
