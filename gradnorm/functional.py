"""Drop-in replacements for the clipping functions of torch.nn.utils."""

import sys

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .arguments import Number, Tensors
from .distributed.layout import with_flat_shards_group
from .distributed.topology import Group
from .dropin.paths import choose_path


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
    """Scale the gradients in place by min(max_norm / (norm + 1e-6), 1).

    Args:
        parameters: a tensor or an iterable of tensors, whose gradients are clipped as one vector.
        max_norm: a number, or a 0-d tensor, which may stay on the device. `inf` only measures.
        norm_type: the order of the norm, such as 2 or "inf".
        error_if_nonfinite: whether a NaN or inf norm raises, with nothing changed.
        foreach: has no effect. It is accepted because torch takes it.
        group: the ranks that together hold one copy of the gradients. DTensors bring their own,
            and so does `model.parameters()` under FSDP1.
        backend: "cuda", "triton", "cpu" or "torch". None reads GRADNORM_BACKEND, and then takes
            the best for each device.

    Returns:
        The norm before clipping, in fp32, or in fp64 if any gradient is.

    Example:
        >>> weight = torch.nn.Parameter(torch.zeros(2))
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> gradnorm.clip_grad_norm_([weight], 1.0)
        tensor(5.)
        >>> weight.grad
        tensor([0.6000, 0.8000])
    """
    if group is None and "torch.distributed.fsdp" in sys.modules and not is_compiling():
        parameters, group = with_flat_shards_group(parameters)
    path, parameters = choose_path(parameters, "parameters", group, backend)
    return path.clip_norm(
        parameters,
        max_norm=max_norm,
        norm_type=norm_type,
        error_if_nonfinite=error_if_nonfinite,
        group=group,
        backend=backend,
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
    """The norm of the tensors, taken as one vector.

    Args:
        tensors: a tensor or an iterable of tensors: the gradients, not their parameters.
        norm_type: the order of the norm, such as 2 or "inf".
        error_if_nonfinite: whether a NaN or inf norm raises.
        foreach: has no effect. It is accepted because torch takes it.
        dtype: the dtype of the result. By default fp32, or fp64 if any tensor is.
        group: the ranks that together hold one copy of the tensors. DTensors bring their own.
        backend: as for `clip_grad_norm_`.

    Returns:
        A 0-d tensor on the first tensor's device.

    Example:
        >>> gradnorm.get_total_norm([torch.tensor([3.0, 4.0]), torch.tensor([12.0])])
        tensor(13.)
    """
    path, tensors = choose_path(tensors, "tensors", group, backend)
    return path.clip_norm(
        tensors,
        of_parameters=False,
        norm_type=norm_type,
        error_if_nonfinite=error_if_nonfinite,
        group=group,
        backend=backend,
        dtype=dtype,
    )


def clip_grads_with_norm_(
    parameters: Tensors,
    max_norm: Number,
    total_norm: Number,
    foreach: bool | None = None,
    *,
    backend: str | None = None,
) -> None:
    """Scale the gradients in place by min(max_norm / (total_norm + 1e-6), 1).

    Args:
        parameters: a tensor or an iterable of tensors, whose gradients are scaled.
        max_norm: a number, or a 0-d tensor, which may stay on the device.
        total_norm: the gradients' norm, as `get_total_norm` gives it.
        foreach: has no effect. It is accepted because torch takes it.
        backend: as for `clip_grad_norm_`.
    """
    path, parameters = choose_path(parameters, "parameters", None, backend)
    path.clip_with_norm(parameters, max_norm=max_norm, total_norm=total_norm, backend=backend)


def clip_grad_value_(
    parameters: Tensors,
    clip_value: Number,
    foreach: bool | None = None,
    *,
    backend: str | None = None,
) -> None:
    """Clamp the gradients in place to [-clip_value, clip_value]. A NaN stays a NaN.

    Args:
        parameters: a tensor or an iterable of tensors, whose gradients are clamped.
        clip_value: a number, or a 0-d tensor, which may stay on the device.
        foreach: has no effect. It is accepted because torch takes it.
        backend: as for `clip_grad_norm_`.
    """
    path, parameters = choose_path(parameters, "parameters", None, backend)
    path.clip_value(parameters, clip_value=clip_value, backend=backend)
