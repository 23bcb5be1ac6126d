"""Saves buffers, or restores them after a skipped step, in one launch on each device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._C import CHUNK_BYTES
from ..backends import kernels_for
from ..backends.structs import address
from ..tensors import is_capturing, move, upload_words

_BITS_OF_INF = {
    torch.float16: 0x7C00,
    torch.bfloat16: 0x7F80,
    torch.float32: 0x7F80 << 16,
    torch.float64: 0x7FF0 << 48,
}


class Saved(NamedTuple):
    """A buffer's memory and its saved values, as bytes."""

    live: Tensor
    saved: Tensor
    dtype: torch.dtype | None = None  # given if NaN is to be undone in a step that is not skipped
    may_be_inf: bool = True

    def save_sound_values(self) -> None:
        """Save the elements that hold no NaN, in plain torch."""
        if self.dtype not in _BITS_OF_INF:
            self.saved.copy_(self.live)
            return
        live, saved = self.live.view(self.dtype), self.saved.view(self.dtype)
        torch.where(~live.isnan() if self.may_be_inf else live.isfinite(), live, saved, out=saved)

    def spans(self) -> list[int]:
        """Return the words of its SavedSpans, which csrc/restore.h explains."""
        rule = 0, 0
        if self.dtype in _BITS_OF_INF:
            rule = self.dtype.itemsize, _BITS_OF_INF[self.dtype] - (not self.may_be_inf)
        live, saved, size = self.live.data_ptr(), self.saved.data_ptr(), len(self.live)
        starts = range(0, size, CHUNK_BYTES)
        return [
            x for at in starts for x in (live + at, saved + at, min(CHUNK_BYTES, size - at), *rule)
        ]


class Restorer:
    """The buffers of one device."""

    def __init__(self, buffers: Sequence[Saved]) -> None:
        self._buffers, self._device = buffers, buffers[0].live.device
        self._kernels = kernels_for("auto", self._device)
        words = [word for each in (buffers if self._kernels else ()) for word in each.spans()]
        self._spans, self._count = upload_words(words, self._device), len(words) // 5

    def run(self, skipped: Tensor | None = None) -> None:
        """Save the values. At a step's end, restore them if `skipped`, and else undo NaN."""
        # Buffers on the CPU have to wait for a GPU's decision, but only if forward has changed one.
        is_far = skipped is not None and self._device.type == "cpu" and not skipped.is_cpu
        if is_far and (is_capturing() or all(torch.equal(*each[:2]) for each in self._buffers)):
            return
        skipped = skipped if skipped is None else move(skipped, self._device)
        if self._kernels:
            arguments = self._spans.data_ptr(), self._count, address(skipped)
            self._kernels.launch("restore", arguments, self._device, self._count)
            return
        for each in self._buffers:
            if skipped is None:
                each.saved.copy_(each.live)
            else:
                each.live.copy_(torch.where(skipped, each.saved, each.live))
                each.save_sound_values()
                each.live.copy_(each.saved)
