"""The path of every gradient: gather, measure and join here, then the caller's decide and apply.

The drop-ins, the Clipper and the checks all read gradients through a Pipeline.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from . import _C
from .arguments import Number
from .backends import chosen_backend, kernels_for
from .distributed.names import Names
from .distributed.shards import has_dtensor, topology_of
from .distributed.topology import Group
from .stages.apply import bump_versions
from .stages.gather import Gathered, gather
from .stages.join import Joined, join, join_as_failed
from .stages.measure import Measured, measure
from .tensors import device_of

GradOf = Callable[[str, Any], Tensor | None]


def gradients_of(named: dict[str, Any], grad_of: GradOf | None) -> list[Any]:
    if grad_of is None:
        return _C.gradients_of(tuple(named.values()))
    return [grad_of(name, parameter) for name, parameter in named.items()]


@dataclass(slots=True, kw_only=True)
class Pipeline:
    """What to measure, and with which ranks."""

    items: Sequence[Any] = ()  # the caller's list; a position in it is a slot
    of_parameters: bool = False  # whether the items are parameters, or the tensors themselves
    p: float = 2.0
    backend: str | None = None
    group: Group = None
    replicas: Group = None
    counted: bytes | None = None  # by slot, whether it enters the norm; None counts all
    names: Names | None = None  # given these, it finds out which tensors hold NaN or inf
    per_parameter: bool = False  # whether ranks also exchange each name's norm

    def tensors(self) -> list[Any]:
        return _C.gradients_of(tuple(self.items)) if self.of_parameters else list(self.items)

    def gather(self, tensors: list[Any], *, write: bool) -> Gathered:
        return gather(
            tensors,
            self.backend,
            parameters=self.items if self.of_parameters else (),
            counted=self.counted,
            group=self.group,
            replicas=self.replicas,
            names=self.names.own if self.names else None,
            write=write,
            without_kernels=self.p <= 0,
        )

    def measure(self, gathered: Gathered) -> Measured:
        if self.p <= 0 and gathered.topology.groups:
            raise ValueError(f"across ranks norm_type must be above 0, not {self.p}")
        return measure(gathered, self.p, per_tensor=self.names is not None)

    def join(self, gathered: Gathered, measured: Measured) -> Joined:
        return join(
            gathered, measured, p=self.p, names=self.names, per_parameter=self.per_parameter
        )

    def join_as_failed(self, _: Exception) -> None:
        """For `sharing_failure`, around everything that comes before `join`."""
        try:
            topology = topology_of(self.items, self.group, self.replicas)
        except (TypeError, ValueError):
            return  # the groups themselves are at fault, so no rank can be told
        join_as_failed(topology, p=self.p, names=self.names, per_parameter=self.per_parameter)

    def clip_one_table(self, tensors: list[Any], limit: Number | None) -> Tensor | None:
        """All stages in one call of the backend, for plain tensors on one device of one rank.

        The host's time is most of the cost of clipping a small model. Returns the norm, or None
        with nothing done if the call is of another kind. Without `limit` it only reads.
        """
        if self.group is not None or self.counted is not None or self.p <= 0:
            return None
        tables, fallback, missing = _C.tabulate(tensors, None, False)
        if fallback or len(tables) != 1 or (missing and has_dtensor(self.items)):
            return None
        (table,) = tables
        device = device_of(table.index)
        kernels = kernels_for(chosen_backend(self.backend), device)
        if kernels is None or not table.chunks:
            return None
        if not (limit is None or isinstance(limit, float) or limit.device == device):
            return None
        norm = kernels.clip(table, self.p, limit)
        if limit is not None:
            bump_versions(tensors, missing)
        return norm
