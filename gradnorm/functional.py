"""Drop-in replacements for the clipping functions of torch.nn.utils.

`foreach` is accepted and has no effect. `backend` is "cuda", "triton", "cpu" or "torch"; None
reads GRADNORM_BACKEND and then takes the best for each device. `group` is the ranks that together
hold one copy of the gradients.
"""

import math
from types import ModuleType

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import compiled, eager
from .arguments import Number, Tensors
from .stages.topology import Group


def _path() -> ModuleType:
    return compiled if is_compiling() else eager


def clip_grad_norm_(
    parameters: Tensors,
    max_norm: Number,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    group: Group = None,
    backend: str | None = None,
) -> Tensor:
    """Scale the gradients in place so that their norm is at most `max_norm`.

    Returns the norm before clipping, in fp32, or in fp64 if any gradient is.
    """
    return _path().clip_norm(
        parameters, True, max_norm, norm_type, error_if_nonfinite, group, backend
    )


def get_total_norm(
    tensors: Tensors,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    dtype: torch.dtype | None = None,
    group: Group = None,
    backend: str | None = None,
) -> Tensor:
    """The norm of the tensors taken as one vector. `dtype` sets the dtype of the result."""
    return _path().clip_norm(
        tensors, False, math.inf, norm_type, error_if_nonfinite, group, backend, dtype
    )


def clip_grads_with_norm_(
    parameters: Tensors,
    max_norm: Number,
    total_norm: Number,
    foreach: bool | None = None,
    *,
    backend: str | None = None,
) -> None:
    """Scale the gradients in place by min(max_norm / (total_norm + 1e-6), 1)."""
    _path().clip_with_norm(parameters, True, max_norm, total_norm, backend)


def clip_grad_value_(
    parameters: Tensors,
    clip_value: Number,
    foreach: bool | None = None,
    *,
    backend: str | None = None,
) -> None:
    """Clamp the gradients in place to [-clip_value, clip_value]. A NaN stays a NaN."""
    _path().clip_value(parameters, True, clip_value, backend)
