"""Steps or skips optimizers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from ..stages.update import PendingClip
from ..tensors import is_readable, stepped_parameters
from .guard import Guard
from .report import Report
from .scaler import Scaling


class Clipped(NamedTuple):
    """A step whose gradients are ready for the optimizers."""

    report: Report
    guard: Guard
    scaling: Scaling | None
    remaining_scale: Tensor | None  # the loss scale that fp16 gradients still carry
    folding: Sequence[Any]  # the optimizers that apply `pending` themselves
    pending: PendingClip | None


def is_fused(optimizer: Optimizer) -> bool:
    """Whether it will read `found_inf` and `grad_scale`, once they are set on this very object.

    A wrapper shows its inner optimizer's flag, and a loaded state_dict can turn `fused` off.
    """
    supported = getattr(optimizer, "__dict__", {}).get("_step_supports_amp_scaling", False)
    return supported and all(group.get("fused") for group in optimizer.param_groups)


def _skips_on_device(optimizer: Optimizer, skipped: Tensor) -> bool:
    if is_readable(skipped) or not is_fused(optimizer):  # on the CPU, looking costs nothing
        return False
    # On a skipped first step, fused SGD would leave its new momentum buffers unwritten.
    return not any(
        p.grad is not None and p not in optimizer.state
        for group in optimizer.param_groups
        if group.get("momentum")
        for p in group["params"]
    )


def _step_with(optimizer: Optimizer, attributes: dict[str, Tensor]) -> None:
    for name, value in attributes.items():
        setattr(optimizer, name, value)
    try:
        optimizer.step()
    finally:
        for name in attributes:
            delattr(optimizer, name)


def _drop_gradients(optimizers: Sequence[Optimizer]) -> None:
    for parameter in stepped_parameters(optimizers):
        parameter.grad = None


@contextmanager
def _without_gradients(optimizer: Optimizer) -> Iterator[None]:
    held = [(parameter, parameter.grad) for parameter in stepped_parameters([optimizer])]
    _drop_gradients([optimizer])
    try:
        yield
    finally:
        for parameter, gradient in held:
            parameter.grad = gradient


def step_unless_skipped(clipped: Clipped) -> bool:
    """Returns whether the host saw a skip."""
    report, guard, scaling, scale, folding, pending = clipped
    seen = None
    for optimizer, inside in zip(guard.optimizers, guard.unwrapped):
        with scaling.stepping(inside, report.found_nonfinite) if scaling else nullcontext():
            attributes = {} if scale is None else {"grad_scale": scale}
            if any(optimizer is each for each in folding):
                vars(optimizer)["pending_clip"] = pending
            elif _skips_on_device(optimizer, report.skipped):
                attributes["found_inf"] = report.skipped.float()  # only exactly 1 means "skip"
            elif seen := bool(report.skipped) if seen is None else seen:
                if scaling and inside.scaler() is not None:  # its step updates the loss scale
                    with _without_gradients(optimizer):
                        optimizer.step()
                continue
            _step_with(optimizer, attributes)
    return bool(seen)


def hand_over(clipped: Clipped) -> bool:
    """Leave things so that a trainer's own step does the right thing. Returns whether to skip."""
    report, guard, scaling, scale, folding, pending = clipped
    skipped = bool(report.skipped)
    if scaling and (skipped or scale is None):
        for inside in guard.unwrapped:
            scaling.mark_unscaled(inside, report.found_nonfinite)
    for optimizer in guard.optimizers:
        if hasattr(type(optimizer), "pending_clip"):  # also clears one that was never stepped
            folds = not skipped and any(optimizer is each for each in folding)
            vars(optimizer)["pending_clip"] = pending if folds else None
    if skipped:
        for optimizer in guard.optimizers:
            optimizer.zero_grad()  # for buffers of its own; not all take set_to_none
        _drop_gradients(guard.optimizers)
    return skipped
