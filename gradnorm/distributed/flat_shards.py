"""Finds the ranks among which FSDP1 shards a model. Its shards look like whole tensors."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from ..torch_private import is_flattened


class Sharding(NamedTuple):
    groups: list["dist.ProcessGroup"]  # each distinct set of ranks that shares shards
    sharded: set[int]  # the ids of the parameters that are shards
    # The ranks that average some gradients under NO_SHARD or a hybrid strategy, and their ids.
    averages: list[tuple["dist.ProcessGroup", set[int]]]
    unplaced: list[Tensor]  # flattened by a wrapper that is in none of the modules

    @property
    def replica_groups(self) -> list["dist.ProcessGroup"]:
        return [group for group, _ in self.averages]


def _held_by(wrapper: Any) -> list[Tensor]:
    handle = getattr(wrapper, "_handle", None)
    return [] if handle is None else [handle.flat_param, *(handle.flat_param._params or ())]


def sharding_of(modules: Sequence[Any], parameters: Sequence[Tensor]) -> Sharding:
    """How FSDP1 has laid out these parameters. It is empty if FSDP1 holds none."""
    groups, sharded = {}, set()
    averages: dict[tuple[int, ...], tuple[dist.ProcessGroup, set[int]]] = {}
    unplaced = {id(p): p for p in parameters if is_flattened(p)}
    fsdp = sys.modules["torch.distributed.fsdp"].FullyShardedDataParallel if unplaced else ()
    wrapper: Any
    for wrapper in (
        each
        for root in modules
        if unplaced and isinstance(root, nn.Module)
        for each in root.modules()
    ):
        held = {*map(id, _held_by(wrapper))} if isinstance(wrapper, fsdp) else set()
        if not [unplaced.pop(key) for key in held & unplaced.keys()]:
            continue
        group = wrapper.process_group
        if wrapper._handle.uses_sharded_strategy:
            groups[tuple(dist.get_process_group_ranks(group))] = group
            sharded |= held
            group = getattr(wrapper, "_inter_node_pg", None)
        if group is not None:
            ranks = tuple(dist.get_process_group_ranks(group))
            averages.setdefault(ranks, (group, set()))[1].update(held)
    return Sharding([*groups.values()], sharded, [*averages.values()], [*unplaced.values()])


def may_be_shard(parameter: Any) -> bool:
    """Whether FSDP1 may have left only a part of it on this rank. Such a part is always flat."""
    if hasattr(parameter, "_sharded_size"):
        return bool(parameter._sharded_size != parameter._unpadded_unsharded_size)
    return is_flattened(parameter) and parameter.ndim == 1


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
