"""The last steps' norms and decisions, in a ring on the device that the decide kernel fills."""

from collections.abc import Sequence

import torch

from .._C import HISTORY_COLUMNS
from ..diagnose.history import History
from ..naming import positions_in


class Ring:
    """Step s is in row s % length: a float32 for each name, then the HistoryColumn of decide.h."""

    def __init__(self, length: int, names: Sequence[str], device: torch.device) -> None:
        self.names = list(names)
        self.first_step = 0  # earlier ones were before a resume
        with torch.inference_mode(False):
            shape = length, len(names) + HISTORY_COLUMNS
            self.rows = torch.empty(shape, dtype=torch.float32, device=device)

    def rename(self, names: Sequence[str]) -> None:
        """A new name gets -0.0, which means no gradient, for the steps before it came."""
        old = len(self.names)
        columns = [
            old + HISTORY_COLUMNS if at is None else at for at in positions_in(self.names, names)
        ]
        with torch.inference_mode(False):
            padded = torch.cat([self.rows, self.rows.new_full((len(self.rows), 1), -0.0)], 1)
            self.rows = padded[:, [*columns, *range(old, old + HISTORY_COLUMNS)]].contiguous()
        self.names = list(names)

    def total_norms(self, first: int, end: int) -> list[float]:
        """Of these steps, as far as they are still here. Waits for the device."""
        totals = self.rows[:, len(self.names)].tolist()
        return [totals[step % len(totals)] for step in range(max(first, end - len(totals)), end)]

    def read(self, steps_taken: int, norm_type: float) -> History:
        """Waits for the device."""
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
