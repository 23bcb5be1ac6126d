"""The overflow check, the norm and the scaling of ZeRO-1, 2 and 3.

Each function takes the place of the method of its name. Subclasses such as ZenFlow's, and Muon,
change the gradients between those calls, so they keep DeepSpeed's methods.
"""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from deepspeed import comm
from deepspeed.runtime.utils import is_model_parallel_parameter
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from torch import Tensor

from ...distributed.zero_shards import device_shards, is_offloaded, parameter_groups
from ...dropin import eager
from ..patching import Swap, attribute_swaps, originals, require_mention
from .common import (
    Step,
    accelerator_device,
    current_step,
    has_kernels,
    integration,
    is_pipe_copy,
    local_norm,
    scale_,
    step_replacement,
)


class Reduction(NamedTuple):
    """How DeepSpeed joins the norm of one parameter group."""

    groups: tuple[Any, ...]  # an all-reduce on each
    counts_all: bool  # whether every rank counts every parameter, and not only its split ones


def is_served(optimizer: Any) -> bool:
    return (
        type(optimizer) in (DeepSpeedZeroOptimizer, DeepSpeedZeroOptimizer_Stage3)
        and "muon" not in type(optimizer.optimizer).__name__.lower()
        and has_kernels(accelerator_device())
    )


def _with_others(*groups: Any) -> tuple[Any, ...]:
    """The first group, in which None stands for the world, and those others that span ranks."""
    return groups[0], *(g for g in groups[1:] if g is not None and comm.get_world_size(g) > 1)


def all_ranks(optimizer: Any) -> tuple[Any, ...]:
    return _with_others(optimizer.dp_process_group, optimizer.model_parallel_group)


def reduction_of(optimizer: Any, index: int) -> Reduction:
    if isinstance(optimizer, DeepSpeedZeroOptimizer_Stage3):
        parameters = optimizer.fp16_groups[index]
        partition = optimizer._get_param_partition_group(parameters[0])
        counts_all = optimizer._grad_norm_counts_every_rank(parameters, partition)
        model = None if counts_all else optimizer.model_parallel_group
        experts = optimizer._autoep_expert_parallel_group(parameters)
        return Reduction(_with_others(partition, model, experts), counts_all=counts_all)
    if optimizer._is_folded_expert_group(index) and not optimizer.cpu_offload:
        experts = optimizer.ep_process_group[optimizer.optimizer.param_groups[index]["name"]]
        groups = _with_others(optimizer.real_dp_process_group[index], experts)
        return Reduction(groups, counts_all=True)
    return Reduction(all_ranks(optimizer), counts_all=False)


def is_counted(optimizer: Any, parameter: Any, reduction: Reduction) -> bool:
    return not is_pipe_copy(parameter) and (
        reduction.counts_all
        or optimizer.model_parallel_rank == 0
        or is_model_parallel_parameter(parameter)
    )


def _to_read(optimizer: Any, index: int) -> list[tuple[Any, Tensor]]:
    """By parameter: its shard, or with offload the norm that was taken before the shard left."""
    if not is_offloaded(optimizer):
        return [(shard.parameter, shard.gradient) for shard in device_shards(optimizer, index)]
    norms, parameters = optimizer.norm_for_param_grads, parameter_groups(optimizer)[index]
    found = [(p, norms.get(optimizer.get_param_id(p))) for p in parameters]
    used = [(parameter, norm) for parameter, norm in found if norm is not None]
    if len(used) < len(found) and not getattr(optimizer, "ignore_unused_parameters", True):
        raise RuntimeError("a parameter has no gradient, and ignore_unused_parameters is off")
    return used


def _measure(optimizer: Any) -> Tensor:
    """The norm with the loss scale still on it, or inf."""
    tensors: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
    counted: dict[tuple[Any, ...], list[bool]] = defaultdict(list)
    for index in range(len(parameter_groups(optimizer))):
        reduction = reduction_of(optimizer, index)
        pairs = _to_read(optimizer, index)
        tensors[reduction.groups] += [tensor for _, tensor in pairs]
        counted[reduction.groups] += [is_counted(optimizer, p, reduction) for p, _ in pairs]
    squares = []
    for groups in tensors:
        squares.append(local_norm(tensors[groups], counted[groups]).square())
        if getattr(optimizer, "local_overflow", False):  # seen in a copy on its way to the host
            squares[-1].fill_(math.inf)
        for group in groups:
            comm.all_reduce(squares[-1], group=group)
    norm = sum(squares[1:], squares[0]).sqrt().nan_to_num(math.inf, posinf=math.inf)
    return norm if isinstance(optimizer, DeepSpeedZeroOptimizer_Stage3) else norm.float()


def _measured(optimizer: Any) -> tuple[Tensor, float]:
    step = current_step()
    if step is None or step.optimizer is not optimizer:
        step = Step(optimizer)
    if step.norm is None or step.value is None:
        step.norm = _measure(optimizer)
        step.value = step.norm.item()  # DeepSpeed's step waits for it in any case
    return step.norm, step.value


def _has_overflow(optimizer: Any) -> bool:
    overflow, everyone = _measured(optimizer)[1] == math.inf, all_ranks(optimizer)
    indices = range(len(parameter_groups(optimizer)))
    if all(reduction_of(optimizer, index).groups == everyone for index in indices):
        return overflow
    flag = torch.tensor([overflow], dtype=torch.uint8, device=accelerator_device())
    for group in everyone:  # some ranks have not heard of each other's gradients
        comm.all_reduce(flag, op=comm.ReduceOp.MAX, group=group)
    return bool(flag)


