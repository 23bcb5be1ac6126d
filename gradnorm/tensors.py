"""Moving, uploading and unwrapping tensors."""

import ctypes
import sys
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from . import _C
from .torch_private import FakeTensor, dispatch_stack_size, local_tensor_of, unset_fake_temporarily

CPU = torch.device("cpu")
FP64_DTYPES = (torch.float64, torch.complex128)


@cache
def device_of(index: int) -> torch.device:
    """The device of a table, from its index."""
    return CPU if index < 0 else torch.device("cuda", index)


@cache
def template(device: torch.device, dtype: torch.dtype) -> Tensor:
    """A scalar to call empty_like or new_empty on, which is faster than torch.empty."""
    with unset_fake_temporarily() if dispatch_stack_size() else nullcontext():
        return torch.empty((), dtype=dtype, device=device)


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to `device`. Only a copy to the host has to wait for the device."""
    if tensor.device == device:
        return tensor
    return tensor.to(device, non_blocking=device.type != "cpu")


def on_device(number: Tensor | float, device: torch.device) -> Tensor | float:
    return number if isinstance(number, float) else move(number, device)


def first_device(items: Iterable[Any]) -> torch.device:
    """Return the device of the first real tensor among the items, or else the CPU."""
    return next((x.device for x in items if isinstance(x, Tensor) and not x.is_meta), CPU)


def is_capturing() -> bool:
    """Whether the current stream's work is being recorded in a CUDA graph, and not run."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


_captured: list[Tensor] = []  # kept alive, since each replay of a CUDA graph reads them again


def remembered(known: dict[Any, Tensor], key: Any, make: Callable[[], Tensor]) -> Tensor:
    """Return `known[key]`, which is made if need be.

    What is made during a capture has no values until a replay, so it serves that graph alone.
    """
    if (tensor := known.get(key)) is None:
        tensor = make()
        if not is_capturing():
            known[key] = tensor
    return tensor


def upload(data: bytes, device: torch.device) -> Tensor:
    """Bytes as a tensor on `device`, without waiting for it."""
    if not data:
        return torch.empty(8, dtype=torch.uint8, device=device)[:0]  # so that it views as any dtype
    host = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    if device.type == "cuda":
        host = torch.empty_like(host, pin_memory=True).copy_(host)
        if torch.cuda.is_current_stream_capturing():
            _captured.append(host)
    return move(host, device)


def bytes_of(tensor: Tensor) -> bytes:
    """The elements of a CPU tensor, in row-major order."""
    tensor = tensor.contiguous()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def upload_ints(values: Iterable[int], device: torch.device) -> Tensor:
    return upload(array("i", values).tobytes(), device).view(torch.int32)


def upload_words(values: Iterable[int], device: torch.device) -> Tensor:
    return upload(array("q", values).tobytes(), device).view(torch.int64)


def upload_doubles(values: Iterable[float], device: torch.device) -> Tensor:
    return upload(array("d", values).tobytes(), device).view(torch.float64)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is of a subclass that keeps its elements in other tensors."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_freed(tensor: Tensor) -> bool:
    """Whether its storage was resized to nothing, as FSDP1 and offloaders do."""
    has_storage = tensor.layout is torch.strided and not is_wrapper(tensor)
    return has_storage and tensor.numel() > 0 and not tensor.untyped_storage().nbytes()


def is_stacked(weight: Any) -> bool:
    """Whether it has the shape of a layer's experts in one weight."""
    is_dense = isinstance(weight, Tensor) and not (is_lazy(weight) or weight.is_nested)
    return is_dense and weight.ndim == 3 and min(weight.shape) > 1


def is_readable(tensor: Tensor) -> bool:
    """Whether the host can read the values without waiting for a device."""
    return tensor.is_cpu and not isinstance(tensor, FakeTensor)


def plain(scalar: Tensor) -> Tensor:
    """A 0-d tensor of any subclass as one whose address a kernel may read."""
    if type(scalar) is Tensor or isinstance(scalar, FakeTensor):
        return scalar
    if is_wrapper(scalar):
        return torch.full((), scalar.item(), dtype=scalar.dtype, device=scalar.device)
    return scalar.as_subclass(Tensor)


def row_major(tensor: Tensor) -> Tensor:
    """A dense, contiguous tensor whose memory holds the values as they read."""
    tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    return tensor.resolve_conj().resolve_neg().contiguous()


def dtensor_type() -> Any:
    """DTensor, or None if nobody has imported it. Importing it here would take a second."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def _local_of(dtensor: Any) -> Tensor:
    local = local_tensor_of(dtensor)
    # After a redistribution, the collective that fills it may still be running.
    return local.wait() if type(local) is not Tensor and hasattr(local, "wait") else local


def unwrapped(tensors: Sequence[Any]) -> list[Any]:
    """The tensors, with the local one in place of each DTensor."""
    DTensor = dtensor_type() or ()
    return [_local_of(tensor) if isinstance(tensor, DTensor) else tensor for tensor in tensors]


def stepped_parameters(optimizers: Sequence[Optimizer]) -> tuple[Tensor, ...]:
    return tuple(p for each in optimizers for group in each.param_groups for p in group["params"])


def presence(tensors: Sequence[Any]) -> bytes:
    """Return 0 for each None and 1 for each other item, without making objects for gradients."""
    return (tensors if isinstance(tensors, _C.TensorList) else _C.TensorList(tensors)).present()
