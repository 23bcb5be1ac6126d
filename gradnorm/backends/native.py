"""The C++ kernels for the CPU and for CUDA, which have the same bindings."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from .._C import Table
from .base import Write


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _scalar(number: Tensor | float) -> tuple[int, bool, float]:
    if isinstance(number, Tensor):
        return number.data_ptr(), number.dtype is torch.float64, 0.0
    return 0, False, number


class _Native:
    module: ModuleType

    def call(self, name: str, table: Table, *arguments: object) -> None:
        raise NotImplementedError

    def measure(
        self, table: Table, p: float, total: Tensor, norms: Tensor | None, rounded: Tensor | None
    ) -> None:
        # The layout is in csrc/bind_kernels.h.
        scratch = total.new_empty(
            table.chunks if norms is None else 2 * table.chunks + 3 * len(table)
        )
        addresses = total.data_ptr(), scratch.data_ptr(), _address(norms), _address(rounded)
        self.call("measure", table, p, *addresses)

    def apply(self, table: Table, write: Write) -> None:
        self.call("apply", table, write.action, _scalar(write.value), _scalar(write.limit))

    def fingerprint(self, table: Table, out: Tensor) -> None:
        self.call("fingerprint", table, out.data_ptr())


class CpuKernels(_Native):
    module = import_module("gradnorm._C")

    def why_not(self, device: torch.device) -> str | None:
        return None if device.type == "cpu" else "it takes CPU tensors only"

    def call(self, name: str, table: Table, *arguments: object) -> None:
        getattr(self.module, name)(table.rows(), *arguments, torch.get_num_threads())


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

    def call(self, name: str, table: Table, *arguments: object) -> None:
        with torch.cuda.device(table.index):
            getattr(self.module, name)(table.rows(), *arguments, table.stream())
