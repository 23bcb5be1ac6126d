"""What the history holds besides the gradients' norms: losses, rates and passes.

An eager step keeps its figures on the host, as numbers or as small tensors. A CUDA graph and the
passes write to a ring on the device, at the row of the device's own count of steps.
"""

import math
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from numbers import Real
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._C import TensorList
from ..backends.structs import Counters
from ..diagnose.history import History
from ..stepping.plan import Plan
from ..stepping.ring import last_rows
from ..stepping.state import RunState
from ..tensors import is_capturing, is_readable, move, unwrapped
from . import passes
from .leftover import LeftoverProbe

# A row of the ring starts with these float64 columns, of which 0 means "unknown".
_COLUMNS = _STEPS_TAKEN, _LOSS_SUM, _LOSSES, _RATE, _HAS_RATE, _SCALE, _LEFTOVER, _LOOKED = range(8)
_STEPS = Counters._fields.index("steps")
_LONGEST_LABEL = 500  # characters


class HostEntry(NamedTuple):
    """What the host has added to one step, apart from its rate."""

    step: int
    labels: dict[int, Any]  # by micro-batch
    number: int | None  # the trainer's
    figures: dict[int, Tensor | float]  # by column


def _kept(label: Any) -> Any:
    """Return text, or a copy of a tensor, whose values the host must not wait for now."""
    if isinstance(label, Tensor):
        return unwrapped([label])[0].detach().flatten()[:_LONGEST_LABEL].clone()
    return str(label)[:_LONGEST_LABEL]


def _added(earlier: Tensor | float | None, value: Tensor) -> Tensor | float:
    """Return the sum in float64. On a GPU that takes one launch, and the user keeps `value`."""
    if is_readable(value):
        return (0.0 if earlier is None else earlier) + value.item()
    if isinstance(earlier, Tensor):
        return earlier + move(value, earlier.device)
    return value.double() + earlier if earlier else value.to(torch.float64, copy=True)


def _rates_of(optimizers: list[Any]) -> list[float] | Tensor:
    """Return each group's rate, or NaN if it has none. Rates on a GPU come as one tensor."""
    rates = [group.get("lr") for each in optimizers for group in each.param_groups]
    if (kinds := {*map(type, rates)}) == {float}:
        return rates
    if kinds == {Tensor}:
        with suppress(RuntimeError):  # their shapes or devices may differ
            return torch.stack(rates).detach().view(len(rates))
    on_gpu = [rate for rate in rates if isinstance(rate, Tensor) and not rate.is_cpu]
    rates = [
        x if isinstance(x, Real) or getattr(x, "numel", int)() == 1 else math.nan for x in rates
    ]
    if not on_gpu:
        return list(map(float, rates))
    like = on_gpu[0].reshape(())
    return torch.stack(
        [
            move(x.reshape(()), like.device) if isinstance(x, Tensor) else torch.full_like(like, x)
            for x in rates
        ]
    ).detach()


def _kind_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.dtype, tensor.shape


def _listed(rates: Any) -> Sequence[float]:
    """Pickles of 0.2 have one number for all groups, and AdamW gives the bytes of doubles."""
    if isinstance(rates, bytes):
        return memoryview(rates).cast("d")
    return [float(rates)] if isinstance(rates, Real) else rates or ()


def _table_of(rates: list[Any]) -> Tensor:
    """Return float32 [steps, groups], with NaN where a step has fewer."""
    rows = list(map(_listed, rates))
    width, flat = max(map(len, rows), default=0), array("d", [0.0])
    for row in rows:
        flat.frombytes(row.cast("B")) if isinstance(row, memoryview) else flat.fromlist([*row])
        flat.extend([math.nan] * (width - len(row)))
    return torch.frombuffer(flat, dtype=torch.float64)[1:].view(len(rows), width).float()


def _text(label: Any) -> str:
    return str(label.tolist())[:_LONGEST_LABEL] if isinstance(label, Tensor) else label


