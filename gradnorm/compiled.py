"""The drop-in functions as torch.library ops. Only torch.compile goes through them."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.library import custom_op

from . import eager
from .stages.shards import unwrapped
from .stages.topology import Group, dtensor_type, process_group

# An op takes local tensors, and the name under which their DTensor specs were noted in tracing.
specs_by_layout: dict[str, list[Any]] = {}


def _wrapped(tensors: list[Tensor], layout: str) -> list[Tensor]:
    if not layout:
        return tensors
    pairs = zip(tensors, specs_by_layout[layout])
    return [
        t if spec is None else dtensor_type()(t, spec, requires_grad=False) for t, spec in pairs
    ]


def _like_result(tensors: list[Tensor], dtype: torch.dtype | None = None) -> Tensor:
    wide = any(t.dtype in (torch.float64, torch.complex128) for t in tensors)
    dtype = dtype or (torch.float64 if wide else torch.float32)
    return torch.empty((), dtype=dtype, device=tensors[0].device if tensors else "cpu")


def _norm(
    tensors: list[Tensor],
    layout: str,
    limit: Tensor | float,
    p: float,
    strict: bool,
    group: str | None,
    backend: str | None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    ranks = None if group is None else dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    norm = eager.clip_norm(
        _wrapped(tensors, layout), False, limit, p, strict, ranks, backend, dtype
    )
    return unwrapped([norm])[0].to(_like_result(tensors, dtype))


@custom_op("gradnorm::get_total_norm", mutates_args=())
def norm_op(
    tensors: list[Tensor],
    layout: str,
    p: float,
    strict: bool,
    group: str | None,
    backend: str | None,
    dtype: torch.dtype | None,
) -> Tensor:
    return _norm(tensors, layout, math.inf, p, strict, group, backend, dtype)


@custom_op("gradnorm::clip_grad_norm_", mutates_args=["tensors"])
def clip_op(
    tensors: list[Tensor],
    layout: str,
    limit: Tensor,
    p: float,
    strict: bool,
    group: str | None,
    backend: str | None,
) -> Tensor:
    return _norm(tensors, layout, limit, p, strict, group, backend)


@custom_op("gradnorm::clip_grads_with_norm_", mutates_args=["tensors"])
def scale_op(
    tensors: list[Tensor], layout: str, limit: Tensor, norm: Tensor, backend: str | None
) -> None:
    eager.clip_with_norm(_wrapped(tensors, layout), False, limit, norm, backend)


@custom_op("gradnorm::clip_grad_value_", mutates_args=["tensors"])
def clamp_op(tensors: list[Tensor], layout: str, limit: Tensor, backend: str | None) -> None:
    eager.clip_value(_wrapped(tensors, layout), False, limit, backend)


norm_op.register_fake(lambda tensors, *rest: _like_result(tensors, rest[-1]))
clip_op.register_fake(lambda tensors, *_: _like_result(tensors))


def _listed(items: Any) -> list[Tensor]:
    from . import compiled_shards  # noqa: F401  # only now, since importing DTensor takes a second

    return [items] if isinstance(items, Tensor) else list(items)


def _gradients(parameters: Any) -> list[Tensor]:
    return [p.grad for p in dict.fromkeys(_listed(parameters)) if p.grad is not None]


def _tensor(number: Any) -> Tensor:
    """On the host, where the op can refuse a bad number."""
    if isinstance(number, Tensor):
        return number.detach()
    return torch.ones((), dtype=torch.float64, device="cpu") * (
        float(number) if isinstance(number, str) else number
    )


def _name(group: Group) -> str | None:
    ranks = process_group(group)
    return None if ranks is None else ranks.group_name


def clip_norm(
    given: Any,
    of_parameters: bool,
    max_norm: Any,
    norm_type: Any,
    error_if_nonfinite: bool,
    group: Group,
    backend: str | None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    settings = float(norm_type), error_if_nonfinite, _name(group), backend
    if of_parameters:
        return clip_op(_gradients(given), "", _tensor(max_norm), *settings)
    return norm_op([t.detach() for t in _listed(given) if t is not None], "", *settings, dtype)


def clip_with_norm(
    given: Any, _: bool, max_norm: Any, total_norm: Any, backend: str | None
) -> None:
    scale_op(_gradients(given), "", _tensor(max_norm), _tensor(total_norm), backend)


def clip_value(given: Any, _: bool, value: Any, backend: str | None) -> None:
    clamp_op(_gradients(given), "", _tensor(value), backend)
