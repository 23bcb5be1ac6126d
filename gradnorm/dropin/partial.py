"""The functions of eager.py for DTensors, also for those whose parts do not add up to the whole.

The norm of a sharded DTensor is one of those: its parts join by their p-th powers.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import _C
from ..tensors import dtensor_type, unwrapped
from . import eager
from .eager import clip_value

__all__ = ["clip_norm", "clip_value", "clip_with_norm", "is_partial", "reduced"]


def _is_nonlinear(placement: Any) -> bool:
    from torch.distributed.tensor import Partial

    return placement.is_partial() and (
        type(placement) is not Partial or placement.reduce_op not in ("sum", "avg")
    )


def reduced(tensor: Any) -> Any:
    """The tensor, with every such placement replicated by DTensor's own rule for it."""
    from torch.distributed.tensor import Replicate

    if type(tensor) is not dtensor_type() or not any(map(_is_nonlinear, tensor.placements)):
        return tensor
    placements = [Replicate() if _is_nonlinear(each) else each for each in tensor.placements]
    return tensor.detach().redistribute(placements=placements)


def _placements(tensors: Sequence[Any]) -> list[Any]:
    return [each for t in tensors if type(t) is dtensor_type() for each in t.placements]


def is_partial(tensor: Any) -> bool:
    return any([placement.is_partial() for placement in _placements([tensor])])


def _any_nonlinear(tensors: Sequence[Any]) -> bool:
    return any(map(_is_nonlinear, _placements(tensors)))


def clip_norm(items: Sequence[Any], *, of_parameters: bool = True, **settings: Any) -> Tensor:
    try:  # looking at the placements first would slow every call
        return eager.clip_norm(items, of_parameters=of_parameters, **settings)
    except ValueError:
        tensors = _C.gradients_of(tuple(items)) if of_parameters else items
        if not _any_nonlinear(tensors):
            raise
    max_norm = settings.pop("max_norm", None)
    norm = eager.clip_norm(list(map(reduced, tensors)), of_parameters=False, **settings)
    if of_parameters:
        _scale_parts(tensors, max_norm=max_norm, total_norm=norm, backend=settings.get("backend"))
    return norm


def clip_with_norm(items: Sequence[Any], **settings: Any) -> None:
    try:
        eager.clip_with_norm(items, **settings)
    except ValueError:
        if not _any_nonlinear(gradients := _C.gradients_of(tuple(items))):
            raise
        _scale_parts(gradients, **settings)


def _scale_parts(gradients: Sequence[Any], **settings: Any) -> None:
    """A factor that is not negative can come before a maximum, a minimum or a norm."""
    if any(getattr(each, "reduce_op", "") == "product" for each in _placements(gradients)):
        raise ValueError("cannot scale a Partial(product) tensor; redistribute it first")
    eager.clip_with_norm(unwrapped(gradients), of_parameters=False, **settings)
