"""Steps or skips optimizers, and keeps a GradScaler informed.

This is the only file that touches GradScaler's private state.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from . import _C
from .backends.base import move
from .stages.shards import unwrapped


def listed_optimizers(optimizer: Any) -> list[Optimizer]:
    optimizers = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
    for item in optimizers or [None]:
        if not hasattr(item, "param_groups"):
            raise TypeError(f"expected an optimizer or a list of them, not {type(item).__name__}")
    return optimizers


def parameters_of(optimizers: Sequence[Optimizer]) -> tuple[Tensor, ...]:
    return tuple(p for each in optimizers for group in each.param_groups for p in group["params"])


def is_fused(optimizer: Optimizer) -> bool:
    """Whether it will read `found_inf` and `grad_scale`, once they are set on this very object.

    A wrapper shows its inner optimizer's flag, and a loaded state_dict can turn `fused` off.
    """
    supported = vars(optimizer).get("_step_supports_amp_scaling", False)
    return supported and all(group.get("fused") for group in optimizer.param_groups)


class Scaling:
    """What an enabled GradScaler has done to these optimizers' gradients in this step."""

    def __init__(self, scaler: GradScaler, optimizers: Sequence[Optimizer]) -> None:
        if scaler._scale is None:
            raise RuntimeError("the scaler has scaled no loss; call scaler.scale(loss).backward()")
        self._home = scaler._scale.device
        self._records = scaler._per_optimizer_states
        self._keys = [id(optimizer) for optimizer in optimizers]
        known = [self._records[key] for key in self._keys if key in self._records]
        if any(record["stage"] is OptState.STEPPED for record in known):
            raise RuntimeError(
                "this optimizer has already stepped; call scaler.update() in between"
            )
        unscaled = [record for record in known if record["stage"] is OptState.UNSCALED]
        if 0 < len(unscaled) < len(optimizers):
            raise RuntimeError("scaler.unscale_() was called for only some of these optimizers")
        self.scale = None if unscaled else scaler._scale  # what is still on the gradients
        # A clamp after unscale_() can hide an overflow that the scaler saw.
        self.overflows = [t for record in unscaled for t in record["found_inf_per_device"].values()]

    def finish(self, nonfinite: Tensor, stepped: bool) -> None:
        """Leave what scaler.step() would have, or else what scaler.unscale_() would."""
        stage = OptState.STEPPED if stepped else OptState.UNSCALED
        for key in self._keys:
            found = {self._home: move(nonfinite.float(), self._home)}
            self._records[key].update(stage=stage, found_inf_per_device=found)


def require_same_gradients(
    gradients: list[Any], optimizers: Sequence[Optimizer], buffered: Iterable[Tensor] | None
) -> None:
    """Any other gradient would reach its optimizer still scaled, or unscaled twice.

    `buffered` are parameters whose gradients live in buffers, which the optimizer may get later.
    """
    stepped = parameters_of(optimizers)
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