class Journal:
    """Collects a step's notes, and files them when the step is committed."""

    def __init__(self, state: RunState, module: nn.Module | None) -> None:
        settings, device = state.parameters.settings, state.counters.device
        self._state, self._length = state, settings.history
        self.rank = dist.get_rank() if dist.is_initialized() else 0  # the group may be gone at exit
        self.passes = None
        if settings.micro_batches:
            self.passes = passes.PassRecorder(state.parameters, module)
        width = len(_COLUMNS) + 2 * passes.COLUMNS * settings.micro_batches
        with torch.inference_mode(False):
            self._rows = torch.zeros(self._length, width, dtype=torch.int64, device=device)
            self._pending = torch.zeros(len(_COLUMNS), dtype=torch.float64, device=device)
        self._has_pending = self._is_in_graph = self.has_captured_step = False
        self._labels: dict[int, Any] = {}
        self._figures: dict[int, Any] = {}
        self._notes = 0
        self.sees_backward = False  # whether hooks on the parameters are known to run
        self._probe = LeftoverProbe()
        self._forget()

    def _forget(self) -> None:
        self._rates: list[Any] = [None] * self._length  # each group's, as numbers or as a tensor
        self._entries: deque[HostEntry] = deque(maxlen=self._length)
        self._leftover: Tensor | None = None  # the probe's latest

    def restart(self) -> None:
        self._rows.zero_()
        self._forget()
        self.discard()

    def _follow(self, device: torch.device) -> None:
        """Leave the CPU for a GPU that the model has moved to, since copying back would sync."""
        if self._pending.is_cpu and device.type != "cpu":
            if is_capturing():
                raise RuntimeError("take one eager step with note() before a CUDA graph")
            with torch.inference_mode(False):
                self._rows, self._pending = move(self._rows, device), move(self._pending, device)

    def _add(self, column: int, value: Tensor | float, *, counted_in: int | None = None) -> None:
        if not self._is_in_graph:
            figures = self._figures
            if isinstance(value, Tensor):
                value = _added(figures.get(column), value)
            else:
                value = figures.get(column, 0.0) + value
            figures[column] = value
            if counted_in is not None:
                figures[counted_in] = figures.get(counted_in, 0.0) + 1
            return
        if isinstance(value, Tensor):
            self._follow(value.device)
            value = move(value.detach().reshape(()), self._pending.device)
        self._has_pending = True
        self._pending[column].add_(value)
        if counted_in is not None:
            self._pending[counted_in].add_(1)

    def note(self, loss: Tensor | float | None, label: Any) -> None:
        index = self.passes.meter.host_count if self.passes else self._notes
        if isinstance(loss, Tensor):
            loss = (loss if type(loss) is Tensor else unwrapped([loss])[0]).detach()
            loss = loss.mean(dtype=torch.float64) if loss.ndim else loss
            self._follow(loss.device)
        elif loss is not None:
            loss = float(loss)
        self._is_in_graph |= is_capturing()
        if loss is not None and self.passes:
            is_number = isinstance(loss, float)
            self.passes.meter.note(self._pending.new_full((), loss) if is_number else loss.double())  # type: ignore[arg-type,union-attr]
        if loss is not None:
            self._add(_LOSS_SUM, loss, counted_in=_LOSSES)
        if label is not None and not self._is_in_graph and index < passes.MOST_PASSES:
            self._labels[index] = _kept(label)
        self._notes += 1

    def discard(self) -> None:
        """Drop the notes of a step that failed, so that they do not count for the next batch."""
        if not is_capturing():
            self._pending.zero_()
            if self.passes:
                self.passes.clear()
        self._labels, self._figures, self._notes, self._probe.norm = {}, {}, 0, None

    def record(self, plan: Plan, joined: passes.Passes | None) -> None:
        """File the step that has just been counted."""
        state, probe = self._state, self._probe
        step, rate = state.steps - 1, None
        if not state.counters_on_host and is_capturing():
            # From now on the host's count of steps is not the device's.
            self._is_in_graph = self.has_captured_step = True
        if plan.pairing:
            rate = plan.folded and plan.folded.routes.operands.groups.rates()  # in one C++ pass
            rate = rate or _rates_of(plan.pairing.optimizers)
            scaling = plan.scaling or plan.call.guarded
            if scaling and plan.loss_scale is None and scaling.whole_scale is not None:
                self._add(_SCALE, scaling.whole_scale)
        if self.has_captured_step:
            if isinstance(rate, Tensor):
                self._add(_RATE, rate.nan_to_num(0).max(), counted_in=_HAS_RATE)
            elif rate:
                self._add(_RATE, max(_listed(rate)), counted_in=_HAS_RATE)
        else:
            self._rates[step % self._length] = rate
            # The last parameter is the head, or near it, so it is seldom frozen or unused.
            items = state.parameters.pipeline.items
            if items and type(plan.gradients) is TensorList and not plan.call.zero_grad:
                version = plan.gradients.last_version()
                probe.after_step(items[-1], version, may_look=self.sees_backward)
            if probe.norm is not None:
                self._add(_LEFTOVER, probe.norm, counted_in=_LOOKED)
                self._leftover, probe.norm = probe.norm, None
            if self._notes or self._figures:
                self._file(HostEntry(step, self._labels, None, self._figures))
                self._labels, self._figures, self._notes = {}, {}, 0
        if self._has_pending or joined or self._is_in_graph:
            self._write_row(joined)

    def _file(self, entry: HostEntry) -> None:
        """Add to the latest entry if it is of the same step, as after each call of a closure."""
        if self._entries and self._entries[-1].step == entry.step:
            old = self._entries.pop()
            entry = entry._replace(
                labels=old.labels | entry.labels, figures=old.figures | entry.figures
            )
        self._entries.append(entry)

    def has_signs_of_trouble(self) -> bool:
        """Whether the rate is 0, or a gradient may have been left over. It waits for no device."""
        latest = self._rates[(self._state.steps - 1) % self._length]
        left, self._leftover = self._leftover, None
        is_off = not isinstance(latest, Tensor | None) and not any(_listed(latest))
        return is_off or (left is not None and (not is_readable(left) or bool(left > 0)))

    def _write_row(self, joined: passes.Passes | None) -> None:
        self._follow(self._state.counters.device)
        pending, device = self._pending, self._pending.device
        taken = move(self._state.counters[_STEPS : _STEPS + 1], device)
        pending[:1] = taken
        row = pending.view(torch.int64)
        if joined and self.passes:
            row = torch.cat([row, move(joined.table, device)])
            self.passes.clear()
        self._rows.index_copy_(0, (taken - 1) % self._length, row[None])
        pending.zero_()
        self._has_pending = False

    def renumber_latest(self, number: int) -> None:
        """Give the step that has just been taken a trainer's number."""
        self._file(HostEntry(self._state.steps - 1, {}, number, {}))

    def snapshot(self, length: int) -> tuple[list[Tensor], Callable[..., History]]:
        """Return the tensors that hold the last steps, without waiting for them.

        The function completes a History of those steps, given the tensors' copies on the host.
        """
        end = self._state.steps
        rates = {at: self._rates[at % self._length] for at in range(max(0, end - length), end)}
        sent = [at for at, each in rates.items() if isinstance(each, Tensor)]
        alike = [at for at in sent if _kind_of(rates[at]) == _kind_of(rates[sent[-1]])]
        entries = list(islice(reversed(self._entries), length))[::-1]
        labels = {(e.step, at): label for e in entries for at, label in e.labels.items()}
        keys = [key for key, label in labels.items() if isinstance(label, Tensor)]
        held, add_figures = _figures_of(entries)
        tensors = [
            last_rows(self._rows, move(self._state.counters[_STEPS], self._rows.device), length),
            torch.stack([rates[at] for at in alike]) if alike else self._pending[:0],
            *(labels[key] for key in keys),
            *held,
        ]

        def complete(history: History, rows: Tensor, sent_rates: Tensor, *rest: Tensor) -> History:
            steps = history.steps.tolist()
            rows = add_figures(rows, rest[len(keys) :], end - length)
            first = steps[0] if steps else end
            texts = labels | dict(zip(keys, rest))
            known = rates | dict.fromkeys(sent) | dict(zip(alike, sent_rates.tolist()))
            by_step = [known.get(at) for at in steps]
            return replace(
                history,
                **_from_rows(history, rows[history.steps % len(rows)], _table_of(by_step)),
                steps=_numbered(history.steps, entries),
                rank=self.rank,
                labels={(at - first, i): _text(t) for (at, i), t in texts.items() if at >= first},
            )

        return tensors, complete

    def to_pickle(self) -> dict[str, Any]:
        held, add_figures = _figures_of(self._entries)
        return {
            "rows": add_figures(self._rows.cpu(), held, self._state.steps - self._length),
            "rates": list(self._rates),
            "entries": [entry[:3] for entry in self._entries],
        }

    def from_pickle(self, pickled: dict[str, Any]) -> None:
        self._rows.copy_(pickled["rows"])
        self._rates = list(pickled["rates"])
        self._entries.extend(
            HostEntry(step, labels, number, {}) for step, labels, number in pickled["entries"]
        )


