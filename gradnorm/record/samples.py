"""What the history takes only in some steps: the weights, their movement, and stacked experts."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from ..diagnose.history import History
from ..model.parameters import Parameters
from ..optim.lost_updates import rounds_to_nearest
from ..stepping.details import Details
from ..stepping.pairing import Pairing
from ..stepping.plan import STEP, Plan
from ..stepping.step import Stepper
from ..tensors import move, unwrapped
from .weights import Movement, read_weights

WEIGHTS_PERIOD = 16  # steps; reading the weights costs as much as reading the gradients
SLICES_PERIOD = 8
_CONVOLUTIONS = nn.Conv1d, nn.ConvTranspose1d  # whose weights have three dimensions too


@dataclass
class Sample:
    step: int
    names: list[str]
    norms: Tensor  # by slot
    still: Tensor | None = None  # by slot
    update_ratio: Tensor | None = None


def _first_slice(weight: Any) -> int | None:
    """Return the number of this rank's first expert, or None if its shard is strided."""
    first, length = 0, weight.shape[0]
    for dim, placement in enumerate(getattr(weight, "placements", ())):
        if hasattr(placement, "split_factor") and placement.dim == 0:
            return None
        if placement.is_shard(0):
            mesh = weight.device_mesh
            each = math.ceil(length / mesh.size(dim))
            before = min(length, each * mesh.get_coordinate()[dim])
            first, length = first + before, min(each, length - before)
    return first


def _stacked_experts(parameters: Parameters, roots: Sequence[nn.Module]) -> dict[int, list[str]]:
    """Return by slot the names of the slices that this rank holds."""
    modules = [module for root in roots for module in root.modules()]
    filters = {id(p) for m in modules if isinstance(m, _CONVOLUTIONS) for p in m.parameters()}
    found = {}
    for slot, (name, weight) in enumerate(parameters.weights_in_model().items()):
        if not isinstance(weight, Tensor) or nn.parameter.is_lazy(weight) or weight.is_nested:
            continue
        is_stacked = weight.ndim == 3 and min(weight.shape) > 1 and id(weight) not in filters
        if is_stacked and (modules or "expert" in name):
            first, count = _first_slice(weight), len(unwrapped([weight])[0])
            if first is not None and count:
                found[slot] = [f"{name}[{first + at}]" for at in range(count)]
    return found


class Samples:
    """The latest samples of one Clipper.

    Attributes:
        still_share: 0-d, the weights' mean share of elements that did not move of late.
    """

    def __init__(self, stepper: Stepper) -> None:
        self._state, self._source = stepper.state, stepper.model.source
        self._length = self._state.parameters.settings.history
        self._experts: tuple[Any, dict[int, list[str]]] = None, {}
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

    def before_step(self, plan: Plan) -> None:
        """Take the samples that are due. The weights are those that made this step's gradients."""
        step, parameters = self._state.steps, self._state.parameters
        if plan.call.repeat:
            return
        if self._experts[0] is not parameters or step == SLICES_PERIOD:  # owners are known by then
            self._experts = parameters, _stacked_experts(parameters, self._source.modules())
        if self._experts[1]:
            self._sample_slices(plan, step)
        if step % WEIGHTS_PERIOD:
            return
        tables, norms = read_weights(plan, with_norms=True)
        if norms is None:
            return
        sample = Sample(step, parameters.names.own, norms, torch.full_like(norms, math.nan))
        optimizers = [each.layers[-1] for each in plan.pairing.unwrapped] if plan.pairing else []
        # Other optimizers may keep, out of sight, what a 16-bit weight is too coarse for.
        in_half = bool(optimizers) and all(map(rounds_to_nearest, optimizers))
        assert sample.still is not None
        self._movement.before_step(plan, tables, sample.still, in_half=in_half)
        self.still_share = sample.still.nanmean()
        self._weights.append(sample)
        self._pairing, self.awaits_update = plan.pairing, True

    def _sample_slices(self, plan: Plan, step: int) -> None:
        norms, names = [], []
        for slot, slices in self._experts[1].items():
            (gradient,) = unwrapped([plan.gradients[slot]])
            is_dense = gradient is not None and gradient.layout is torch.strided
            if (
                is_dense
                and gradient.ndim == 3
                and len(gradient) == len(slices)
                and gradient.numel()
            ):
                wide = torch.promote_types(gradient.dtype, torch.float32)
                each = torch.linalg.vector_norm(gradient.detach(), dim=(1, 2), dtype=wide)
                norms.append(move(each.float(), plan.device))
                names += slices
        if norms:
            self._slices.append((step, names, torch.cat(norms)))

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
        is_whole = not self._state.parameters.are_sharded()
        details.weights = sample.update_ratio, sample.norms if is_whole else None

    def snapshot(self, length: int) -> tuple[list[Tensor], Callable[..., History]]:
        """Return tensors, and what adds their host copies to a History of the Clipper's steps."""
        weights = [
            replace(x) for x in islice(reversed(self._weights), length // WEIGHTS_PERIOD + 1)
        ]
        slices = list(islice(reversed(self._slices), length // SLICES_PERIOD + 1))[::-1]
        weights.reverse()
        tensors = [t for x in weights for t in (x.norms, x.still, x.update_ratio) if t is not None]
        own = self._state.parameters.names.own
        sizes = dict(zip(own, self._movement.sizes(len(weights[-1].norms)))) if weights else {}
        pairing = self._pairing
        unheld = {own[slot] for slot in pairing.unstepped if slot < len(own)} if pairing else set()
        groups = [g for each in pairing.optimizers for g in each.param_groups] if pairing else []
        eps = [g["eps"] for g in groups if "betas" in g and type(g.get("eps")) in (float, int)]

        def complete(history: History, *copies: Tensor) -> History:
            first, count = int(history.steps[0]) if len(history.steps) else 0, len(history.steps)
            column_of, rest = {name: at for at, name in enumerate(history.names)}, iter(copies)
            rows: list[int] = []
            by_name = history.norms.new_full((2, len(weights), len(column_of) + 1), math.nan)
            ratios, totals = history.norms.new_full((2, count), math.nan)
            for sample in weights:
                norms = next(rest)
                still, ratio = (
                    None if x is None else next(rest) for x in (sample.still, sample.update_ratio)
                )
                if not 0 <= (row := sample.step - first) < count:
                    continue
                columns = history.steps.new_tensor([column_of.get(x, -1) for x in sample.names])
                norms = norms[: len(columns)]
                by_name[0, len(rows), columns] = norms.where(norms != 0, math.nan).float()
                if still is not None:
                    by_name[1, len(rows), columns] = still[: len(columns)].float()
                ratios[row] = math.nan if ratio is None else ratio
                totals[row] = torch.linalg.vector_norm(norms, history.norm_type)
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
                eps=float(min(eps, default=0)),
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
