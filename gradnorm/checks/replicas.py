"""Works out which ranks should hold equal copies of each tensor."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ..distributed.flat_shards import Sharding
from ..distributed.shards import find_shards
from ..distributed.topology import Group, mesh_ranks
from ..tensors import unwrapped
from ..torch_private import is_flattened, keystr, tree_flatten_with_path
from .compare import Comparison, Tolerance
from .local import Named

# For each group, in the order of their collectives, the local tensors that it compares.
TensorsByGroup = dict["dist.ProcessGroup", Named]
Comparisons = dict["dist.ProcessGroup", Comparison]


def plan(tensors: Named, group: Group, *, owners: Named, sharding: Sharding) -> TensorsByGroup:
    """`owners` has the parameter that each tensor belongs to, whose layout it shares."""
    if sharding.unplaced:
        raise ValueError(
            "only FSDP1's wrapper knows who holds copies of these. Pass that module, or for an "
            "optimizer use SanityChecks(model, optimizer)"
        )
    flat = {name for name in tensors if is_flattened(owners.get(name))}
    rest = {name: tensor for name, tensor in tensors.items() if name not in flat}
    # A missing tensor has its parameter's layout, so that its rank still joins every group.
    aligned = [owners[name] for name in rest] if owners.keys() >= rest.keys() else []
    plans = [_by_placements(rest, group, aligned)]
    for is_shard in (True, False) if sharding.groups or sharding.replica_groups else ():
        names = [name for name in flat if (id(owners[name]) in sharding.sharded) == is_shard]
        groups = _flat_replicas(sharding, group, is_shard=is_shard)
        plans.append({each: {name: tensors[name] for name in names} for each in groups})
    return merged(plans)


def _flat_replicas(sharding: Sharding, group: Group, is_shard: bool) -> list["dist.ProcessGroup"]:
    """The groups that hold copies of what FSDP1 has put on this rank."""
    others = {rank for each in sharding.groups for rank in dist.get_process_group_ranks(each)}
    others.discard(dist.get_rank())
    return [
        each
        for each in dict.fromkeys([*sharding.replica_groups, group])
        if each is not None
        and (not is_shard or others.isdisjoint(dist.get_process_group_ranks(each)))
    ]


def _by_placements(tensors: Named, group: Group, parameters: list[Any]) -> TensorsByGroup:
    listed = list(tensors.values())
    shards = find_shards(listed, parameters)
    if shards is None:
        return {} if group is None else {group: tensors}
    peers = set() if group is None else set(dist.get_process_group_ranks(group)) - {dist.get_rank()}
    groups = []  # for each layout and, last, for plain tensors
    for mesh, placements in shards.layouts:
        held = mesh.get_coordinate() is not None
        groups.append(
            [mesh.get_group(d) for d, p in enumerate(placements) if held and p.is_replicate()]
        )
        if held and group is not None and peers.isdisjoint(mesh_ranks(mesh, range(mesh.ndim))):
            groups[-1].append(group)
    widest = max((mesh for mesh, _ in shards.layouts), key=lambda mesh: mesh.size())
    groups.append(widest.get_all_groups() if group is None else [group])
    result: TensorsByGroup = {}
    for name, tensor, layout in zip(tensors, shards.locals, shards.layout_of):
        for each in groups[layout]:
            result.setdefault(each, {})[name] = tensor
    return result


def tied_plan(
    tensors: Named, tied: Mapping[str, tuple[str, "dist.ProcessGroup"]], what: str
) -> TensorsByGroup:
    result: TensorsByGroup = {}
    for name, (label, group) in tied.items():
        (result.setdefault(group, {})[f"tied {what}{label}"],) = unwrapped([tensors.get(name)])
    return result


def merged(plans: Iterable[TensorsByGroup]) -> TensorsByGroup:
    result: TensorsByGroup = {}
    for each in plans:
        for group, tensors in each.items():
            result[group] = result.get(group, {}) | tensors
    return result


def compared(plan: TensorsByGroup, tolerance: Tolerance) -> Comparisons:
    return {group: Comparison(tensors, group, tolerance) for group, tensors in plan.items()}


class State(NamedTuple):
    tensors: Named
    flat_owners: Named  # for the state of FSDP1's parameters, the parameter


def optimizer_state(optimizer: Optimizer, names: Mapping[int, str]) -> State:
    """Each tensor and number of the state, by name. `names` has the parameters' by their ids."""
    state: Named = {}
    owners: Named = {}
    for at, group in enumerate(optimizer.param_groups):
        if "lr" in group:
            state[f"lr of parameter group {at}"] = group["lr"]
        for position, parameter in enumerate(group["params"]):
            given = group["param_names"][position] if "param_names" in group else None
            name = names.get(id(parameter)) or given or f"parameter {position} of group {at}"
            for key, value in optimizer.state.get(parameter, {}).items():
                leaves = (
                    [((), value)] if isinstance(value, Tensor) else tree_flatten_with_path(value)[0]
                )
                found = {f"{key}{keystr(path)} of {name}": leaf for path, leaf in leaves}
                state |= found
                if hasattr(parameter, "_fsdp_flattened"):
                    owners |= dict.fromkeys(found, parameter)
    tensors = {
        name: value
        if isinstance(value, Tensor)
        else torch.tensor(value, dtype=torch.float64, device="cpu")
        for name, value in state.items()
        if isinstance(value, Tensor | float | int)
    }
    return State(tensors, flat_owners=owners)
