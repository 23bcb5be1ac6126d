"""Explains a NaN that the program has kept from its optimizer by itself.

verl leaves out the step when its clip returns NaN, and ms-swift drops the gradients. The clip's
read is then all that is left. Only this rank's part is looked at, so it takes no collective.
"""

import math
from collections import deque
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..delayed import DelayedCopy
from ..diagnose.finding import finding_of
from ..diagnose.history import History
from ..diagnose.origin import nonfinite_cause
from ..model.owners import weights_of
from ..model.parameters import Parameters
from ..record.diagnosis import Diagnosis
from ..stages import reads
from ..stepping.details import Details
from ..tensors import is_capturing


class DroppedReads:
    """The reads of one Clipper's gradients that no step has used, on their way to the host."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self._diagnosis = diagnosis
        self._pending: deque[tuple[int, dict[str, tuple[int, int]], DelayedCopy]] = deque()

    def collect(self, parameters: Parameters, details: Details, step: int) -> None:
        """Take those that came before this step."""
        if not reads.unused or is_capturing():
            return
        items = parameters.pipeline.items
        ids = [(id(getattr(p, "flat", p)), id(half)) for p, half in zip(items, weights_of(items))]
        for entry_of in reads.take_unused({key for pair in ids for key in pair}):
            found = (entry_of.get(own) or entry_of.get(half) for own, half in ids)
            named = {name: entry for name, entry in zip(parameters.names.own, found) if entry}
            own: list[Any] = list(dict.fromkeys(entry[0] for entry in named.values()))
            places = {name: (own.index(entry[0]), entry[1]) for name, entry in named.items()}
            (copy := DelayedCopy()).start(details.view("skipped"), *(read.norms for read in own))
            self._pending.append((step, places, copy))

    def look(self, *, waits: bool) -> None:
        while self._pending and (waits or not self._pending[0][2].is_on_its_way()):
            step, places, copy = self._pending.popleft()
            skipped, *tables = copy.take()  # type: ignore[misc]
            if not (skipped or all(each.isfinite().all() for each in tables)):
                self._explain(step, {name: tables[i][at] for name, (i, at) in places.items()})

    def _explain(self, step: int, norms: dict[str, Tensor]) -> None:
        row = torch.stack([*norms.values()]).float()[None]
        if row.isfinite().all():
            return
        unknown = row.new_full((1,), math.nan)
        history = History(
            names=list(norms),
            steps=torch.tensor([step], device="cpu"),
            norms=row,
            total_norm=unknown,
            max_norm=unknown,
            coefficient=unknown,
            loss_scale=unknown,
            skipped=unknown.isnan(),
            norm_type=2.0,
            backward_order=self._diagnosis.order.names,
        )
        cause = nonfinite_cause(history, 0)._replace(certain=True)
        summary = f"{cause.text} The program's own code kept that from the optimizer."
        self._diagnosis.add_fact(replace(finding_of(history, cause), summary=summary))
