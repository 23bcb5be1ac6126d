"""Finds the ranks among which FSDP1 shards a model. Its shards look like whole tensors."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from .collectives import all_reduce


class Sharding(NamedTuple):
    groups: list["dist.ProcessGroup"]  # each distinct set of ranks that shares shards
    sharded: set[int]  # the ids of the parameters that are shards
    replica_groups: list["dist.ProcessGroup"]  # of NO_SHARD and the hybrid strategies
    replicas_of: dict[int, set[int]]  # by id, the ranks that average a NO_SHARD gradient
    unplaced: list[Tensor]  # flattened by a wrapper that is in none of the modules

    def may_be_own(self, parameter: Tensor) -> bool:
        """Whether other ranks may hold something else under its name, as with experts.

        FSDP1 does not say. A parameter that it leaves whole can be either that or a copy.
        """
        ranks = {rank for group in self.groups for rank in dist.get_process_group_ranks(group)}
        is_whole = parameter.requires_grad and id(parameter) not in self.sharded
        return is_whole and not ranks <= self.replicas_of.get(id(parameter), set())


def _held_by(wrapper: Any) -> list[Tensor]:
    handle = getattr(wrapper, "_handle", None)
    return [] if handle is None else [handle.flat_param, *(handle.flat_param._params or ())]


def sharding_of(modules: Sequence[nn.Module], parameters: Sequence[Tensor]) -> Sharding:
    """How FSDP1 has laid out these parameters. It is empty if FSDP1 holds none."""
    groups, sharded, replica_groups = {}, set(), []
    replicas_of: dict[int, set[int]] = {}
    unplaced = {id(p): p for p in parameters if getattr(p, "_fsdp_flattened", False)}
    fsdp = sys.modules["torch.distributed.fsdp"].FullyShardedDataParallel if unplaced else ()
    wrapper: Any
    for wrapper in (each for root in modules if unplaced for each in root.modules()):
        held = _held_by(wrapper) if isinstance(wrapper, fsdp) else ()
        if not [unplaced.pop(id(p)) for p in held if id(p) in unplaced]:
            continue
        group = wrapper.process_group
        if wrapper._handle.uses_sharded_strategy:
            groups[tuple(dist.get_process_group_ranks(group))] = group
            sharded |= {*map(id, _held_by(wrapper))}
            group = getattr(wrapper, "_inter_node_pg", None)
        else:
            ranks = set(dist.get_process_group_ranks(group))
            replicas_of |= dict.fromkeys(map(id, _held_by(wrapper)), ranks)
        if group is not None:
            replica_groups.append(group)
    return Sharding(
        list(groups.values()), sharded, replica_groups, replicas_of, [*unplaced.values()]
    )


def are_first_copies(norms: Tensor, group: "dist.ProcessGroup") -> list[bool]:
    """Return for each gradient, given its norm, whether no earlier rank has the same one.

    All ranks call it together, with 0 for a gradient that they lack. It waits for the device.
    """
    table = norms.new_zeros(group.size(), len(norms), device="cpu")
    table[group.rank()] = norms  # waiting here raises another rank's error before the all-reduce
    table = all_reduce(table, [group], maximum=False, near=norms.device)
    *earlier, own = table[: group.rank() + 1].tolist()
    # Copies may have been summed in different orders, so their norms are only close.
    return [
        not (norm and any(math.isclose(row[at], norm, rel_tol=1e-6) for row in earlier))
        for at, norm in enumerate(own)
    ]


def shards_and_whole(root: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Split the parameters under an FSDP1 root into its shards, and those that it leaves whole."""
    is_shard: dict[Tensor, bool] = {}
    for handle in root._all_handles:
        held = handle.flat_param._params if handle._use_orig_params else [handle.flat_param]
        is_shard |= dict.fromkeys(held, handle.uses_sharded_strategy)
    for parameter in root.parameters():
        is_shard.setdefault(parameter, False)
    return [p for p in is_shard if is_shard[p]], [p for p in is_shard if not is_shard[p]]


class FlatPart(nn.Parameter):
    """Stands for an original parameter inside a flat one. It has a gradient, and no values."""

    flat: Any
    span: slice | None  # of this rank's shard; None if all of it lies on other ranks

    @property
    def grad(self) -> Tensor | None:  # type: ignore[override]
        gradient = self.flat.grad
        if gradient is None or self.span is None:
            return None
        if gradient.shape != self.flat._sharded_size:
            raise RuntimeError("FSDP1 has not reduced the gradients yet; leave no_sync() first")
        return gradient[self.span]


def original_parameters(
    name: str, parameter: Any, known: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """By name, the parts of a flat parameter, or else the parameter itself.

    FSDP1 shows flat ones unless it has `use_orig_params`. The parts in `known` are used again.
    """
    if not hasattr(parameter, "_shard_param_infos"):
        return {name: parameter}
    path = [step for step in name.split(".") if step not in ("_fsdp_wrapped_module", "_flat_param")]
    parts: dict[str, Tensor] = {}
    for own_name, shard in zip(parameter._fqns, parameter._shard_param_infos):
        part: Any = known.get(full_name := ".".join([*path, own_name]))
        if getattr(part, "flat", None) is not parameter:
            part = FlatPart(parameter.new_empty(0), requires_grad=parameter.requires_grad)
            start = shard.offset_in_shard
            part.flat = parameter
            part.span = slice(start, start + shard.numel_in_shard) if shard.in_shard else None
        parts[full_name] = part
    return parts
