"""The drop-in functions, run through the five stages."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from . import _C, arguments
from .backends.base import Action, Write
from .stages.apply import apply
from .stages.direct import clip_directly
from .stages.gather import Gathered, gather
from .stages.join import announce_failure, join, require_order
from .stages.measure import measure
from .stages.topology import Group


def _gather(
    tensors: list[Any], owners: tuple[Any, ...], backend: str | None, **options: Any
) -> Gathered:
    gathered = gather(tensors, backend, owners=owners, **options)
    if owners and gathered.missing == len(owners) and not any(map(_could_have_gradient, owners)):
        warnings.warn(
            "nothing was clipped: none of these tensors has or needs a gradient. "
            "Pass the parameters, not their gradients",
            stacklevel=4,
        )
    return gathered


def _tensors_and_owners(
    items: tuple[Any, ...], of_parameters: bool
) -> tuple[list[Any], tuple[Any, ...]]:
    return (_C.gradients_of(items), items) if of_parameters else (list(items), ())


def _could_have_gradient(item: Any) -> bool:
    return item is None or item.requires_grad or isinstance(item, nn.Parameter)


def _is_unbounded(limit: arguments.Number) -> bool:
    return isinstance(limit, float) and limit == math.inf


def clip_norm(
    given: Any,
    of_parameters: bool,
    max_norm: Any,
    norm_type: Any,
    error_if_nonfinite: bool,
    group: Group,
    backend: str | None,
    dtype: torch.dtype | None = None,
    counted: bytes | None = None,
) -> Tensor:
    """Measure tensors, or the gradients of parameters, and clip them unless `max_norm` is inf."""
    items: tuple[Any, ...] = ()
    p = 2.0
    try:
        try:
            items = arguments.listed(given, "parameters" if of_parameters else "tensors")
        finally:  # a rank that fails needs both of these to join the others
            p = arguments.order(norm_type)
        limit = arguments.threshold(max_norm, "max_norm")
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
        write = not _is_unbounded(limit)
        tensors, owners = _tensors_and_owners(items, of_parameters)
        if group is None and dtype is None and counted is None and p > 0 and not error_if_nonfinite:
            direct = clip_directly(tensors, owners, p, limit if write else None, backend)
            if direct is not None:
                return direct
        gathered = _gather(
            tensors, owners, backend, counted=counted, group=group, write=write, plain_torch=p <= 0
        )
        require_order(gathered, p)
        total, result, _ = measure(gathered, p)
    except Exception:
        announce_failure(items, p, group)
        raise

    if gathered.topology.groups:
        norms, _, wide = join(gathered, p, total.view(1))
        total = norms[0]
        result = total.to(torch.float64 if wide else torch.float32, copy=True)
    if dtype is not None:
        result = total.to(dtype)
    if error_if_nonfinite and not result.isfinite():
        raise RuntimeError(
            f"The total norm of order {p} for gradients from `parameters` is non-finite, so it "
            "cannot be clipped. Nothing was changed. gradnorm.Clipper can name the parameters "
            "at fault and skip the step."
        )
    if write:
        apply(gathered, Write(Action.CLIP, total, limit))
    return gathered.shards.replicated(result) if gathered.shards else result


def clip_with_norm(
    given: Any, of_parameters: bool, max_norm: Any, total_norm: Any, backend: str | None
) -> None:
    limit = arguments.threshold(max_norm, "max_norm")
    norm = arguments.scalar(total_norm, "total_norm")
    if isinstance(norm, float) and norm < 0:
        raise ValueError(f"total_norm must not be negative, but is {norm}")
    items = arguments.listed(given, "parameters")
    gathered = _gather(*_tensors_and_owners(items, of_parameters), backend, write=True)
    if not _is_unbounded(limit):
        apply(gathered, Write(Action.CLIP, norm, limit))


def clip_value(given: Any, of_parameters: bool, value: Any, backend: str | None) -> None:
    limit = arguments.threshold(value, "clip_value")
    items = arguments.listed(given, "parameters")
    gathered = _gather(*_tensors_and_owners(items, of_parameters), backend, write=True)
    for slot in gathered.odd:
        if gathered.tensors[slot].is_complex():
            raise TypeError(f"item {slot} is complex and has no order; clip it by norm instead")
    if gathered.shards and gathered.shards.partial:
        raise ValueError("a Partial gradient cannot be clamped in parts; redistribute it first")
    if not _is_unbounded(limit):
        apply(gathered, Write(Action.CLAMP, limit=limit))
