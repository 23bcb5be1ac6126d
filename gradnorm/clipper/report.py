"""What a Clipper found and did in one step."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..diagnose.layers import layer_of
from ..distributed import wire
from ..naming import plain_name
from ..stages.decide import Outcome
from ..stepping.details import Details, Labels
from ..tensors import move


class GroupFigures(NamedTuple):
    """One group in one step. Where thresholds are by parameter, these are the smallest.

    Attributes:
        norm: the group's norm before clipping.
        max_norm: its threshold.
        coefficient: the factor that it was given.
    """

    norm: float
    max_norm: float
    coefficient: float


class Statistics(NamedTuple):
    """One gradient before clipping and without the loss scale, over all of its shards.

    Attributes:
        norm: its norm.
        max_abs: its largest magnitude, which is NaN if it holds one.
        zeros: how many of its elements are zero.
        nonfinite: how many are NaN or inf.
        elements: how many it has.
    """

    norm: float
    max_abs: float
    zeros: int
    nonfinite: int
    elements: int


def _combined(norms: list[float], p: float) -> float:
    if any(map(math.isnan, norms)):
        return math.nan
    peak = max(norms)
    if p == math.inf or not 0 < peak < math.inf:
        return peak
    return peak * math.fsum((norm / peak) ** p for norm in norms) ** (1 / p)


def _is_absent(norm: float) -> bool:
    return norm == 0 and math.copysign(1, norm) < 0


class _OnHost(NamedTuple):
    total_norm: float
    skipped: float
    max_norms: list[float]
    coefficients: list[float]
    groups: dict[str, GroupFigures]
    norms: dict[str, float]
    zeros: list[float]
    weights: dict[str, float]


@dataclass(frozen=True, eq=False)
class Report:
    """One step of a Clipper. Its methods wait for the device.

    The fields are tensors on the gradients' device, and later steps leave them alone.

    Attributes:
        total_norm: the norm of all gradients before clipping, without the loss scale.
        max_norm: the threshold. It has an entry for each of `names` under a per-parameter policy,
            and otherwise one for each of `groups()` if there are any.
        coefficient: the factor, shaped like `max_norm`. It is 1 if a gradient held NaN or inf,
            and NaN on a poisoned step.
        found_nonfinite: whether a gradient held NaN or inf, or the norm itself overflowed.
        skipped: whether the optimizer must not step, for that reason or for a spike.
    """

    total_norm: Tensor
    max_norm: Tensor
    coefficient: Tensor
    found_nonfinite: Tensor
    skipped: Tensor
    _details: Details = field(repr=False)

    def __getattr__(self, name: str) -> Tensor:
        """Make a field's view when it is first used. Five views would cost more than the step."""
        if name.startswith("_") or name not in self.__dataclass_fields__:
            raise AttributeError(f"a Report has no {name!r}")
        vars(self)[name] = tensor = move(self._details.view(name), self._details.device)
        return tensor

    @property
    def names(self) -> list[str]:
        """The parameters of all ranks."""
        return list(self._details.labels.names)

    def norms(self) -> dict[str, float]:
        """Each gradient's norm before clipping. Needs `per_parameter=True`.

        Returns:
            Names to norms, without the parameters that had no gradient.
        """
        if not self._details.labels.has_norms:
            raise RuntimeError("norms() needs Clipper(..., per_parameter=True)")
        return self._fetch().norms

    def statistics(self) -> dict[str, Statistics]:
        """Each gradient's figures before clipping. Needs `statistics=True`.

        Returns:
            Names to `norm`, `max_abs`, `zeros`, `nonfinite` and `elements`, without the parameters
            that had no gradient.
        """
        details = self._details
        if details.tallies is None:
            raise RuntimeError("statistics() needs Clipper(..., statistics=True)")
        norms = details.norms()
        # float64 holds a count exactly, so that one copy brings all.
        columns = [norms, *(move(each, norms.device).double() for each in details.tallies)]
        rows = zip(details.labels.names, torch.stack(columns, 1).tolist())
        return {
            name: Statistics(norm, max_abs, *map(int, counts))
            for name, (norm, max_abs, *counts) in rows
            if not _is_absent(norm)
        }

    def micro_batch_norms(self) -> list[float]:
        """The norm of each backward pass of this step on this rank. Needs `micro_batches=True`.

        Returns:
            The norms in order, without the loss scale, and before any sum or all-reduce.
        """
        if (passes := getattr(self._details, "passes", None)) is None:  # older pickles lack it
            raise RuntimeError("micro_batch_norms() needs Clipper(..., micro_batches=True)")
        norms = [norm for norm in passes.own.tolist() if norm != -1]
        if len(norms) == len(passes.own) - 1:
            raise RuntimeError(f"micro_batches keeps fewer than {len(norms)} passes of a step")
        return norms

    def groups(self) -> dict[str, GroupFigures]:
        """The figures of each group, under `PerGroup` or parameter groups with a "max_norm".

        Returns:
            Each pattern or parameter group, and then "default", to its `norm`, `max_norm` and
            `coefficient`. Without groups it is empty.
        """
        return self._fetch().groups

    def nonfinite(self, ranks: bool = False) -> Any:
        """The parameters whose gradients held NaN or inf.

        Args:
            ranks: whether to say on which ranks.

        Returns:
            A list of names or, with `ranks`, a dict of names to lists of ranks.
        """
        details, names = self._details, self._details.labels.names
        found, here = {}, [details.others] if details.others else []
        if details.faults is not None:
            codes = zip(names, details.faults.tolist())
            found = {n: wire.ranks_in(code, dist.get_world_size()) for n, code in codes if code}
        else:
            here.insert(0, (list(names), details.norms()))
        me = dist.get_rank() if dist.is_initialized() else 0
        for listed, norms in here:
            found |= {n: [me] for n, norm in zip(listed, norms.tolist()) if not norm < math.inf}
        return found if ranks else list(found)

    def metrics(
        self, prefix: str = "grad/", layer_of: Callable[[str], str] = layer_of
    ) -> dict[str, float]:
        """Floats for a logger, fetched with one copy.

        Args:
            prefix: the start of every key.
            layer_of: gives the layer of a parameter's name, which comes without wrappers' prefixes.

        Returns:
            "norm", "skipped", and the smallest "max_norm" and "coefficient". With groups, also
            each one's figures under "group/", and with `per_parameter` each layer's norm under
            "layer/". With `statistics`, "zero_share" is the share of all elements that are zero,
            and "zero_gradients" counts the gradients that are all zeros. Every 16th step has
            "weight_norm", and "update_ratio" from a sample of this rank's weights.
        """
        host = self._fetch()
        found = {
            "norm": host.total_norm,
            "max_norm": min(host.max_norms),
            "coefficient": min(host.coefficients),
            "skipped": host.skipped,
        }
        if host.zeros:
            found["zero_share"], found["zero_gradients"] = host.zeros
        found |= host.weights
        for label, figures in host.groups.items():
            found |= {f"group/{label}/{key}": value for key, value in figures._asdict().items()}
        layers = defaultdict(list)
        for name, norm in host.norms.items():
            layers[layer_of(plain_name(name))].append(norm)
        p = self._details.labels.p
        found |= {f"layer/{layer}": _combined(members, p) for layer, members in layers.items()}
        return {prefix + key: value for key, value in found.items()}

    def _fetch(self) -> _OnHost:
        labels, outcome = self._details.labels, self._details.outcome
        wanted = len(labels.groups) + len(labels.names) * labels.has_norms
        zeros = self._zeros()
        parts = outcome.flags[1:], outcome.values, outcome.figures[1:][:wanted], *zeros
        # A report that 0.2 pickled has no weights.
        ratio, weight_norms = getattr(self._details, "weights", None) or (None, None)
        sampled = [x.reshape(-1) for x in (weight_norms, ratio) if x is not None]
        joined = torch.cat([part.to(parts[0].device, torch.float64) for part in (*parts, *sampled)])
        skipped, total_norm, *rest = joined.tolist()
        weights = {} if ratio is None else {"update_ratio": rest.pop()}
        if weight_norms is not None:
            weights["weight_norm"] = _combined(
                [abs(rest.pop()) for _ in range(weight_norms.numel())], labels.p
            )
        zero_figures = [rest.pop() for _ in zeros][::-1]
        size = len(outcome.values) // 2
        max_norms, coefficients, norms = rest[:size], rest[size : 2 * size], rest[2 * size :]
        entries = labels.members or [[group] for group in range(len(labels.groups))]
        groups = {
            label: GroupFigures(
                norm,
                max_norm=min((max_norms[at] for at in own), default=math.inf),
                coefficient=min((coefficients[at] for at in own), default=1.0),
            )
            for label, norm, own in zip(labels.groups, norms, entries)
        }
        by_name = zip(labels.names, norms[len(groups) :])
        present = {name: norm for name, norm in by_name if not _is_absent(norm)}
        return _OnHost(
            total_norm, skipped, max_norms, coefficients, groups, present, zero_figures, weights
        )

    def _zeros(self) -> list[Tensor]:
        """Return the share of zeros and the count of all-zero gradients, if they were tallied."""
        if (tallies := self._details.tallies) is None:
            return []
        share = tallies.zeros.sum().double() / tallies.elements.sum().clamp(min=1)
        count = ((tallies.max_abs == 0) & (tallies.elements > 0)).sum()
        return [move(each.view(1), self.total_norm.device) for each in (share, count)]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(self._details, Details):
            return
        # The first release (1f2d543) pickled its details as a tuple.
        names, p, norms, present, faults, has_norms = state["_details"]
        details = Details(Labels(names, p, has_norms), self.total_norm.device, faults=faults)
        norms = self.total_norm.new_zeros(0) if norms is None else norms
        if present is not None:
            norms = norms.where(torch.as_tensor(present, device=norms.device) != 0, -0.0)
        thresholds = torch.broadcast_tensors(self.max_norm, self.coefficient)
        written = (
            torch.cat([self.total_norm.view(1).double(), norms]),
            torch.cat([tensor.reshape(-1) for tensor in (self.total_norm, *thresholds)]),
            torch.stack([self.found_nonfinite, self.skipped]),
        )
        details.outcome = Outcome(written, one_threshold=not thresholds[0].ndim)
        vars(self)["_details"] = details


