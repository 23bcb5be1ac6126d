"""The drop-in functions, run through the pipeline.

Each takes parameters, or with `of_parameters=False` the gradients themselves.
"""

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .. import arguments
from ..backends.base import Action, Write
from ..distributed.failures import RanksFailed
from ..distributed.topology import Group
from ..pipeline import Pipeline, gather_one
from ..stages import reads
from ..stages.apply import apply
from ..stages.gather import Gathered, gather
from ..stages.join import unpack_total
from ..stages.late_faults import LateFaults
from ..tensors import device_of, is_capturing, unwrapped

_NUMBERS, _LISTS = (float, int), (list, tuple)
# By the last group of a call, and then by the names of all its groups.
_late_faults: WeakKeyDictionary[Any, dict[Any, LateFaults]] = WeakKeyDictionary()


def _late_faults_of(groups: Sequence[Any]) -> LateFaults:
    known, names = _late_faults.setdefault(groups[-1], {}), tuple(g.group_name for g in groups)
    return known.get(names) or known.setdefault(names, LateFaults())


def _gather(pipeline: Pipeline, tensors: Sequence[Any], *, write: bool) -> Gathered:
    gathered = pipeline.gather(tensors, write=write)
    found_none = pipeline.of_parameters and tensors and gathered.missing == len(tensors)
    if found_none and not any(map(_could_have_gradient, pipeline.items)):
        warnings.warn(
            "nothing was clipped: none of these tensors has or needs a gradient. "
            "Pass the parameters, not their gradients",
            stacklevel=4,
        )
    if is_capturing():
        _require_one_device(gathered)
    return gathered


def _require_one_device(gathered: Gathered) -> None:
    """A graph records the current GPU alone. Work elsewhere would run once, and never again."""
    devices = {tensor.device for tensor in gathered.tensors if tensor is not None}
    if len(devices) > 1:
        others = sorted(map(str, devices - {device_of(torch.cuda.current_device())}))
        raise RuntimeError(
            f"a CUDA graph of one GPU cannot reach the gradients on {' and '.join(others)}; "
            "make this call outside the graph"
        )


def _could_have_gradient(item: Any) -> bool:
    return item is None or item.requires_grad or isinstance(item, nn.Parameter)


def _is_unbounded(limit: arguments.Number) -> bool:
    return isinstance(limit, float) and limit == math.inf


def _clip_one_table(
    items: tuple[Any, ...],
    of_parameters: bool,
    limit: arguments.Number,
    *,
    p: float,
    backend: str | None,
) -> Tensor | None:
    """The norm, or None with nothing done if the call needs the whole pipeline."""
    is_number = isinstance(limit, float)
    write = not (is_number and limit == math.inf)
    found = gather_one(items, of_parameters=of_parameters, p=p, backend=backend, write=write)
    if found is None or not (is_number or limit.device == device_of(found[1].index)):  # type: ignore[union-attr]
        return None
    return found[0].clip(found[1], p, limit if write else None)


