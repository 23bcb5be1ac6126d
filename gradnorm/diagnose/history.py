"""A Clipper's last steps, on the host."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

_BY_NAME = "sizes", "unheld", "frozen"
_SAMPLED = ("weight_rows", "weight_norms", "still"), ("slice_rows", "slice_norms")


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
    rates: Tensor = field(default_factory=_nothing)  # float32 [T, G]: each parameter group's
    # float32 [T], and NaN between samples: the update's norm over the weights', and the latter.
    update_ratio: Tensor = field(default_factory=_nothing)
    weight_norm: Tensor = field(default_factory=_nothing)
    # float32 [W, N]: the share of elements that had a gradient at the row before, and did not move.
    still: Tensor = field(default_factory=_nothing)
    sizes: Tensor = field(default_factory=_nothing)  # float32 [N]: elements, or 0 if unknown
    unheld: Tensor = field(default_factory=_nothing)  # bool [N]: left out of the optimizer
    frozen: Tensor = field(default_factory=_nothing)  # bool [N]: needs no gradient by now
    eps: float = 0.0  # the smallest of an Adam's
    base_rate: float = 0.0  # the largest that a scheduler multiplies, and so may warm up to
    takes_turns: bool = False  # with another Clipper of the same process, as in a GAN
    slice_names: list[str] = field(default_factory=list)  # K slices of stacked experts
    slice_rows: Tensor = field(default_factory=_nothing)  # int64 [S]
    slice_norms: Tensor = field(default_factory=_nothing)  # float32 [S, K]: of their gradients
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
            **dict.fromkeys(("update_ratio", "weight_norm"), (torch.float32, by_step, math.nan)),
            "rates": (
                torch.float32,
                (*by_step, self.rates.shape[-1] if self.rates.ndim else 0),
                math.nan,
            ),
            "still": (torch.float32, (samples, len(self.names)), math.nan),
            "sizes": (torch.float32, (len(self.names),), 0),
            **dict.fromkeys(("unheld", "frozen"), (torch.bool, (len(self.names),), False)),
            "slice_rows": (torch.int64, (self.slice_rows.numel(),), 0),
            "slice_norms": (
                torch.float32,
                (self.slice_rows.numel(), len(self.slice_names)),
                math.nan,
            ),
            "weight_rows": (torch.int64, (samples,), 0),
            "weight_norms": (torch.float32, (samples, len(self.names)), math.nan),
            **dict.fromkeys(("pass_ranks", "pass_indices"), (torch.int32, by_pass, -1)),
            **dict.fromkeys(("pass_norms", "pass_losses"), (torch.float32, by_pass, math.nan)),
        }

    def part(self, first: int, end: int) -> "History":
        """Return the rows from `first` to before `end`."""
        kept: dict[str, Any] = {
            name: each[first:end] if isinstance(each, Tensor) and name not in _BY_NAME else each
            for name, each in vars(self).items()
        }
        for rows, *values in _SAMPLED:
            chosen = (vars(self)[rows] >= first) & (vars(self)[rows] < end)
            kept |= {name: vars(self)[name][chosen] for name in (rows, *values)}
            kept[rows] = kept[rows] - first
        labels = self.labels.items()
        kept["labels"] = {(r - first, at): text for (r, at), text in labels if first <= r < end}
        return History(**kept)

    def last_with_rates(self, detailed: "History") -> "History":
        """Return the last steps, with the groups' rates in the proportions that `detailed` has."""
        last = self.part(max(0, len(self.steps) - 32), len(self.steps))
        if not detailed.rates.numel():
            return last
        return replace(last, rates=last.rate[:, None] * detailed.rates[-1] / detailed.rate[-1])

    def describe(self, parameters: int) -> str:
        """Sum up a history that has steps."""
        clipped = f"{int(((self.coefficient < 1) & ~self.skipped).sum())} clipped and "
        clipped *= not self.max_norm.isinf().all()  # under the guard, the program does the clipping
        return (
            f"Steps {int(self.steps[0])} to {int(self.steps[-1])} of {parameters:,} "
            f"parameters: {clipped}{int(self.skipped.sum())} skipped."
        )
