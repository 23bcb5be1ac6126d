"""Works out who reads which gradients in a step, and who applies each factor.

Every refusal is made here, before anything changes and before the ranks join.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C, arguments
from ..arguments import Number
from ..backends.base import Kernels
from ..distributed.collectives import collective_device
from ..model.followed import FollowedModel
from ..pipeline import Pipeline, gather_one
from ..policies import Policy
from ..policies.base import Fixed
from ..policies.tree import at_step, has_schedule, have_one_factor
from ..stages import reads
from ..stages.decide import Decider
from ..stages.gather import Gathered, gather
from ..stages.sharing import sharing_pairs
from ..tensors import device_of, is_capturing
from .pairing import Pairing, Pairings
from .scaler import Scaling, scaling_for
from .schedules import steps_taken_by
from .state import RunState
from .wrappers import is_fused, skips_on_device


class Ending(Enum):
    """What a step does once it has decided."""

    DECIDE = "nothing, since the caller scales copies of the gradients, or only skips"
    CLIP = "write the gradients"
    CLOSURE = "write the gradients, for an optimizer that is in the middle of its step"
    STEP = "write the gradients, and step the optimizers"
    HAND_OVER = "write the gradients, and leave the optimizers ready for a trainer's step"


DECIDE, CLIP, CLOSURE, STEP, HAND_OVER = Ending


class Guarded(NamedTuple):
    """What the guard adds to a call. The script's own scaler is not gradnorm's to change."""

    whole_scale: Tensor | None  # the loss scale of backward
    overflow: Tensor | None  # 0-d; not 0 if that scaler skips the step by itself
    waits: bool  # whether the host is to read the all-reduce at once
    may_skip: bool  # if not, the step is only recorded


@dataclass(slots=True)
class Call:
    """What a caller asks of a step. The arguments are as the user gave them."""

    ending: Ending
    loss_scale: Any = None
    unscale: Any = True
    optimizer: Any = None
    scaler: Any = None
    zero_grad: bool = False
    repeat: int = 0  # how often a closure has been called in this step before
    guarded: Guarded | None = None


@dataclass(slots=True)
class Plan:
    """One step, with everything checked. Nothing changes it."""

    call: Call
    pipeline: Pipeline
    policy: Policy  # with this step's thresholds
    has_schedule: bool
    gradients: Sequence[Any]  # by slot
    short: tuple[Kernels, _C.OneTable] | None  # if one table holds all that is to be read
    gathered: Gathered | None  # otherwise
    written: _C.OneTable | Gathered | None  # what the apply kernel writes
    device: torch.device
    decider: Decider
    fp64: bool
    loss_scale: Number | None  # what the gradients are still multiplied by
    unscale: bool  # whether the factors take that off
    pairing: Pairing | None
    scaling: Scaling | None
    folded: Any  # the checked step of an optimizer whose own kernel applies the factors, or None


def plan_step(model: FollowedModel, state: RunState, pairings: Pairings, call: Call) -> Plan:
    """Check the call, and gather what it will read and write."""
    ending, pairing, scaling, folded = call.ending, None, None, None
    if call.guarded:
        pairing, unscale, loss_scale = pairings.of(call.optimizer), True, call.loss_scale
    elif ending is CLIP or ending is DECIDE:
        model.follow(force=not model.source.is_predictable)
        unscale = call.unscale is True or arguments.flag(call.unscale, "unscale")
        loss_scale = None if call.loss_scale is None else arguments.loss_scale(call.loss_scale)
    else:
        pairing = pairings.of(call.optimizer)
        if call.scaler is not None or pairing.may_hold_scaler:
            scaling = scaling_for(call.scaler, pairing.unwrapped)
        if scaling and ending is CLOSURE:
            raise ValueError("a wrapper that has a scaler cannot take a closure")
        unscale, loss_scale = True, scaling.scale if scaling else None
    parameters = model.parameters
    if state.parameters is not parameters or state.must_recount:
        state.follow(parameters)

    policy = given = parameters.settings.max_norm if not parameters.grouped else parameters.policy()
    if not (type(given) is Fixed and type(given.max_norm) is float and given.max_norm > 0):
        policy = at_step(given, state.steps)
    is_scheduled = policy is not given and has_schedule(given)
    if is_scheduled and pairing and not state.steps:
        state.count_from(steps_taken_by(pairing.optimizers))
        policy = at_step(given, state.steps)

    pipeline, short = pairing.pipeline if pairing else parameters.pipeline, None
    has_been_read = call.guarded and reads.known  # by the script's own clip
    if parameters.may_be_short and pipeline is parameters.pipeline and not has_been_read:
        # Gathering for a write may raise the versions, which the scaler's checks have yet to read.
        write = ending is not DECIDE and not scaling and not call.zero_grad
        short = gather_one(
            pipeline.items, of_parameters=True, p=pipeline.p, backend=pipeline.backend, write=write
        )
    gradients = short[1].tensors if short else parameters.gradients()
    others: Sequence[Any] = ()  # the optimizers' gradients that the Clipper was not given
    if pairing and not call.guarded:
        others = pairing.check(gradients, scaled=loss_scale is not None)
        if scaling:
            scaling.refuse_unscaled(pairing, gradients)
        folded = pairing.plan_optimizers(gradients, may_fold=ending is STEP)

    read: Any
    if short:
        read, gathered = short[1], None
        device = device_of(read.index)
        place, slots, is_alone = (short[0], device), len(gradients), True
    else:
        listed = [*gradients, *others] if others else gradients
        read = gathered = pipeline.gather(listed, write=ending is not DECIDE and not others)
        is_alone = not read.topology.groups
        if is_alone and read.missing == len(read.tensors):
            read.device = parameters.device
        device, place, slots = read.device, read.place(), len(read.tensors)
    written = gather(gradients, pipeline.backend, write=True) if others else read
    if parameters.has_many_factors and ending is not DECIDE and _may_overlap(written):
        _refuse_two_factors(policy, written.tensors, parameters.names.name_of_slot, pipeline.labels)
    if loss_scale is not None and unscale and read.has_fp16 and ending is not DECIDE:
        unscale = _may_unscale_fp16(pairing, loss_scale)

    if is_capturing():
        groups = gathered.topology.groups if gathered else ()
        _refuse_syncs(call, pairing, gradients, groups, parameters.settings.on_nonfinite)
        decider = state.decider_for_graph(place, slots)
    else:
        decider = state.deciders.get((place, slots)) or state.new_decider(place, slots)
    # Across ranks only the parameters' dtypes are agreed on, and all ranks must judge alike.
    fp64 = parameters.agreed.has_fp64 or (is_alone and read.has_fp64)
    written = written if folded is None and ending is not DECIDE else None
    return Plan(
        call, pipeline, policy, is_scheduled, gradients, short, gathered, written, device, decider,
        fp64, loss_scale, unscale, pairing, scaling, folded,
    )  # fmt: skip


def _may_overlap(read: _C.OneTable | Gathered) -> bool:
    return read.may_overlap() if isinstance(read, Gathered) else read.writable() is not read


def _may_unscale_fp16(pairing: Pairing | None, loss_scale: Number) -> bool:
    """fp16 gradients lose their small values if a loss scale is taken off in place."""
    if isinstance(loss_scale, float) and loss_scale <= 1:
        return True
    if pairing and all(is_fused(each) for each in pairing.optimizers):
        return False  # these take it off in their own kernel
    remedy = "use one of torch's fused optimizers" if pairing else "pass unscale=False"
    raise ValueError(
        "fp16 gradients cannot be unscaled in place, which flushes small ones to zero; give the "
        f"optimizer the fp32 parameters of gradnorm.MasterGrads(model), or {remedy}"
    )


def _refuse_two_factors(
    policy: Policy, gradients: Sequence[Any], name_of_slot: Sequence[int], labels: Sequence[str]
) -> None:
    """An element is written once, so the gradients that share it must get the same factor."""
    for first, second, identical in sharing_pairs(gradients):
        if not have_one_factor(
            policy, name_of_slot[first], name_of_slot[second], identical=identical
        ):
            raise ValueError(
                f"the gradients of {labels[first]!r} and {labels[second]!r} share memory, and "
                "would need different factors. Put them in one group, or give one of them its own "
                "memory with `parameter.grad = parameter.grad.clone()`"
            )


def _refuse_syncs(
    call: Call, pairing: Pairing | None, gradients: Sequence[Any], groups: Any, on_nonfinite: str
) -> None:
    """A CUDA graph records only the GPU's work, so no part of the step may be the host's."""
    optimizers = pairing.optimizers if pairing else ()
    if call.ending is HAND_OVER or call.ending is CLOSURE:
        cause = "before_step and closures decide on the host; call clipper.step(optimizer)"
    elif on_nonfinite == "raise":
        cause = 'on_nonfinite="raise" decides on the host; use "skip"'
    elif any(each is not None and not each.is_cuda for each in gradients):
        cause = "a replay would leave out the gradients that are not on a GPU"
    elif any(collective_device(group).type == "cpu" for group in groups):
        cause = "the ranks meet on the host; use NCCL"
    elif not all(map(skips_on_device, optimizers)):
        cause = (
            "the optimizer cannot skip a step on the device. Use gradnorm's AdamW, or one of "
            "torch's with fused=True, unwrapped and with all parameters on the GPU, and take one "
            "step before the capture"
        )
    else:
        return
    raise ValueError(f"a CUDA graph cannot capture this step: {cause}")
