"""Watches the decide kernel's counters for a run that has stopped learning, without a sync."""

import ctypes
import warnings
from typing import Any

import torch
from torch import Tensor

from .._C import HEAVY_COEFFICIENT
from ..backends.structs import Counters
from .diagnosis import Diagnosis

_PERIOD = 8  # steps between two looks at a GPU's counters
_HEAVY_RUN = 50
_HostCounters = ctypes.c_int64 * len(Counters._fields)


class Watch:
    def __init__(
        self,
        max_consecutive_skips: int | None,
        *,
        warns_of_heavy: bool,
        diagnosis: Diagnosis | None,
    ) -> None:
        self._diagnosis = diagnosis
        self._limit, self._warns_of_heavy = max_consecutive_skips, warns_of_heavy
        self.place(torch.zeros(len(Counters._fields), dtype=torch.int64, device="cpu"))

    def place(self, tensor: Tensor) -> None:
        with torch.inference_mode(False):
            self.tensor = tensor.clone()
        # Reading through the address takes no torch operation.
        self._on_host = (
            _HostCounters.from_address(self.tensor.data_ptr()) if tensor.is_cpu else None
        )
        self._calls = 0
        self._pending: tuple[Tensor, torch.Event] | None = None

    def read(self) -> Counters:
        """Waits for the device."""
        return Counters(*self.tensor.tolist())

    def load(self, counters: Counters) -> None:
        self.tensor.copy_(torch.tensor(counters, device="cpu"))
        self._calls, self._pending = 0, None
        if self._diagnosis:
            self._diagnosis.restart(counters)

    def give_up(self, reason: str) -> RuntimeError:
        """The error that ends a run, with what the history says of it."""
        if self._diagnosis is None:
            return RuntimeError(f"{reason}. With a `history`, a Clipper says where that began.")
        return self._diagnosis.give_up(self.read(), reason)

    def look(self, may_sync: bool = False) -> None:
        if self._diagnosis and self._diagnosis.is_busy:
            self._diagnosis.after_step(self.tensor, may_sync)
        if self._on_host is not None:
            _, skips_in_a_row, _, heavy_in_a_row = self._on_host
        elif self._limit is None and not self._warns_of_heavy:
            return
        else:
            _, skips_in_a_row, _, heavy_in_a_row = self.read() if may_sync else self._earlier()
        if self._limit is not None and skips_in_a_row > self._limit:
            raise self.give_up(
                f"{skips_in_a_row} steps in a row were skipped, more than max_consecutive_skips="
                f"{self._limit}, so this run has stopped learning"
            )
        if heavy_in_a_row >= _HEAVY_RUN and self._warns_of_heavy:
            self._warns_of_heavy = False
            warnings.warn(
                f"the policy has clipped gradients to under {HEAVY_COEFFICIENT:.0%} of their norm "
                f"for {heavy_in_a_row} steps in a row. If its threshold is stuck below the norms, "
                "Clipper(..., restart_after=N) starts it afresh after N such steps",
                stacklevel=3,
            )

    def _earlier(self) -> Counters:
        """The counters some steps ago. The lag is fixed, so that all ranks raise together."""
        self._calls += 1
        period = _PERIOD if self._limit is None else min(_PERIOD, self._limit + 2)
        if self._calls % period or torch.cuda.is_current_stream_capturing():
            return Counters()
        device = self.tensor.device
        copy, done = self.tensor.to("cpu", non_blocking=True), torch.Event(device)
        done.record(torch.accelerator.current_stream(device))
        previous, self._pending = self._pending, (copy, done)
        if previous is None:
            return Counters()
        previous[1].synchronize()  # long done, unless the host is that many steps ahead
        return Counters(*previous[0].tolist())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_on_host": None, "_pending": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.place(self.tensor)
