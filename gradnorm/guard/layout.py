"""Tells whether the guard may skip a step, which it does only if every rank will."""

import math
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..distributed.layout import are_gradients_averaged, holders_of
from ..distributed.shards import topology_of
from ..model.owners import weights_of
from ..tensors import stepped_parameters
from ..torch_private import is_under_join


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def replicas_for(model: nn.Module, optimizers: Sequence[Optimizer], stage: Any) -> Any:
    """Return the Clipper's `replicas`, or raise a ValueError that says what is not known.

    It takes no collective, since other ranks may not be stepping this optimizer at all.
    """
    if not has_other_ranks():
        return None
    parameters = weights_of(stepped_parameters(optimizers))
    holders = holders_of(
        [model], parameters, group=None, replicas=None, has_counted=False, stage=stage
    )
    groups = topology_of(parameters, holders.group, holders.replicas, with_copies=True).groups
    spanned, world = math.prod(group.size() for group in groups), dist.get_world_size()
    if spanned < world or holders.unplaced:
        raise ValueError(
            f"DDP, FSDP and DTensors join only {spanned} of the {world} ranks for these "
            "parameters, so the others might not skip with this one"
        )
    ddps = [each for each in model.modules() if isinstance(each, DistributedDataParallel)]
    if all(map(are_gradients_averaged, ddps)):
        return None
    # Under `join` a rank may have left, and the others see the same averaged NaN anyway.
    if all(map(is_under_join, ddps)) and not any(hasattr(x, "join_hook") for x in optimizers):
        return False
    raise ValueError("DDP does not average the gradients of every step on all ranks")
