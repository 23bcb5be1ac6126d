"""DTensor's rule for the ops of ops.py: note the specs, and run on the local tensors."""

from dataclasses import replace
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ..distributed.shards import find_shards
from ..tensors import unwrapped
from ..torch_private import ranks_of_mesh, spec_of
from . import ops, partial


def _real_spec(tensor: Any) -> Any:
    """While torch traces, a stand-in for the mesh may be in its place, which prints its address."""
    spec = spec_of(tensor) if isinstance(tensor, DTensor) else None
    return spec and replace(spec, mesh=getattr(spec.mesh, "real_obj", spec.mesh))


def _spelled_out(spec: Any) -> tuple[Any, ...]:
    """The same in every run and on every rank, since they share the compiler's cache of graphs."""
    return spec.mesh, hash(ranks_of_mesh(spec.mesh)), spec.placements, *spec.shape


def _on_local_tensors(_: type, op: Any, types: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    tensors, _, *rest = args
    if op is torch.ops.gradnorm.get_total_norm.default:
        op = ops.kept_norm_op
    if op in (ops.kept_norm_op, torch.ops.gradnorm.get_total_norm_kept.default):
        tensors = list(map(partial.reduced, tensors))
    specs = list(map(_real_spec, tensors))
    layout = str([spec and _spelled_out(spec) for spec in specs])
    ops.specs_by_layout[layout] = specs
    rest = [value.full_tensor() if isinstance(value, DTensor) else value for value in rest]
    result, shards = op(unwrapped(tensors), layout, *rest), find_shards(tensors, ())
    return shards.replicated(result) if shards and result is not None else result


for _op in (ops.norm_op, ops.kept_norm_op, ops.clip_op, ops.scale_op, ops.clamp_op):
    _op.register_torch_dispatch(DTensor, _on_local_tensors)
