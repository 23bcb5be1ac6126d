"""The stages in few Python steps, for the common call: plain tensors on one device of one rank.

The host's time is most of the cost of clipping a small model.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import _C
from ..arguments import Number
from ..backends import kernels_for
from ..backends.base import device_of
from .apply import bump_versions
from .gather import chosen_backend
from .shards import has_dtensor


def clip_directly(
    tensors: list[Any], owners: Sequence[Any], p: float, limit: Number | None, backend: str | None
) -> Tensor | None:
    """The norm, or None with nothing done for any other call. Without `limit` it only reads."""
    tables, odd, missing = _C.tabulate(tensors, None, False)
    if odd or len(tables) != 1 or (missing and has_dtensor(owners)):
        return None
    (table,) = tables
    device = device_of(table.index)
    kernels = kernels_for(chosen_backend(backend), device)
    if kernels is None or not table.chunks:
        return None
    if not (limit is None or isinstance(limit, float) or limit.device == device):
        return None
    norm = kernels.clip(table, p, limit)
    if limit is not None:
        bump_versions(tensors, missing)
    return norm
