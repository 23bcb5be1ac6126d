"""Works out which ranks hold which gradients, from what the parameters and their modules say.

The result is the `group`, the `replicas` and the counted copies that a user could have passed.
topology.py turns those, and the DTensors' placements, into all-reduces.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..arguments import module_read_by
from ..tensors import dtensor_type
from ..torch_private import comm_hooks_of, is_flattened, is_under_join, root_mesh_of
from .flat_shards import may_be_shard, sharding_of
from .shards import starts_with_dtensor
from .topology import Group, process_group

_PIPELINE_DIMENSIONS = "pp", "pipe", "pipeline", "pipeline_parallel"


class Holders(NamedTuple):
    """Who holds what. The lists have an item for each parameter."""

    group: Group
    replicas: Group
    counted: list[bool]  # whether this rank's copy enters the norm
    taken_as_own: list[bool]  # no wrapper averages it, so each rank's counts, as an expert's does
    homes: list[int | None]  # the first rank of `group` with a part of it, where that is known
    ddps: list[DistributedDataParallel]  # whose ranks take part because these average gradients
    unplaced: list[Tensor]  # flattened by an FSDP1 wrapper that is in none of the modules


def _ranks(group: "dist.ProcessGroup") -> set[int]:
    return set(dist.get_process_group_ranks(group))


def _pipeline_group(meshes: Sequence[Any], stage: Any) -> Group:
    if stage is not None:
        return stage.group or dist.group.WORLD
    for mesh in meshes:
        root = root_mesh_of(mesh)
        for name in set(root.mesh_dim_names or ()) - set(mesh.mesh_dim_names or ()):
            if name.lower() in _PIPELINE_DIMENSIONS and root[name].size() > 1:
                return root.get_group(name)
    return None


def _spanning(shard_groups: list["dist.ProcessGroup"], group: Group) -> Group:
    if group is None and len(shard_groups) < 2:
        return next(iter(shard_groups), None)
    if group is None or any(not _ranks(each) <= _ranks(group) for each in shard_groups):
        raise ValueError(
            "FSDP1 shards this model among the ranks "
            f"{' and '.join(str(sorted(_ranks(each))) for each in shard_groups)}; pass a "
            "`group` that spans them"
        )
    return group


def _averaged_by(ddp: DistributedDataParallel) -> set[int]:
    named = ddp.module.named_parameters()
    return {id(p) for name, p in named if name not in ddp.parameters_to_ignore}


def are_gradients_averaged(ddp: DistributedDataParallel) -> bool:
    """Whether all of DDP's ranks have reached this step, with the same gradients.

    They have not inside `no_sync` or under local SGD. After `join`, they have taken different
    numbers of steps.
    """
    is_local = any(
        "local" in getattr(hook, "__name__", "").lower() for hook, _ in comm_hooks_of(ddp)
    )
    return ddp.require_backward_grad_sync and not (is_local or is_under_join(ddp))


def holders_of(
    modules: Sequence[nn.Module],
    parameters: Sequence[Tensor],
    *,
    group: Group,
    replicas: Any,
    has_counted: bool,
    stage: Any = None,
) -> Holders:
    """Lay out the parameters, as the modules hold them. It takes no collective.

    `group` and `replicas` are the user's, and `has_counted` says that `counted` was given too.
    `stage` is the pipeline stage that runs the modules, if one is known.
    """
    DTensor, count = dtensor_type() or (), len(parameters)
    given, may_replicate = process_group(group), replicas is None
    replicas = None if replicas is False else process_group(replicas, "replicas")
    if not dist.is_initialized():
        return Holders(given, replicas, [True] * count, [False] * count, [None] * count, [], [])

    meshes = {id(p.device_mesh): p.device_mesh for p in parameters if isinstance(p, DTensor)}
    sharding = sharding_of(modules, parameters)
    group = given or _pipeline_group(list(meshes.values()), stage)
    group = _spanning(sharding.groups, group)

    inside = {id(p) for module in modules for p in module.parameters()}
    trained = {id(p) for p in parameters if p.requires_grad}
    wrappers = [m for root in modules for m in root.modules()]
    ddps = [m for m in dict.fromkeys(wrappers) if isinstance(m, DistributedDataParallel)]
    ddps = [ddp for ddp in ddps if ddp.process_group.size() > 1 and trained & _averaged_by(ddp)]
    averages = [*sharding.averages, *((ddp.process_group, _averaged_by(ddp)) for ddp in ddps)]
    data_parallel = {frozenset(_ranks(each)): each for each, _ in averages if each.size() > 1}

    # Along these ranks, a gradient that is neither sharded nor averaged is each rank's own.
    ranks = set().union(*map(_ranks, sharding.groups), *data_parallel)
    shared = sharding.sharded.union(*(ids for each, ids in averages if _ranks(each) >= ranks))
    shared |= {id(p) for p in (*parameters, *sharding.unplaced) if isinstance(p, DTensor)}
    shared |= {*map(id, sharding.unplaced)}
    if ddps:  # the user may average a parameter outside DDP, so the first replica's norm is taken
        shared |= trained - inside
    own = [len(ranks) > 1 and p.requires_grad and id(p) not in shared for p in parameters]
    if any(own) and may_replicate and not (group and ranks <= _ranks(group)):
        if group is None and frozenset(ranks) in data_parallel:
            group = data_parallel[frozenset(ranks)]
        elif not (given and has_counted):
            raise ValueError(
                "some trainable parameters are neither sharded nor averaged among the ranks "
                f"{sorted(ranks)}. If those hold copies, pass their `replicas`; if each holds its "
                "own, as with experts, pass a `group` that spans them"
            )

    counted, spanned = [True] * count, _ranks(group) if group else set()
    for each, ids in () if given and has_counted else averages:
        if dist.get_rank() != min(_ranks(each) & spanned, default=dist.get_rank()):
            counted = [flag and id(p) not in ids for flag, p in zip(counted, parameters)]
    if may_replicate and ddps and len(_ranks(ddps[0].process_group) & spanned) < 2:
        replicas = ddps[0].process_group
    ddps = [ddp for ddp in ddps if ddp.process_group is replicas or (any(own) and given is None)]

    members = dist.get_process_group_ranks(group) if group else []
    first_of = {
        key: min(
            (members.index(r) for r in mesh.mesh.flatten().tolist() if r in spanned), default=0
        )
        for key, mesh in meshes.items()
    }
    plain_home = None if stage is None else stage.group_rank
    return Holders(
        group,
        replicas,
        counted,
        taken_as_own=[flag and ranks <= spanned and not has_counted for flag in own],
        homes=[
            first_of[id(p.device_mesh)] if isinstance(p, DTensor) else plain_home
            for p in parameters
        ],
        ddps=ddps,
        unplaced=sharding.unplaced,
    )


def with_flat_shards_group(parameters: Any) -> tuple[Any, Group]:
    """Return a drop-in's parameters, and the ranks among which FSDP1 shards them, if it does."""
    if not (dist.is_initialized() and dist.get_world_size() > 1):
        return parameters, None
    module = module_read_by(parameters, nn.Module.parameters)
    listed = list(parameters) if isinstance(parameters, Iterator) else parameters
    if not isinstance(listed, list | tuple) or starts_with_dtensor(listed):
        return listed, None
    if not any(map(may_be_shard, filter(is_flattened, listed))):
        return listed or parameters, None  # an empty generator has a warning of its own
    sharding = sharding_of([module], listed)
    is_whole = any(p.requires_grad and id(p) not in sharding.sharded for p in listed)
    if sharding.unplaced or (sharding.groups and is_whole):
        raise ValueError(
            "these parameters are FSDP1's, and not all are known to be shards, so the norm might "
            "be one rank's. Pass model.parameters() itself, or `group`, or use a Clipper"
        )
    return listed, _spanning(sharding.groups, None)
