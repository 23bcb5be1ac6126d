"""The C++ kernels for the CPU and for CUDA, which have the same bindings."""

from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._C import OneTable, Table, UpdateTable, clip_on_cpu, current_stream
from ..tensors import CPU, device_of, template
from . import availability
from .base import Action, Clip, Norms, Write
from .structs import address, scalar

_CLIP = int(Action.CLIP)


class _Native:
    """The bindings are in csrc/bind_kernels.h. They take addresses in place of tensors."""

    module_name: str

    @cached_property
    def module(self) -> ModuleType:
        return import_module(self.module_name)

    def context(self, table: Table | UpdateTable) -> int:
        """Return the CUDA stream, or the number of CPU threads."""
        raise NotImplementedError

    def measure(
        self, table: Table, p: float, out: Norms, keeps_chunks: bool = False
    ) -> Tensor | None:
        scratch = out.total.new_empty(table.scratch_size(out.per_tensor is not None))
        addresses = tuple(map(address, out))
        self.module.measure(table.rows(), p, addresses, scratch.data_ptr(), self.context(table))
        return scratch[table.chunks : 2 * table.chunks] if keeps_chunks else None

    def statistics(self, table: Table, p: float, out: Norms, tallies: Tensor) -> None:
        scratch = out.total.new_empty(table.scratch_size(out.per_tensor is not None))
        addresses = tuple(map(address, out)), scratch.data_ptr(), tallies.data_ptr()
        self.module.statistics(table.rows(), p, *addresses, self.context(table))

    def apply(self, table: Table, write: Write) -> None:
        operation = write.action, scalar(write.value), scalar(write.limit)
        self.module.apply(table.rows(), operation, self.context(table))

    def clip(self, table: OneTable, p: float, limit: Tensor | float | None) -> Tensor:
        device, has_fp64, context = device_of(table.index), table.has_fp64, self.context(table)
        double = template(device, torch.float64)
        norm = torch.empty_like(double if has_fp64 else template(device, torch.float32))
        scratch = double.new_empty(1 + table.scratch_size(False))  # the first is the float64 total
        start = scratch.data_ptr()
        total, rounded = (norm.data_ptr(), 0) if has_fp64 else (start, norm.data_ptr())
        self.module.measure(table.rows(), p, (total, 0, rounded), start + 8, context)
        if limit is not None:  # a GPU is already reading while the overlap is worked out
            operation = _CLIP, (total, True, 0.0), scalar(limit)
            self.module.apply(table.writable().rows(), operation, context)
        return norm

    def follow(self, weights: Table, masters: bytes) -> None:
        self.module.follow(weights.rows(), masters, self.context(weights))

    def fingerprint(self, table: Table, out: Tensor) -> None:
        self.module.fingerprint(table.rows(), out.data_ptr(), self.context(table))

    def update(self, table: UpdateTable, clip: Clip) -> None:
        scratch = template(device_of(table.index), torch.float64).new_empty(table.scratch_size())
        asked = address(clip.factors), address(clip.skipped), clip.writes_back
        self.module.update(table.rows(), *asked, scratch.data_ptr(), self.context(table))


class CpuKernels(_Native):
    module_name = "gradnorm._C"

    def why_not(self, device: torch.device) -> str | None:
        return availability.why_not_cpu(device)

    def context(self, table: Table | UpdateTable) -> int:
        return torch.get_num_threads()

    # The CPU takes the table itself, whose first chunks may be measured, and needs no tensor for
    # scratch memory.

    def measure(
        self, table: Table, p: float, out: Norms, keeps_chunks: bool = False
    ) -> Tensor | None:
        if keeps_chunks:
            return super().measure(table, p, out, True)
        total, per_tensor, rounded = out
        each = 0 if per_tensor is None else per_tensor.data_ptr()
        addresses = total.data_ptr(), each, 0 if rounded is None else rounded.data_ptr()
        self.module.measure(table, p, addresses, torch.get_num_threads())
        return None

    def apply(self, table: Table, write: Write) -> None:
        action, value, _ = write
        if action is Action.SCALE and type(value) is Tensor and value.dtype is torch.float64:
            self.module.scale(table, value.data_ptr(), torch.get_num_threads())
        else:
            super().apply(table, write)

    def measure_chunks(self, table: Table, p: float, out: Tensor) -> None:
        self.measure(table, p, Norms(out))

    def clip(self, table: OneTable, p: float, limit: Tensor | float | None) -> Tensor:
        norm = torch.empty_like(template(CPU, torch.float64 if table.has_fp64 else torch.float32))
        bound = None if limit is None else scalar(limit)
        clip_on_cpu(table, p, norm.data_ptr(), bound, torch.get_num_threads())
        return norm

    def launch(
        self, name: str, arguments: tuple[Any, ...], device: torch.device, blocks: int = 1
    ) -> None:
        getattr(self.module, name)(arguments, 0)


def _on_its_device(method: Callable[..., Any]) -> Any:
    """Run a method with its table's device as the current one.

    torch's guard does so, since cudaSetDevice would leave a context on the device it returns to.
    """

    def guarded(self: Any, table: Table, *arguments: Any) -> Any:
        with torch.cuda.device(table.index):
            return method(self, table, *arguments)

    return guarded


class CudaKernels(_Native):
    module_name = "gradnorm._cuda"

    def why_not(self, device: torch.device) -> str | None:
        return availability.why_not_cuda(device)

    def context(self, table: Table | UpdateTable) -> int:
        return table.stream()

    def launch(
        self, name: str, arguments: tuple[Any, ...], device: torch.device, blocks: int = 1
    ) -> None:
        index = -1 if device.index is None else device.index
        with torch.cuda.device(index):
            getattr(self.module, name)(arguments, current_stream(index))

    @_on_its_device
    def measure_chunks(self, table: Table, p: float, out: Tensor) -> None:
        self.module.measure_chunks(table.rows(), p, out.data_ptr(), table.stream())

    measure = _on_its_device(_Native.measure)
    statistics = _on_its_device(_Native.statistics)
    apply = _on_its_device(_Native.apply)
    clip = _on_its_device(_Native.clip)
    follow = _on_its_device(_Native.follow)
    fingerprint = _on_its_device(_Native.fingerprint)
    update = _on_its_device(_Native.update)
