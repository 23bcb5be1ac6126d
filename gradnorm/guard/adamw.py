"""Runs a step of torch's AdamW on gradnorm's kernel, in torch's own state."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..optim.adamw import AdamW, take_planned_step
from ..stages.gather import Activity
from ..tensors import dtensor_type


def _counts_on_host(group: dict[str, Any]) -> bool:
    """Whether torch keeps this group's step counts on the CPU. The kernel needs them beside it."""
    return not (group.get("fused") or group.get("capturable"))


def _save_counts_on_host(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    states = saved["state"]
    for group in filter(_counts_on_host, saved["param_groups"]):
        for index in group["params"]:
            count = states.get(index, {}).get("step")
            if isinstance(count, Tensor) and not count.is_cpu:
                states[index] = states[index] | {"step": count.cpu()}


class Borrowed:
    """gradnorm's AdamW on the groups and the state of one of torch's."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._ours, self._has_stepped = AdamW.__new__(AdamW), False
        self._ours.defaults = {"precision": "nearest"}  # as torch rounds
        optimizer.register_state_dict_post_hook(_save_counts_on_host, prepend=True)

    def plan(self, optimizer: Optimizer) -> Callable[[], None] | str:
        """Return the step, or the reason why torch's own code has to take it."""
        ours = self._ours
        ours.param_groups, ours.state = optimizer.param_groups, optimizer.state
        try:
            planned = ours.plan_step(None)
            plain = nn.Parameter, Tensor, dtensor_type()
            for kind in {type(planned.parameters[at]) for at in planned.routes.fallback}:
                if kind not in plain and not hasattr(kind, "_is_flat_param"):
                    raise ValueError(f"a parameter is a {kind.__name__}")
        except ValueError as refusal:
            self._give_back(optimizer)
            return str(refusal).partition(";")[0]
        return partial(self._step, optimizer, planned)

    def _step(self, optimizer: Optimizer, planned: Any) -> None:
        own = vars(optimizer)
        vars(self._ours).update(grad_scale=own.get("grad_scale"), found_inf=own.get("found_inf"))
        if not self._has_stepped:
            self._has_stepped = Activity.has_gathered = True
        take_planned_step(self._ours, planned, None)

    def _give_back(self, optimizer: Optimizer) -> None:
        for group in filter(_counts_on_host, optimizer.param_groups if self._has_stepped else ()):
            for state in filter(None, map(optimizer.state.get, group["params"])):
                state["step"] = state["step"].cpu()
        self._has_stepped = False
