"""The end of a commit: steps or skips the optimizers, or leaves them ready for a trainer."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..backends.base import Write
from ..optim.base import ClippingOptimizer
from ..stages.update import PendingClip
from ..tensors import is_readable, stepped_parameters
from .details import Details
from .plan import Plan
from .wrappers import skips_on_device


def _folded_clip(plan: Plan, details: Details, write: Write) -> PendingClip:
    """Return the factors and the skip for an optimizer whose own kernel applies them."""
    assert plan.pairing and isinstance(write.value, Tensor)
    slot_of = plan.pairing.slot_of if plan.pairing.has_many_factors else None
    factors = write.value
    if not factors.ndim:  # which a per-parameter policy may give too
        factors = plan.decider.first_factor
        if slot_of is not None:
            factors = factors.expand(len(plan.gradients)).contiguous()
    skipped = None if details.outcome.is_known_sound() else details.view("skipped")
    return PendingClip(factors, slot_of, skipped, plan.folded, not plan.call.zero_grad)


def _step_with(optimizer: Optimizer, attributes: dict[str, Any]) -> None:
    own = vars(optimizer) if attributes else {}
    try:
        own.update(attributes)
        optimizer.step()
    finally:
        for name in attributes:
            own.pop(name, None)


def _step_without_gradients(optimizer: Optimizer) -> None:
    held = [(parameter, parameter.grad) for parameter in stepped_parameters([optimizer])]
    try:
        for parameter, _ in held:
            parameter.grad = None
        optimizer.step()
    finally:
        for parameter, gradient in held:
            parameter.grad = gradient


def step_unless_skipped(plan: Plan, details: Details, write: Write) -> bool:
    """Step each optimizer. Returns whether the host has seen that the step was skipped."""
    pairing, scaling = plan.pairing, plan.scaling
    assert pairing
    seen = None  # the decision, once the host has had to read it
    for optimizer, inside in zip(pairing.optimizers, pairing.unwrapped):
        attributes: dict[str, Any] = {}
        if plan.folded is not None:
            attributes["pending_clip"] = _folded_clip(plan, details, write)
        elif details.outcome.is_known_sound():
            seen = False
        elif not is_readable(skipped := details.view("skipped")) and skips_on_device(
            optimizer, all_on_gpu=bool(plan.short)
        ):
            if isinstance(optimizer, ClippingOptimizer):
                attributes["pending_clip"] = PendingClip(None, None, skipped)
            else:
                attributes["found_inf"] = skipped.float()  # torch's kernels skip on exactly 1
        elif seen is None:
            seen = bool(skipped)
        if not plan.unscale:  # torch would copy a GPU's scale to a CPU parameter without waiting
            assert isinstance(plan.loss_scale, Tensor)
            attributes["grad_scale"] = plan.loss_scale if attributes else plan.loss_scale.cpu()

        step: Any = None if seen else partial(_step_with, optimizer, attributes)
        if scaling:
            # A wrapper that holds the scaler updates the loss scale in its step, so that must run.
            if seen and inside.scaler() is not None:
                step = partial(_step_without_gradients, optimizer)
            scaling.around_step(step, inside, details.view("found_nonfinite"))
        elif step:
            step()
    if plan.call.zero_grad:
        for optimizer in pairing.optimizers:
            optimizer.zero_grad()
    elif scaling:
        scaling.note_unscaled(pairing, plan.gradients)
    return bool(seen)


def hand_over(plan: Plan, details: Details) -> bool:
    """Leave things so that a trainer's own step does the right thing. Returns whether to skip."""
    pairing, skipped = plan.pairing, bool(details.view("skipped"))
    assert pairing
    if plan.scaling and (skipped or plan.unscale):
        plan.scaling.mark_unscaled(details.view("found_nonfinite"))
        plan.scaling.note_unscaled(pairing, plan.gradients)
    if skipped:
        for optimizer in pairing.optimizers:
            optimizer.zero_grad()  # for buffers of its own; not all take set_to_none
        for parameter in stepped_parameters(pairing.optimizers):
            parameter.grad = None
    return skipped
