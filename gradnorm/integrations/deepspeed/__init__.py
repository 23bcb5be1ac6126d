"""DeepSpeed on gradnorm: `install()` for its own clipping, and `attach(engine)` for a Clipper."""

import math
from collections import Counter
from typing import Any

import torch.distributed as dist
from deepspeed.runtime import utils
from deepspeed.utils import groups
from torch import Tensor

from ... import arguments
from ...arguments import Tensors
from ...distributed.collectives import collective_device
from ...dropin import eager
from ...tensors import move
from ..patching import Swap, function_swaps, originals
from . import unsharded, zero
from .clipping import attach
from .common import integration

__all__ = ["attach", "install"]


@integration.counting
def clip_grad_norm_(
    parameters: Tensors, max_norm: float, norm_type: float = 2, mpu: Any = None
) -> Tensor:
    if groups._EXPERT_PARALLEL_GROUP:  # experts have a reduction of their own
        return originals.get(clip_grad_norm_, utils.clip_grad_norm_)(
            parameters, max_norm, norm_type, mpu
        )
    listed = arguments.listed(parameters, "parameters")
    group = counted = None
    if mpu is not None:
        group = mpu.get_model_parallel_group()
        if mpu.get_model_parallel_rank() != 0 and arguments.order(norm_type) != math.inf:
            counted = bytes(map(utils.is_model_parallel_parameter, listed))
    norm = eager.clip_norm(listed, norm_type=norm_type, group=group, counted=counted)
    # DeepSpeed clips by the mean of the data-parallel ranks' norms.
    replicas = groups._get_data_parallel_group()
    mean = move(norm, collective_device(replicas, norm.device)) / dist.get_world_size(replicas)
    dist.all_reduce(mean, group=replicas)
    norm = move(mean, norm.device)
    eager.clip_with_norm(listed, max_norm=max_norm, total_norm=norm)
    return norm


def _plan() -> list[Swap]:
    plain = function_swaps(utils.__name__, "deepspeed.runtime.engine", clip_grad_norm_)
    return [*plain, *zero.plan(), *unsharded.plan()]


def install() -> Counter[str]:
    """Replace the overflow check, the norm and the clip of every DeepSpeed optimizer.

    That includes the optimizers that exist already. Loss scaling, skipped steps and
    `get_global_grad_norm()` keep their meaning.

    Returns:
        A live count of the calls of each of DeepSpeed's functions that now runs on gradnorm.
    """
    return integration.install(_plan)
