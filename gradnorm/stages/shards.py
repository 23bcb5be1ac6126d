"""Unwraps DTensors to their local tensors, with no dispatch for each."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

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
    partial: bool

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


def has_dtensor(*lists: Sequence[Any]) -> bool:
    DTensor = dtensor_type()
    if DTensor and lists[0] and type(lists[0][0]) is DTensor:
        return True
    kinds = {*map(type, chain(*lists))} if DTensor else ()
    return any(issubclass(kind, DTensor) for kind in kinds)


# Comparing placements costs a microsecond, and DTensors keep theirs from step to step.
_seen: dict[int, tuple[Any, Any]] = {}  # a spec's own placements and its layout, by its id
_layouts: dict[tuple[int, Any], Layout] = {}  # one object for each distinct layout
_UNSEEN, _MOST_SEEN = (None, None), 1 << 18


def _remember(spec: Any) -> Layout:
    if len(_seen) > _MOST_SEEN:
        _seen.clear()
    layout = _layouts.setdefault((id(spec.mesh), spec.placements), (spec.mesh, spec.placements))
    _seen[id(spec)] = spec.placements, layout
    return layout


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
    DTensor = dtensor_type()
    out = Shards(list(tensors), [], [], [], [], False)
    known: dict[int, int] = {}  # kinds, by the id of the layout
    position = -1
    for slot, tensor in enumerate(tensors):
        if isinstance(tensor, DTensor):
            spec, local = tensor._spec, tensor._local_tensor
            out.locals[slot] = local if type(local) is Tensor else local_of(tensor)
            out.wrappers.append(tensor)
        elif (
            owners
            and isinstance(owner := owners[slot], DTensor)
            and (tensor is not None or owner.requires_grad)
        ):
            spec = owner._spec
        else:
            out.kinds.append(-1)
            continue
        placements, layout = _seen.get(id(spec), _UNSEEN)
        if placements is not spec.placements or layout[0] is not spec.mesh:
            layout = _remember(spec)
        if (kind := known.get(id(layout))) is None:
            kind = known[id(layout)] = len(out.layouts)
            out.layouts.append(layout)
        out.kinds.append(kind)
        position += 1
        if tensor is None:
            out.absent.append((kind, position))
    for _, placements in out.layouts:
        for placement in placements:
            if placement.is_partial():
                out.partial = True
                if placement.reduce_op not in ("sum", "avg"):
                    raise ValueError(f"cannot scale a {placement!r} tensor; redistribute it first")
    return out if out.layouts else None
