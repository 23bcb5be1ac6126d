"""Saves buffers, or restores them after a skipped step, in one launch on each device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._C import CHUNK_BYTES
from ..backends import kernels_for
from ..backends.structs import address
from ..tensors import is_capturing, move, upload_words


class Restorer:
    """Pairs of byte tensors on one device: a buffer's memory, and its saved values."""

    def __init__(self, live: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
        self._pairs, self._device = list(zip(live, saved)), live[0].device
        self._kernels = kernels_for("auto", self._device)
        spans = [
            (now.data_ptr() + at, old.data_ptr() + at, min(CHUNK_BYTES, len(now) - at))
            for now, old in (self._pairs if self._kernels else ())
            for at in range(0, len(now), CHUNK_BYTES)
        ]
        self._count = len(spans)
        self._spans = upload_words([word for span in spans for word in span], self._device)

    def run(self, skipped: Tensor | None = None) -> None:
        """Restore the values if `skipped` is true, and otherwise save them."""
        # Buffers on the CPU have to wait for a GPU's decision, but only if forward has changed one.
        is_far = skipped is not None and self._device.type == "cpu" and not skipped.is_cpu
        if is_far and (is_capturing() or all(torch.equal(*pair) for pair in self._pairs)):
            return
        skipped = skipped if skipped is None else move(skipped, self._device)
        if self._kernels:
            arguments = self._spans.data_ptr(), self._count, address(skipped)
            self._kernels.launch("restore", arguments, self._device, self._count)
            return
        for now, old in self._pairs:
            if skipped is not None:
                now.copy_(torch.where(skipped, old, now))
            old.copy_(now)
