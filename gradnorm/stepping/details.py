"""The figures of one step, which a Report shows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..stages.decide import Outcome
from ..stages.statistics import Tallies


class Labels(NamedTuple):
    """What a Clipper's reports have in common."""

    names: Sequence[str]
    p: float
    has_norms: bool  # whether the user asked for each name's norm
    groups: Sequence[str] = ()
    members: Sequence[Sequence[int]] | None = None  # by group, if thresholds are by name
    has_history: bool = False


@dataclass(slots=True)
class Details:
    """The figures of one step, which stay on the device until somebody asks."""

    labels: Labels
    device: torch.device  # the gradients'
    outcome: Outcome = field(init=False)
    faults: Tensor | None = None  # across ranks: by name, the code of those that held NaN or inf
    others: tuple[list[str], Tensor] | None = None  # names and norms of what was only checked
    tallies: Tallies | None = None  # the statistics of each name
    weights: Any = None  # now and then: the update's ratio, and the weights' norm or norms
    tail: Tensor | None = None  # across ranks: the sum of what the observer added to the all-reduce
    passes: Any = None  # with micro_batches, the Passes of passes.py

    def norms(self) -> Tensor:
        """Return each name's norm, which is -0.0 where there was no gradient."""
        return self.outcome.figures[1 + len(self.labels.groups) :]

    def view(self, name: str) -> Tensor:
        outcome = self.outcome
        if name in ("found_nonfinite", "skipped"):
            return outcome.flags[int(name == "skipped")]
        if name == "total_norm":
            return outcome.values[0]
        values = outcome.values[1:].view(2, -1)[int(name == "coefficient")]
        return values[0] if outcome.one_threshold else values
