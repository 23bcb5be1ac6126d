"""What `install()` puts in DeepSpeed's classes and modules. Each has the name of its original."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist
from deepspeed.runtime import utils
from deepspeed.utils import groups as registry
from torch import Tensor

from ... import arguments
from ...arguments import Tensors
from ...dropin import eager
from ..patching import Swap, attribute_swaps, function_swaps, originals
from ..safeguards import Misfit, require_attributes
from .layouts import LAYOUTS, layout_of, require_deepspeed, why_unserved
from .step import (
    Layout,
    OwnThreshold,
    Reading,
    accelerator_device,
    counted_bytes,
    has_kernels,
    integration,
    joined_norm,
)
from .unsharded import UNSCALED_LOSS, Fp16, has_experts, holders_of_whole, why_experts_are_unserved
from .zero import Stage3, Stages1And2


def _served_layout(optimizer: Any) -> Layout | None:
    """Return None if the optimizer keeps DeepSpeed's code. The first call may warn or raise."""
    is_new = "_gradnorm_layout" not in vars(optimizer)
    try:
        layout = layout_of(optimizer)
    except Misfit as misfit:
        vars(optimizer)["_gradnorm_layout"] = None
        warnings.warn(f"gradnorm leaves this optimizer as it is: {misfit}", stacklevel=3)
        return None
    if is_new and isinstance(layout, Fp16) and layout.misses_loss_scale():
        del vars(optimizer)["_gradnorm_layout"]  # so that the next step is refused too
        raise ValueError(UNSCALED_LOSS)
    return None if layout is None or why_unserved(layout) else layout


def _step_replacement() -> Callable[..., Any]:
    def step(self: Any, closure: Any = None) -> Any:
        own_step = partial(originals[step], self, closure)
        layout = None if "_gradnorm" in vars(self) else _served_layout(self)  # a Clipper goes first
        return layout.run(OwnThreshold(layout), own_step) if layout else own_step()

    return step


def clip_grad_norm_(
    parameters: Tensors, max_norm: float, norm_type: float = 2, mpu: Any = None
) -> Tensor:
    """The engine's clip in fp32 without ZeRO."""
    listed, p = list(arguments.listed(parameters, "parameters")), float(norm_type)
    if p <= 0 or not has_kernels(accelerator_device()) or why_experts_are_unserved(listed):
        return originals[clip_grad_norm_](listed, max_norm, norm_type, mpu)
    integration.count("clip_grad_norm_")
    groups, is_counted = holders_of_whole(mpu)
    gradients: list[Any] = [parameter.grad for parameter in listed]
    # A copy cannot change a maximum, so the inf-norm counts all of them, as DeepSpeed's does.
    counted = None if p == math.inf else counted_bytes(map(is_counted, listed))
    norm = joined_norm([Reading(groups, gradients, counted)], p)
    if not has_experts():  # DeepSpeed clips by the mean of the data-parallel ranks' norms
        replicas = registry._get_data_parallel_group()
        dist.all_reduce(norm := norm / dist.get_world_size(replicas), group=replicas)
    eager.clip_with_norm(listed, max_norm=max_norm, total_norm=norm)
    return norm.float()


# With offload, these measure each gradient during backward, before it leaves the device.


def set_norm_for_param_grad_in_gpu(self: Any, param: Any) -> None:
    if not _served_layout(self):
        return originals[set_norm_for_param_grad_in_gpu](self, param)
    key, gradient = self.get_param_id(param), self.get_param_gradient_attribute(param)
    _, start, _, length = self.grad_position[key]
    part = (param.grad if gradient is None else gradient).view(-1).narrow(0, start, length)
    self.norm_for_param_grads[key] = eager.clip_norm([part], of_parameters=False)


def update_offload_overflow_tracker_for_param_grad(self: Any, param: Any) -> None:
    """The norm that was just taken holds any NaN or inf, and needs no sync."""
    if not _served_layout(self):
        originals[update_offload_overflow_tracker_for_param_grad](self, param)


def _constant_buffered_norm2(self: Any, input: Tensor, buffer_size: int = 0) -> Tensor:
    if not _served_layout(self):
        sizes = [buffer_size] if buffer_size else []
        return originals[_constant_buffered_norm2](self, input, *sizes)
    return eager.clip_norm([input], of_parameters=False)


def plan() -> list[Swap]:
    require_deepspeed()
    for kind in LAYOUTS:
        require_attributes(kind.stock, *kind.hooked)
    return [
        *function_swaps(utils.__name__, clip_grad_norm_),
        *(swap for kind in LAYOUTS for swap in attribute_swaps(kind.stock, _step_replacement())),
        *attribute_swaps(Stages1And2.stock, set_norm_for_param_grad_in_gpu),
        *attribute_swaps(Stages1And2.stock, update_offload_overflow_tracker_for_param_grad),
        *attribute_swaps(Stage3.stock, _constant_buffered_norm2),
    ]
