"""The stage update: AdamW's rule, which takes the place of apply for an optimizer of our own."""

from typing import NamedTuple

from torch import Tensor


class PendingClip(NamedTuple):
    """What a Clipper leaves to an optimizer's next step, instead of writing the gradients."""

    factors: Tensor  # float64: the coefficient over the loss scale
    slot_of: dict[int, int] | None  # id(parameter) to its factor's index; None if there is one
    skipped: Tensor  # 0-d bool
