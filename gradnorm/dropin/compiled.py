"""The functions of eager.py as calls of ops.py. Tracers and modes see those."""

import math
from typing import Any

import torch
from torch import Tensor

from ..distributed.shards import has_dtensor
from ..distributed.topology import Group, process_group
from . import ops, partial


def _listed(items: Any) -> list[Tensor]:
    from . import dtensor_rule  # noqa: F401  # only now, since importing DTensor takes a second

    return [items] if isinstance(items, Tensor) else list(items)


def _gradients(parameters: Any) -> list[Tensor]:
    unique = dict.fromkeys(_listed(parameters))
    return [p.grad for p in unique if p is not None and p.grad is not None]


def _as_tensor(number: Any) -> Tensor:
    """A number goes on the host, where the op can refuse a bad one without a sync."""
    if isinstance(number, Tensor):
        return number.detach()
    return torch.ones((), dtype=torch.float64, device="cpu") * (
        float(number) if isinstance(number, str) else number
    )


def _operands(**values: Any) -> dict[str, Any]:
    """Return an op's arguments for these numbers or tensors."""
    numbers = " ".join([name for name, value in values.items() if not isinstance(value, Tensor)])
    return {"numbers": numbers, **{name: _as_tensor(value) for name, value in values.items()}}


def clip_norm(
    given: Any,
    *,
    of_parameters: bool = True,
    max_norm: Any = math.inf,
    norm_type: Any,
    error_if_nonfinite: bool,
    group: Group = None,
    backend: str | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    ranks = process_group(group)
    settings = {
        "layout": "",
        "p": float(norm_type),
        "strict": error_if_nonfinite,
        "group": None if ranks is None else ranks.group_name,
        "backend": backend,
    }
    if of_parameters:
        gradients = _gradients(given)
        clip = ops.clip_op if gradients else ops.kept_clip_op
        return clip(gradients, **_operands(limit=max_norm), **settings)
    tensors = [t.detach() if t.requires_grad else t for t in _listed(given) if t is not None]
    op = ops.kept_norm_op if error_if_nonfinite or ranks is not None else ops.norm_op
    return op(tensors, dtype=dtype, **settings)


def clip_with_norm(given: Any, *, max_norm: Any, total_norm: Any, backend: str | None) -> None:
    operands = _operands(limit=max_norm, norm=total_norm)
    ops.scale_op(_gradients(given), layout="", backend=backend, **operands)


def clip_value(given: Any, *, clip_value: Any, backend: str | None) -> None:
    ops.clamp_op(_gradients(given), layout="", backend=backend, **_operands(limit=clip_value))


class Observed:
    """The path under a user's mode, which may record what it sees and replay it."""

    clip_with_norm, clip_value = staticmethod(clip_with_norm), staticmethod(clip_value)

    @staticmethod
    def clip_norm(items: Any, **settings: Any) -> Tensor:
        """A mode cannot see inside an op, so a call across ranks runs in the open first.

        The op follows, for the mode to record. It does its work only when it is replayed.
        """
        is_across_ranks = settings.get("group") is not None or has_dtensor(items)
        norm = partial.clip_norm(items, **settings) if is_across_ranks else None
        token = ops.known_norm.set(norm)
        try:
            return clip_norm(items, **settings)
        finally:
            ops.known_norm.reset(token)
