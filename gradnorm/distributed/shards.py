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

from .. import _C
from ..tensors import dtensor_type, unwrapped
from ..torch_private import composable_modules, local_tensor_of, spec_of
from .topology import ALONE, Group, Layout, Topology


@dataclass(slots=True)
class Shards:
    locals: list[Any]  # by slot
    wrappers: list[Tensor]  # the DTensors themselves
    layouts: list[Layout]  # each distinct one
    layout_of: list[int]  # by slot, an index into `layouts`, or -1 for a plain tensor
    absent: list[tuple[int, int]]  # each missing gradient's layout, and position among DTensors
    partial: tuple[int, ...] = ()  # the layouts that have a Partial placement

    def summed(self) -> list[Any]:
        """The local tensors, with copies that hold the full sums in place of Partial ones."""
        members = defaultdict(list)
        for slot, layout in enumerate(self.layout_of):
            if layout >= 0 and self.locals[slot] is not None:
                mesh, placements = self.layouts[layout]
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
            -1 in self.layout_of
            and any(k < 0 and t is not None for k, t in zip(self.layout_of, self.locals))
        ):
            return result
        return dtensor_type()(
            result, _scalar_spec(mesh, id(mesh), result.dtype), requires_grad=False
        )


def require_settled(shards: Shards, topology: Topology, labels: Sequence[str]) -> None:
    """Raise if other ranks may hold either a copy of some gradient, or another tensor."""
    *by_layout, plain = topology.reductions.unsettled
    # Beside tensor parallelism a plain tensor is a copy. FSDP2 does not even average it.
    plain = (
        plain and -1 in shards.layout_of and _are_fsdp2s(shards.wrappers[:1] + shards.wrappers[-1:])
    )
    unsettled = [*by_layout, plain]
    for slot, layout in enumerate(shards.layout_of if any(unsettled) else ()):
        if unsettled[layout] and (layout >= 0 or shards.locals[slot] is not None):
            raise ValueError(
                f"{repr(labels[slot]) if labels else f'item {slot}'} is on fewer ranks than other "
                "gradients, and nothing says what the rest hold in its place. If each holds "
                "another tensor, as with experts, pass `group`, spanning all ranks of one model. "
                "If they hold copies, pass them to a Clipper as `replicas`"
            )


def _are_fsdp2s(gradients: Sequence[Any]) -> bool:
    """Whether `fully_shard` has laid out any of these gradients."""
    held = (p for module in composable_modules() for p in module.parameters())
    return any(p.grad is gradient for p in held for gradient in gradients)


def starts_with_dtensor(tensors: Sequence[Any]) -> bool:
    return bool(tensors) and type(tensors[0]) is dtensor_type()


def has_dtensor(*lists: Sequence[Any]) -> bool:
    DTensor = dtensor_type()
    if starts_with_dtensor(lists[0]):
        return True
    types = chain(*map(_C.types_of, lists)) if DTensor else ()
    return any(issubclass(each, DTensor) for each in types)


class _Sorting(NamedTuple):
    """Which of a list of DTensors have the same layout."""

    specs: tuple[Any, ...]
    meshes: list[Any]
    placements: list[Any]
    layouts: list[Layout]
    layout_of: list[int]


# Comparing placements costs a microsecond each, and a model's stay the same from step to step.
_sortings: deque[_Sorting] = deque(maxlen=8)


def _sorted_by_layout(dtensors: list[Any]) -> _Sorting:
    specs = list(map(spec_of, dtensors))
    for earlier in _sortings:  # FSDP2 gives each new gradient the same spec object
        if _C.has_contents([specs], earlier.specs):
            return earlier
    meshes, placements = (list(map(attrgetter(name), specs)) for name in ("mesh", "placements"))
    for earlier in _sortings:
        if earlier.placements == placements and all(map(is_, earlier.meshes, meshes)):
            return earlier
    new = _Sorting(_C.contents_of([specs]), meshes, placements, layouts=[], layout_of=[])
    known: dict[tuple[int, Any], int] = {}
    for layout in zip(meshes, placements):
        new.layout_of.append(known.setdefault((id(layout[0]), layout[1]), len(known)))
        if len(known) > len(new.layouts):
            new.layouts.append(layout)
    _sortings.appendleft(new)
    return new


def _all_dtensors(tensors: Sequence[Any]) -> Shards:
    *_, layouts, layout_of = _sorted_by_layout(wrappers := list(tensors))
    held = list(map(local_tensor_of, wrappers))
    return Shards(
        held if _C.types_of(held) == {Tensor} else unwrapped(wrappers),
        wrappers=wrappers,
        layouts=layouts,
        layout_of=layout_of,
        absent=[],
    )


def _some_dtensors(tensors: Sequence[Any], parameters: Sequence[Any]) -> Shards:
    DTensor, sources = dtensor_type(), {}
    for slot, (tensor, parameter) in enumerate(zip_longest(tensors, parameters)):
        if isinstance(tensor, DTensor):
            sources[slot] = tensor
        elif isinstance(parameter, DTensor) and (tensor is not None or parameter.requires_grad):
            sources[slot] = parameter
    *_, layouts, found = _sorted_by_layout(list(sources.values()))
    layout_of = dict(zip(sources, found))
    return Shards(
        unwrapped(tensors),
        wrappers=[source for slot, source in sources.items() if source is tensors[slot]],
        layouts=layouts,
        layout_of=[layout_of.get(slot, -1) for slot in range(len(tensors))],
        absent=[
            (layout_of[slot], position)
            for position, slot in enumerate(sources)
            if tensors[slot] is None
        ],
    )


@cache
def _scalar_spec(mesh: Any, identity: int, dtype: torch.dtype) -> Any:
    """`identity` is id(mesh): an equal mesh in the cache may have had its groups destroyed."""
    from torch.distributed.tensor import DTensor, Replicate

    scalar = torch.empty((), dtype=dtype, device=mesh.device_type)
    return spec_of(DTensor.from_local(scalar, mesh, [Replicate()] * mesh.ndim, run_check=False))


def find_shards(tensors: Sequence[Any], parameters: Sequence[Any]) -> Shards | None:
    """None without DTensors. A plain or missing gradient has its parameter's layout."""
    if not has_dtensor(tensors, parameters):
        return None
    uniform = _C.types_of(tensors) == {dtensor_type()}
    out = _all_dtensors(tensors) if uniform else _some_dtensors(tensors, parameters)
    for layout, (_, placements) in enumerate(out.layouts):
        if partials := [placement for placement in placements if placement.is_partial()]:
            out.partial += (layout,)
        for each in partials:
            # A subclass, such as the one of a norm's result, combines its parts in another way.
            if type(each).__name__ != "Partial" or each.reduce_op not in ("sum", "avg"):
                raise ValueError(f"cannot scale a {each!r} tensor; redistribute it first")
    return out if out.layouts else None


def topology_of(
    items: Sequence[Any], group: Group = None, replicas: Group = None, *, with_copies: bool = False
) -> Topology:
    """From the parameters alone, for when there are no gradients to go by."""
    shards = find_shards(items, ())
    if not shards and group is None and replicas is None:
        return ALONE
    return Topology.of(shards.layouts if shards else (), group, replicas, with_copies=with_copies)
