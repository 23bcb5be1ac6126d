"""Unwraps DTensors to their local tensors, with no dispatch for each."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, zip_longest
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .topology import Layout, dtensor_type


@dataclass(slots=True)
class Shards:
    locals: list[Any]  # by slot
    wrappers: list[Tensor]  # the DTensors themselves
    layouts: list[Layout]  # each distinct one
    kinds: list[int]  # by slot, an index into `layouts`, or -1 for a plain tensor
    absent: list[tuple[int, int]]  # kind, and position among DTensors, of each missing gradient
    partial: bool = False

    def summed(self) -> list[Any]:
        """The local tensors, with copies that hold the full sums in place of Partial ones."""
        members = defaultdict(list)
        for slot, kind in enumerate(self.kinds):
            if kind >= 0 and self.locals[slot] is not None:
                mesh, placements = self.layouts[kind]
                dims = tuple((d, p.reduce_op) for d, p in enumerate(placements) if p.is_partial())
                if dims:
                    dtype = torch.promote_types(self.locals[slot].dtype, torch.float32)
                    members[mesh, dims, dtype].append(slot)
        result = list(self.locals)
        for (mesh, dims, dtype), slots in members.items():
            flat = torch.cat([result[slot].detach().reshape(-1) for slot in slots]).to(dtype)
            for dim, operation in dims:
                dist.all_reduce(flat, group=mesh.get_group(dim))
                if operation == "avg":
                    flat /= mesh.size(dim)
            for slot, part in zip(slots, flat.split([result[slot].numel() for slot in slots])):
                result[slot] = part
        return result

    def replicated(self, result: Tensor) -> Tensor:
        """The result as torch gives it: a DTensor if every input is on one mesh."""
        mesh = self.layouts[0][0]
        if any(other != mesh for other, _ in self.layouts) or (
            -1 in self.kinds
            and any(k < 0 and t is not None for k, t in zip(self.kinds, self.locals))
        ):
            return result
        return dtensor_type()(
            result, _scalar_spec(mesh, id(mesh), result.dtype), requires_grad=False
        )


def local_of(tensor: Any) -> Tensor:
    local = tensor._local_tensor
    # The result of a redistribution may still be on its way.
    return local.wait() if type(local) is not Tensor and hasattr(local, "wait") else local


def unwrapped(tensors: Sequence[Any]) -> list[Any]:
    """The tensors, with the local one in place of each DTensor."""
    DTensor = dtensor_type() or ()
    return [local_of(tensor) if isinstance(tensor, DTensor) else tensor for tensor in tensors]


def starts_with_dtensor(tensors: Sequence[Any]) -> bool:
    return bool(tensors) and type(tensors[0]) is dtensor_type()


def has_dtensor(*lists: Sequence[Any]) -> bool:
    DTensor = dtensor_type()
    if starts_with_dtensor(lists[0]):
        return True
    kinds = {*map(type, chain(*lists))} if DTensor else ()
    return any(issubclass(kind, DTensor) for kind in kinds)


class _Sorting(NamedTuple):
    """Which of a list of DTensors have the same layout."""

    meshes: list[Any]
    placements: list[Any]
    layouts: list[Layout]
    kinds: list[int]


# Comparing placements costs a microsecond each, and a model's stay the same from step to step.
_sortings: deque[_Sorting] = deque(maxlen=8)


def _sorted_by_layout(dtensors: list[Any]) -> _Sorting:
    specs = list(map(attrgetter("_spec"), dtensors))
    meshes, placements = (list(map(attrgetter(name), specs)) for name in ("mesh", "placements"))
    for earlier in _sortings:
        if earlier.placements == placements and all(map(is_, earlier.meshes, meshes)):
            return earlier
    new = _Sorting(meshes, placements, [], [])
    known: dict[tuple[int, Any], int] = {}
    for layout in zip(meshes, placements):
        new.kinds.append(known.setdefault((id(layout[0]), layout[1]), len(known)))
        if len(known) > len(new.layouts):
            new.layouts.append(layout)
    _sortings.appendleft(new)
    return new


def _all_dtensors(tensors: Sequence[Any]) -> Shards:
    _, _, layouts, kinds = _sorted_by_layout(wrappers := list(tensors))
    held = list(map(attrgetter("_local_tensor"), wrappers))
    return Shards(
        held if {*map(type, held)} == {Tensor} else unwrapped(wrappers),
        wrappers,
        layouts,
        kinds,
        [],
    )


def _some_dtensors(tensors: Sequence[Any], owners: Sequence[Any]) -> Shards:
    DTensor, sources = dtensor_type(), {}
    for slot, (tensor, owner) in enumerate(zip_longest(tensors, owners)):
        if isinstance(tensor, DTensor):
            sources[slot] = tensor
        elif isinstance(owner, DTensor) and (tensor is not None or owner.requires_grad):
            sources[slot] = owner
    _, _, layouts, found = _sorted_by_layout(list(sources.values()))
    kinds = dict(zip(sources, found))
    return Shards(
        unwrapped(tensors),
        [source for slot, source in sources.items() if source is tensors[slot]],
        layouts,
        [kinds.get(slot, -1) for slot in range(len(tensors))],
        [(kinds[slot], position) for position, slot in enumerate(sources) if tensors[slot] is None],
    )


@cache
def _scalar_spec(mesh: Any, identity: int, dtype: torch.dtype) -> Any:
    """`identity` tells a mesh from an equal one whose groups are gone."""
    from torch.distributed.tensor import DTensor, Replicate

    scalar = torch.empty((), dtype=dtype, device=mesh.device_type)
    return DTensor.from_local(scalar, mesh, [Replicate()] * mesh.ndim, run_check=False)._spec


def find_shards(tensors: Sequence[Any], owners: Sequence[Any]) -> Shards | None:
    """None without DTensors. A parameter lends its layout to a plain or missing gradient."""
    if not has_dtensor(tensors, owners):
        return None
    uniform = {*map(type, tensors)} == {dtensor_type()}
    out = _all_dtensors(tensors) if uniform else _some_dtensors(tensors, owners)
    for _, placements in out.layouts:
        for placement in placements:
            if placement.is_partial():
                out.partial = True
                if placement.reduce_op not in ("sum", "avg"):
                    raise ValueError(f"cannot scale a {placement!r} tensor; redistribute it first")
    return out if out.layouts else None
