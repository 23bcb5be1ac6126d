"""Lets the host look at a GPU's tensors some steps late, in place of waiting for them."""

import torch
from torch import Tensor

PERIOD = 8  # steps between two copies


class DelayedCopy:
    """One copy to the host at a time, which is read when the next one is due."""

    def __init__(self) -> None:
        self._pending: tuple[list[Tensor], list[torch.Event]] | None = None

    def start(self, *tensors: Tensor) -> None:
        copies, events = [each.to("cpu", non_blocking=True) for each in tensors], []
        for device in {each.device for each in tensors if not each.is_cpu}:
            events.append(done := torch.Event(device))
            done.record(torch.accelerator.current_stream(device))
        self._pending = copies, events

    def is_on_its_way(self) -> bool:
        """Whether `take` would have to wait."""
        return self._pending is not None and not all(done.query() for done in self._pending[1])

    def take(self) -> list[Tensor] | None:
        """Return the copies that were last started, or None if there are none."""
        pending, self._pending = self._pending, None
        if pending is None:
            return None
        for done in pending[1]:
            if not done.query():  # the host has run a whole period ahead of the GPU
                done.synchronize()
        return pending[0]
