"""DeepSpeed's `clip_grad_norm_` on gradnorm: `install()`. ZeRO's optimizers do not call it."""

import math
from typing import Any

import torch.distributed as dist
from deepspeed.runtime import utils
from deepspeed.utils import groups
from torch import Tensor

from .. import arguments, eager
from ..arguments import Tensors
from ..backends.base import move
from ..stages.topology import record_device
from ._hooks import originals, replace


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
    norm = eager.clip_norm(listed, True, math.inf, norm_type, False, group, None, counted=counted)
    # DeepSpeed clips by the mean of the data-parallel ranks' norms.
    replicas = groups._get_data_parallel_group()
    mean = move(norm, record_device(replicas, norm.device)) / dist.get_world_size(replicas)
    dist.all_reduce(mean, group=replicas)
    norm = move(mean, norm.device)
    eager.clip_with_norm(listed, True, max_norm, norm, None)
    return norm


def install() -> None:
    replace("deepspeed.runtime.utils", "deepspeed.runtime.engine", clip_grad_norm_)