def clip_norm(
    given: Any,
    *,
    of_parameters: bool = True,
    max_norm: Any = math.inf,
    norm_type: Any = 2.0,
    error_if_nonfinite: bool = False,
    group: Group = None,
    backend: str | None = None,
    dtype: torch.dtype | None = None,
    counted: bytes | None = None,
) -> Tensor:
    """Measure the gradients, and clip them unless `max_norm` is inf."""
    may_be_short = group is None and counted is None and dtype is None and not error_if_nonfinite
    may_be_short = may_be_short and not reads.are_kept
    are_numbers = type(max_norm) in _NUMBERS and type(norm_type) in _NUMBERS
    if may_be_short and are_numbers and type(given) in _LISTS and max_norm >= 0 and norm_type > 0:
        limit: arguments.Number = float(max_norm)  # these arguments need no other check
        norm = _clip_one_table(
            tuple(given), of_parameters, limit, p=float(norm_type), backend=backend
        )
        if norm is not None:
            return norm
        may_be_short = False

    pipeline = Pipeline(of_parameters=of_parameters, backend=backend, group=group, counted=counted)
    try:
        try:
            pipeline.items = arguments.listed(given, "parameters" if of_parameters else "tensors")
        finally:  # a rank that fails needs both the items and p to join the others
            pipeline.p = arguments.order(norm_type)
        limit = pipeline.limit = arguments.threshold(max_norm, "max_norm")
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
        if error_if_nonfinite and is_capturing():
            raise RuntimeError(
                "a CUDA graph cannot raise, so error_if_nonfinite cannot be captured; "
                "gradnorm.Clipper skips such a step on the device"
            )
        if may_be_short and pipeline.p > 0:
            norm = _clip_one_table(
                pipeline.items, of_parameters, limit, p=pipeline.p, backend=backend
            )
            if norm is not None:
                return norm
        write, tensors = not _is_unbounded(limit), pipeline.tensors()
        gathered = _gather(pipeline, tensors, write=write)
        seen = reads.Clip.of(tensors, gathered) if pipeline.p > 0 else None
        measured = pipeline.measure(gathered, keeps_chunks=bool(seen))
        if seen:
            seen.read(measured, pipeline.p)
    except RanksFailed:
        raise
    except Exception as error:
        buffer, groups = pipeline.join_as_failed(), pipeline.groups_if_known()
        if error_if_nonfinite or buffer is None or not _late_faults_of(groups).defer(error, buffer):
            raise
        _late_faults_of(groups).add(buffer)
        with suppress(TypeError, ValueError, RuntimeError):  # the gradients may be what is wrong
            if not (isinstance(max_norm, float) and max_norm == math.inf):
                apply(
                    gather(unwrapped(pipeline.tensors()), None, write=True),
                    Write(Action.SCALE, 0.0),
                )
        return buffer.new_full((), math.inf, dtype=dtype or torch.float32)

    if groups := gathered.topology.groups:
        joined = pipeline.join(gathered, measured, waits=error_if_nonfinite)
        if joined.unchecked is not None:
            _late_faults_of(groups).add(joined.unchecked)
        measured = unpack_total(gathered, joined, pipeline.terms().wire)
    total, result = measured.total, measured.rounded
    if dtype is not None:
        result = total.to(result.device, dtype)
    if error_if_nonfinite and not result.isfinite():
        raise RuntimeError(
            f"The total norm of order {pipeline.p} for gradients from `parameters` is non-finite, "
            "so it cannot be clipped. Nothing was changed. gradnorm.Clipper can name the "
            "parameters at fault and skip the step."
        )
    if write:
        apply(gathered, Write(Action.CLIP, value=total, limit=limit))
    if seen and write:
        seen.end(total, limit, pipeline.items if of_parameters else ())
    elif seen:
        seen.end()
    return gathered.shards.replicated(result) if gathered.shards else result


def _write(pipeline: Pipeline, tensors: Sequence[Any], gathered: Gathered, write: Write) -> None:
    """Under the guard, the gradients are read before a write that could hide a NaN's origin."""
    if seen := reads.Clip.of(tensors, gathered):
        seen.read()
    apply(gathered, write)
    if seen:
        seen.end(write.value, write.limit, pipeline.items if pipeline.of_parameters else ())


def clip_with_norm(
    given: Any,
    *,
    max_norm: Any,
    total_norm: Any,
    of_parameters: bool = True,
    backend: str | None = None,
) -> None:
    limit = arguments.threshold(max_norm, "max_norm")
    norm = arguments.scalar(total_norm, "total_norm")
    if isinstance(norm, float) and norm < 0:
        raise ValueError(f"total_norm must not be negative, but is {norm}")
    items = arguments.listed(given, "parameters")
    pipeline = Pipeline(items=items, of_parameters=of_parameters, backend=backend)
    gathered = _gather(pipeline, tensors := pipeline.tensors(), write=True)
    if not _is_unbounded(limit):
        _write(pipeline, tensors, gathered, Write(Action.CLIP, value=norm, limit=limit))


def clip_value(
    given: Any, *, clip_value: Any, of_parameters: bool = True, backend: str | None = None
) -> None:
    limit = arguments.threshold(clip_value, "clip_value")
    items = arguments.listed(given, "parameters")
    pipeline = Pipeline(items=items, of_parameters=of_parameters, backend=backend)
    gathered = _gather(pipeline, tensors := pipeline.tensors(), write=True)
    for slot in gathered.fallback:
        if gathered.tensors[slot].is_complex():
            raise TypeError(f"item {slot} is complex and has no order; clip it by norm instead")
    if gathered.shards and gathered.shards.partial:
        raise ValueError("a Partial gradient cannot be clamped in parts; redistribute it first")
    if not _is_unbounded(limit):
        _write(pipeline, tensors, gathered, Write(Action.CLAMP, limit=limit))