def _figures_of(entries: Iterable[HostEntry]) -> tuple[list[Tensor], Callable[..., Tensor]]:
    """Return the entries' tensors in few pieces, and what adds all figures to a copy of a ring."""
    figures: list[Any] = [
        (e.step, column, value) for e in entries for column, value in e.figures.items()
    ]
    alike = defaultdict(list)
    for at, (*_, value) in enumerate(figures):
        if isinstance(value, Tensor):
            alike[_kind_of(value)].append(at)
    held = [torch.stack([figures[at][2] for at in each]) for each in alike.values()]

    def add_figures(rows: Tensor, copies: Sequence[Tensor], first_step: int) -> Tensor:
        values = [value for *_, value in figures]
        for each, copy in zip(alike.values(), copies):
            for at, value in zip(each, copy.tolist()):
                values[at] = value
        table = rows[:, : len(_COLUMNS)].view(torch.float64).tolist()
        for (step, column, _), value in zip(figures, values):
            if step >= first_step:
                if (row := table[step % len(table)])[_STEPS_TAKEN] != step + 1:
                    row[:] = [step + 1.0] + [0.0] * (len(_COLUMNS) - 1)
                row[column] += value
        added = rows.new_tensor(table, dtype=torch.float64).view(torch.int64)
        return torch.cat([added, rows[:, len(_COLUMNS) :]], 1)

    return held, add_figures


