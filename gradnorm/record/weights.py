"""Measures this rank's part of the weights now and then: their norms, and how they move."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C
from ..backends.base import Kernels, Norms
from ..master.weight import master_types
from ..pipeline import gather_one
from ..stages.gather import gather
from ..stages.measure import measure
from ..stepping.plan import Plan
from ..tensors import bytes_of, device_of, is_freed, move, presence, unwrapped, upload

_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64  # as csrc/table.h has them
_SPAN = 8  # elements. A weight's sample is up to 16 such runs, and fewer among many weights.
_MOST_SPANS, _SPANS_IN_ALL = 16, 4096
_ROUNDINGS = 64  # times an element's precision, the most that rounding hides between two samples
Tables = Sequence[tuple[Kernels, _C.Table]]


def _measurable(weight: Any, has_gradient: int) -> Tensor | None:
    if not (isinstance(weight, Tensor) and (has_gradient or weight.requires_grad)):
        return None  # frozen weights are many
    is_usual = (weight.is_floating_point() or weight.is_complex()) and weight.itemsize > 1
    if not is_usual or weight.is_nested or weight.is_mkldnn or weight.is_meta or is_freed(weight):
        return None
    return weight.detach() if type(weight) in master_types else weight


def read_weights(plan: Plan, *, with_norms: bool) -> tuple[Tables, Tensor | None]:
    """Return the trained weights' tables, and their float64 norms by slot, or -0.0 for others."""
    pipeline = plan.pipeline
    weights, p, backend = pipeline.items, pipeline.p, pipeline.backend
    # Only the linked reader can tell that a view's storage was freed.
    if plan.short and not plan.short[1].missing and _C.has_linked_reader():
        short = gather_one(weights, of_parameters=False, p=p, backend=backend, write=False)
        if short and short[1].index == plan.short[1].index and len(short[1]) == len(weights):
            total, norms = plan.decider.own_norms.total, None  # which the step has yet to fill
            if with_norms:
                short[0].measure(short[1], p, Norms(total, norms := total.new_empty(len(weights))))
            return [short], norms
    # The backend that was asked for may not run on the weights' device.
    trained = list(map(_measurable, unwrapped(weights), presence(plan.gradients)))
    gathered = gather(trained, "auto")
    tables = [(part.kernels, part.table) for part in gathered.parts]
    return tables, measure(gathered, p, per_tensor=True).norms if with_norms else None


def _rows_of(table: _C.Table) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each row's address, bytes, slot and dtype code, on the host."""
    words = torch.frombuffer(bytearray(table.rows()), dtype=torch.int64).view(-1, _C.ROW_WORDS)
    tags = words[:, 2] >> 32
    return words[:, 0], words[:, 1], tags & (_C.MAX_TENSORS - 1), tags >> _C.SLOT_BITS & 3


