"""The drop-in functions as torch.library ops, which a tracer can see.

An op takes local tensors. `layout` is the key in `specs_by_layout` of their DTensor specs, or "".
"""

import math
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._library.effects import EffectType
from torch.library import custom_op

from ..tensors import FP64_DTYPES, dtensor_type, unwrapped
from . import eager

specs_by_layout: dict[str, list[Any]] = {}  # filled during tracing, by dtensor_rule.py
# The result of a call that has already run, while observed.py shows it to a mode as an op.
known_norm: ContextVar[Tensor | None] = ContextVar("known_norm", default=None)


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
    ranks = None if group is None else dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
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


norm_op = custom_op("gradnorm::get_total_norm", _total_norm, mutates_args=())
# A compiler drops an op whose result is unused, but not this one. It is for the calls that may
# raise, or that other ranks wait for.
kept_norm_op = custom_op("gradnorm::get_total_norm_kept", _total_norm, mutates_args=())
kept_norm_op.register_effect(EffectType.ORDERED)


def _clip(
    tensors: list[Tensor],
    layout: str,
    limit: Tensor,
    p: float,
    strict: bool,
    group: str | None,
    backend: str | None,
) -> Tensor:
    return _norm(
        tensors,
        layout,
        max_norm=limit,
        norm_type=p,
        error_if_nonfinite=strict,
        group=group,
        backend=backend,
    )


clip_op = custom_op("gradnorm::clip_grad_norm_", _clip, mutates_args=["tensors"])
# For a rank without gradients, where no write would keep the op in the graph.
kept_clip_op = custom_op("gradnorm::clip_grad_norm_kept", _clip, mutates_args=())
kept_clip_op.register_effect(EffectType.ORDERED)


@custom_op("gradnorm::clip_grads_with_norm_", mutates_args=["tensors"])
def scale_op(
    tensors: list[Tensor], layout: str, limit: Tensor, norm: Tensor, backend: str | None
) -> None:
    gradients = _wrapped(tensors, layout)
    eager.clip_with_norm(
        gradients, of_parameters=False, max_norm=limit, total_norm=norm, backend=backend
    )


@custom_op("gradnorm::clip_grad_value_", mutates_args=["tensors"])
def clamp_op(tensors: list[Tensor], layout: str, limit: Tensor, backend: str | None) -> None:
    gradients = _wrapped(tensors, layout)
    eager.clip_value(gradients, of_parameters=False, clip_value=limit, backend=backend)


for _op in (norm_op, kept_norm_op):
    _op.register_fake(lambda tensors, *rest: _empty_norm(tensors, dtype=rest[-1]))
for _op in (clip_op, kept_clip_op):
    _op.register_fake(lambda tensors, *_: _empty_norm(tensors))