def _from_rows(history: History, rows: Tensor, rates: Tensor) -> dict[str, Any]:
    """Return a History's fields from its steps' rows. A step without notes left an older row."""
    is_written = (rows[:, :1].view(torch.float64) == history.steps[:, None] + 1).view(-1, 1)
    figures = rows[:, : len(_COLUMNS)].view(torch.float64).where(is_written, 0).T
    largest = rates.nan_to_num(-1).amax(1) if rates.numel() else figures[0] * 0 - 1
    fields = {
        "rates": rates,
        "has_loss": figures[_LOSSES] > 0,
        "loss": (figures[_LOSS_SUM] / figures[_LOSSES]).float(),
        "rate": figures[_RATE]
        .where(figures[_HAS_RATE] > 0, math.nan)
        .fmax(largest.where(largest >= 0, math.nan))
        .float(),
        "leftover": figures[_LEFTOVER].where(figures[_LOOKED] > 0, math.nan).float(),
        "loss_scale": figures[_SCALE].float().where(figures[_SCALE] > 0, history.loss_scale),
    }
    if rows.shape[1] > len(_COLUMNS):
        fields |= passes.unpack(rows[:, len(_COLUMNS) :].where(is_written, passes.NO_PASS))
        # The mean over all ranks is the same on each. A NaN there may be a loss that was not noted.
        losses = fields["pass_losses"].where(fields["pass_ranks"] >= 0, 0)
        mean = losses.sum(1) / (fields["pass_ranks"] >= 0).sum(1)
        fields["loss"] = mean.where(mean.isfinite(), fields["loss"])
    return fields


def _numbered(steps: Tensor, entries: list[HostEntry]) -> Tensor:
    """Return a trainer's numbers for the steps. One that has none counts on from its neighbour."""
    offsets = {each.step: each.number - each.step for each in entries if each.number is not None}
    offset = next(iter(offsets.values()), 0)
    return steps.new_tensor([at + (offset := offsets.get(at, offset)) for at in steps.tolist()])