def _unscale_and_clip(optimizer: Any, gradients: list[Tensor], total_norm: Any) -> None:
    divisor = scale = float(optimizer.loss_scale)
    if optimizer.clip_grad > 0:
        step = current_step()
        is_known = step is not None and step.optimizer is optimizer and step.value is not None
        norm = step.value if step and is_known else float(total_norm)
        norm = norm if norm is not None and norm >= 0 else math.inf
        divisor *= max((norm / scale + 1e-6) / optimizer.clip_grad, 1)
    scale_(gradients, 1 / divisor)


def _norm_on_device(gradient: Tensor) -> Tensor:
    return eager.clip_norm([gradient], of_parameters=False)


class _Stages1And2:
    @staticmethod
    def has_overflow(self: Any, partition_gradients: bool = True) -> bool:
        if not is_served(self):
            return originals[_Stages1And2.has_overflow](self, partition_gradients)
        integration.count("has_overflow")
        return _has_overflow(self)

    @staticmethod
    def scaled_global_norm(self: Any, norm_type: float = 2) -> Tensor:
        if norm_type != 2 or not is_served(self):
            return originals[_Stages1And2.scaled_global_norm](self, norm_type)
        integration.count("scaled_global_norm")
        norm, value = _measured(self)
        return norm.new_tensor(value, device="cpu") if self.cpu_offload else norm

    @staticmethod
    def unscale_and_clip_grads(self: Any, grad_groups_flat: list[Any], total_norm: Any) -> None:
        if not is_served(self):
            original = originals[_Stages1And2.unscale_and_clip_grads]
            return original(self, grad_groups_flat, total_norm)
        integration.count("unscale_and_clip_grads")
        nested = [each if isinstance(each, list) else [each] for each in grad_groups_flat]
        _unscale_and_clip(self, [gradient for each in nested for gradient in each], total_norm)

    @staticmethod
    def set_norm_for_param_grad_in_gpu(self: Any, param: Any) -> None:
        if not is_served(self):
            return originals[_Stages1And2.set_norm_for_param_grad_in_gpu](self, param)
        key, gradient = self.get_param_id(param), self.get_param_gradient_attribute(param)
        _, start, _, length = self.grad_position[key]
        whole = (param.grad if gradient is None else gradient).view(-1)
        self.norm_for_param_grads[key] = _norm_on_device(whole.narrow(0, start, length))

    @staticmethod
    def update_offload_overflow_tracker_for_param_grad(self: Any, param: Any) -> None:
        """The norm that was just taken holds any NaN or inf, and needs no sync."""
        if not is_served(self):
            originals[_Stages1And2.update_offload_overflow_tracker_for_param_grad](self, param)


class _Stage3:
    @staticmethod
    def has_overflow(self: Any, partition_gradients: bool = True) -> bool:
        step = current_step()  # before the step, a gradient may still be missing or on its way
        if not (partition_gradients and step and step.optimizer is self and is_served(self)):
            return originals[_Stage3.has_overflow](self, partition_gradients)
        integration.count("has_overflow")
        return _has_overflow(self)

    @staticmethod
    def _get_norm_groups(self: Any) -> list[Tensor]:
        if not is_served(self):
            return originals[_Stage3._get_norm_groups](self)
        integration.count("_get_norm_groups")
        norm, value = _measured(self)
        return [torch.tensor(value, dtype=torch.float32) if self.offload_optimizer else norm]

    @staticmethod
    def unscale_and_clip_grads(self: Any, sub_group_id: int, total_norm: Any) -> None:
        if not is_served(self):
            return originals[_Stage3.unscale_and_clip_grads](self, sub_group_id, total_norm)
        integration.count("unscale_and_clip_grads")
        _unscale_and_clip(self, [self.fp32_partitioned_groups_flat[sub_group_id].grad], total_norm)

    @staticmethod
    def _constant_buffered_norm2(self: Any, input: Tensor, buffer_size: int = 0) -> Tensor:
        if not is_served(self):
            sizes = [buffer_size] if buffer_size else []
            return originals[_Stage3._constant_buffered_norm2](self, input, *sizes)
        return _norm_on_device(input)


def _methods_of(namespace: type) -> list[Any]:
    return [each.__func__ for each in vars(namespace).values() if isinstance(each, staticmethod)]


def require_fit() -> None:
    shared = (
        "self.averaged_gradients[",
        "self.norm_for_param_grads[",
        "self.unscale_and_clip_grads(",
    )
    require_mention(
        DeepSpeedZeroOptimizer.__module__,
        *shared,
        "self.scaled_global_norm(",
        "def _is_folded_expert_group",
        "_zero_padding",
    )
    require_mention(
        DeepSpeedZeroOptimizer_Stage3.__module__,
        *shared,
        "self._get_norm_groups(",
        "def _get_param_partition_group",
        "def _grad_norm_counts_every_rank",
        "def _autoep_expert_parallel_group",
    )


def plan() -> list[Swap]:
    require_fit()
    return [
        *attribute_swaps(DeepSpeedZeroOptimizer, step_replacement(), *_methods_of(_Stages1And2)),
        *attribute_swaps(DeepSpeedZeroOptimizer_Stage3, step_replacement(), *_methods_of(_Stage3)),
    ]
