"""The stage before a step with masters: they take what was written to the model's weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _C
from ..backends import chosen_backend, kernels_for
from ..tensors import device_of, move, unwrapped


def follow(masters: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
    """Copy each element of a weight to its master, unless the master rounds to it already."""
    masters, weights = unwrapped(masters), unwrapped(weights)
    tables, addresses, fallback = _C.tabulate_pairs(weights, masters)
    for table in tables:
        if kernels := kernels_for(chosen_backend(None), device_of(table.index)):
            kernels.follow(table, addresses)
        else:
            fallback += table.slots()
    for slot in fallback:
        master = masters[slot].detach().data  # as for the kernels, the write is not counted
        weight = move(weights[slot].detach(), master.device)
        master.copy_(torch.where(master.to(weight.dtype) == weight, master, weight))
