"""What the history takes only in some steps: the weights, their movement, and stacked experts."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from ..diagnose.history import History
from ..optim.lost_updates import rounds_to_nearest
from ..stages.measure import ChunkNorms
from ..stepping.details import Details
from ..stepping.pairing import Pairing
from ..stepping.plan import STEP, Plan
from ..stepping.step import Stepper
from ..tensors import move, upload
from .slices import Slices
from .weights import Movement, read_weights

WEIGHTS_PERIOD = 16  # steps; reading the weights costs as much as reading the gradients
SLICES_PERIOD = 8


@dataclass
class Sample:
    step: int
    names: list[str]
    norms: Tensor  # by slot
    still: Tensor | None = None  # by slot
    update_ratio: Tensor | None = None
    total: Tensor | None = None  # across ranks, the norm of all weights


def _numbers(groups: list[dict[str, Any]], key: str) -> list[float]:
    """A tensor is left out, since reading it may take a sync."""
    return [float(group[key]) for group in groups if isinstance(group.get(key), float | int)]


class Samples:
    """The latest samples of one Clipper.

    Attributes:
        still_share: 0-d, the weights' mean share of elements that did not move of late.
    """

    def __init__(self, stepper: Stepper) -> None:
        self._state, self._source = stepper.state, stepper.model.source
        self._length = self._state.parameters.settings.history
        self._experts: Slices | None = None
        self.restart()

    def restart(self) -> None:
        self._weights: deque[Sample] = deque(maxlen=self._length // WEIGHTS_PERIOD + 1)
        self._slices: deque[tuple[int, list[str], Tensor]] = deque(
            maxlen=self._length // SLICES_PERIOD + 1
        )
        self._movement = Movement()
        self.awaits_update = False  # whether the latest sample's step has yet to be measured
        self.still_share: Tensor | None = None
        self._pairing: Pairing | None = None  # of the latest sample
        self._eps = self._base_rate = 0.0  # as in a History, then

    def before_step(self, plan: Plan) -> bool:
        """Take the samples that are due. Returns whether `after_read` has anything to do."""
        step, parameters = self._state.steps, self._state.parameters
        if plan.call.repeat:
            return False
        experts = self._experts
        # By the second sample, the modules of a list of parameters are known.
        if not experts or experts.parameters is not parameters or step == SLICES_PERIOD:
            experts = self._experts = Slices(parameters, self._source.modules())
        if has_weights := not step % WEIGHTS_PERIOD:
            self._sample_weights(plan)
        return bool(
            experts.names or (has_weights and plan.gathered and plan.gathered.topology.groups)
        )

    def _sample_weights(self, plan: Plan) -> None:
        """The weights are those that made this step's gradients."""
        step, parameters = self._state.steps, self._state.parameters
        tables, norms = read_weights(plan, with_norms=True)
        if norms is None:
            return
        sample = Sample(step, parameters.names.own, norms, torch.full_like(norms, math.nan))
        optimizers = [each.layers[-1] for each in plan.pairing.unwrapped] if plan.pairing else []
        # Other optimizers may keep, out of sight, what a 16-bit weight is too coarse for.
        in_half = bool(optimizers) and all(map(rounds_to_nearest, optimizers))
        assert sample.still is not None
        self._movement.before_step(plan, tables, sample.still, in_half=in_half)
        if any(isinstance(each, torch.optim.LBFGS) for each in optimizers):
            sample.still.fill_(math.nan)  # it stops by itself, at its tolerance
        self.still_share = sample.still.nanmean()
        self._weights.append(sample)
        self._pairing, self.awaits_update = plan.pairing, True
        groups = [group for each in optimizers for group in each.param_groups]
        self._eps = min(_numbers([g for g in groups if "betas" in g], "eps"), default=0.0)
        self._base_rate = max(_numbers(groups, "initial_lr"), default=0.0)

    def after_read(self, plan: Plan, chunks: ChunkNorms) -> Tensor | None:
        """Measure the experts. Across ranks, returns this rank's part of the all-reduce's tail."""
        experts, gathered, p = self._experts, plan.gathered, plan.pipeline.p
        assert experts
        counted = gathered.counted if gathered else None
        chunks = chunks if p == 2 else ChunkNorms()
        squares = experts.squares(plan.gradients, chunks, counted, plan.device)
        if experts.names:
            self._slices.append((self._state.steps, experts.names, squares.sqrt()))
        if not (gathered and gathered.topology.groups):
            return None
        power = squares.new_zeros(1)
        if self._weights and (sample := self._weights[-1]).step == self._state.steps:
            norms = move(sample.norms, plan.device).abs()
            if counted is not None:
                norms = norms * upload(counted, plan.device)[: len(norms)]
            power = (norms.amax() if p == math.inf else norms.pow(p).sum()).view(1)
        return torch.cat([power, squares[: experts.shared]])

    def after_join(self, tail: Tensor) -> None:
        """Take the figures of all ranks in place of this rank's, for the step just counted."""
        pipeline = self._state.parameters.pipeline
        if len(tail) > 1:
            self._slices[-1][2][: len(tail) - 1] = tail[1:].sqrt()
        if self._weights and (sample := self._weights[-1]).step == self._state.steps - 1:
            sample.total = tail[0].clone()
            if pipeline.p < math.inf:  # ranks take a maximum at a high order, which is no sum
                sample.total.pow_(math.nan if pipeline.terms().by_maximum else 1 / pipeline.p)

    def after_update(self, plan: Plan, details: Details) -> None:
        """Measure the latest sample's step, if it has just been taken."""
        sample = self._weights[-1]
        is_own = plan.call.ending is STEP
        if not is_own and sample.step == self._state.steps - 1:
            return  # the optimizer has yet to step, so this comes in the next call
        self.awaits_update = False
        if sample.step != self._state.steps - (1 if is_own else 2):
            return
        tables, _ = read_weights(plan, with_norms=False)
        sample.update_ratio = self._movement.after_step(tables, plan.device)
        details.weights = (
            sample.update_ratio,
            sample.norms if sample.total is None else sample.total,
        )

    def snapshot(self, length: int) -> tuple[list[Tensor], Callable[..., History]]:
        """Return tensors, and what adds their host copies to a History of the Clipper's steps."""
        weights = [
            replace(x) for x in islice(reversed(self._weights), length // WEIGHTS_PERIOD + 1)
        ]
        slices = list(islice(reversed(self._slices), length // SLICES_PERIOD + 1))[::-1]
        weights.reverse()
        parts = [(x.norms, x.still, x.update_ratio, x.total) for x in weights]
        tensors = [each for own in parts for each in own if each is not None]
        own = self._state.parameters.names.own
        sizes = dict(zip(own, self._movement.sizes(len(weights[-1].norms)))) if weights else {}
        pairing = self._pairing
        unheld = {own[slot] for slot in pairing.unstepped if slot < len(own)} if pairing else set()
        items = zip(own, self._state.parameters.pipeline.items)
        frozen = {name for name, p in items if isinstance(p, nn.Parameter) and not p.requires_grad}
        eps, base_rate = self._eps, self._base_rate

        def complete(history: History, *copies: Tensor) -> History:
            first, count = int(history.steps[0]) if len(history.steps) else 0, len(history.steps)
            column_of, rest = {name: at for at, name in enumerate(history.names)}, iter(copies)
            rows: list[int] = []
            by_name = history.norms.new_full((2, len(weights), len(column_of) + 1), math.nan)
            ratios, totals = history.norms.new_full((2, count), math.nan)
            for sample, own in zip(weights, parts):
                norms = next(rest)
                still, ratio, total = (None if x is None else next(rest) for x in own[1:])
                if not 0 <= (row := sample.step - first) < count:
                    continue
                columns = history.steps.new_tensor([column_of.get(x, -1) for x in sample.names])
                norms = norms[: len(columns)]
                by_name[0, len(rows), columns] = norms.where(norms != 0, math.nan).float()
                if still is not None:
                    by_name[1, len(rows), columns] = still[: len(columns)].float()
                ratios[row] = math.nan if ratio is None else ratio
                totals[row] = norms.norm(history.norm_type) if total is None else total
                rows.append(row)
            taken = [(at - first, dict(zip(x, next(rest).tolist()))) for at, x, _ in slices]
            taken = [(row, norms) for row, norms in taken if 0 <= row < count]
            names = list(taken[-1][1]) if taken else []
            return replace(
                history,
                weight_rows=history.steps.new_tensor(rows),
                weight_norms=by_name[0, : len(rows), :-1].contiguous(),
                still=by_name[1, : len(rows), :-1].contiguous(),
                update_ratio=ratios,
                weight_norm=totals,
                sizes=history.norms.new_tensor([sizes.get(name, 0) for name in history.names]),
                unheld=history.skipped.new_tensor([name in unheld for name in history.names]),
                frozen=history.skipped.new_tensor([name in frozen for name in history.names]),
                eps=eps,
                base_rate=base_rate,
                slice_names=names,
                slice_rows=history.steps.new_tensor([row for row, _ in taken]),
                slice_norms=history.norms.new_tensor(
                    [[norms.get(name, math.nan) for name in names] for _, norms in taken]
                ),
            )

        return [*tensors, *(norms for *_, norms in slices)], complete

    def to_pickle(self) -> dict[str, Any]:
        return {
            "weights": [tuple(vars(x).values()) for x in self._weights],
            "slices": [*self._slices],
        }

    def from_pickle(self, pickled: dict[str, Any]) -> None:
        self._weights.extend(Sample(*fields) for fields in pickled["weights"])
        self._slices.extend(pickled.get("slices", ()))
