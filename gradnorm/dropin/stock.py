"""The functions of eager.py on torch's own, for what neither the kernels nor the ops can serve.

The arguments keep gradnorm's meaning. The arithmetic is torch's.
"""

import math
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor

from .. import arguments
from ..tracing import is_transformed

# Unwrapped, since `install()` changes what the wrappers call.
_total_norm = unwrap(torch.nn.utils.get_total_norm)
_clip_with_norm = unwrap(torch.nn.utils.clip_grads_with_norm_)
_clamp = unwrap(torch.nn.utils.clip_grad_value_)


def _foreach() -> bool | None:
    """vmap has no rules for the foreach operations."""
    return False if is_transformed() else None


def _listed(given: Any) -> list[Tensor]:
    items = [given] if isinstance(given, Tensor) else list(given)
    for slot, item in enumerate(items):
        if not (item is None or isinstance(item, Tensor)):
            raise TypeError(
                f"item {slot} is a {type(item).__name__}, not a tensor{arguments.remedy(item)}"
            )
    return [item for item in items if item is not None]


def _with_gradients(given: Any) -> list[Any]:
    return [p for p in dict.fromkeys(_listed(given)) if p.grad is not None]


@torch.no_grad()
def clip_norm(
    given: Any,
    *,
    of_parameters: bool = True,
    max_norm: Any = math.inf,
    norm_type: Any,
    error_if_nonfinite: bool,
    group: None = None,
    backend: str | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    items = _with_gradients(given) if of_parameters else _listed(given)
    tensors: list[Any] = [p.grad for p in items] if of_parameters else items
    p = arguments.order(norm_type)
    if any(t.dtype in (torch.float16, torch.bfloat16) for t in tensors):
        # torch would round each norm to half precision, where it may overflow.
        tensors = [
            torch.linalg.vector_norm(t, p, dtype=torch.promote_types(t.dtype, torch.float32))
            for t in tensors
        ]
        p = p or 1.0
    norm = _total_norm(tensors, p, error_if_nonfinite, _foreach())
    if of_parameters:
        clip_with_norm(items, max_norm=max_norm, total_norm=norm, backend=backend)
    return norm if dtype is None else norm.to(dtype)


@torch.no_grad()
def clip_with_norm(given: Any, *, max_norm: Any, total_norm: Any, backend: str | None) -> None:
    parameters, norm = _with_gradients(given), torch.as_tensor(total_norm)
    if isinstance(max_norm, Tensor):  # torch would read it on the host, and a trace would keep that
        _clip_with_norm(parameters, 1.0, (norm + 1e-6) / max_norm - 1e-6, _foreach())
    elif (limit := arguments.threshold(max_norm, "max_norm")) != math.inf:
        _clip_with_norm(parameters, limit, norm, _foreach())


@torch.no_grad()
def clip_value(given: Any, *, clip_value: Any, backend: str | None) -> None:
    parameters = _with_gradients(given)
    if isinstance(clip_value, Tensor):
        for parameter in parameters:
            parameter.grad.clamp_(-clip_value, clip_value)
    elif parameters:
        _clamp(parameters, arguments.threshold(clip_value, "clip_value"), _foreach())
