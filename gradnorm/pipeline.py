"""The path of every gradient: gather, measure and join here, then the caller's decide and apply.

The drop-ins, the Clipper and the checks all read gradients through a Pipeline.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _C
from .arguments import Number
from .backends import chosen_backend, kernels_for
from .backends.base import Kernels
from .backends.torch_ops import combine
from .distributed import wire as wires
from .distributed.flat_shards import are_first_copies
from .distributed.names import Names
from .distributed.shards import find_shards, has_dtensor
from .distributed.topology import Group, Topology, process_group
from .stages.gather import Activity, Gathered, gather
from .stages.join import Joined, Terms, join, join_header, join_without_gradients
from .stages.measure import Measured, measure
from .tensors import device_of, first_device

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
    # For each name that may be a copy or an expert under FSDP1, its slot if this rank has it.
    maybe_own: Sequence[int | None] = ()
    labels: Sequence[str] = ()  # by slot, for errors
    names: Names | None = None  # given these, it finds out which tensors hold NaN or inf
    per_parameter: bool = False  # whether ranks also exchange each name's norm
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
        size = wires.size_of(wire) if self.names else wires.COMMON_SIZE
        return Terms(wire, size, self.limit if limit is None else limit, loss_scale, signature)

    def before_measure(self, gathered: Gathered, terms: Terms | None = None) -> None:
        if self.p <= 0 and gathered.topology.groups:
            raise ValueError(f"across ranks norm_type must be above 0, not {self.p}")
        # Summing Partial gradients is a collective, which a rank that lacks them would not join.
        if gathered.shards and gathered.shards.partial and gathered.topology.mesh_groups:
            join_header(gathered, terms or self.terms(), groups=gathered.topology.mesh_groups)

    def measure(self, gathered: Gathered, terms: Terms | None = None) -> Measured:
        self.before_measure(gathered, terms)
        return measure(gathered, self.p, per_tensor=self.names is not None)

    def join(
        self,
        gathered: Gathered,
        measured: Measured,
        terms: Terms | None = None,
        begun: list["dist.ProcessGroup"] | None = None,
    ) -> Joined:
        """All-reduce the norms. Each group whose all-reduce has begun is added to `begun`."""
        terms, sources = terms or self.terms(), None
        if (size := wires.size_of(terms.wire)) > terms.size:  # a very high order
            join_header(gathered, terms, groups=gathered.topology.groups)
            terms = terms._replace(size=size)
        if self.names:
            measured_here = self.names.measured
            if self.maybe_own:
                join_header(gathered, terms, groups=gathered.topology.groups)  # meets failed ranks
                measured, measured_here = self._without_copies(measured, measured_here)
            counts = gathered.topology.counted_here(
                measured_here,
                layout_of=gathered.shards.layout_of if gathered.shards else None,
                slots=len(gathered.tensors),
            )
            sources = self.names.sources(counts or b"", gathered.place().device)
        return join(gathered, measured, terms, sources, begun)

    def _without_copies(self, measured: Measured, counts: bytes) -> tuple[Measured, bytes]:
        """Count each `maybe_own` gradient on the first rank that has that very gradient."""
        assert measured.norms is not None
        slots = [-1 if slot is None else slot for slot in self.maybe_own]
        norms = torch.cat([measured.norms, measured.norms.new_zeros(1)])[slots]
        firsts = are_first_copies(norms, process_group(self.group))  # type: ignore[arg-type]
        copies = {slot for slot, is_first in zip(slots, firsts) if not is_first}
        total = combine(torch.cat([measured.total.view(1), norms[firsts]]), self.p)
        counts = bytes(each and slot not in copies for slot, each in enumerate(counts))
        return measured._replace(total=total), counts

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

    def join_as_failed(self, _: BaseException, *, begun: int = 0) -> None:
        """Make the ranks raise that wait in `join`, but for those of the first `begun` groups."""
        groups = self.groups_if_known()[begun:]
        join_without_gradients(groups, self.terms(1.0), near=first_device(self.items), failed=True)

    def require_names_changed_everywhere(self) -> None:
        """Raise on all ranks, unless all make this call in place of their next `join`."""
        terms = self.terms(1.0, signature=_NAMES_CHANGED)
        join_without_gradients(self.groups(), terms, near=first_device(self.items), failed=False)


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
