"""Works out which groups to reduce over, and which rank's copy of each tensor counts."""

import math
import re
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import torch.distributed as dist

from ..torch_private import has_communicator, root_mesh_of

Group: TypeAlias = "dist.ProcessGroup | None"
Layout = tuple[Any, tuple[Any, ...]]  # a DeviceMesh and placements
_TENSOR_PARALLEL = re.compile(r"(^|[_ -])(tp|mp|tensor|model)($|[_ -])", re.IGNORECASE)


def process_group(group: Any, name: str = "group") -> Group:
    """A process group, given as one or as a one-dimensional device mesh."""
    if group is None or isinstance(group, dist.ProcessGroup):
        return group
    if isinstance(group, dist.DeviceMesh) and group.ndim == 1:
        return group.get_group()
    raise TypeError(
        f"{name} must be a process group that this rank belongs to, or a 1-D device mesh, "
        f"not {group!r}"
    )


class Reductions(NamedTuple):
    """Holds no process group, so that a cached one keeps none alive."""

    axes: tuple[str | tuple[int, int], ...]  # "world", "replicas", or (layout, mesh dimension)
    counts: tuple[bool, ...]  # whether this rank's copy counts: by layout, then plain tensors
    weights: tuple[int, ...]  # for each layout; they sum to 0 over the ranks that hold it
    everywhere: tuple[bool, ...]  # for each layout, whether every reduced rank holds it
    group_in_mesh: bool  # whether all ranks of `group` hold one of the layouts
    # By layout, then for plain tensors: whether some ranks may hold a copy of such a tensor or
    # another tensor, and nothing says which.
    unsettled: tuple[bool, ...]


@dataclass(frozen=True, slots=True)
class Topology:
    groups: tuple["dist.ProcessGroup", ...]  # one all-reduce on each, in this order
    reductions: Reductions

    @staticmethod
    def of(
        layouts: Sequence[Layout], group: Group, replicas: Group, *, with_copies: bool
    ) -> "Topology":
        """`with_copies` also joins ranks that hold only replicas of a DTensor.

        They add nothing to the norm, but hear of each other's NaN, errors and Partial gradients.
        """
        group, replicas = process_group(group), process_group(replicas, "replicas")
        reductions = _reductions(
            tuple((weakref.ref(mesh), placements) for mesh, placements in layouts),
            None if group is None else weakref.ref(group),
            None if replicas is None else weakref.ref(replicas),
            me=dist.get_rank(),
            world=dist.get_world_size(),
            with_copies=with_copies,
            may_use_world=bool(layouts) and _is_world_ready(layouts[0][0]),
        )
        named = {"world": dist.group.WORLD, "replicas": replicas}
        groups: list[Any] = [
            named[axis] if isinstance(axis, str) else layouts[axis[0]][0].get_group(axis[1])
            for axis in reductions.axes
        ]
        # `group` comes last: pipeline stages may each have meshes of their own.
        return Topology(tuple(groups if group is None else [*groups, group]), reductions)

    @property
    def mesh_groups(self) -> tuple["dist.ProcessGroup", ...]:
        """The first of `groups`, as far as their ranks hold the same DTensors as this one."""
        return (
            self.groups
            if self.reductions.group_in_mesh
            else self.groups[: len(self.reductions.axes)]
        )

    def counted_here(
        self, chosen: bytes | None, *, layout_of: Sequence[int] | None, slots: int
    ) -> bytes | None:
        """The slots that the user has chosen, less the copies that another rank counts."""
        counts = self.reductions.counts
        if all(counts):
            return chosen
        owned = bytes(map(counts.__getitem__, layout_of)) if layout_of else bytes(slots)
        return owned if chosen is None else bytes(map(min, owned, chosen))


ALONE = Topology(
    (),
    Reductions(
        (), counts=(True,), weights=(), everywhere=(), group_in_mesh=False, unsettled=(False,)
    ),
)


def _is_sharded(placement: Any) -> bool:
    return not (placement.is_replicate() or placement.is_partial())


def mesh_ranks(mesh: Any, dims: Sequence[int]) -> set[int]:
    """The ranks that differ from this one along `dims` alone."""
    index = tuple(slice(None) if d in dims else at for d, at in enumerate(mesh.get_coordinate()))
    return set(mesh.mesh[index].flatten().tolist())


def _is_world_ready(mesh: Any) -> bool:
    return mesh.device_type != "cuda" or has_communicator(dist.group.WORLD, "cuda")


def _tensor_parallel_ranks(mesh: Any, placements: tuple[Any, ...]) -> list[set[int]]:
    """Return the ranks along each dimension that a name, or a strided shard, shows to be such."""
    found = [
        mesh_ranks(each, [d])
        for each in (mesh, root_mesh_of(mesh))
        for d, name in enumerate(each.mesh_dim_names or ())
        if _TENSOR_PARALLEL.search(name)
    ]
    is_strided = any(hasattr(placement, "split_factor") for placement in placements)
    return found + [mesh_ranks(mesh, [mesh.ndim - 1])] * is_strided


