"""Megatron Core's norm and clip on gradnorm: `install()`."""

import math

import torch
import torch.distributed as dist

from .. import _C, arguments
from ..arguments import Number, Tensors
from ..distributed.topology import Group
from ..dropin import eager
from ..functional import get_total_norm
from .patching import replace


def get_grad_norm_fp32(
    grads_for_norm: Tensors, norm_type: float = 2, grad_stats_parallel_group: Group = None
) -> float:
    group = dist.group.WORLD if grad_stats_parallel_group is None else grad_stats_parallel_group
    return get_total_norm(grads_for_norm, norm_type, dtype=torch.float64, group=group).item()


def clip_grad_by_total_norm_fp32(
    parameters: Tensors, max_norm: float, total_norm: Number, use_decoupled_grad: bool = False
) -> None:
    if isinstance(total_norm, float) and math.isnan(total_norm):
        return  # Megatron leaves the gradients alone then
    listed = arguments.listed(parameters, "parameters")
    gradients = (
        [getattr(p, "decoupled_grad", None) for p in listed]
        if use_decoupled_grad
        else _C.gradients_of(listed)
    )
    eager.clip_with_norm(gradients, of_parameters=False, max_norm=max_norm, total_norm=total_norm)


def install() -> None:
    """Replace Megatron Core's norm and clip, also where already imported."""
    home, caller = "megatron.core.optimizer.clip_grads", "megatron.core.optimizer.optimizer"
    replace(home, caller, get_grad_norm_fp32, clip_grad_by_total_norm_fp32)
