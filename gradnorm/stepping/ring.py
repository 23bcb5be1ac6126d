"""The last steps' norms and decisions, in a ring on the device that the decide kernel fills."""

from collections.abc import Sequence
from copy import copy

import torch
from torch import Tensor

from .._C import HISTORY_COLUMNS
from ..diagnose.history import History
from ..naming import positions_in
from ..tensors import CPU, move


def last_rows(rows: Tensor, steps_taken: Tensor, length: int) -> Tensor:
    """Return a shorter ring that holds the last steps of this one. It waits for no device."""
    latest = steps_taken - 1
    steps = latest - (latest - torch.arange(length, device=rows.device)) % length
    return rows.index_select(0, steps % len(rows))


class Ring:
    """Step s is in row s % length: a float32 for each name, then the HistoryColumn of decide.h."""

    def __init__(self, length: int, names: Sequence[str], device: torch.device) -> None:
        self.names = list(names)
        self.first_step = 0  # the steps before it were taken before a resume, and are not here
        with torch.inference_mode(False):
            shape = length, len(names) + HISTORY_COLUMNS
            self.rows = torch.empty(shape, dtype=torch.float32, device=device)

    def with_rows(self, rows: Tensor) -> "Ring":
        ring = copy(self)
        ring.rows = rows
        return ring

    def to(self, device: torch.device) -> "Ring":
        return self.with_rows(move(self.rows, device))

    def renamed(self, names: Sequence[str]) -> "Ring":
        """Return a copy with other names. A new one gets -0.0, no gradient, for earlier steps."""
        old = len(self.names)
        columns = [
            old + HISTORY_COLUMNS if at is None else at for at in positions_in(self.names, names)
        ]
        with torch.inference_mode(False):
            padded = torch.cat([self.rows, self.rows.new_full((len(self.rows), 1), -0.0)], 1)
            rows = padded[:, [*columns, *range(old, old + HISTORY_COLUMNS)]].contiguous()
        ring = self.with_rows(rows)
        ring.names = list(names)
        return ring

    def load(self, history: History) -> None:
        """Take the steps of a history that ends with the latest step."""
        columns = history.total_norm, history.max_norm, history.coefficient, history.loss_scale
        steps, length = history.steps.cpu(), len(self.rows)
        other = Ring(length, history.names, CPU)
        rows = torch.column_stack([history.norms, *columns, history.skipped])
        other.rows[steps % length] = rows.cpu()
        self.rows.copy_(other.renamed(self.names).rows)
        self.first_step -= len(steps)

    def count_nonzero(self, step: int) -> int:
        """Return how many gradients were there in this step, and were not all zeros."""
        return int(self.rows[step % len(self.rows), : len(self.names)].count_nonzero())

    def count_zeros(self, step: int) -> int:
        """Return how many gradients were all zeros in this step, and not missing."""
        norms = self.rows[step % len(self.rows), : len(self.names)]
        return int((norms.view(torch.int32) == 0).sum())

    def total_norms(self, first: int, end: int) -> list[float]:
        """Return the total norms of those of these steps that are still here."""
        steps = range(max(first, end - len(self.rows)), end)
        if len(steps) == 1:
            return [self.rows[steps[0] % len(self.rows), len(self.names)].item()]
        return self.rows[[step % len(self.rows) for step in steps], len(self.names)].tolist()

    def read(self, steps_taken: int, norm_type: float) -> History:
        """Return the steps that the ring holds, oldest first. This waits for the device."""
        first = max(self.first_step, steps_taken - len(self.rows))
        steps = torch.arange(first, steps_taken, device="cpu")
        rows = self.rows.cpu()[steps % len(self.rows)]
        total_norm, max_norm, coefficient, loss_scale, skipped = rows[
            :, len(self.names) :
        ].T.contiguous()
        return History(
            names=list(self.names),
            steps=steps,
            norms=rows[:, : len(self.names)].contiguous(),
            total_norm=total_norm.clone(),
            max_norm=max_norm.clone(),
            coefficient=coefficient.clone(),
            loss_scale=loss_scale.clone(),
            skipped=skipped != 0,
            norm_type=norm_type,
        )
