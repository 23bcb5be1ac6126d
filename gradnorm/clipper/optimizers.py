"""Steps or skips optimizers."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _C
from ..tensors import stepped_parameters, unwrapped


def listed_optimizers(optimizer: Any) -> list[Optimizer]:
    optimizers = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
    for item in optimizers or [None]:
        if not hasattr(item, "param_groups"):
            raise TypeError(f"expected an optimizer or a list of them, not {type(item).__name__}")
    return optimizers


def is_fused(optimizer: Optimizer) -> bool:
    """Whether it will read `found_inf` and `grad_scale`, once they are set on this very object.

    A wrapper shows its inner optimizer's flag, and a loaded state_dict can turn `fused` off.
    """
    supported = vars(optimizer).get("_step_supports_amp_scaling", False)
    return supported and all(group.get("fused") for group in optimizer.param_groups)


def require_same_gradients(
    gradients: list[Any], optimizers: Sequence[Optimizer], buffered: Iterable[Tensor] | None
) -> None:
    """Any other gradient would reach its optimizer still scaled, or unscaled twice.

    `buffered` are parameters whose gradients live in buffers, which the optimizer may get later.
    """
    stepped = stepped_parameters(optimizers)
    if buffered is None:
        ours, theirs = (
            {id(None), *map(id, each)} for each in (gradients, _C.gradients_of(stepped))
        )
    else:
        known = set(map(id, buffered))
        others = _C.gradients_of(tuple(p for p in stepped if id(p) not in known))
        ours, theirs = (
            {t.data_ptr() for t in unwrapped(each) if isinstance(t, Tensor)}
            for each in (gradients, others)
        )
        theirs |= ours
    if ours != theirs:
        raise ValueError(
            f"with a scaler, the Clipper and the optimizer must hold the same gradients, but "
            f"{len(theirs - ours)} are only the optimizer's and {len(ours - theirs)} only the "
            "Clipper's. Pass all optimizers in a list, or call scaler.unscale_() first"
        )


def _skips_on_device(optimizer: Optimizer, skipped: Tensor) -> bool:
    if not is_fused(optimizer):
        return False
    # A skipped first step would create state, and fused SGD would leave its momentum unwritten.
    return not any(
        p.grad is not None and p not in optimizer.state
        for group in optimizer.param_groups
        if skipped.is_cpu or group.get("momentum")
        for p in group["params"]
    )


def step_unless(skipped: Tensor, optimizers: Sequence[Optimizer], scale: Tensor | None) -> bool:
    """`scale` is for fused optimizers to take off. Returns whether the host saw a skip."""
    seen = None
    for optimizer in optimizers:
        flags = {} if scale is None else {"grad_scale": scale}
        if _skips_on_device(optimizer, skipped):
            flags["found_inf"] = skipped.to(torch.float32)  # anything but exactly 1 means "step"
        elif seen := bool(skipped) if seen is None else seen:
            continue
        for name, value in flags.items():
            setattr(optimizer, name, value)
        try:
            optimizer.step()
        finally:
            for name in flags:
                delattr(optimizer, name)
    return bool(seen)
