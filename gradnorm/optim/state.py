"""Checks, creates and converts a parameter's state, by the declaration in csrc/update_state.h."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from .. import _C
from ..stages.update import Operands, shard_number
from ..tensors import dtensor_type, is_capturing, is_wrapper, unwrapped

_DTYPES = torch.float32, torch.bfloat16, torch.float64
_ALL_KEYS = {key for keys in _C.UPDATE_STATE.values() for key in keys}
_CONVERT = "optimizer.load_state_dict(optimizer.state_dict()) converts it"


@cache
def dtypes_of(dtype: torch.dtype, precision: str) -> Mapping[str, torch.dtype]:
    """Return the dtype of each state tensor, by its key, for a parameter of this dtype."""
    declared = _C.UPDATE_STATE[precision if dtype is torch.bfloat16 else "nearest"]
    return {key: getattr(torch, name) if name else dtype for key, name in declared.items()}


def _sharding(tensor: Any) -> tuple[Any, ...] | None:
    sharded = isinstance(tensor, dtensor_type() or ())
    return (tensor.device_mesh, tensor.placements) if sharded else None


def _overlaps_itself(tensor: Tensor) -> bool:
    """Return whether two of its elements have one address, as after `expand` or `unfold`."""
    (tensor,) = unwrapped([tensor])
    if tensor.is_contiguous() or is_wrapper(tensor):
        return False
    dims = sorted((stride, size) for stride, size in zip(tensor.stride(), tensor.shape) if size > 1)
    extent, nested = 1, True
    for stride, size in dims:
        nested &= stride >= extent
        extent += stride * (size - 1)
    if nested or extent < tensor.numel():
        return not nested
    offsets = torch.arange(extent, device="cpu").as_strided(tensor.shape, tensor.stride())
    return offsets.unique().numel() < tensor.numel()


def why_not(parameter: Tensor, gradient: Tensor, weight: Tensor | None) -> str | None:
    """Return why a parameter cannot be stepped, to follow its name, or None if it can.

    `weight` is the model's parameter, where `parameter` is its master.
    """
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
    if _overlaps_itself(parameter) or (weight is not None and _overlaps_itself(weight)):
        return "has several elements at one address, as after expand(); make it from a clone()"
    sharding = _sharding(parameter)
    if (sharding is None) != (_sharding(gradient) is None):
        return "and its gradient must both be DTensors, or neither"
    if sharding and any(placement.is_partial() for placement in sharding[1]):
        return "is a partial DTensor; redistribute it to Shard or Replicate"
    return None


def why_not_state(parameter: Tensor, state: Mapping[str, Any] | None, precision: str) -> str | None:
    """Return why a parameter's state is of no use, to follow its name, or None if it is sound."""
    if not state:
        if is_capturing():
            return "has no state yet, and each replay would reset it; take a step before capturing"
        return None
    required = dtypes_of(parameter.dtype, "nearest")
    if "step" not in state or not all(isinstance(state.get(key), Tensor) for key in required):
        return f"has the state {list(state)}, but AdamW's is {['step', *required]}"
    step = state["step"]
    if not (step.numel() == 1 if isinstance(step, Tensor) else isinstance(step, int | float)):
        return "has a step count that is not one number"
    for key, dtype in dtypes_of(parameter.dtype, precision).items():
        if not isinstance(tensor := state.get(key), Tensor):
            return f"has a state without the {key} of precision={precision!r}; {_CONVERT}"
        if tensor.shape != parameter.shape:
            return f"has the shape {list(parameter.shape)}, but its {key} {list(tensor.shape)}"
        if _sharding(tensor) != _sharding(parameter):
            return f"is not sharded as its {key} is; load it with torch.distributed.checkpoint"
        if (tensor.dtype, tensor.device) != (dtype, parameter.device):
            return (
                f"is {parameter.dtype} on {parameter.device}, but its {key} is {tensor.dtype} on "
                f"{tensor.device}, and must be {dtype} on that device; {_CONVERT}"
            )
        if _overlaps_itself(tensor):
            return f"has an {key} with several elements at one address; {_CONVERT}"
    return None


def _step_count(value: Any, parameter: Tensor) -> Tensor:
    """Return a step count of the parameter's own, on its device, where the kernels count it."""
    return torch.full((), float(value), dtype=torch.float32, device=parameter.device)


def prepare(operands: Operands, position: int, state: dict[str, Any]) -> bool:
    """Complete the state, and put the tensors that this rank steps in `operands`.

    Returns whether the gradient there is now a copy.
    """
    parameter, gradient = operands.parameters[position], operands.gradients[position]
    if not state:
        dtypes = dtypes_of(parameter.dtype, operands.settings_of(position).precision)
        zeros = {key: torch.zeros_like(parameter, dtype=dtype) for key, dtype in dtypes.items()}
        state.update(step=0, **zeros)  # in one call, so that an interrupt leaves no part
    step = state["step"]
    if type(step) is not Tensor or step.dtype != torch.float32 or step.device != parameter.device:
        state["step"] = _step_count(step, parameter)
    if sharding := _sharding(parameter):
        operands.shard_numbers[position] = shard_number(*sharding) or 0
    if is_copy := sharding != _sharding(gradient):
        gradient = gradient.detach().redistribute(*sharding or ())
    if type(parameter) is not nn.Parameter and not is_wrapper(parameter):
        parameter = parameter.detach()  # plain, for a subclass that redefines no operation
    operands.parameters[position], operands.gradients[position], operands.weights[position] = (
        unwrapped([parameter, gradient, operands.weights[position]])
    )
    operands.states[position] = dict(zip(state, unwrapped(list(state.values()))))
    return is_copy


def convert(parameter: Tensor, state: dict[str, Any], precision: str) -> set[str]:
    """Give loaded state the form that the kernels take. Return the keys that lost digits.

    A tensor of another shape or DTensor layout is left as it is, for the next step to refuse.
    """
    if "step" not in state:
        return set()
    state["step"] = _step_count(state["step"], parameter)
    dtypes = dtypes_of(parameter.dtype, precision)
    lost = (_ALL_KEYS - dtypes.keys()) & state.keys()
    for key in lost:
        del state[key]
    for key, dtype in dtypes.items():
        if not isinstance(state.get(key), Tensor) and key not in dtypes_of(
            parameter.dtype, "nearest"
        ):
            state[key] = torch.zeros_like(parameter, dtype=dtype)
        if not isinstance(tensor := state.get(key), Tensor):
            continue
        # Through torch's AdamW or FSDP1 a remainder is floats, whose values are those of its bytes.
        if dtype.is_floating_point and tensor.dtype.itemsize > dtype.itemsize:
            lost.add(key)
        alike = type(tensor) is Tensor and tensor.shape == parameter.shape
        if alike and (sharding := _sharding(parameter)):  # torch shards only the keys it has seen
            from torch.distributed.tensor import distribute_tensor

            state[key] = distribute_tensor(tensor.to(dtype), *sharding, src_data_rank=None)
        elif alike and tensor.stride() != parameter.stride():
            state[key] = torch.empty_like(parameter, dtype=dtype).copy_(tensor)
        else:
            state[key] = tensor.to(parameter.device, dtype)
    return lost
