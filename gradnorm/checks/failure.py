"""What a failed check says."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ..distributed.wire import describe_ranks

_MOST_LINES = 20


class Problem(NamedTuple):
    name: str  # of the tensor, the parameter group or the user's check
    text: str
    rank: int | None = None  # the one at fault, in the world; None in a single process


class CheckFailed(AssertionError):
    """A check has failed, on this rank or on another.

    Args:
        check: the name of the check or the moment.
        problems: what is wrong, each as a name, a text and a rank.

    Attributes:
        names: all tensors at fault, also where the message is cut short.
        ranks: all ranks at fault.
    """

    def __init__(self, check: str, problems: Iterable[Problem]) -> None:
        self.problems = list(dict.fromkeys(problems))
        super().__init__(check, self.problems)
        self.names = list(dict.fromkeys(problem.name for problem in self.problems))
        self.ranks = sorted({rank for _, _, rank in self.problems if rank is not None})

    def __str__(self) -> str:
        merged: dict[tuple[str, str], list[int]] = defaultdict(list)
        for name, text, rank in self.problems:
            merged[name, text] += [] if rank is None else [rank]
        lines = [
            f"{name!r}{f' on {describe_ranks(sorted(ranks))}' if ranks else ''} {text}"
            for (name, text), ranks in merged.items()
        ]
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES} more"]
        return "\n  ".join([f"{self.args[0]} failed:", *lines])
