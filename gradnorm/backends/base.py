"""What a set of kernels offers. Backends validate nothing and know nothing of ranks."""

from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._C import OneTable, Table, UpdateTable
from ..tensors import move


class Action(IntEnum):
    """What the apply kernel does to each element, as in csrc/arithmetic.h."""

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


class Norms(NamedTuple):
    """The tensors that `measure` writes."""

    total: Tensor  # 0-d float64
    per_tensor: Tensor | None = None  # float64, by slot
    rounded: Tensor | None = None  # the total once more, in fp32


class Settings(NamedTuple):
    """A parameter group's hyperparameters, in the order that csrc/gather_update.cpp reads."""

    lr: Tensor | float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    maximize: bool
    precision: str  # how its bf16 parameters are stored


class Clip(NamedTuple):
    """What a Clipper or a loss scaler asks of AdamW's step, as in csrc/update.h."""

    factors: Tensor | None = None  # float64, by slot: what to multiply each gradient by
    skipped: Tensor | None = None  # 0-d bool
    writes_back: bool = False  # whether to store the multiplied gradients, also on a skipped step

    def to(self, device: torch.device) -> "Clip":
        factors, skipped = (None if x is None else move(x, device) for x in self[:2])
        return Clip(factors, skipped, self.writes_back)


class Kernels(Protocol):
    """Every method takes a table with at least one row, and tensors on its device."""

    def why_not(self, device: torch.device) -> str | None:
        """Return the reason these kernels cannot run on `device`, or None if they can."""

    def measure(
        self, table: Table, p: float, out: Norms, keeps_chunks: bool = False
    ) -> Tensor | None:
        """Read the table once, and fill `out`. `keeps_chunks` also returns each chunk's norm."""

    def measure_chunks(self, table: Table, p: float, out: Tensor) -> None:
        """Fill the start of `out` with values whose norm is the table's, in one launch."""

    def statistics(self, table: Table, p: float, out: Norms, tallies: Tensor) -> None:
        """Measure, and also fill each row's slot of `tallies`: zeroed int64, 4 to a slot."""

    def apply(self, table: Table, write: Write) -> None: ...

    def launch(
        self, name: str, arguments: tuple[Any, ...], device: torch.device, blocks: int = 1
    ) -> None:
        """Run a kernel that takes a struct and no table, such as "decide", in so many blocks."""

    def clip(self, table: OneTable, p: float, limit: Tensor | float | None) -> Tensor:
        """Measure and, with a limit, apply, with one set-up for both. Return the rounded norm."""

    def follow(self, weights: Table, masters: bytes) -> None:
        """Copy to the fp32 masters, given as addresses by slot, what they do not round to."""

    def fingerprint(self, table: Table, out: Tensor) -> None:
        """Add each row's fingerprint to its slot of the int64 tensor `out`."""

    def update(self, table: UpdateTable, clip: Clip) -> None:
        """Count a step of AdamW for each row and take it, unless `clip` says to skip."""
