"""The drop-in functions as torch.library ops, which a tracer can see.

An op takes local tensors. `layout` is the key in `specs_by_layout` of their DTensor specs, or "".
A number comes as a CPU tensor, so that a new value needs no new graph. `numbers` names the
arguments that were numbers, which a CUDA graph may keep, unlike the value of a user's CPU tensor.
"""

import math
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op, infer_schema

from ..tensors import FP64_DTYPES, dtensor_type, unwrapped
from ..torch_private import ORDERED_EFFECT, Missing, group_named
from . import eager

specs_by_layout: dict[str, list[Any]] = {}  # filled during tracing, by dtensor_rule.py
# The result of a call that has already run, while compiled.Observed shows it to a mode as an op.
known_norm: ContextVar[Tensor | None] = ContextVar("known_norm", default=None)

# Inductor runs such an op between its CUDA graphs. Inside one, the op could not read a number on
# the host, and the tables that it caches would land in the graph's memory.
_op: Callable[..., Any] = partial(custom_op, tags=[torch.Tag.cudagraph_unsafe])


def _kept_op(name: str, function: Callable[..., Tensor]) -> Any:
    """Make an op that a compiler keeps even if its result is unused."""

    def fail(*args: Any, **kwargs: Any) -> Tensor:
        return ORDERED_EFFECT.fail()

    if isinstance(ORDERED_EFFECT, Missing):
        return _op(name, fail, mutates_args=(), schema=infer_schema(function, mutates_args=()))
    op = _op(name, function, mutates_args=())
    op.register_effect(ORDERED_EFFECT)
    return op


def _as_given(value: Tensor, name: str, numbers: str) -> Tensor | float:
    return value.item() if name in numbers.split() else value


def _wrapped(tensors: list[Tensor], layout: str) -> list[Tensor]:
    if not layout:
        return tensors
    pairs = zip(tensors, specs_by_layout[layout])
    return [
        t if spec is None else dtensor_type()(t, spec, requires_grad=False) for t, spec in pairs
    ]


def _empty_norm(tensors: list[Tensor], dtype: torch.dtype | None = None) -> Tensor:
    has_fp64 = any(t.dtype in FP64_DTYPES for t in tensors)
    dtype = dtype or (torch.float64 if has_fp64 else torch.float32)
    return torch.empty((), dtype=dtype, device=tensors[0].device if tensors else "cpu")


def _norm(tensors: list[Tensor], layout: str, *, group: str | None, **settings: Any) -> Tensor:
    if (norm := known_norm.get()) is not None:
        return unwrapped([norm])[0]
    ranks = None if group is None else group_named(group)
    norm = eager.clip_norm(_wrapped(tensors, layout), of_parameters=False, group=ranks, **settings)
    return unwrapped([norm])[0].to(_empty_norm(tensors, settings.get("dtype")))


def _total_norm(
    tensors: list[Tensor],
    layout: str,
    p: float,
    strict: bool,
    group: str | None,
    backend: str | None,
    dtype: torch.dtype | None,
) -> Tensor:
    return _norm(
        tensors,
        layout,
        max_norm=math.inf,
        norm_type=p,
        error_if_nonfinite=strict,
        group=group,
        backend=backend,
        dtype=dtype,
    )


norm_op = _op("gradnorm::get_total_norm", _total_norm, mutates_args=())
# For the calls that may raise, or that other ranks wait for.
kept_norm_op = _kept_op("gradnorm::get_total_norm_kept", _total_norm)


def _clip(
    tensors: list[Tensor],
    layout: str,
    limit: Tensor,
    p: float,
    strict: bool,
    group: str | None,
    backend: str | None,
    numbers: str = "",
) -> Tensor:
    return _norm(
        tensors,
        layout,
        max_norm=_as_given(limit, "limit", numbers),
        norm_type=p,
        error_if_nonfinite=strict,
        group=group,
        backend=backend,
    )


clip_op = _op("gradnorm::clip_grad_norm_", _clip, mutates_args=["tensors"])
# For a rank without gradients, where no write would keep the op in the graph.
kept_clip_op = _kept_op("gradnorm::clip_grad_norm_kept", _clip)


@_op("gradnorm::clip_grads_with_norm_", mutates_args=["tensors"])
def scale_op(
    tensors: list[Tensor],
    layout: str,
    limit: Tensor,
    norm: Tensor,
    backend: str | None,
    numbers: str = "",
) -> None:
    gradients = _wrapped(tensors, layout)
    eager.clip_with_norm(
        gradients,
        of_parameters=False,
        max_norm=_as_given(limit, "limit", numbers),
        total_norm=_as_given(norm, "norm", numbers),
        backend=backend,
    )


@_op("gradnorm::clip_grad_value_", mutates_args=["tensors"])
def clamp_op(
    tensors: list[Tensor], layout: str, limit: Tensor, backend: str | None, numbers: str = ""
) -> None:
    gradients = _wrapped(tensors, layout)
    eager.clip_value(
        gradients,
        of_parameters=False,
        clip_value=_as_given(limit, "limit", numbers),
        backend=backend,
    )


for _each in (norm_op, kept_norm_op):
    _each.register_fake(lambda tensors, *rest: _empty_norm(tensors, dtype=rest[-1]))
for _each in (clip_op, kept_clip_op):
    _each.register_fake(lambda tensors, *_: _empty_norm(tensors))
