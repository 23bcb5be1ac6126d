"""The check, the norm and the scaling of the optimizers whose ranks hold whole gradients.

Those are the bf16 optimizer, and the two fp16 ones, which also run bf16 without ZeRO. Each function
takes the place of the one of its name.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from deepspeed import comm
from deepspeed.moe.utils import is_moe_param, is_moe_param_group
from deepspeed.runtime import bf16_optimizer, utils
from deepspeed.runtime.fp16 import fused_optimizer, unfused_optimizer
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.utils.bwc import bwc_tensor_model_parallel_rank
from torch import Tensor

from ..patching import Swap, attribute_swaps, function_swaps, originals, require_mention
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


def _get_local_norm_contribution(
    input_tensors: list[Tensor], norm_type: float, device: Any
) -> Tensor:
    """The read within `get_global_norm_of_tensors`, which goes on to join the ranks."""
    if norm_type <= 0 or not has_kernels(accelerator_device()):
        return originals[_get_local_norm_contribution](input_tensors, norm_type, device)
    integration.count("get_global_norm_of_tensors")
    norm = local_norm(input_tensors, p=norm_type)
    return (norm if norm_type == math.inf else norm**norm_type).to(device, torch.float32)


def clip_tensors_by_global_norm(
    input_tensors: Iterable[Tensor],
    max_norm: float = 1.0,
    global_norm: Any = None,
    mpu: Any = None,
    eps: float = 1e-6,
) -> Any:
    if global_norm is None or not has_kernels(accelerator_device()):
        original = originals[clip_tensors_by_global_norm]
        return original(input_tensors, max_norm, global_norm, mpu, eps)
    integration.count("clip_tensors_by_global_norm")
    if (coefficient := max_norm / (float(global_norm) + eps)) < 1:
        scale_(list(input_tensors), coefficient)
    return global_norm


def _fp16_step() -> Step | None:
    """The step under way, if it is one that these functions serve."""
    step = current_step()
    if step is None or type(step.optimizer) not in (FP16_Optimizer, FP16_UnfusedOptimizer):
        return None
    legacy = ("fused_adam_legacy", "fused_lamb_legacy")
    is_legacy = any(getattr(step.optimizer, name, False) for name in legacy)
    return step if not is_legacy and has_kernels(accelerator_device()) else None


def _is_counted(optimizer: Any, parameter: Any, *, index: int, tensor_rank: int) -> bool:
    """Experts are checked here, and measured by other code or not at all."""
    if type(optimizer) is FP16_Optimizer:
        marked = parameter
        is_expert = optimizer.has_moe_layers and is_moe_param_group(
            optimizer.optimizer.param_groups[index]
        )
    else:  # this one looks for the marks of model parallelism on the gradient
        marked, is_expert = parameter.grad, is_moe_param(parameter)
    is_split = utils.is_model_parallel_parameter(marked)
    return not (is_expert or is_pipe_copy(marked)) and (tensor_rank == 0 or is_split)


def has_overflow_serial(self: Any, params: list[Any]) -> bool:
    """Takes this rank's norm, which is finite if all its gradients are, and keeps it."""
    step = _fp16_step()
    if step is None or step.optimizer.overflow_checker is not self:
        return originals[has_overflow_serial](self, params)
    integration.count("has_overflow")
    optimizer, tensor_rank = step.optimizer, bwc_tensor_model_parallel_rank(step.optimizer.mpu)
    gradients, counted = [], []
    for index, group in enumerate(optimizer.fp16_groups):
        for parameter in group:
            if parameter.grad is not None:
                gradients.append(parameter.grad)
                counted.append(
                    _is_counted(optimizer, parameter, index=index, tensor_rank=tensor_rank)
                )
    step.norm = local_norm(gradients, counted)
    step.value = step.norm.item()
    return not step.value < math.inf


def _joined_norm(step: Step) -> float:
    assert step.norm is not None and step.value is not None
    if step.optimizer.mpu is None:
        return step.value
    square = step.norm.square()
    comm.all_reduce(square, group=step.optimizer.mpu.get_model_parallel_group())
    return math.sqrt(square.item())


def _measured_step() -> Step | None:
    return step if (step := _fp16_step()) and step.norm is not None else None


def get_flattened_grad_norm(
    parameters: Any, norm_type: float = 2, mpu: Any = None, grad_norm_mask: Any = None
) -> float:
    if step := _measured_step():
        return _joined_norm(step)
    return originals[get_flattened_grad_norm](parameters, norm_type, mpu, grad_norm_mask)


def get_weight_norm(parameters: Any, norm_type: float = 2, mpu: Any = None) -> float:
    """Called for each parameter group. `get_global_norm` then answers for all of them."""
    return 0.0 if _measured_step() else originals[get_weight_norm](parameters, norm_type, mpu)


def get_global_norm(norm_list: list[float]) -> float:
    step = _measured_step()
    return _joined_norm(step) if step else originals[get_global_norm](norm_list)


def _fused_scaling() -> Any:
    def unscale_and_clip_grads(
        self: Any, grad_groups_flat: list[Tensor], total_norm: float, apply_scale: bool = True
    ) -> float:
        ours = apply_scale and has_kernels(accelerator_device())
        original = originals[unscale_and_clip_grads]
        divisor = original(self, grad_groups_flat, total_norm, apply_scale and not ours)
        if ours:
            integration.count("unscale_and_clip_grads")
            scale_(grad_groups_flat, 1 / float(divisor))
        return divisor

    return unscale_and_clip_grads


def _unfused_scaling() -> Any:
    def unscale_and_clip_grads(self: Any, total_norm: float, apply_scale: bool = True) -> float:
        ours = apply_scale and has_kernels(accelerator_device())
        divisor = originals[unscale_and_clip_grads](self, total_norm, apply_scale and not ours)
        if ours:
            integration.count("unscale_and_clip_grads")
            scale_([p.grad for group in self.fp32_groups for p in group], 1 / float(divisor))
        return divisor

    return unscale_and_clip_grads


def plan() -> list[Swap]:
    require_mention(utils.__name__, "_get_local_norm_contribution(", "self.has_overflow_serial(")
    require_mention(bf16_optimizer.__name__, "get_global_norm_of_tensors(")
    require_mention(fused_optimizer.__name__, "self.overflow_checker.has_overflow(")
    require_mention(unfused_optimizer.__name__, "self.overflow_checker.check(")
    return [
        *function_swaps(utils.__name__, bf16_optimizer.__name__, clip_tensors_by_global_norm),
        *attribute_swaps(utils, _get_local_norm_contribution),
        *attribute_swaps(utils.CheckOverflow, has_overflow_serial),
        *attribute_swaps(fused_optimizer, get_flattened_grad_norm),
        *attribute_swaps(unfused_optimizer, get_weight_norm, get_global_norm),
        *attribute_swaps(FP16_Optimizer, step_replacement(), _fused_scaling()),
        *attribute_swaps(FP16_UnfusedOptimizer, step_replacement(), _unfused_scaling()),
    ]
