"""Stage 1, gather: sorts tensors into a table for each device, and those that fit none.

Every refusal happens here, before anything is written.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C
from ..arguments import remedy
from ..backends import chosen_backend, kernels_for
from ..backends.base import Kernels
from ..distributed.collectives import collective_device
from ..distributed.shards import Shards, find_shards, starts_with_dtensor
from ..distributed.topology import ALONE, Group, Topology
from ..tensors import CPU, FP64_DTYPES, device_of, first_device, is_freed

_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_DTYPES |= {torch.complex32, torch.complex64, torch.complex128}


class Activity:
    """Lets `install()` notice that no gradient ever arrives."""

    has_gathered = False


class Place(NamedTuple):
    """Where the join and decide kernels run."""

    kernels: Kernels
    device: torch.device


def place_on(device: torch.device, backend: str | None = None) -> Place:
    """Choose this backend's kernels on the device, or else any that run there, or else the CPU."""
    kernels = None
    with suppress(RuntimeError):
        kernels = kernels_for(chosen_backend(backend), device)
    kernels = kernels or kernels_for("auto", device)
    return Place(kernels, device) if kernels else place_on(CPU)


class Part(NamedTuple):
    """The tensors of one device that its kernels take."""

    kernels: Kernels
    device: torch.device
    table: _C.Table
    writable: _C.Table  # the same, with memory that several tensors share listed once


@dataclass(slots=True)
class Gathered:
    """Tensors by slot, their position in the caller's list, and who takes each."""

    tensors: Sequence[Any]  # None where there is nothing
    counted: bytes | None = None  # by slot, whether it enters this rank's norm; None counts all
    parts: list[Part] = field(default_factory=list)
    fallback: list[int] = field(default_factory=list)  # the slots for plain torch operations
    missing: int = 0  # how many tensors are None
    device: torch.device = CPU  # the first tensor's
    near: torch.device = CPU  # across ranks, the parameters' device, which collectives prefer
    has_fp64: bool = False
    has_fp16: bool = False
    shards: Shards | None = None
    topology: Topology = ALONE
    backend: str = "auto"

    def place(self) -> Place:
        if self.parts and self.parts[0].device == self.device:
            return Place(self.parts[0].kernels, self.device)
        return place_on(self.device, self.backend)

    def may_overlap(self) -> bool:
        """False if no two tensors share memory. It needs tables that were gathered for a write."""
        trimmed = (part.writable.rows() != part.table.rows() for part in self.parts)
        return bool(self.fallback) or any(trimmed)


def _check(item: Any, name: str) -> None:
    if not isinstance(item, Tensor):
        raise TypeError(f"{name} is a {type(item).__name__}, not a tensor{remedy(item)}")
    if item.dtype not in _DTYPES:
        raise TypeError(f"{name} holds {item.dtype}; convert it to fp16, bf16, fp32 or fp64")
    if item.is_nested or item.is_mkldnn:
        raise TypeError(f"{name} is a nested or MKL-DNN tensor; convert it to a dense tensor")
    if is_freed(item):
        raise ValueError(f"the storage of {name} was freed; call gradnorm before it is offloaded")


def gather(
    tensors: Sequence[Any],
    backend: str | None,
    *,
    parameters: Sequence[Any] = (),
    counted: bytes | None = None,
    group: Group = None,
    replicas: Group = None,
    names: Sequence[str] | None = None,
    write: bool = False,
    without_kernels: bool = False,
    as_bytes: bool = False,
) -> Gathered:
    """Sort the tensors by who takes them, and find the ranks that share them.

    `parameters` are by slot, when the tensors are their gradients. `names` are for errors. With
    `as_bytes` any dtype is taken, and only row-major tensors go into a table.
    """
    Activity.has_gathered = True
    backend = chosen_backend(backend)
    out = Gathered(tensors, counted, backend=backend)
    if not (sharded := starts_with_dtensor(tensors)):
        tables, fallback, out.missing = _C.tabulate(tensors, counted, as_bytes)
    # With `names` it is a Clipper's call, whose grad_of may give plain buffers for DTensors.
    if sharded or fallback or out.missing or names:
        out.shards = find_shards(tensors, parameters)
    if out.shards or group is not None or replicas is not None:
        out.topology = Topology.of(
            out.shards.layouts if out.shards else (),
            group,
            replicas,
            with_copies=bool(parameters or (out.shards and out.shards.partial)),
        )
        out.tensors = out.shards.locals if out.shards else tensors
        layouts = out.shards.layout_of if out.shards else None
        out.counted = out.topology.counted_here(counted, layout_of=layouts, slots=len(tensors))
        if out.shards or out.counted != counted:
            tables, fallback, out.missing = _C.tabulate(out.tensors, out.counted, as_bytes)

    for slot in () if as_bytes else fallback:
        tensor = out.tensors[slot]
        _check(tensor, repr(names[slot]) if names else f"item {slot}")
        if backend != "auto":
            kernels_for(backend, tensor.device)
        out.has_fp64 |= tensor.dtype in FP64_DTYPES
        out.has_fp16 |= tensor.dtype in (torch.float16, torch.complex32)
    for table in tables:
        device = device_of(table.index)
        kernels = kernels_for(backend, device)
        out.has_fp64 |= table.has_fp64
        out.has_fp16 |= table.has_fp16
        if not len(table):
            continue
        writable = table.disjoint() if write else table
        if kernels and not without_kernels:
            out.parts.append(Part(kernels, device, table, writable=writable))
        else:
            fallback += table.slots()

    if fallback:
        out.fallback = [slot for slot in fallback if out.tensors[slot].numel()]
    if out.topology.groups:
        out.near = first_device(parameters)
        if out.missing == len(tensors):  # a result on the CPU would make the host wait for NCCL
            out.device = collective_device(out.topology.groups[0], out.near)
    for slot in range(len(tensors)):  # iterating would make an object for every gradient
        if (tensor := out.tensors[slot]) is not None:
            out.device = tensor.device
            if not tensor.is_meta:  # beside real tensors, meta ones have nothing to add
                out.fallback = [slot for slot in out.fallback if not out.tensors[slot].is_meta]
                break
    return out
