"""Counts skipped steps on the device, and raises after a long run of them."""

import torch
from torch import Tensor

_PERIOD = 8


class Skips:
    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.counts = {
            key: torch.zeros((), dtype=torch.int64, device="cpu") for key in ("total", "run")
        }
        self.restart()

    def restart(self) -> None:
        self._calls = 0
        self._pending: tuple[Tensor, torch.Event] | None = None

    def count(self, skipped: Tensor) -> None:
        self.counts["total"].add_(skipped)
        self.counts["run"].add_(1).mul_(skipped)

    def watch(self, may_sync: bool = False) -> None:
        if self.limit is None:
            return
        run = self.counts["run"]
        length = int(run) if may_sync or run.is_cpu else self._earlier(run, self.limit)
        if length > self.limit:
            raise RuntimeError(
                f"{length} steps in a row were skipped, more than max_consecutive_skips="
                f"{self.limit}, so this run has stopped learning. report.nonfinite() names the "
                "gradients that hold NaN or inf"
            )

    def _earlier(self, run: Tensor, limit: int) -> int:
        """The count some steps ago. The lag is fixed, so that all ranks raise together."""
        self._calls += 1
        if self._calls % min(_PERIOD, limit + 2) or (
            run.is_cuda and torch.cuda.is_current_stream_capturing()
        ):
            return 0
        copy, done = run.to("cpu", non_blocking=True), torch.Event(run.device)
        done.record(torch.accelerator.current_stream(run.device))
        previous, self._pending = self._pending, (copy, done)
        if previous is None:
            return 0
        previous[1].synchronize()  # long done, unless the host is that many steps ahead
        return int(previous[0])
