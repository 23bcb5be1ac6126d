"""A whole run on disk: files that only grow, one for each rank and each start of the run.

A record is a mark, its length, its checksum, a line of JSON, and the bytes of its tensors. A reader
passes over any record that is torn.
"""

import json
import math
import mmap
import struct
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..naming import spellings
from ..tensors import bytes_of
from .finding import Finding
from .history import History
from .ledger import Ledger

FORMAT, VERSION, PATTERN = "gradnorm.Log", 1, "run-*.log"
_STEPS: list[Any] = ["s"]  # a record of steps, of which a run of slow ones has a million
_HEAD, _MARK = struct.Struct("<4sII"), b"\x89GNL"
# Every step has these as float32, after its number as an int64.
_FIGURES = "total_norm", "max_norm", "coefficient", "loss_scale", "loss", "rate"
_FIGURES += "update_ratio", "weight_norm", "skipped", "has_loss"  # type: ignore[assignment]
# Some steps have these too: the first ones, those around a finding, and one in so many.
_DETAILS = "norms", "rates", "pass_ranks", "pass_indices", "pass_norms", "pass_losses"
_FIRST_NORMS, _FIRST_STEPS, _THINNED = 2_000_000, 4096, 64
_BEFORE, _AFTER = 64, 16
_MOST_DRAWN, _MOST_DRAWN_NORMS = 4096, 2_000_000


def _record(about: Any, data: bytes = b"") -> bytes:
    payload = json.dumps(about, separators=(",", ":")).encode() + b"\n" + data
    return _HEAD.pack(_MARK, len(payload), zlib.crc32(payload)) + payload


def _records(path: Path) -> Iterator[tuple[list[Any], int, int]]:
    """Yield each whole record's JSON, and where its tensors start and end."""
    with open(path, "rb") as file:
        if not path.stat().st_size:
            return
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            at = 0
            while 0 <= (at := data.find(_MARK, at)) <= len(data) - _HEAD.size:
                _, size, checksum = _HEAD.unpack_from(data, at)
                start, at = at + _HEAD.size, at + 1
                if start + size <= len(data) and zlib.crc32(data[start : start + size]) == checksum:
                    at, end_of_line = start + size, data.find(b"\n", start)
                    line = data[start:end_of_line]
                    yield _STEPS if line == b'["s"]' else json.loads(line), end_of_line + 1, at


