"""FSDP1's `clip_grad_norm_` on gradnorm. `gradnorm.install()` puts it in place."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FullyShardedDataParallel

from ..backends import kernels_for, torch_ops
from ..distributed.flat_shards import original_parameters, shards_and_whole
from ..dropin import eager
from ..dropin.paths import PLAIN
from ..stages import reads
from ..stages.gather import gather
from ..tensors import move
from ..torch_private import Missing, find, require_members
from ..tracing import is_traced
from .patching import Integration, attribute_swaps, originals

integration = Integration("fsdp")
_FEATURE = "FSDP1's clip_grad_norm_"
_lazy_init = find("torch.distributed.fsdp._runtime_utils._lazy_init", _FEATURE)
_TrainingState = find("torch.distributed.fsdp._common_utils.TrainingState", _FEATURE)


def clip_grad_norm_(self: Any, max_norm: float, norm_type: float = 2.0) -> Tensor:
    _lazy_init(self, self)
    if not _is_served(self, float(max_norm), float(norm_type)):
        return originals[clip_grad_norm_](self, max_norm, norm_type)
    self._assert_state(_TrainingState.IDLE)
    shards, whole = shards_and_whole(self)
    integration.count("clip_grad_norm_")
    group, p = self.process_group, float(norm_type)
    seen = _read_parts(shards, p) if reads.are_kept else None
    if not whole or p == math.inf:
        norm = eager.clip_norm(shards + whole, max_norm=float(max_norm), norm_type=p, group=group)
    else:
        # As in FSDP, each rank adds its own whole gradients, which may be its own experts.
        joined = eager.clip_norm(shards, norm_type=p, group=group)
        own = move(eager.clip_norm(whole, norm_type=p), joined.device)
        norm = torch_ops.combine(torch.stack([joined, own]).double(), p)
        eager.clip_with_norm(shards + whole, max_norm=float(max_norm), total_norm=norm)
        norm = norm.to(torch.result_type(joined, own))
    if seen:
        seen.end(norm)
    return norm.cpu() if self.cpu_offload.offload_params else norm


def _read_parts(shards: list[Tensor], p: float) -> reads.Clip | None:
    """The guard names the parameters inside a flat one, which takes a read of its own."""
    flats = [each for each in shards if hasattr(each, "_shard_param_infos")]
    parts = [part.grad for flat in flats for part in original_parameters("", flat, {}).values()]
    if seen := reads.Clip.of(parts, gather(parts, None)) if flats else None:
        seen.read(p=p)
    return seen


def _is_served(model: Any, max_norm: float, norm_type: float) -> bool:
    """The same on every rank. FSDP's own method refuses a call that is not on the root, and
    hands a model that is not sharded at all to torch.nn.utils."""
    return (
        model._is_root
        and any(handle.uses_sharded_strategy for handle in model._all_handles)
        and max_norm >= 0
        and norm_type > 0
        and not is_traced()
        and kernels_for("auto", model.compute_device) is not None
        and all(type(parameter) in PLAIN for parameter in model._ignored_params)
    )


def install() -> None:
    require_members(FullyShardedDataParallel, ["_assert_state"], _FEATURE)
    for needed in (_lazy_init, _TrainingState):
        if type(needed) is Missing:
            needed.fail()
    integration.install(lambda: attribute_swaps(FullyShardedDataParallel, clip_grad_norm_))
