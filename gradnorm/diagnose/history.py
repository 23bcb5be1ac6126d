"""A Clipper's last steps, on the host."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


def _nothing() -> Tensor:
    return torch.empty(0, device="cpu")


@dataclass(frozen=True, eq=False, kw_only=True)
class History:
    """T steps of N parameters, oldest first, in CPU tensors.

    All ranks have the same gradients' norms and passes. The rest is each rank's own.
    """

    names: list[str]  # the parameters of all ranks
    steps: Tensor  # int64 [T]: the Clipper's calls counted from 0, or else a trainer's steps
    # float32 [T, N], unscaled and before clipping. NaN or inf where the gradient held one, and
    # -0.0 where there was no gradient.
    norms: Tensor
    total_norm: Tensor  # float32 [T], like the next three
    max_norm: Tensor  # the step's smallest threshold
    coefficient: Tensor  # the step's smallest coefficient
    loss_scale: Tensor  # 1 without one
    skipped: Tensor  # bool [T]
    norm_type: float
    # Names in the order in which one backward pass reached them. It may lack some, or all.
    backward_order: list[str] = field(default_factory=list)

    # The rest may be left out, and is then filled in as unknown.
    has_loss: Tensor = field(default_factory=_nothing)  # bool [T]: whether a loss was noted
    loss: Tensor = field(default_factory=_nothing)  # float32 [T]: the mean of the noted ones
    rate: Tensor = field(default_factory=_nothing)  # float32 [T]: the largest, or NaN
    # float32 [T]: the norm that one gradient still had when backward reached it, or NaN.
    leftover: Tensor = field(default_factory=_nothing)
    weight_rows: Tensor = field(default_factory=_nothing)  # int64 [W]: when weights were measured
    weight_norms: Tensor = field(default_factory=_nothing)  # float32 [W, N], NaN if unknown
    # [T, P], a backward pass in each column. With more passes than columns, the larger ones.
    pass_ranks: Tensor = field(default_factory=_nothing)  # int32, and -1 where there is no pass
    pass_indices: Tensor = field(default_factory=_nothing)  # int32: the micro-batch
    pass_norms: Tensor = field(default_factory=_nothing)  # float32
    pass_losses: Tensor = field(default_factory=_nothing)  # float32, NaN if none was noted
    rank: int = 0  # the one that holds this history
    labels: dict[tuple[int, int], str] = field(default_factory=dict)  # by row and micro-batch

    def __post_init__(self) -> None:
        for name, (dtype, shape, unknown) in self.optional_fields().items():
            if getattr(self, name).shape == (0,):
                vars(self)[name] = torch.full(shape, unknown, dtype=dtype, device="cpu")

    def optional_fields(self) -> dict[str, tuple[torch.dtype, tuple[int, ...], float]]:
        """Return the dtype and shape of each optional tensor, and its value for "unknown"."""
        by_step, samples = (len(self.steps),), self.weight_rows.numel()
        by_pass = len(self.steps), self.pass_ranks.shape[-1] if self.pass_ranks.ndim else 0
        return {
            "has_loss": (torch.bool, by_step, False),
            **dict.fromkeys(("loss", "rate", "leftover"), (torch.float32, by_step, math.nan)),
            "weight_rows": (torch.int64, (samples,), 0),
            "weight_norms": (torch.float32, (samples, len(self.names)), math.nan),
            **dict.fromkeys(("pass_ranks", "pass_indices"), (torch.int32, by_pass, -1)),
            **dict.fromkeys(("pass_norms", "pass_losses"), (torch.float32, by_pass, math.nan)),
        }

    def until(self, end: int) -> "History":
        """Return the history as it was after its first `end` rows."""
        kept: dict[str, Any] = vars(self) | {
            "weight_norms": self.weight_norms[self.weight_rows < end]
        }
        kept["weight_rows"] = self.weight_rows[self.weight_rows < end]
        kept |= {name: each[:end] for name, each in kept.items() if isinstance(each, Tensor)}
        return History(**kept)

    def describe(self) -> str:
        """Sum up a history that has steps."""
        return (
            f"Steps {int(self.steps[0])} to {int(self.steps[-1])} of {len(self.names):,} "
            f"parameters: {int(((self.coefficient < 1) & ~self.skipped).sum())} clipped and "
            f"{int(self.skipped.sum())} skipped."
        )
