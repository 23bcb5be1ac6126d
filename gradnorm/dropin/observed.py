"""The functions of eager.py under a user's mode, which may record what it sees and replay it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..distributed.shards import has_dtensor
from . import compiled, ops, partial
from .compiled import clip_value, clip_with_norm

__all__ = ["clip_norm", "clip_value", "clip_with_norm"]


def clip_norm(items: Sequence[Any], **settings: Any) -> Tensor:
    """A mode cannot see inside an op, so a call across ranks runs in the open, all-reduce and all.

    The op follows, for the mode to record. It does its work only when it is replayed.
    """
    if settings["group"] is None and not has_dtensor(items):
        return compiled.clip_norm(items, **settings)
    token = ops.known_norm.set(partial.clip_norm(items, **settings))
    try:
        return compiled.clip_norm(items, **settings)
    finally:
        ops.known_norm.reset(token)
