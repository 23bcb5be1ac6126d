"""Checks, creates and unwraps the tensors of a parameter that no kernel took as it stood."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..stages.update import Operands
from ..tensors import dtensor_type, is_wrapper, unwrapped
from .settings import is_capturing

_MOMENTS = "exp_avg", "exp_avg_sq"
_DTYPES = torch.float32, torch.bfloat16, torch.float64


def _sharding(tensor: Any) -> tuple[Any, ...] | None:
    sharded = isinstance(tensor, dtensor_type() or ())
    return (tensor.device_mesh, tensor.placements) if sharded else None


def why_not(parameter: Tensor, gradient: Tensor, state: Mapping[str, Any] | None) -> str | None:
    """The reason a parameter cannot be stepped, to follow its name, or None if it can."""
    if parameter.dtype is torch.float16:
        return (
            "is fp16, in which AdamW's moments underflow; "
            "give the optimizer gradnorm.MasterGrads(model).parameters()"
        )
    if parameter.dtype not in _DTYPES:
        return f"holds {parameter.dtype}, not fp32, bf16 or fp64; use torch.optim for it"
    if any(t.layout is not torch.strided or t.is_nested for t in (parameter, gradient)):
        return "or its gradient is sparse or nested; use torch.optim.SparseAdam for sparse ones"
    if (gradient.shape, gradient.device) != (parameter.shape, parameter.device):
        return "has changed its shape or device since its gradient was computed"
    sharding = _sharding(parameter)
    if (sharding is None) != (_sharding(gradient) is None):
        return "and its gradient must both be DTensors, or neither"
    if sharding and any(placement.is_partial() for placement in sharding[1]):
        return "is a partial DTensor; redistribute it to Shard or Replicate"
    if not state:
        if is_capturing():
            return "has no state yet, and each replay would reset it; take a step before capturing"
        return None
    if "step" not in state or not all(isinstance(state.get(key), Tensor) for key in _MOMENTS):
        return f"has the state {list(state)}, but AdamW's is step, exp_avg and exp_avg_sq"
    if isinstance(state["step"], Tensor) and state["step"].numel() != 1:
        return "has a step count that is not one number"
    for key in _MOMENTS:
        moment = state[key]
        if moment.shape != parameter.shape:
            return f"has the shape {list(parameter.shape)}, but its {key} {list(moment.shape)}"
        if _sharding(moment) != sharding:
            return f"is not sharded as its {key} is; load it with torch.distributed.checkpoint"
        if (moment.dtype, moment.device) != (parameter.dtype, parameter.device):
            return (
                f"is {parameter.dtype} on {parameter.device}, but its {key} is {moment.dtype} on "
                f"{moment.device}; optimizer.load_state_dict(optimizer.state_dict()) converts it"
            )
    return None


def _step_count(value: Any, parameter: Tensor) -> Tensor:
    """A tensor of its own, as torch's fused AdamW keeps it."""
    return torch.full((), float(value), dtype=torch.float32, device=parameter.device)


def prepare(operands: Operands, position: int, state: dict[str, Any]) -> None:
    """Complete the state, and put the tensors that this rank steps in `operands`."""
    parameter, gradient = operands.parameters[position], operands.gradients[position]
    if not state:
        state["step"] = _step_count(0, parameter)
        state.update({key: torch.zeros_like(parameter) for key in _MOMENTS})
    step = state["step"]
    if type(step) is not Tensor or step.dtype != torch.float32 or step.device != parameter.device:
        state["step"] = _step_count(step, parameter)
    if (sharding := _sharding(parameter)) != _sharding(gradient):
        gradient = gradient.detach().redistribute(*sharding or ())
    if type(parameter) is not nn.Parameter and not is_wrapper(parameter):
        parameter = parameter.detach()  # plain, for a subclass that redefines no operation
    tensors = [parameter, gradient, state["exp_avg"], state["exp_avg_sq"], state["step"]]
    (
        operands.parameters[position],
        operands.gradients[position],
        operands.exp_avgs[position],
        operands.exp_avg_sqs[position],
        operands.steps[position],
        operands.weights[position],
    ) = unwrapped([*tensors, operands.weights[position]])


def adopt(parameter: Tensor, state: dict[str, Any]) -> None:
    """Give loaded state the form that the kernels take."""
    if "step" in state:
        state["step"] = _step_count(state["step"], parameter)
    for key in _MOMENTS:
        moment = state.get(key)
        alike = type(moment) is Tensor and moment.shape == parameter.shape
        if alike and _sharding(parameter) is None and state[key].stride() != parameter.stride():
            state[key] = torch.empty_like(parameter).copy_(state[key])
