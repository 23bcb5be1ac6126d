"""The stage update: AdamW's step, which takes the place of apply for an optimizer of our own."""

from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C
from ..backends import chosen_backend, kernels_for, torch_update
from ..backends.base import Action, Clip, Kernels, Settings, Write
from ..tensors import device_of, dtensor_type, move, unwrapped, upload_ints
from ..torch_private import local_tensor_of, mesh_placements_and_shape_in, spec_of
from .apply import apply
from .gather import gather


class PendingClip(NamedTuple):
    """What a Clipper leaves to an optimizer's next step, instead of writing the gradients."""

    factors: Tensor | None  # float64: the coefficient over the loss scale; None if already applied
    slot_of: dict[int, int] | None  # id(parameter) to its factor's index; None if there is one
    skipped: Tensor | None  # 0-d bool
    planned: Any = None  # the optimizer's `plan_step`, where nothing can have run since
    writes_back: bool = False  # scale each `.grad` in place too


class Operands(NamedTuple):
    """The tensors of an optimizer's step. Each list has an item for each parameter."""

    parameters: list[Any]
    gradients: _C.TensorList
    states: list[Any]  # the dict of its step count and state tensors, or None before its first step
    groups: _C.Groups
    weights: list[Any]  # the half-precision parameter that it is the master of, or None
    slots: list[int] | None  # the index of its factor; None if all take the first
    shard_numbers: dict[int, int]  # by position, where a local tensor has taken a DTensor's place

    def settings_of(self, position: int) -> Settings:
        return Settings(*self.groups.settings_of(position))


class Routes(NamedTuple):
    """Which kernel, or plain torch, steps each parameter."""

    operands: Operands
    tables: list[tuple[Kernels, _C.UpdateTable]]
    fallback: list[int]  # the positions for plain torch operations, in list order


def shard_number(mesh: Any, placements: Any) -> int | None:
    """Return which part of a DTensor this rank holds, or None for a Partial one.

    Replicas have the same number, and so draw the same random bits.
    """
    number = 0
    for placement, size, index in zip(placements, mesh.shape, mesh.get_coordinate() or repeat(0)):
        if placement.is_partial():
            return None
        if not placement.is_replicate():
            number = number * size + index
    return number


def _move_to(lr: Tensor, index: int) -> Tensor:
    return move(lr, device_of(index))


def route(operands: Operands) -> Routes:
    """Sort the parameters into tables. This reads every address afresh, and writes nothing."""
    backend = chosen_backend(None)
    DTensor = dtensor_type()
    access = DTensor, local_tensor_of, spec_of, mesh_placements_and_shape_in, shard_number
    tables, fallback = _C.tabulate_updates(*operands, DTensor and access, _move_to)
    taken = []
    for table in tables:
        if kernels := kernels_for(backend, device_of(table.index)):
            taken.append((kernels, table))
        else:
            fallback = sorted(fallback + table.positions())
    return Routes(operands, taken, fallback)


def update(routes: Routes, clip: Clip, gradients: _C.TensorList, *, has_copies: bool) -> None:
    """Take the step. `gradients` are the parameters' own, of which `routes` may have copies."""
    # The kernels write back where they take every gradient, and no element twice.
    writes_after = clip.writes_back and (
        has_copies or bool(routes.fallback) or any(t.gradients_overlap() for _, t in routes.tables)
    )
    in_kernels = clip._replace(writes_back=False) if writes_after else clip
    for kernels, table in routes.tables:
        kernels.update(table, in_kernels.to(device_of(table.index)))
    if routes.fallback:
        with torch.no_grad():
            _update_fallback(routes.operands, routes.fallback, clip)
    if writes_after and (factors := clip.factors) is not None:
        write = Write(Action.SCALE, factors)
        if slots := routes.operands.slots:
            write = Write(Action.SCALE_EACH, factors[upload_ints(slots, factors.device)])
        apply(gather(unwrapped(gradients), None, write=True), write)
    if clip.writes_back:
        _C.bump_versions(gradients)


def _update_fallback(operands: Operands, positions: list[int], clip: Clip) -> None:
    devices = {operands.parameters[position].device for position in positions}
    clip_on = {device: clip.to(device) for device in devices}
    for position in positions:
        parameter = operands.parameters[position]
        torch_update.update(
            parameter,
            operands.gradients[position],
            operands.states[position],
            settings=operands.settings_of(position),
            clip=clip_on[parameter.device],
            slot=operands.slots[position] if operands.slots else 0,
            shard=operands.shard_numbers.get(position, 0),
        )
        if (weight := operands.weights[position]) is not None:
            weight.copy_(parameter)
