"""`apex.contrib.clip_grad.clip_grad_norm_` on gradnorm: `install()`."""

from torch import Tensor

from .. import functional
from ..arguments import Tensors
from .patching import replace


def clip_grad_norm_(
    parameters: Tensors, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    return functional.clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite)


def install() -> None:
    """Replace apex's `clip_grad_norm_`, also where already imported."""
    replace("apex.contrib.clip_grad", None, clip_grad_norm_)
