"""Raises a rank's fault on all ranks at the same later call, where the host reads no all-reduce.

Under NCCL the kernels see the fault at once, and skip the step. The host looks at copies of the
all-reduces' headers some calls later, when they have long arrived.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _C
from ..delayed import PERIOD, DelayedCopy
from ..distributed.failures import RanksFailed
from ..tensors import is_capturing, move
from ..warn import warn_user
from .join import Header, raise_unless_ok, read_header


class LateFaults:
    """The latest headers of one Clipper, or of the drop-in calls on some groups.

    Attributes:
        is_trusted: whether the last call went through without the host reading its header. Only
            then can a rank that fails be sure that the others will not raise at once.
    """

    def __init__(self) -> None:
        self.is_trusted = False
        self._clear()

    def _clear(self) -> None:
        self._headers: list[Tensor] = []
        self._copy = DelayedCopy()
        self._own: BaseException | None = None

    def add(self, buffer: Tensor) -> None:
        """Count an all-reduce, and raise if one of an earlier period had a fault."""
        if is_capturing():
            return
        self._headers.append(buffer[: _C.HEADER_SIZE])
        if len(self._headers) < PERIOD:
            return
        earlier, headers, self._headers = self._copy.take(), self._headers, []
        self._copy.start(torch.stack([move(each, buffer.device) for each in headers]))
        for header in map(read_header, earlier[0] if earlier else ()):
            if header.status:
                own = self._own
                self._clear()
                try:
                    raise_unless_ok(header)
                except RanksFailed as error:
                    where = f"on this rank, {type(own).__name__}: {own}" if own else None
                    text = f"{error}. The step was skipped on all ranks, some steps ago"
                    raise type(error)(f"{text}; {where}" if where else text) from own

    def defer(self, error: BaseException, buffer: Tensor | None) -> bool:
        """Keep this rank's error for the call at which all raise. False means to raise it now.

        `buffer` is the result of the all-reduce in which this rank has told the others.
        """
        if buffer is None or buffer.is_cpu or is_capturing() or dist.get_world_size() == 1:
            return False
        if not self.is_trusted and _was_read_by_all(read_header(buffer)):
            return False
        if self._own is None:
            self._own = error
            warn_user(f"all ranks skip this step, and raise within {2 * PERIOD} steps: {error}")
        return True


def _was_read_by_all(header: Header) -> bool:
    """A rank says that it has gradients only in an all-reduce whose result it will not read."""
    return not header.has_any
