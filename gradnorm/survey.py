"""Gather, measure and join for named parameters: what a Clipper knows before it decides."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _C
from .backends.base import move, upload
from .stages import record
from .stages.gather import Gathered, gather
from .stages.join import announce_failure, join
from .stages.measure import Measured, measure
from .stages.roster import Entry
from .stages.topology import CPU, Group

GradOf = Callable[[str, Any], Tensor | None]


class Findings(NamedTuple):
    """The same on every rank. Figures are in the order of all ranks' names."""

    total: Tensor
    norms: Tensor | None
    present: Tensor | list[bool] | None
    faults: Tensor | None


def gradients_of(named: dict[str, Any], grad_of: GradOf | None) -> list[Any]:
    if grad_of is None:
        return _C.gradients_of(tuple(named.values()))
    return [grad_of(name, parameter) for name, parameter in named.items()]


class Survey:
    def __init__(
        self,
        named: dict[str, Any],
        own: Entry,
        agreed: Entry,
        p: float,
        per_parameter: bool,
        group: Group,
        replicas: Group,
        backend: str | None,
    ) -> None:
        self.p, self.per_parameter = p, per_parameter
        self.names = list(agreed.names)
        self._own_names, self._parameters = list(named), tuple(named.values())
        self._group, self._replicas, self._backend = group, replicas, backend
        self.home = self._parameters[0].device if named else CPU
        self._counted = None if all(own.names.values()) else bytes(own.names.values())
        # A parameter that no rank counts still has a norm of its own.
        self._measured = bytes(own.names[name] or not agreed.names[name] for name in named)
        self._places: Tensor | None = None
        if self._own_names != self.names:
            places = {name: place for place, name in enumerate(self.names)}
            self._places = torch.tensor(
                [places[n] for n in named], dtype=torch.int64, device=self.home
            )

    def gather(self, gradients: list[Any]) -> Gathered:
        gathered = gather(
            gradients,
            self._backend,
            owners=self._parameters,
            counted=self._counted,
            group=self._group,
            replicas=self._replicas,
            names=self._own_names,
            write=True,
        )
        if gathered.missing == len(gradients) and not gathered.topology.groups:
            warnings.warn(
                "the Clipper found no gradients. Call it after backward(), and construct it "
                "after anything that replaces the model's parameters",
                stacklevel=3,
            )
            gathered.device = self.home
        return gathered

    def measure(self, gathered: Gathered, overflows: list[Tensor]) -> Measured:
        """`overflows` are flags from an earlier scan, which count as an inf."""
        measured = measure(gathered, self.p, per_tensor=True)
        total = measured.total
        for flag in overflows:
            total = total + torch.where(move(flag, total.device).view(()) > 0, math.inf, 0.0)
        return measured._replace(total=total)

    def announce_failure(self) -> None:
        extra = len(self.names) * self.per_parameter
        announce_failure(
            self._parameters,
            self.p,
            self._group,
            self._replicas,
            1 + extra,
            len(self.names) + extra,
        )

    def join(self, gathered: Gathered, measured: Measured) -> Findings:
        total, _, own = measured
        assert own is not None
        present = [t is not None for t in gathered.tensors] if self.per_parameter else None
        if not gathered.topology.groups:
            return Findings(total, own, present, None)
        finite = own < math.inf
        norms = [total.view(1)]
        marks = [torch.full_like(own, record.rank_code()).masked_fill_(finite, 0)]
        if present is not None:
            adds = gathered.topology.counted(gathered.shards, self._measured, len(own))
            assert adds is not None
            adds_here, held = upload(adds + bytes(present), own.device).view(2, len(own))
            norms.append(self._spread(own.masked_fill(finite & (adds_here == 0), 0)))
            marks.append(held.double())
        joined = join(gathered, self.p, torch.cat(norms), torch.cat(list(map(self._spread, marks))))
        if present is None:
            return Findings(joined.norms[0], None, None, joined.marks)
        faults, holders = joined.marks.view(2, len(self.names))
        return Findings(joined.norms[0], joined.norms[1:], holders, faults)

    def _spread(self, values: Tensor) -> Tensor:
        """From this rank's order to that of all names, with 0 for those held elsewhere."""
        if self._places is None:
            return values
        self._places = move(self._places, values.device)
        return values.new_zeros(len(self.names)).index_copy_(0, self._places, values)

    def own(self, values: Tensor) -> Tensor:
        """From the order of all names to this rank's."""
        if self._places is None:
            return values.contiguous()
        return values.index_select(0, move(self._places, values.device))