def report_of(details: Details) -> Report:
    report = object.__new__(Report)
    vars(report)["_details"] = details
    return report


def summary_of(report: Report) -> dict[str, float]:
    """Return the norm, the smallest coefficient and the skip, without the work of `metrics`."""
    outcome = report._details.outcome
    skipped, norm, *rest = torch.cat([outcome.flags[1:], outcome.values]).tolist()
    return {"norm": norm, "coefficient": min(rest[len(rest) // 2 :]), "skipped": skipped}


def describe_faults(report: Report, most: int = 10) -> str:
    across_ranks = report._details.faults is not None
    found = report.nonfinite(ranks=True)
    if not found:
        norm = report.total_norm.item()
        where = " that the Clipper was given" if across_ranks else ""
        return f"the norm is {norm}, although no gradient{where} holds NaN or inf"
    places = [
        repr(name) + (f" on {wire.describe_ranks(ranks)}" if across_ranks else "")
        for name, ranks in list(found.items())[:most]
    ]
    more = f" and {len(found) - most} more" if len(found) > most else ""
    return f"NaN or inf in the gradients of {', '.join(places)}{more}"


def describe_skip(report: Report) -> str:
    if report.found_nonfinite:
        return describe_faults(report, most=2)
    return f"the norm {report.total_norm.item():.4g} is a spike"
