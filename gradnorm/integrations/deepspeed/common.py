"""What the replacements for DeepSpeed's optimizers share."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from ...backends import available_backends
from ...backends.base import Action, Write
from ...dropin import eager
from ...stages.apply import apply
from ...stages.gather import gather
from ..patching import Integration, originals

integration = Integration("deepspeed")


@dataclass(slots=True)
class Step:
    """DeepSpeed asks for overflow and then for the norm. One read answers both, within a step."""

    optimizer: Any
    norm: Tensor | None = None  # on the accelerator
    value: float | None = None  # the same on the host


_step: ContextVar[Step | None] = ContextVar("step", default=None)
current_step = _step.get


def step_replacement() -> Callable[..., Any]:
    """A `step` for one optimizer class, which only marks how long a measurement holds."""

    def step(self: Any, closure: Any = None) -> Any:
        token = _step.set(Step(self))
        try:
            return originals[step](self, closure)
        finally:
            _step.reset(token)

    return step


def accelerator_device() -> torch.device:
    return torch.device(get_accelerator().current_device_name())


@cache
def has_kernels(device: torch.device) -> bool:
    return available_backends(device) != ["torch"]


def local_norm(tensors: Sequence[Tensor], counted: Sequence[bool] = (), p: float = 2.0) -> Tensor:
    """In float64, on the accelerator. NaN or inf if any tensor holds one, counted or not."""
    if not tensors:
        return torch.zeros((), dtype=torch.float64, device=accelerator_device())
    norm = eager.clip_norm(
        tensors,
        of_parameters=False,
        norm_type=p,
        dtype=torch.float64,
        counted=None if all(counted) else bytes(counted),
    )
    return norm.to(accelerator_device())


def scale_(tensors: Sequence[Tensor], factor: float) -> None:
    if factor != 1:
        apply(gather(list(tensors), None, write=True), Write(Action.SCALE, value=factor))


def is_pipe_copy(parameter: Any) -> bool:
    """Whether it is a tied weight that an earlier pipeline stage counts."""
    return getattr(parameter, "ds_pipe_replicated", False)
