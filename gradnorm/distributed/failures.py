"""The one way in which a rank that fails tells the others.

They are waiting in a collective. The failing rank takes part in that same collective with a flag
set, and then raises its own error. The others see the flag and raise too.
"""

from collections.abc import Callable
from types import TracebackType
from typing import Any


class RanksFailed(RuntimeError):
    """Raised on every rank after a collective, so none is left waiting to be told."""

    buffer: Any = None  # the all-reduce's result, if other ranks may not have read theirs


class RanksDiffer(RanksFailed):
    """The ranks' settings or states were not the same."""


class sharing_failure:
    """If the block raises, calls `take_part(error)` to join the collective that follows it."""

    __slots__ = ("_take_part",)

    def __init__(self, take_part: Callable[[Exception], object]) -> None:
        self._take_part = take_part

    def __enter__(self) -> None: ...

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, Exception) and not isinstance(error, RanksFailed):
            self._take_part(error)
