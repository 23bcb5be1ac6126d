"""The path of every gradient: gather, measure and join here, then the caller's decide and apply.

The drop-ins, the Clipper and the checks all read gradients through a Pipeline.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _C
from .arguments import Number
from .backends import chosen_backend, kernels_for
from .backends.base import Kernels
from .distributed import wire as wires
from .distributed.collectives import all_reduce
from .distributed.failures import RanksFailed
from .distributed.names import Names
from .distributed.shards import find_shards, has_dtensor, require_settled
from .distributed.topology import Group, Topology
from .stages.fingerprint import fingerprints
from .stages.gather import Activity, Gathered, gather
from .stages.join import (
    Joined,
    Terms,
    join,
    join_header,
    join_without_gradients,
    raise_unless_ok,
    read_header,
)
from .stages.measure import Measured, measure
from .tensors import CPU, device_of, first_device, is_capturing, move

GradOf = Callable[[str, Any], Tensor | None]


def gradients_of(named: dict[str, Any], grad_of: GradOf | None) -> Sequence[Any]:
    if grad_of is None:
        return _C.gradients_of(tuple(named.values()))
    return [grad_of(name, parameter) for name, parameter in named.items()]


# No step has this signature, so a rank that sends it meets only ranks that do the same.
_NAMES_CHANGED = -7


@dataclass(kw_only=True)
class Pipeline:
    """What to measure, and with which ranks."""

    items: tuple[Any, ...] = ()  # the caller's list; a position in it is a slot
    of_parameters: bool = False  # whether the items are parameters, or the tensors themselves
    p: float = 2.0
    backend: str | None = None
    group: Group = None
    replicas: Group = None
    counted: bytes | None = None  # by slot, whether it enters the norm; None counts all
    # The names that count on each rank for want of a wrapper, until they are seen to be no copies.
    # With each comes its slot, if this rank has it.
    taken_as_own: dict[str, int | None] = field(default_factory=dict)
    labels: Sequence[str] = ()  # by slot, for errors
    names: Names | None = None  # given these, it finds out which tensors hold NaN or inf
    per_parameter: bool = False  # whether ranks also exchange each name's norm
    tail: int = 0  # how many numbers of the history's travel at the end of the all-reduce
    limit: Number = 1.0  # a drop-in's threshold, which the ranks compare

    def tensors(self) -> Sequence[Any]:
        return _C.gradients_of(self.items) if self.of_parameters else list(self.items)

    def gather(self, tensors: Sequence[Any], *, write: bool) -> Gathered:
        return gather(
            tensors,
            self.backend,
            parameters=self.items if self.of_parameters else (),
            counted=self.counted,
            group=self.group,
            replicas=self.replicas,
            names=self.labels,
            write=write,
            without_kernels=self.p <= 0,
        )

    def terms(
        self, limit: Number | None = None, loss_scale: Number = 1.0, signature: int = 0
    ) -> Terms:
        """Return the buffer layout and the settings that the ranks compare in their all-reduce."""
        p = self.p if 0 < self.p <= math.inf else 2.0  # a bad order is about to be reported
        names = len(self.names.all) if self.names else 0
        wire = wires.wire_for(p, names=names, per_name=self.per_parameter)
        size = wires.size_of(wire) + self.tail if self.names else wires.COMMON_SIZE
        return Terms(wire, size, self.limit if limit is None else limit, loss_scale, signature)

    def before_measure(self, gathered: Gathered, terms: Terms | None = None) -> None:
        if self.p <= 0 and gathered.topology.groups:
            raise ValueError(f"across ranks norm_type must be above 0, not {self.p}")
        if gathered.shards:
            require_settled(gathered.shards, gathered.topology, self.labels)
        # Summing Partial gradients is a collective, which a rank that lacks them would not join.
        if gathered.shards and gathered.shards.partial and gathered.topology.mesh_groups:
            join_header(gathered, terms or self.terms(), groups=gathered.topology.mesh_groups)

    def measure(
        self, gathered: Gathered, terms: Terms | None = None, *, keeps_chunks: bool = False
    ) -> Measured:
        self.before_measure(gathered, terms)
        per_tensor = keeps_chunks or self.names is not None
        return measure(gathered, self.p, per_tensor, keeps_chunks=keeps_chunks)

    def join(
        self,
        gathered: Gathered,
        measured: Measured,
        terms: Terms | None = None,
        begun: list["dist.ProcessGroup"] | None = None,
        *,
        waits: bool = False,
        tail: Tensor | None = None,
    ) -> Joined:
        """All-reduce the norms. Each group whose all-reduce has begun is added to `begun`."""
        terms, sources = terms or self.terms(), None
        if self.names:
            if self.taken_as_own and not is_capturing():
                join_header(gathered, terms, groups=gathered.topology.groups)  # meets failed ranks
                self._refuse_copies(gathered, measured)
            counts = gathered.topology.counted_here(
                self.names.measured,
                layout_of=gathered.shards.layout_of if gathered.shards else None,
                slots=len(gathered.tensors),
            )
            sources = self.names.sources(counts or b"", gathered.place().device)
        return join(gathered, measured, terms, sources, begun, waits=waits, tail=tail)

    def _refuse_copies(self, gathered: Gathered, measured: Measured) -> None:
        """Raise if a gradient that counts on each rank has the same bits on all of them.

        It may then be a copy that the user averages. Each is looked at until it is first not zero.
        """
        assert measured.norms is not None
        norms, rows = measured.norms.tolist(), []
        for slot in self.taken_as_own.values():
            tells = slot is not None and 0 < norms[slot] < math.inf
            bits = int(fingerprints([gathered.tensors[slot]], "auto")) if tells else 0  # type: ignore[index]
            rows.append([tells, bits, ~bits])
        table = torch.tensor(rows, dtype=torch.int64, device="cpu")
        table = all_reduce(table, [self.group], maximum=True, near=gathered.near)  # type: ignore[list-item]
        for name, (tells, largest, least) in zip([*self.taken_as_own], move(table, CPU).tolist()):
            if tells and largest == ~least:
                raise RanksFailed(
                    f"no wrapper averages {name!r}, so it would count once for each rank, but all "
                    "have the same gradient. Pass `counted`, which says whose copies enter the norm"
                )
            if tells:
                del self.taken_as_own[name]

    def groups(self) -> tuple["dist.ProcessGroup", ...]:
        """Return the process groups to notify, even if gather raised on this rank."""
        parameters = self.items if self.of_parameters else ()
        try:
            shards = find_shards(self.tensors(), parameters)
        except (ValueError, RuntimeError):  # the gradients are at fault, so the parameters decide
            shards = find_shards([None] * len(parameters), parameters)
        if not shards and self.group is None and self.replicas is None:
            return ()
        with_copies = bool(parameters or (shards and shards.partial))
        layouts = shards.layouts if shards else ()
        return Topology.of(layouts, self.group, self.replicas, with_copies=with_copies).groups

    def groups_if_known(self) -> tuple["dist.ProcessGroup", ...]:
        try:
            return self.groups()
        except (TypeError, ValueError):
            return ()  # the groups themselves are at fault, so no rank can be told

    def join_as_failed(self, *, begun: int = 0) -> Tensor | None:
        """Tell the ranks that wait in `join`, but for those of the first `begun` groups."""
        groups, near = self.groups_if_known()[begun:], first_device(self.items)
        return join_without_gradients(groups, self.terms(1.0), near=near, failed=True)

    def require_names_changed_everywhere(self) -> None:
        """Raise on all ranks, unless all make this call in place of their next `join`."""
        terms, near = self.terms(1.0, signature=_NAMES_CHANGED), first_device(self.items)
        buffer = join_without_gradients(self.groups(), terms, near=near, failed=False)
        try:
            if buffer is not None:
                raise_unless_ok(read_header(buffer))
        except RanksFailed as error:
            error.buffer = buffer
            raise


# The short path. The host's time is most of the cost of clipping a small model, so the common call
# runs the same kernels in fewer Python steps.


def gather_one(
    items: tuple[Any, ...], *, of_parameters: bool, p: float, backend: str | None, write: bool
) -> tuple[Kernels, _C.OneTable] | None:
    """Gather plain tensors that are on one device. For any others, do nothing and return None."""
    if not Activity.has_gathered:  # each write to a class empties Python's cache of its attributes
        Activity.has_gathered = True
    name = chosen_backend(backend)
    threads = torch.get_num_threads() if name in ("auto", "cpu") else 1
    table = _C.gather_one(items, of_parameters, write, p, threads)
    if table is None or (table.lacks_subclass and has_dtensor(items)):
        return None
    kernels = kernels_for(name, device_of(table.index))
    return None if kernels is None else (kernels, table)
