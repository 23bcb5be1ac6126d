"""AdamW's step in plain torch, one parameter at a time: for whatever no kernel takes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..tensors import is_readable, is_wrapper
from .base import Settings


def _pieces(tensors: tuple[Tensor, ...]) -> Iterator[tuple[Tensor, ...]]:
    """Matching views of tensors of one shape, small enough for their copies not to matter."""
    first = tensors[0]
    size = 1 << 15 if first.is_cpu else 1 << 22
    if first.numel() <= size or first.is_meta or any(map(is_wrapper, tensors)):
        yield tensors
        return
    dim = max(range(first.ndim), key=lambda d: (first.shape[d] > 1, first.stride(d)))
    length = max(1, size * first.shape[dim] // first.numel())
    for pieces in zip(*(tensor.split(length, dim) for tensor in tensors)):
        yield from _pieces(pieces)


def update(
    parameter: Tensor,
    gradient: Tensor,
    *,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: Tensor,
    slot: int,
    settings: Settings,
) -> None:
    """As `advance` and AdamW in csrc/update.h."""
    skipped = settings.skipped
    if skipped is not None and is_readable(skipped):
        if skipped:
            return
        skipped = None

    def write(old: Tensor, new: Tensor) -> None:
        old.copy_(new if skipped is None else torch.where(skipped, old, new.to(old.dtype)))

    real = torch.promote_types(parameter.dtype, torch.float32)
    beta1, beta2, count = settings.beta1, settings.beta2, step.reshape(()) + 1
    lr = settings.lr.double() if isinstance(settings.lr, Tensor) else settings.lr
    decay, step_size = 1 - lr * settings.weight_decay, lr / (1 - beta1 ** count.double())
    correction = (1 - beta2 ** count.double()).rsqrt()
    write(step, count)
    for weight, grad, mean, square in _pieces((parameter, gradient, exp_avg, exp_avg_sq)):
        if settings.factors is not None:  # in float64, since a factor may be below fp32's range
            grad = grad.double() * settings.factors[slot]
        grad = grad.to(real)
        new_mean = beta1 * mean.to(real) + settings.gain1 * grad
        new_square = beta2 * square.to(real) + (1 - beta2) * grad * grad
        direction = new_mean / (new_square.sqrt() * correction + settings.eps)
        write(weight, decay * weight.to(real) - step_size * direction)
        write(mean, new_mean)
        write(square, new_square)
