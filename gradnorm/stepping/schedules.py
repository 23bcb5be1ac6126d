"""Keeps a schedule's place in the optimizer, so that a usual checkpoint resumes it."""

from collections.abc import Sequence
from typing import Any

_KEY = "gradnorm_steps"  # in the first parameter group


def note_steps(optimizers: Sequence[Any], steps: int) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups[:1]:
            group[_KEY] = steps


def steps_taken_by(optimizers: Sequence[Any]) -> int:
    """Return the count that a Clipper has noted, or else the optimizers' own, which lacks skips."""
    groups = [group for each in optimizers for group in each.param_groups]
    if noted := [group[_KEY] for group in groups if _KEY in group]:
        return int(max(noted))
    states = [state for each in optimizers for state in getattr(each, "state", {}).values()]
    counts = [each.get("step") for each in groups + states if isinstance(each, dict)]
    return max((int(count) for count in counts if count is not None), default=0)