def _spanned(me: int, sets: Sequence[set[int]]) -> set[int]:
    """Groups are laid out on a grid, so two of them together span the sums of their offsets."""
    found = {me}
    for ranks in sorted(sets, key=len, reverse=True):
        if not ranks <= found:
            found = {rank + other - me for rank in found for other in ranks}
    return found


@lru_cache(maxsize=64)
def _reductions(
    weak_layouts: Any,
    weak_group: Any,
    weak_replicas: Any,
    *,
    me: int,
    world: int,
    with_copies: bool,
    may_use_world: bool,
) -> Reductions:
    layouts = [(mesh(), placements) for mesh, placements in weak_layouts]
    held = [i for i, (mesh, _) in enumerate(layouts) if mesh.get_coordinate() is not None]
    sets: list[list[tuple[str | tuple[int, int], set[int]]]] = [
        [
            ((i, d), mesh_ranks(layouts[i][0], [d]))
            for d, p in enumerate(layouts[i][1])
            if _is_sharded(p)
        ]
        for i in held
    ]
    if weak_replicas:
        sets.append([("replicas", set(dist.get_process_group_ranks(weak_replicas())))])
    # All axes of the widest layout come first, since experts' meshes split the same ranks anew.
    sets.sort(key=lambda axes: -math.prod(len(ranks) for _, ranks in axes))
    candidates = [axis for axes in sets for axis in axes]
    required = len(candidates)
    for i in held if with_copies else ():
        mesh, placements = layouts[i]
        candidates += [
            ((i, d), mesh_ranks(mesh, [d])) for d, p in enumerate(placements) if not _is_sharded(p)
        ]
    whole = [i for i in held if layouts[i][0].size() == world]
    if candidates and not weak_group and whole:
        # Both reach every rank, so replicas hear of each other's NaNs. The first is one call.
        candidates = [("world", set(range(world)))]
        if not may_use_world:
            mesh = layouts[i := min(whole, key=lambda at: layouts[at][0].ndim)][0]
            candidates = [((i, d), mesh_ranks(mesh, [d])) for d in range(mesh.ndim)]

    covered = set(dist.get_process_group_ranks(weak_group())) if weak_group else {me}
    in_mesh = any(covered <= mesh_ranks(layouts[i][0], range(layouts[i][0].ndim)) for i in held)
    outside = {me}
    axes = []
    for at, (axis, ranks) in enumerate(candidates):
        if ranks <= covered:
            if axis == "replicas" and weak_group and len(ranks) > 1:
                raise ValueError("`replicas` must share no rank but this one with `group`")
            continue
        if ranks & covered != {me}:
            if at >= required:
                continue
            raise ValueError(
                f"ranks {sorted(ranks)} partly overlap the other ranks that the norm is reduced "
                "over; pass a `group` that spans them all"
            )
        axes.append(axis)
        covered, outside = _spanned(me, [covered, ranks]), _spanned(me, [outside, ranks])

    # Along `group` other ranks hold other tensors. Along any other axis they hold replicas of
    # whatever is not sharded there, and the first one counts.
    counts, weights, everywhere = [], [], []
    for i, (mesh, placements) in enumerate(layouts):
        holders = mesh_ranks(mesh, range(mesh.ndim)) & covered if i in held else set()
        copies = [dim for dim, placement in enumerate(placements) if not _is_sharded(placement)]
        counts.append(min(outside) in holders and me == min(mesh_ranks(mesh, copies) & covered))
        weights.append(0 if not holders else len(holders) - 1 if me == min(holders) else -1)
        everywhere.append(holders == covered)

    # The user's groups and tensor parallelism say what their ranks hold. Any other rank outside a
    # tensor's mesh may have a copy of it, or an expert of its own.
    extents = [
        mesh_ranks(m, range(m.ndim)) if i in held else {me} for i, (m, _) in enumerate(layouts)
    ]
    settled = [
        set(dist.get_process_group_ranks(each())) for each in (weak_group, weak_replicas) if each
    ]
    settled += [ranks for i in held for ranks in _tensor_parallel_ranks(*layouts[i])]
    everyone = covered.union(*extents)
    unsettled = [not everyone <= _spanned(me, [each, *settled]) for each in [*extents, {me}]]
    return Reductions(
        tuple(axes),
        unsettled=tuple(
            flag and (i in held or i == len(layouts)) for i, flag in enumerate(unsettled)
        ),
        counts=(*counts, me == min(outside)),
        weights=tuple(weights),
        everywhere=tuple(everywhere),
        group_in_mesh=in_mesh,
    )
