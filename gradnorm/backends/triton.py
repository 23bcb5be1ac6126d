"""Launches the Triton kernels. Triton is imported only when this backend is asked for."""

import math
import struct
from functools import cache, cached_property, lru_cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._C import OneTable, Table, UpdateTable
from ..tensors import device_of, template, upload
from . import availability
from .base import Action, Clip, Norms, Write
from .structs import words

_PROGRAMS_PER_SM = 64


@lru_cache(maxsize=8)
def _uploaded(rows: bytes, index: int, stream: int) -> Tensor:
    """Return a table's copy on the device.

    Copies are kept because gradients mostly come back at the same addresses. Only the stream that
    made a copy may rely on it.
    """
    return upload(rows, device_of(index)).view(torch.int64)


def _upload(table: Table | UpdateTable, data: bytes | None = None) -> Tensor:
    """Return the table's rows, or else `data`, on the table's device."""
    # A graph must not point into the cache, whose memory is reused.
    capturing = table.index >= 0 and torch.cuda.is_current_stream_capturing()
    copied = _uploaded.__wrapped__ if capturing else _uploaded
    return copied(data or table.rows(), table.index, table.stream())


@cache
def _most_programs(index: int) -> int:
    multiprocessors = (
        torch.cuda.get_device_properties(index).multi_processor_count if index >= 0 else 1
    )
    return multiprocessors * _PROGRAMS_PER_SM


def _grid(table: Table) -> tuple[int]:
    return (min(table.chunks, _most_programs(table.index)),)


def _bits(number: float) -> int:
    """Triton would round a Python float to fp32, so it travels as an integer."""
    return struct.unpack("q", struct.pack("d", number))[0]


def _scalar(number: Tensor | float) -> Tensor | int:
    return number if isinstance(number, Tensor) else _bits(number)


class TritonKernels:
    @cached_property
    def module(self) -> ModuleType:
        return import_module("gradnorm.triton_kernels")

    def why_not(self, device: torch.device) -> str | None:
        return availability.why_not_triton(device)

    def measure(
        self, table: Table, p: float, out: Norms, keeps_chunks: bool = False
    ) -> Tensor | None:
        with torch.cuda.device(table.index):
            return self._measure(_upload(table), table, p, out)

    def measure_chunks(self, table: Table, p: float, out: Tensor) -> None:
        arguments = len(table), table.chunks, _bits(p), out, None, self.module.order_of(p)
        with torch.cuda.device(table.index):
            self.module.measure_kernel[_grid(table)](
                _upload(table), *arguments, **self.module.OPTIONS
            )

    def statistics(self, table: Table, p: float, out: Norms, tallies: Tensor) -> None:
        with torch.cuda.device(table.index):
            self._measure(_upload(table), table, p, out, tallies=tallies)

    def apply(self, table: Table, write: Write) -> None:
        with torch.cuda.device(table.index):
            self._apply(_upload(table), table, write)

    def clip(self, table: OneTable, p: float, limit: Tensor | float | None) -> Tensor:
        device = device_of(table.index)
        total = torch.empty_like(template(device, torch.float64))
        rounded = None if table.has_fp64 else torch.empty_like(template(device, torch.float32))
        with torch.cuda.device(table.index):
            rows = _upload(table)
            self._measure(rows, table, p, Norms(total, rounded=rounded))
            if limit is not None:
                writable = table.writable()
                rows = rows if writable is table else _upload(writable)
                self._apply(rows, writable, Write(Action.CLIP, total, limit))
        return total if rounded is None else rounded

    def follow(self, weights: Table, masters: bytes) -> None:
        with torch.cuda.device(weights.index):
            rows, addresses = _upload(weights), _upload(weights, masters)
            self.module.follow_kernel[_grid(weights)](
                rows, len(weights), weights.chunks, addresses, **self.module.OPTIONS
            )

    def fingerprint(self, table: Table, out: Tensor) -> None:
        with torch.cuda.device(table.index):
            self.module.fingerprint_kernel[_grid(table)](
                _upload(table), len(table), table.chunks, out, **self.module.OPTIONS
            )

    def update(self, table: UpdateTable, clip: Clip) -> None:
        module, count = self.module, len(table)
        skipped = None if clip.skipped is None else clip.skipped.view(torch.uint8)
        with torch.cuda.device(table.index):
            rows = _upload(table)
            advanced = rows.new_empty(count * module.ADVANCED_WORDS.value, dtype=torch.float64)
            module.advance_kernel[(math.ceil(count / module.ADVANCED_ROWS.value),)](
                rows,
                count,
                advanced,
                clip.factors,
                skipped,
                int(clip.writes_back),
                **module.OPTIONS,
            )
            for dtype, precision, first, end in table.runs():
                module.update_kernel[(end - first,)](
                    rows, count, end, advanced, dtype, precision, **module.OPTIONS
                )

    def launch(
        self, name: str, arguments: tuple[Any, ...], device: torch.device, blocks: int = 1
    ) -> None:
        with torch.cuda.device(-1 if device.index is None else device.index):
            kernel = getattr(self.module, f"{name}_kernel")
            kernel[(blocks,)](*words(arguments), **self.module.JOIN_OPTIONS)

    def _measure(
        self, rows: Tensor, table: Table, p: float, out: Norms, tallies: Tensor | None = None
    ) -> Tensor | None:
        total, per_tensor, rounded = out
        shares = total.new_empty(table.chunks)
        chunk_norms = None if per_tensor is None else total.new_empty(table.chunks)
        both, order = (table.chunks, _bits(p), shares, chunk_norms), self.module.order_of(p)
        if tallies is None:
            kernel, outputs = self.module.measure_kernel, []
        else:
            kernel, outputs = self.module.statistics_kernel, [tallies]
        kernel[_grid(table)](rows, len(table), *both, *outputs, order, **self.module.OPTIONS)
        self.module.finish_kernel[(1 if per_tensor is None else 1 + len(table),)](
            rows, *both, total, rounded, per_tensor, order, **self.module.OPTIONS
        )
        return chunk_norms

    def _apply(self, rows: Tensor, table: Table, write: Write) -> None:
        operands = _scalar(write.value), _scalar(write.limit), int(write.action)
        self.module.apply_kernel[_grid(table)](
            rows, len(table), table.chunks, *operands, **self.module.OPTIONS
        )
