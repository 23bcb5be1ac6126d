"""The C++ kernels for the CPU and for CUDA, which have the same bindings."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._C import Table
from .base import Action, Write, blanks

_CLIP = int(Action.CLIP)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _scalar(number: Tensor | float) -> tuple[int, bool, float]:
    if isinstance(number, float):
        return 0, False, number
    return number.data_ptr(), number.dtype is torch.float64, 0.0


class _Native:
    """The layout of the scratch memory is in csrc/bind_kernels.h."""

    module: ModuleType

    def context(self, table: Table) -> int:
        raise NotImplementedError

    def measure(
        self, table: Table, p: float, total: Tensor, norms: Tensor | None, rounded: Tensor | None
    ) -> None:
        size = table.chunks if norms is None else 2 * table.chunks + 3 * len(table)
        scratch = total.new_empty(size)
        addresses = total.data_ptr(), scratch.data_ptr(), _address(norms), _address(rounded)
        self.module.measure(table.rows(), p, *addresses, self.context(table))

    def apply(self, table: Table, write: Write) -> None:
        action, value, limit = write
        self.module.apply(table.rows(), action, _scalar(value), _scalar(limit), self.context(table))

    def clip(self, table: Table, p: float, limit: Tensor | float | None) -> Tensor:
        wide, context = table.wide, self.context(table)
        single, double = blanks(table.index)
        norm, scratch = (
            torch.empty_like(double if wide else single),
            double.new_empty(table.chunks + 1),
        )
        at = scratch.data_ptr()
        total, rounded = (norm.data_ptr(), 0) if wide else (at, norm.data_ptr())
        self.module.measure(table.rows(), p, total, at + 8, 0, rounded, context)
        if limit is not None:  # a GPU is already reading while the overlap is worked out
            rows = table.disjoint().rows()
            self.module.apply(rows, _CLIP, (total, True, 0.0), _scalar(limit), context)
        return norm

    def fingerprint(self, table: Table, out: Tensor) -> None:
        self.module.fingerprint(table.rows(), out.data_ptr(), self.context(table))


class CpuKernels(_Native):
    module = import_module("gradnorm._C")

    def why_not(self, device: torch.device) -> str | None:
        return None if device.type == "cpu" else "it takes CPU tensors only"

    def context(self, table: Table) -> int:
        return torch.get_num_threads()


def _on_its_device(method: Callable[..., Any]) -> Any:
    """With torch's guard, since cudaSetDevice would leave a context on the device it returns to."""

    def guarded(self: _Native, table: Table, *arguments: Any) -> Any:
        with torch.cuda.device(table.index):
            return method(self, table, *arguments)

    return guarded


class CudaKernels(_Native):
    def why_not(self, device: torch.device) -> str | None:
        if device.type != "cuda" or torch.version.hip:
            return "it takes tensors on NVIDIA GPUs only"
        if find_spec("gradnorm._cuda") is None:
            return "gradnorm was built without nvcc; reinstall it with nvcc on PATH"
        if not torch.cuda.is_available():
            return "torch sees no CUDA device"
        self.module = import_module("gradnorm._cuda")
        try:
            with torch.cuda.device(device):
                self.module.probe()
        except RuntimeError as error:
            return f"{error} (check the driver, and TORCH_CUDA_ARCH_LIST at build time)"
        return None

    def context(self, table: Table) -> int:
        return table.stream()

    measure = _on_its_device(_Native.measure)
    apply = _on_its_device(_Native.apply)
    clip = _on_its_device(_Native.clip)
    fingerprint = _on_its_device(_Native.fingerprint)
