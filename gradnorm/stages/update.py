"""The stage update: AdamW's step, which takes the place of apply for an optimizer of our own."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C
from ..backends import chosen_backend, kernels_for, torch_update
from ..backends.base import Kernels, UpdateArguments
from ..tensors import device_of, dtensor_type
from ..torch_private import local_tensor_of, mesh_placements_and_shape_in, spec_of


class PendingClip(NamedTuple):
    """What a Clipper leaves to an optimizer's next step, instead of writing the gradients."""

    factors: Tensor | None  # float64: the coefficient over the loss scale; None if already applied
    slot_of: dict[int, int] | None  # id(parameter) to its factor's index; None if there is one
    skipped: Tensor  # 0-d bool
    planned: Any = None  # the optimizer's `plan_step`, where nothing can have run since
    writes_back: bool = False  # scale each `.grad` in place too; no two may share memory


class Operands(NamedTuple):
    """The tensors of one parameter group's step. Each list has an item for each parameter."""

    parameters: list[Any]
    gradients: list[Any]
    states: list[Any]  # the dict of its step count and state tensors, or None before its first step
    weights: list[Any]  # the half-precision parameter that it is the master of, or None
    slots: list[int] | None  # the index of its factor; None if all take the first
    precision: str  # how the group's bf16 parameters are stored


class Routes(NamedTuple):
    """Which kernel, or plain torch, steps each parameter of a group."""

    operands: Operands
    tables: list[tuple[Kernels, _C.UpdateTable]]
    fallback: list[int]  # the positions for plain torch operations, in list order


def route(operands: Operands) -> Routes:
    """Sort the parameters into tables. This reads every address afresh, and writes nothing."""
    backend = chosen_backend(None)
    DTensor = dtensor_type()
    dtensor_access = DTensor and (DTensor, local_tensor_of, spec_of, mesh_placements_and_shape_in)
    tables, fallback = _C.tabulate_updates(*operands, dtensor_access)
    taken = []
    for table in tables:
        if kernels := kernels_for(backend, device_of(table.index)):
            taken.append((kernels, table))
        else:
            fallback = sorted(fallback + table.positions())
    return Routes(operands, taken, fallback)


def update(routes: Routes, arguments: UpdateArguments) -> None:
    for kernels, table in routes.tables:
        kernels.update(table, arguments.to(device_of(table.index)))
    if routes.fallback:
        with torch.no_grad():
            _update_fallback(routes.operands, routes.fallback, arguments)


def _update_fallback(operands: Operands, positions: list[int], arguments: UpdateArguments) -> None:
    devices = {operands.parameters[position].device for position in positions}
    arguments_on = {device: arguments.to(device) for device in devices}
    for position in positions:
        parameter = operands.parameters[position]
        torch_update.update(
            parameter,
            operands.gradients[position],
            operands.states[position],
            precision=operands.precision,
            slot=operands.slots[position] if operands.slots else 0,
            arguments=arguments_on[parameter.device],
        )
        if (weight := operands.weights[position]) is not None:
            weight.copy_(parameter)
