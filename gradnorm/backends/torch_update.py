"""AdamW's step in plain torch, one parameter at a time: for whatever no kernel takes."""

from array import array
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from .._C import UPDATE_STATE
from ..tensors import is_readable, is_wrapper, on_device
from . import torch_bf16
from .base import Clip, Settings


def _pieces(tensors: tuple[Tensor, ...]) -> Iterator[tuple[Tensor, ...]]:
    """Yield matching views of tensors of one shape, small enough for their copies not to matter."""
    first = tensors[0]
    size = 1 << 15 if first.is_cpu else 1 << 22
    if first.numel() <= size or first.is_meta or any(map(is_wrapper, tensors)):
        yield tensors
        return
    dim = max(range(first.ndim), key=lambda d: (first.shape[d] > 1, first.stride(d)))
    length = max(1, size * first.shape[dim] // first.numel())
    for pieces in zip(*(tensor.split(length, dim) for tensor in tensors)):
        yield from _pieces(pieces)


def _multiply_add(x: Tensor, factor: Tensor | float, term: Tensor | float) -> Tensor:
    """Return x * factor + term with the kernels' single rounding. fp32 products fit float64."""
    return (x.double() * factor + term).to(x.dtype)


def update(
    parameter: Tensor,
    gradient: Tensor,
    state: Mapping[str, Tensor],
    *,
    settings: Settings,
    clip: Clip,
    slot: int,
    shard: int,
) -> None:
    """Count the step and take it, as `advance`, AdamW and `step_bf16` in csrc do.

    The gradient is left as it is.
    """
    lr, beta1, beta2, eps, weight_decay, maximize, precision = settings
    skipped = clip.skipped
    if skipped is not None and is_readable(skipped):
        if skipped:
            return
        skipped = None
    real = torch.promote_types(parameter.dtype, torch.float32)
    precision = precision if parameter.dtype is torch.bfloat16 else "nearest"

    def write(old: Tensor, new: Tensor) -> None:
        old.copy_(new if skipped is None else torch.where(skipped, old, new.to(old.dtype)))

    def rounded(number: Tensor | float) -> Tensor | float:
        if isinstance(number, Tensor):
            return number.to(real).double()
        return array("f", [number])[0] if real is torch.float32 else number

    count = state["step"].reshape(())
    count = torch.where(count < 2**24, count + 1, torch.where(count < 2**25, count + 2, 2**24))
    lr = on_device(lr.double() if isinstance(lr, Tensor) else lr, parameter.device)
    correction, gain1 = (1 - beta2 ** count.double()).sqrt(), beta1 - 1 if maximize else 1 - beta1
    decay, guard = rounded(1 - lr * weight_decay), (eps * correction).to(real)
    step_size = (lr * correction / (1 - beta1 ** count.double())).to(real)
    factor = None if clip.factors is None else clip.factors[slot]
    if factor is not None:  # one below fp32's normal range keeps its digits, as in Scale
        factor = torch.where(
            factor < 2**-100, rounded(factor * 2.0**100) * 2**-100, rounded(factor)
        )
    is_random = precision in ("stochastic", "fp32_weights")
    seed = torch_bf16.seed_of(count, shard, parameter.numel()) if is_random else None
    write(state["step"], count)

    # An element's place is its offset in a dense tensor with the parameter's order of dimensions.
    dense = torch.empty_like(
        torch.empty_strided(parameter.shape, parameter.stride(), device="meta")
    )
    tensors = parameter, gradient, dense, *(state[key] for key in UPDATE_STATE[precision])
    for weight, grad, layout, mean, square, *remainder in _pieces(tensors):
        exact = torch_bf16.add_remainder(weight, *remainder) if remainder else weight.to(real)
        clipped = (grad if factor is None else grad.double() * factor).to(real)
        new_mean = _multiply_add(mean.to(real), rounded(beta1), gain1 * clipped)
        new_square = _multiply_add(square.to(real), rounded(beta2), (1 - beta2) * clipped * clipped)
        divisor = new_square.double().sqrt().to(real) + guard
        new_weight = _multiply_add(exact, decay, (new_mean / divisor) * -step_size)

        new_remainder: list[Tensor] = []
        if remainder:
            new_weight, *new_remainder = torch_bf16.split_remainder(new_weight)
        if seed is not None:
            draws = torch_bf16.draws_for(seed, layout, weight, grad)
            new_mean = torch_bf16.round_stochastically(new_mean, draws[1], torch.inf)
            new_square = torch_bf16.round_stochastically(new_square, draws[2], torch.inf)
            if not remainder:
                new_weight = torch_bf16.round_stochastically(new_weight, draws[0])
        results = new_weight, new_mean, new_square, *new_remainder
        for old, new in zip((weight, mean, square, *remainder), results):
            write(old, new)