class Writer:
    """Appends a Clipper's new steps and findings. Other ranks write only what rank 0 lacks."""

    def __init__(self, folder: Path, continues: Path | None) -> None:
        self._folder, self._continues = folder, continues
        self.path: Path | None = None
        self._names: list[str] = []
        self._last_step, self._detailed = -math.inf, set[int]()
        self._details_left = 0

    def append(self, history: History, ledger: Ledger, changed: Iterable[int]) -> None:
        """Raises an OSError if it cannot, and tries the same steps again at the next call."""
        steps = history.steps.tolist()
        new = [row for row, step in enumerate(steps) if step > self._last_step]
        start = b""
        if self.path is None or history.names != self._names:
            start = self._start(history, steps[new[0] if new else -1])
        labels = [[steps[r], at, text] for (r, at), text in history.labels.items() if r in new]
        records = [_record(["labels", labels])] if labels else []
        for at in changed:
            found = ledger.entries[at]
            if not history.rank or any(name.endswith("]") for name in found.suspects):
                records.append(_record(["finding", asdict(found)]))
        rows = [] if history.rank else self._rows_to_detail(steps, new, ledger)
        if new and not history.rank:
            figures = torch.stack([getattr(history, name)[new].float() for name in _FIGURES], 1)
            both = history.steps[new, None].view(torch.float32), figures
            records.insert(0, _record(_STEPS, bytes_of(torch.cat(both, 1))))
        if rows:
            parts = [getattr(history, name)[rows] for name in _DETAILS]
            about = ["details", [steps[row] for row in rows], [part.shape[1] for part in parts]]
            records.append(_record(about, b"".join(map(bytes_of, parts))))
        if records:
            name = f"run-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}-rank{history.rank}"
            path = self._folder / f"{name}.log" if start or self.path is None else self.path
            self._folder.mkdir(parents=True, exist_ok=True)
            with open(path, "ab") as file:
                file.write(start + b"".join(records))
            self.path, self._names = path, history.names
        self._last_step = steps[-1]
        self._detailed = {step for step in self._detailed if step >= steps[0]}
        self._detailed.update(steps[row] for row in rows)

    def _start(self, history: History, first_step: int) -> bytes:
        earlier = self.path or self._continues
        self._details_left = min(_FIRST_STEPS, _FIRST_NORMS // max(1, len(history.names)))
        about = {"format": FORMAT, "version": VERSION, "rank": history.rank, "time": time.time()}
        about |= {"names": history.names, "norm_type": history.norm_type, "step": first_step}
        return _record(["start", about | {"continues": earlier and earlier.name}])

    def _rows_to_detail(self, steps: list[int], new: list[int], ledger: Ledger) -> list[int]:
        rows = {*new[: self._details_left], *(row for row in new if not steps[row] % _THINNED)}
        self._details_left = max(0, self._details_left - len(new))
        for found in ledger.entries:
            if found.last_step + _AFTER >= steps[0]:
                # Of a trouble that lasts, the beginning tells the most.
                end = min(found.last_step, found.step + 4 * _BEFORE) + _AFTER
                rows.update(
                    r for r, step in enumerate(steps) if found.step - _BEFORE <= step <= end
                )
        return sorted(row for row in rows if steps[row] not in self._detailed)


@dataclass
class _File:
    path: Path
    start: dict[str, Any]
    steps: bytearray = field(default_factory=bytearray)
    details: list[tuple[list[int], list[int], int, int]] = field(default_factory=list)
    labels: dict[tuple[int, int], str] = field(default_factory=dict)
    findings: dict[Any, Finding] = field(default_factory=dict)

    def table(self) -> Tensor:
        rows = torch.frombuffer(self.steps or bytearray(48), dtype=torch.float32)
        return rows.view(-1, 2 + len(_FIGURES))[: len(self.steps)]


def _numbers(table: Tensor) -> Tensor:
    return table[:, :2].contiguous().view(torch.int64).flatten()


def _start_of(path: Path) -> dict[str, Any] | None:
    about, _, _ = next(_records(path), (_STEPS, 0, 0))
    if about[0] != "start":
        return None
    if about[1]["version"] != VERSION:
        raise ValueError(f"{path} has format version {about[1]['version']}; upgrade gradnorm")
    return about[1]


def _read(path: Path) -> _File:
    if (start := _start_of(path)) is None:
        raise ValueError(f"{path} is not a gradnorm log, or its beginning is damaged")
    found = _File(path, start)
    with open(path, "rb") as file:
        for about, begin, end in _records(path):
            if about is _STEPS:
                file.seek(begin)
                found.steps += file.read(end - begin)
            elif about[0] == "details":
                found.details.append((about[1], about[2], begin, end))
            elif about[0] == "labels":
                found.labels |= {(step, at): text for step, at, text in about[1]}
            elif about[0] == "finding":
                each = Finding(**about[1])
                found.findings[each.step, each.kind, each.certain] = each
    return found


def logs_in(folder: Path) -> dict[Path, dict[str, Any]]:
    """Return what each log says of itself, the most recently written first."""
    paths = sorted(folder.glob(PATTERN), key=lambda path: (path.stat().st_mtime_ns, path))[::-1]
    return {path: start for path in paths if (start := _start_of(path))}


class Run(NamedTuple):
    """A run, with all that it was resumed from."""

    lines: History  # every step, without names
    history: History  # the steps that have each name's norm, or as many as can be drawn
    ledger: Ledger


def _history_of(table: Tensor, norm_type: float, **more: Any) -> History:
    figures: dict[str, Any] = {name: table[:, 2 + at].clone() for at, name in enumerate(_FIGURES)}
    figures |= {name: figures[name] != 0 for name in ("skipped", "has_loss")}
    blank: dict[str, Any] = {"names": [], "norms": table.new_empty(len(table), 0)}
    return History(steps=_numbers(table), norm_type=norm_type, **figures | blank | more)


def _details_of(
    files: list[tuple[_File, float]], found: list[Finding]
) -> tuple[list[int], dict[str, Tensor]]:
    """Return the steps to draw and their details: those near the findings, and an even choice."""
    names = files[-1][0].start["names"]
    known = {
        step: (file, record, row)
        for file, end in files
        if _plain(file.start["names"]) == _plain(names)
        for record in file.details
        for row, step in enumerate(record[0])
        if step < end
    }
    most, steps = max(64, min(_MOST_DRAWN, _MOST_DRAWN_NORMS // max(1, len(names)))), sorted(known)
    if len(steps) > most:
        first = sorted(found, key=lambda each: not each.certain)
        near = [at for f in first for at in range(f.step - _BEFORE, f.step + _AFTER) if at in known]
        steps = sorted({*near[: most // 2], *steps[:: 2 * len(steps) // most + 1], steps[-1]})
    rows: dict[str, list[Tensor]] = {name: [] for name in _DETAILS}
    for step in steps:
        file, (own, widths, at, _), row = known[step]
        with open(file.path, "rb") as opened:
            for name, width in zip(_DETAILS, widths):
                opened.seek(at + 4 * width * row)
                data = bytearray(opened.read(4 * width) or 4)
                dtype = torch.int32 if name in ("pass_ranks", "pass_indices") else torch.float32
                rows[name].append(torch.frombuffer(data, dtype=dtype)[:width])
                at += 4 * width * len(own)
    pad = torch.nn.utils.rnn.pad_sequence
    return steps, {
        name: pad(each, True, math.nan if each[0].is_floating_point() else -1)
        for name, each in rows.items()
        if each
    }


def _plain(names: list[str]) -> list[str]:
    return [spellings(name)[-1] for name in names]


def _with_other_ranks(file: _File) -> list[Finding]:
    """Return a file's findings, with those and the labels that only other ranks knew."""
    nearest: dict[int, Path] = {}
    others = [(p, s) for p, s in logs_in(file.path.parent).items() if s["rank"]]
    for path, start in sorted(others, key=lambda pair: -abs(pair[1]["time"] - file.start["time"])):
        if start["names"] == file.start["names"] and start["time"] > file.start["time"] - 60:
            nearest[start["rank"]] = path
    ranks = {rank: _read(path) for rank, path in sorted(nearest.items())}
    found = [*file.findings.values(), *(f for x in ranks.values() for f in x.findings.values())]
    for at, each in enumerate(found):
        if each.label is None and each.kind in ("batch", "spike", "nan"):
            texts = [
                text
                for rank, other in ranks.items()
                if each.rank in (None, rank)
                for (step, index), text in other.labels.items()
                if step == each.step and each.micro_batch in (None, index)
            ]
            found[at] = replace(each, label="; ".join(texts) or None)
    return found


def read_run(path: Path, end: float = math.inf) -> Run:
    """Read rank 0's log at `path`, and those that it continues, up to the step before `end`."""
    files: list[tuple[_File, float]] = []
    while path.exists() and all(path != each.path for each, _ in files):
        files.insert(0, (file := _read(path), end))
        end = min(end, file.start["step"])
        path = path.with_name(file.start["continues"] or path.name)
    if not files:
        raise FileNotFoundError(f"there is no file {path}")
    tables = [(table := file.table())[_numbers(table) < end] for file, end in files]
    table, start = torch.cat(tables), files[-1][0].start
    found = {
        (each.step, each.kind, each.certain, *each.suspects[:1]): replace(
            each, last_step=int(min(each.last_step, end - 1))
        )
        for file, end in files
        for each in _with_other_ranks(file)
        if each.step < end
    }
    lines = _history_of(table, start["norm_type"])
    steps, details = _details_of(files, list(found.values()))
    is_detailed = torch.isin(lines.steps, lines.steps.new_tensor(steps))
    history = lines
    if len(steps) and is_detailed.sum() == len(steps):
        history = _history_of(
            table[is_detailed], start["norm_type"], names=start["names"], **details
        )
    return Run(lines, history, Ledger(found.values(), int(lines.steps[-1]) if len(table) else -1))


def find_earlier_run(folder: Path, history: History) -> tuple[Path, Run] | None:
    """Return the latest log that this history may go on from, and its steps before this one."""
    first, best = int(history.steps[0]), None
    for path, start in logs_in(folder).items():
        if (
            start["rank"]
            or start["step"] >= first
            or _plain(start["names"]) != _plain(history.names)
        ):
            continue
        run = read_run(path, first)
        if run.ledger.judged == first - 1:
            return path, run
        best = best or (path, run)  # a kill may have cost it its last steps
    return best
