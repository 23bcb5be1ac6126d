"""Keeps ranks from entering a collective that a rank which has raised will never join.

The failing rank cannot know which collective comes next in the user's code. So before each one the
ranks meet in their group's store, where a failure can be left for them at any time.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from ..distributed.failures import RanksFailed
from ..torch_private import find, script_type_of

_FAILED = 2**40  # added to the count of arrivals
_PATIENCE = 60  # seconds, after which the collective's own timeout takes over
_NOT_COLLECTIVE = "send", "recv", "wait", "p2p", "wrap"

_DispatchMode = find("torch.utils._python_dispatch.TorchDispatchMode", "locate across ranks")


class _Meetings:
    """One block's meetings in one group, counted in one key of its store."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        self._store, self._size, self._arrivals = group.get_group_store(), group.size(), 0
        block = self._store.add(f"gradnorm.locate/blocks/{group.rank()}", 1)
        self._key = f"gradnorm.locate/{block}"

    def meet(self) -> None:
        self._arrivals += self._size
        count, deadline = self._store.add(self._key, 1), time.monotonic() + _PATIENCE
        # A rank that has failed after this meeting did take part in its collective.
        while count % _FAILED < self._arrivals and time.monotonic() < deadline:
            if count >= _FAILED:
                raise RanksFailed("another rank raised inside locate; its error names the cause")
            time.sleep(0.002)
            count = self._store.add(self._key, 0)

    def fail(self) -> None:
        self._store.add(self._key, _FAILED)


def _group_name(argument: Any) -> str | None:
    if isinstance(argument, torch.ScriptObject) and "ProcessGroup" in str(script_type_of(argument)):
        argument = dist.ProcessGroup.unbox(argument)
    return argument if isinstance(argument, str) else getattr(argument, "group_name", None)


@contextmanager
def lockstep(groups: Sequence["dist.ProcessGroup"]) -> Iterator[None]:
    """If the block raises on one rank, the others raise at their next collective, or at its end."""
    meetings = {str(group.group_name): _Meetings(group) for group in dict.fromkeys(groups)}
    if not meetings:
        yield
        return

    class MeetFirst(_DispatchMode):  # type: ignore[misc,valid-type]
        supports_higher_order_operators = True

        def __torch_dispatch__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if any(hasattr(each, "placements") for each in types):
                return NotImplemented  # a DTensor comes back as local operations and collectives
            name = f"{function.namespace}.{function.__name__}"
            if "c10d" in name and not any(word in name for word in _NOT_COLLECTIVE):
                for group in meetings.keys() & map(_group_name, args):
                    meetings[group].meet()
            return function(*args, **(kwargs or {}))

    try:
        with MeetFirst():
            yield
        for each in meetings.values():
            each.meet()
    except BaseException:
        for each in meetings.values():
            each.fail()
        raise