class _Places:
    """Where the samples lie in the weights of one device and dtype."""

    def __init__(
        self, kernels: Kernels, index: int, code: int, slots: Tensor, sizes: Tensor
    ) -> None:
        self.kernels, self.device, self.code, self.dtype = (
            kernels,
            device_of(index),
            code,
            _DTYPES[code],
        )
        self.slots, self.sizes = slots, sizes
        self._count = count = max(1, min(_MOST_SPANS, _SPANS_IN_ALL // len(slots)))
        elements, spans = (sizes // self.dtype.itemsize)[:, None], slots.new_tensor(range(count))
        # An odd fraction keeps the runs from all lying in one column of a matrix.
        spread = ((elements - _SPAN) * (spans.double() + 0.382) / (count - 0.236)).long()
        starts = torch.where(elements > 2 * count * _SPAN, spread, spans * _SPAN)
        lengths = (elements - starts).clamp(0, _SPAN)
        places = slots.new_tensor(range(starts.numel())).view_as(starts) * _SPAN
        # The restore kernel copies them: these are its SavedSpans, without the addresses.
        self._spans = torch.stack([starts, places, lengths, 0 * starts, 0 * starts], 2)
        self._spans *= self.dtype.itemsize
        self.index = self._sent(slots)
        self.weights = self._sent((elements / lengths.sum(1, keepdim=True)).float().flatten())

    def _sent(self, tensor: Tensor) -> Tensor:
        if self.device.type == "cpu":
            return tensor.contiguous()
        return upload(bytes_of(tensor), self.device).view(tensor.dtype)

    def take(self, addresses: Tensor) -> Tensor:
        """Return the sample of the tensors at these addresses, with zeros where one is 0."""
        shape = len(self.slots), self._count * _SPAN
        out, spans = torch.zeros(shape, dtype=self.dtype, device=self.device), self._spans.clone()
        spans[..., 0] += addresses[:, None]
        spans[..., 1] += out.data_ptr()
        spans[..., 2] *= addresses[:, None] != 0
        count, sent = len(self.slots) * self._count, self._sent(spans)
        self.kernels.launch("restore", (sent.data_ptr(), count, 0), self.device, count)
        return out


class _Taken(NamedTuple):
    places: _Places
    weights: Tensor
    has_gradient: Tensor


class Movement:
    """Compares a sample of each weight with the one before, and with that after the step.

    An element counts as still if it had a gradient at the last sample, and has the same value now.
    So unused rows of an embedding do not count, and nor does the order of a GAN's two steps.
    Nor does one whose tensor has elsewhere moved by far more than rounding could have hidden: then
    a clamp or a pruning mask has put it back.
    """

    def __init__(self) -> None:
        self._rows: list[bytes] = []
        self._places: list[tuple[_Places, Tensor]] = []  # with the weights' addresses
        self._taken: list[_Taken] = []

    def _follow(self, tables: Tables) -> None:
        if (rows := [table.rows() for _, table in tables]) == self._rows:
            return
        known, self._rows, self._places = [each for each, _ in self._places], rows, []
        for kernels, table in tables:
            addresses, sizes, slots, codes = _rows_of(table)
            for code in codes.unique().tolist():
                own = codes == code
                new = _Places(kernels, table.index, code, slots[own], sizes[own])
                same = (
                    old
                    for old in known
                    if (old.device, old.code) == (new.device, code)
                    and torch.equal(old.slots, new.slots)
                    and torch.equal(old.sizes, new.sizes)
                )
                self._places.append((next(same, new), addresses[own]))

    def sizes(self, slots: int) -> list[float]:
        """Return the elements of each slot's weight, or 0 for one that is not sampled."""
        found = torch.zeros(slots, dtype=torch.float64, device="cpu")
        for places, _ in self._places:
            found[places.slots] = places.sizes.double() / places.dtype.itemsize
        return found.tolist()

    def before_step(self, plan: Plan, tables: Tables, out: Tensor, *, in_half: bool) -> None:
        """Write each slot's share of still elements to `out`. `in_half` judges 16-bit ones too."""
        self._follow(tables)
        read = [plan.short[1]] if plan.short else [x.table for x in plan.gathered.parts]  # type: ignore[union-attr]
        gradients = {table.index: _rows_of(table) for table in read}
        earlier, self._taken = {id(each.places): each for each in self._taken}, []
        for places, addresses in self._places:
            found = addresses.new_zeros(3, len(out) + 1)
            if rows := gradients.get(-1 if places.device.index is None else places.device.index):
                found[:, rows[2].clamp(max=len(out))] = torch.stack([rows[0], rows[1], rows[3]])
            at, sizes, codes = found[:, places.slots]
            has_gradient = places.take(at * ((sizes == places.sizes) & (codes == places.code))) != 0
            self._taken.append(now := _Taken(places, places.take(addresses), has_gradient))
            if (old := earlier.get(id(places))) and (in_half or places.dtype.itemsize > 2):
                change = (now.weights - old.weights).abs()
                reach = old.weights.abs() * (_ROUNDINGS * torch.finfo(places.dtype).eps)
                is_still = old.has_gradient & (change == 0) & (change.amax(1, True) <= reach)
                share = (is_still.sum(1) / old.has_gradient.sum(1)).to(out.dtype)
                out[move(places.index, out.device)] = move(share, out.device)

    def after_step(self, tables: Tables, device: torch.device) -> Tensor | None:
        """Return the size of the update over that of the weights before it."""
        self._follow(tables)
        earlier, sums = {id(each.places): each.weights for each in self._taken}, []
        for places, addresses in self._places:
            if (before := earlier.get(id(places))) is not None:
                wide = before.to(torch.promote_types(before.dtype, torch.float32))
                both = torch.stack([places.take(addresses) - wide, wide]).float()
                sums.append(move((both.square().sum(2) * places.weights).sum(1), device))
        if not sums:
            return None
        update, weight = sum(sums[1:], sums[0])
        return (update / weight).sqrt()
