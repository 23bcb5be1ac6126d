"""Launches the Triton kernels. Triton is imported only when this backend is asked for."""

import struct
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from .._C import Table
from .base import Action, Write, blanks, device_of, upload

_PROGRAMS_PER_SM = 64


def _upload(table: Table) -> Tensor:
    return upload(table.rows(), device_of(table.index)).view(torch.int64)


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
    def why_not(self, device: torch.device) -> str | None:
        if find_spec("triton") is None:
            return "triton is not installed"
        if import_module("triton").knobs.runtime.interpret:
            if device.type != "cpu":
                return "with TRITON_INTERPRET=1 it takes CPU tensors only"
        elif device.type != "cuda":
            return "it takes GPU tensors, or CPU tensors with TRITON_INTERPRET=1"
        elif not torch.cuda.is_available():
            return "torch sees no CUDA device"
        self.module = import_module("gradnorm.triton_kernels")
        return None

    def measure(
        self, table: Table, p: float, total: Tensor, norms: Tensor | None, rounded: Tensor | None
    ) -> None:
        with torch.cuda.device(table.index):
            self._measure(_upload(table), table, p, total, norms, rounded)

    def apply(self, table: Table, write: Write) -> None:
        with torch.cuda.device(table.index):
            self._apply(_upload(table), table, write)

    def clip(self, table: Table, p: float, limit: Tensor | float | None) -> Tensor:
        single, double = blanks(table.index)
        total, rounded = torch.empty_like(double), None if table.wide else torch.empty_like(single)
        with torch.cuda.device(table.index):
            rows = _upload(table)
            self._measure(rows, table, p, total, None, rounded)
            if limit is not None:
                writable = table.disjoint()
                rows = rows if writable.rows() == table.rows() else _upload(writable)
                self._apply(rows, writable, Write(Action.CLIP, total, limit))
        return total if rounded is None else rounded

    def fingerprint(self, table: Table, out: Tensor) -> None:
        with torch.cuda.device(table.index):
            self.module.fingerprint_kernel[_grid(table)](
                _upload(table), len(table), table.chunks, out, **self.module.OPTIONS
            )

    def _measure(
        self,
        rows: Tensor,
        table: Table,
        p: float,
        total: Tensor,
        norms: Tensor | None,
        rounded: Tensor | None,
    ) -> None:
        counted = total.new_empty(table.chunks)
        own = None if norms is None else total.new_empty(table.chunks)
        shared, order = (table.chunks, _bits(p), counted, own), self.module.order_of(p)
        self.module.measure_kernel[_grid(table)](
            rows, len(table), *shared, order, **self.module.OPTIONS
        )
        self.module.finish_kernel[(1 if norms is None else 1 + len(table),)](
            rows, *shared, total, rounded, norms, order, **self.module.OPTIONS
        )

    def _apply(self, rows: Tensor, table: Table, write: Write) -> None:
        operands = _scalar(write.value), _scalar(write.limit), int(write.action)
        self.module.apply_kernel[_grid(table)](
            rows, len(table), table.chunks, *operands, **self.module.OPTIONS
        )
