"""A Clipper's last steps, on the host."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class History:
    """T steps of N parameters, oldest first, in CPU tensors. It is the same on every rank."""

    names: list[str]  # the parameters of all ranks
    steps: Tensor  # int64 [T]: the Clipper's calls, counted from 0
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

    def describe(self) -> str:
        """Of a history that has steps."""
        return (
            f"Steps {int(self.steps[0])} to {int(self.steps[-1])} of {len(self.names):,} "
            f"parameters: {int((self.coefficient < 1).sum())} clipped and "
            f"{int(self.skipped.sum())} skipped."
        )
