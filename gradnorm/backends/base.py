"""What a set of kernels offers. Backends validate nothing and know nothing of ranks."""

from enum import IntEnum
from functools import cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily

from .._C import Table


class Action(IntEnum):
    """As in csrc/arithmetic.h."""

    SCALE = 0  # multiply by `value`
    SCALE_EACH = 1  # multiply by `value[slot]`
    CLIP = 2  # multiply by the coefficient that takes the norm `value` down to `limit`
    CLAMP = 3  # clamp to ±`limit`


class Write(NamedTuple):
    """One in-place operation. Its tensors are plain, contiguous and fp32 or fp64."""

    action: Action
    value: Tensor | float = 0.0
    limit: Tensor | float = 0.0

    def to(self, device: torch.device) -> "Write":
        action, value, limit = self
        return Write(
            action,
            move(value, device) if isinstance(value, Tensor) else value,
            move(limit, device) if isinstance(limit, Tensor) else limit,
        )


class Kernels(Protocol):
    """Every method takes a table with at least one row, and tensors on its device."""

    def why_not(self, device: torch.device) -> str | None:
        """The reason these kernels cannot run on `device`, or None if they can."""

    def measure(
        self, table: Table, p: float, total: Tensor, norms: Tensor | None, rounded: Tensor | None
    ) -> None:
        """Write the float64 norm to `total`, in fp32 to `rounded`, and by slot to `norms`."""

    def apply(self, table: Table, write: Write) -> None: ...

    def clip(self, table: Table, p: float, limit: Tensor | float | None) -> Tensor:
        """`measure` and, with a limit, `apply`, sharing their set-up. Returns the rounded norm."""

    def fingerprint(self, table: Table, out: Tensor) -> None:
        """Add each row's fingerprint to its slot of the int64 tensor `out`."""


@cache
def device_of(index: int) -> torch.device:
    """The device of a table, from its index."""
    return torch.device("cpu") if index < 0 else torch.device("cuda", index)


@cache
def blanks(index: int) -> tuple[Tensor, Tensor]:
    """An fp32 and a float64 scalar on a table's device, for empty_like: it is the fastest."""
    device = device_of(index)
    with unset_fake_temporarily():
        single = torch.empty((), dtype=torch.float32, device=device)
        return single, torch.empty_like(single, dtype=torch.float64)


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to `device`. Only a copy to the host has to wait for the device."""
    if tensor.device == device:
        return tensor
    return tensor.to(device, non_blocking=device.type != "cpu")


_captured: list[Tensor] = []  # a graph's replays read their pinned sources again


def upload(data: bytes, device: torch.device) -> Tensor:
    """Bytes as a tensor on `device`, without waiting for it."""
    if not data:
        return torch.empty(0, dtype=torch.uint8, device=device)
    host = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    if device.type == "cuda":
        host = torch.empty_like(host, pin_memory=True).copy_(host)
        if torch.cuda.is_current_stream_capturing():
            _captured.append(host)
    return move(host, device)
