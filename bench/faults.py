"""How often the diagnosis is right on real training runs: `make faults`.

Each run's history is saved once, so that a change of the rules is scored without training again.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch.multiprocessing

from gradnorm.diagnose import files, log
from gradnorm.diagnose.finding import Finding
from gradnorm.diagnose.history import History
from gradnorm.diagnose.ledger import Ledger, latest, most_pressing

from . import injected_runs, natural_runs, sound_runs
from .natural_runs import (
    FAULTS,
    OWN_RUN_FAULTS,
    RANK_FAULTS,
    RESUMED,
    ROUTER,
    SLOW_FAULTS,
    Fault,
    draw,
)
from .recipes import HELD_OUT, TUNING
from .tasks import TASKS

_KINDS = FAULTS | OWN_RUN_FAULTS | RANK_FAULTS


class Outcome(NamedTuple):
    fault: Fault
    finding: Finding | None

    @property
    def is_right(self) -> bool:
        found = self.finding
        if found and self.fault.name == "slow divergence":  # the rate or the weights
            return found.kind in ("update", "rate", "layer")
        leeway = 32 if self.fault.name in SLOW_FAULTS else 3
        return bool(
            found
            and found.kind == _KINDS[self.fault.name]
            and abs(found.step - self.fault.step) <= leeway
        )

    @property
    def is_placed(self) -> bool:
        found = self.finding
        return bool(found and (found.rank, found.micro_batch) == self.fault[2:4])


def _record(recipes: list[str], faulty: list[int], folder: Path) -> None:
    for recipe in recipes:
        for seed in faulty:
            if not (folder / f"{recipe}.{seed}.sound.pt").exists():
                natural_runs.record(recipe, seed, folder)
            if not (folder / f"{recipe}.{seed}.{ROUTER}.pt").exists():
                natural_runs.record_own_runs(recipe, seed, folder)
    last = list(RANK_FAULTS)[-1]
    runs = [(r, s) for r in recipes for s in faulty if not (folder / f"{r}.{s}.{last}.pt").exists()]
    if runs:
        with tempfile.TemporaryDirectory() as place:
            arguments = runs, folder, f"{place}/store"
            torch.multiprocessing.spawn(natural_runs.record_on_ranks, arguments, 2)


def _without_notes(history: History) -> History:
    """Return what a Clipper records without `note` and `micro_batches`."""
    noted = "has_loss", "loss", "labels"
    kept = {k: v for k, v in vars(history).items() if k not in noted and not k.startswith("pass_")}
    return History(**kept)


def _judged(history: History, period: int = 16) -> list[Finding]:
    """Return the findings of a user who asks a Clipper with the usual history every few steps."""
    ledger, steps = Ledger(), len(history.steps)
    for end in *range(period, steps, period), steps:
        ledger.judge(history.part(max(0, end - 256), end))
    return ledger.findings()


def score_sound(kinds: list[str], seed: int, folder: Path) -> None:
    lines, totals = [], torch.zeros(5, dtype=torch.int64)
    for kind in kinds:
        counts = torch.zeros_like(totals)
        for history in map(files.load, sound_runs.record(kind, seed, folder)):
            noted, bare = _judged(history), _judged(_without_notes(history))
            facts = [sum(each.certain for each in found) for found in (noted, bare)]
            hints = len(noted) - facts[0], len(bare) - facts[1]
            counts += torch.tensor([len(history.steps), *facts, *hints])
            for each in dict.fromkeys(f"{x.kind}: {x.summary}" for x in noted + bare):
                print(f"False alarm in {kind}, {each}")
        totals += counts
        lines.append([kind, *counts.tolist()])
    print("\n| Kind | Steps | Facts | Without notes | Hints | Without notes |\n" + "|---" * 6 + "|")
    for line in *lines, ["all", *totals.tolist()]:
        print(f"| {' | '.join(map(str, line))} |")


def score_natural(recipes: list[str], faulty: list[int], folder: Path) -> None:
    outcomes = []
    for recipe, seed in ((recipe, seed) for recipe in recipes for seed in faulty):
        alone = draw(recipe, seed, [*FAULTS, *OWN_RUN_FAULTS])
        for fault in *alone, *draw(recipe, seed, list(RANK_FAULTS), 2):
            stem = folder / f"{recipe}.{seed}.{fault.name}"
            if fault.name == RESUMED:
                every = log.read_run(next(iter(log.logs_in(stem)))).ledger.findings()
            else:
                every = _judged(files.load(Path(f"{stem}.pt")))
            found = most_pressing(every) or latest(every)
            outcomes.append(Outcome(fault, found))
            if not outcomes[-1].is_right:
                seen = found and f"{found.kind}: {found.summary}"
                print(f"Missed in {recipe}.{seed}, {fault.name} at step {fault.step}: {seen}")
    print("\n| Fault | Runs | Noticed | Right kind and step |\n|---|---|---|---|")
    for name in [*_KINDS, "all"]:
        own = [each for each in outcomes if name in (each.fault.name, "all")]
        noticed = sum(each.finding is not None for each in own)
        print(f"| {name} | {len(own)} | {noticed} | {sum(each.is_right for each in own)} |")
    alarms = [each for each in outcomes if _KINDS[each.fault.name] == "batch" and each.finding]
    placed = sum(each.is_placed for each in alarms)
    print(f"\n{placed} of {len(alarms)} alarms over one pass named its rank and micro-batch.\n")


def score_injected(tasks: list[str], seeds: list[int], folder: Path) -> None:
    runs = [(task, seed) for task in tasks for seed in seeds]
    outcomes: list[injected_runs.Outcome] = []
    for task, seed in runs:
        if not (folder / f"{task}.{seed}.json").exists():
            injected_runs.record(task, seed, folder)
        outcomes += injected_runs.outcomes(task, seed, folder)
    print("| Fault | Injected | Noticed | Right layer | Steps off, median | Steps off, most |")
    print("|---|---|---|---|---|---|")
    for kind in [*injected_runs.KINDS, "all"]:
        own = [each for each in outcomes if kind in (each.fault.kind, "all")]
        errors = [abs(each.step - each.fault.step) for each in own if each.step is not None]
        late = f"{statistics.median(errors):g} | {max(errors)}" if errors else " | "
        print(f"| {kind} | {len(own)} | {len(errors)} | {sum(e.right for e in own)} | {late} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default="results/faults", help="for the histories")
    parser.add_argument("--tuning", action="store_true", help="the runs to set the rules on")
    parser.add_argument("--seed", type=int, default=600, help="the first of the held-out runs")
    parts = ["sound", "natural", "injected"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    first, folder = 0 if options.tuning else options.seed, options.folder
    if "sound" in options.parts:
        kinds = sound_runs.TUNING if options.tuning else sound_runs.HELD_OUT
        score_sound(list(kinds), first, folder / "sound")
    if "natural" in options.parts:
        recipes, seeds = list(TUNING if options.tuning else HELD_OUT), [first, first + 1]
        _record(recipes, seeds, folder)
        score_natural(recipes, seeds, folder)
    if "injected" in options.parts:
        tasks = list(TASKS)[:3] if options.tuning else list(TASKS)
        score_injected(tasks, [1] if options.tuning else [first], folder / "injected")


if __name__ == "__main__":
    main()
