"""What a Clipper found and did in one step."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..distributed import wire


class Details(NamedTuple):
    """Figures for each name, which stay on the device until somebody asks."""

    names: Sequence[str]
    p: float
    norms: Tensor | None  # float64
    present: Tensor | Sequence[bool] | None  # whether there was a gradient
    faults: Tensor | None  # across ranks: the code of those that held NaN or inf, or 0
    wanted: bool  # whether the user asked for `norms`


def layer_of(name: str) -> str:
    """Up to the first number, as in "blocks.3", or else the module that holds the parameter."""
    parts = name.split(".")
    end = next((at + 1 for at, part in enumerate(parts) if part.isdigit()), len(parts) - 1)
    return ".".join(parts[:end]) or name


def _combined(norms: list[float], p: float) -> float:
    if any(map(math.isnan, norms)):
        return math.nan
    peak = max(norms)
    if p == math.inf or not 0 < peak < math.inf:
        return peak
    return peak * math.fsum((norm / peak) ** p for norm in norms) ** (1 / p)


@dataclass(frozen=True, eq=False)
class Report:
    """Its fields are tensors on the gradients' device, and later steps leave them alone."""

    total_norm: Tensor  # before clipping, without the loss scale
    max_norm: Tensor  # like `coefficient`, one for each of `names` under a per-parameter policy
    coefficient: Tensor  # 1 for a skipped step and NaN for a poisoned one
    found_nonfinite: Tensor
    skipped: Tensor  # whether the optimizer must not step
    _details: Details = field(repr=False)

    @property
    def names(self) -> list[str]:
        """The parameters of all ranks."""
        return list(self._details.names)

    def norms(self) -> dict[str, float]:
        """The norm of each gradient before clipping. Needs `per_parameter=True`."""
        if not self._details.wanted:
            raise RuntimeError("norms() needs Clipper(..., per_parameter=True)")
        return self._fetch([])[1]

    def nonfinite(self, ranks: bool = False) -> Any:
        """The names whose gradients held NaN or inf or, with `ranks`, a dict of names to ranks."""
        names, _, norms, _, faults, _ = self._details
        if faults is not None:
            codes = zip(names, faults.tolist())
            found = {n: wire.ranks_in(code, dist.get_world_size()) for n, code in codes if code}
        else:
            assert norms is not None
            me = dist.get_rank() if dist.is_initialized() else 0
            found = {n: [me] for n, norm in zip(names, norms.tolist()) if not norm < math.inf}
        return found if ranks else list(found)

    def metrics(
        self, prefix: str = "grad/", layer_of: Callable[[str], str] = layer_of
    ) -> dict[str, float]:
        """Floats for a logger, fetched with one copy. `per_parameter` adds each layer's norm."""
        scalars = {
            "norm": self.total_norm,
            "max_norm": self.max_norm.min(),
            "coefficient": self.coefficient.min(),
            "skipped": self.skipped,
        }
        values, norms = self._fetch(list(scalars.values()))
        layers = defaultdict(list)
        for name, norm in norms.items():
            layers[layer_of(name)].append(norm)
        return {prefix + key: value for key, value in zip(scalars, values)} | {
            f"{prefix}layer/{layer}": _combined(members, self._details.p)
            for layer, members in layers.items()
        }

    def _fetch(self, scalars: list[Tensor]) -> tuple[list[float], dict[str, float]]:
        names, _, norms, present, _, wanted = self._details
        parts = [*scalars, *(t for t in (norms, present) if wanted and isinstance(t, Tensor))]
        values = torch.cat([part.double().view(-1) for part in parts]).tolist()
        head, rest = values[: len(scalars)], values[len(scalars) :]
        flags = present if isinstance(present, Sequence) else rest[len(names) :]
        return head, {name: norm for name, norm, had in zip(names, rest, flags) if had}


def describe_faults(report: Report, most: int = 10) -> str:
    across_ranks = report._details.faults is not None
    found = report.nonfinite(ranks=True)
    if not found:
        return f"the norm is {report.total_norm.item()}, although no gradient holds NaN or inf"
    places = [
        repr(name) + (f" on {wire.describe_ranks(ranks)}" if across_ranks else "")
        for name, ranks in list(found.items())[:most]
    ]
    more = f" and {len(found) - most} more" if len(found) > most else ""
    return f"NaN or inf in the gradients of {', '.join(places)}{more}"
