"""Stage 1, gather: sorts tensors into a table for each device and a list of odd ones.

Every refusal happens here, before anything is written.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import _C
from ..arguments import remedy
from ..backends import backend_name, kernels_for
from ..backends.base import Kernels, device_of
from .shards import Shards, find_shards, starts_with_dtensor
from .topology import ALONE, CPU, Group, Topology, record_device

_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_DTYPES |= {torch.complex32, torch.complex64, torch.complex128}


@dataclass(slots=True)
class Gathered:
    """Tensors by slot, their position in the caller's list, and who takes each."""

    tensors: list[Any]  # None where there is nothing
    counted: bytes | None = None  # by slot; None counts all
    tables: list[tuple[Kernels, torch.device, _C.Table]] = field(default_factory=list)
    writable: list[_C.Table] = field(default_factory=list)  # the tables without their overlap
    odd: list[int] = field(default_factory=list)  # slots for plain torch operations
    missing: int = 0
    device: torch.device = CPU  # the first tensor's
    wide: bool = False  # whether any tensor is fp64
    half: bool = False  # whether any is fp16
    shards: Shards | None = None
    topology: Topology = ALONE


def chosen_backend(backend: str | None) -> str:
    if backend is not None:
        return backend_name(backend)
    name = _C.getenv("GRADNORM_BACKEND")  # os.environ takes ten times as long to find nothing
    return backend_name(name, "GRADNORM_BACKEND") if name else "auto"


def label(slot: int, names: Sequence[str] | None) -> str:
    return repr(names[slot]) if names else f"item {slot}"


def _check(item: Any, name: str) -> None:
    if not isinstance(item, Tensor):
        raise TypeError(f"{name} is a {type(item).__name__}, not a tensor{remedy(item)}")
    if item.dtype not in _DTYPES:
        raise TypeError(f"{name} holds {item.dtype}; convert it to fp16, bf16, fp32 or fp64")
    if item.is_nested or item.is_mkldnn:
        raise TypeError(f"{name} is a nested or MKL-DNN tensor; convert it to a dense tensor")


def gather(
    tensors: list[Any],
    backend: str | None,
    *,
    owners: Sequence[Any] = (),
    counted: bytes | None = None,
    group: Group = None,
    replicas: Group = None,
    names: Sequence[str] | None = None,
    write: bool = False,
    plain_torch: bool = False,
) -> Gathered:
    """`owners` are the parameters, by slot, when the tensors are their gradients."""
    backend = chosen_backend(backend)
    out = Gathered(tensors, counted)
    if not (sharded := starts_with_dtensor(tensors)):
        tables, odd, out.missing = _C.tabulate(tensors, counted, False)
    # Only a Clipper, which has names, can hold a plain buffer for a DTensor parameter.
    if sharded or odd or out.missing or names:
        out.shards = find_shards(tensors, owners)
    if out.shards or group is not None or replicas is not None:
        out.topology = Topology.of(out.shards.layouts if out.shards else (), group, replicas)
        out.tensors = out.shards.locals if out.shards else tensors
        out.counted = out.topology.counted(out.shards, counted, len(tensors))
        if out.shards or out.counted != counted:
            tables, odd, out.missing = _C.tabulate(out.tensors, out.counted, False)

    for slot in odd:
        tensor = out.tensors[slot]
        _check(tensor, label(slot, names))
        if backend != "auto":
            kernels_for(backend, tensor.device)
        out.wide |= tensor.dtype in (torch.float64, torch.complex128)
        out.half |= tensor.dtype in (torch.float16, torch.complex32)
    for table in tables:
        device = device_of(table.index)
        kernels = kernels_for(backend, device)
        out.wide |= table.wide
        out.half |= table.half
        if not len(table):
            continue
        writable = table.disjoint() if write else table
        if kernels and not plain_torch:
            out.tables.append((kernels, device, table))
            out.writable.append(writable)
        else:
            odd += table.slots()

    if odd:
        out.odd = [slot for slot in odd if out.tensors[slot].numel()]
    if out.missing == len(tensors) and out.topology.groups:  # so that the host need not wait
        out.device = record_device(out.topology.groups[0])
    for tensor in out.tensors:
        if tensor is not None:
            out.device = tensor.device
            if not tensor.is_meta:  # beside real tensors, meta ones have nothing to add
                out.odd = [slot for slot in out.odd if not out.tensors[slot].is_meta]
                break
    return out
