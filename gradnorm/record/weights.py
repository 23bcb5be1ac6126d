"""Measures this rank's part of the weights, which shows where a blow-up began."""

from typing import Any

from torch import Tensor

from .. import _C
from ..backends.base import Norms
from ..pipeline import gather_one
from ..stages.gather import gather
from ..stages.measure import measure
from ..stepping.plan import Plan
from ..tensors import is_freed, presence, unwrapped


def _is_measurable(weight: Any) -> bool:
    return (
        isinstance(weight, Tensor)
        and (weight.is_floating_point() or weight.is_complex())
        and weight.itemsize > 1
        and not (weight.is_nested or weight.is_mkldnn or weight.is_meta or is_freed(weight))
    )


def weight_norms(plan: Plan) -> Tensor | None:
    """Return float64 norms by slot, or -0.0 without a gradient, since frozen weights are many."""
    pipeline = plan.pipeline
    weights, p, backend = pipeline.items, pipeline.p, pipeline.backend
    # Only the linked reader can tell that a view's storage was freed.
    if plan.short and not plan.short[1].missing and _C.has_linked_reader():
        short = gather_one(weights, of_parameters=False, p=p, backend=backend, write=False)
        if short and short[1].index == plan.short[1].index and len(short[1]) == len(weights):
            total = plan.decider.own_norms.total  # which the step has yet to fill
            short[0].measure(short[1], p, Norms(total, norms := total.new_empty(len(weights))))
            return norms
    trained = [
        weight if has_gradient and _is_measurable(weight) else None
        for weight, has_gradient in zip(unwrapped(weights), presence(plan.gradients))
    ]
    # The backend that was asked for may not run on the weights' device.
    return measure(gather(trained, "auto"), p, per_tensor=True).norms
