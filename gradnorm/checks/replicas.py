"""Works out which ranks should hold equal copies of each tensor."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import keystr, tree_flatten_with_path

from ..distributed.shards import find_shards
from ..distributed.topology import Group, mesh_ranks
from ..tensors import unwrapped
from .compare import Comparison, Tolerance
from .local import Named

# For each group, in the order of their collectives, the local tensors that it compares.
Plan = dict["dist.ProcessGroup", Named]
Comparisons = dict["dist.ProcessGroup", Comparison]


def plan(tensors: Named, group: Group, parameters: Iterable[Any] = ()) -> Plan:
    """A missing tensor has its parameter's layout, so that its rank still joins every group."""
    listed = list(tensors.values())
    shards = find_shards(listed, list(parameters))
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
    result: Plan = {}
    for name, tensor, layout in zip(tensors, shards.locals, shards.layout_of):
        for each in groups[layout]:
            result.setdefault(each, {})[name] = tensor
    return result


def tied_plan(
    tensors: Named, tied: Mapping[str, tuple[str, "dist.ProcessGroup"]], what: str
) -> Plan:
    result: Plan = {}
    for name, (label, group) in tied.items():
        (result.setdefault(group, {})[f"tied {what}{label}"],) = unwrapped([tensors.get(name)])
    return result


def merged(plans: Iterable[Plan]) -> Plan:
    result: Plan = {}
    for each in plans:
        for group, tensors in each.items():
            result[group] = result.get(group, {}) | tensors
    return result


def compared(plan: Plan, tolerance: Tolerance) -> Comparisons:
    return {group: Comparison(tensors, group, tolerance) for group, tensors in plan.items()}


def optimizer_state(optimizer: Optimizer, names: Mapping[int, str]) -> Named:
    """Each tensor and number of the state, by name. `names` has the parameters' by their ids."""
    state: Named = {}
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
                state |= {f"{key}{keystr(path)} of {name}": leaf for path, leaf in leaves}
    return {
        name: value
        if isinstance(value, Tensor)
        else torch.tensor(value, dtype=torch.float64, device="cpu")
        for name, value in state.items()
        if isinstance(value, Tensor | float | int)
    }
