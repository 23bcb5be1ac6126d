"""What `gradnorm run --guard` costs and what `--adamw` saves: `python -m bench.guard`.

All contenders run in one process, in turn. Each switches on what `gradnorm run` would for its own
steps, and keeps its Clipper and its log in between.
"""

import argparse
import copy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import utils

import gradnorm
from gradnorm.guard.turn import Settings
from gradnorm.stages import reads

from .timing import Call, Trial, race
from .training import TASKS, Task

PLAIN, GUARD, WRITTEN = "`run`", "`run --guard`", "a loop written for gradnorm"
ADAMW, BOTH, LOGGED = "`run --adamw`", "`run --guard --adamw`", "that loop with `history_dir`"


def _contender(
    name: str, task: Task, *, has_groups: bool, clips: bool, guard: Any, endings: list[float]
) -> Trial:
    """The host's seconds from the end of backward to the end of the step are added to `endings`."""

    @contextmanager
    def switched_on() -> Iterator[None]:
        reads.are_kept, Settings.adamw = "--guard" in name, "--adamw" in name
        Settings.guard = guard if reads.are_kept else None
        yield

    model, batch = copy.deepcopy(task[0]), task[1]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    parts = [[each] for each in trained] if has_groups else [trained]
    groups = [{"params": each, "lr": 1e-6 * 0.99**at} for at, each in enumerate(parts)]
    kind: Any = gradnorm.optim.AdamW if name in (WRITTEN, LOGGED) else torch.optim.AdamW
    with switched_on():
        optimizer = kind(groups, fused=True if name in (PLAIN, GUARD) else None)
    folder, clipper = guard.folder if name == LOGGED else None, None
    if name in (WRITTEN, LOGGED):
        clipper = gradnorm.Clipper(model, 1e-4, history_dir=folder)

    def step() -> None:
        model(**batch).loss.backward()
        start = time.perf_counter()
        if clipper:
            clipper.step(optimizer, zero_grad=True)
        else:
            if clips:
                utils.clip_grad_norm_(trained, 1e-4)
            optimizer.step()
            optimizer.zero_grad()
        endings.append(time.perf_counter() - start)

    @contextmanager
    def trial() -> Iterator[Call]:
        with switched_on():
            yield step

    return trial


def _table(title: str, names: list[str], task: Task, options: Any, **how: Any) -> None:
    """Means, since the weights are sampled and the log is written only in some steps."""
    endings: dict[str, list[float]] = {name: [] for name in names}
    task = task[0].to(options.device), {k: x.to(options.device) for k, x in task[1].items()}
    trials = {name: _contender(name, task, endings=endings[name], **how) for name in names}
    rows = race(trials, options.device, options.seconds, warm_up=3)
    heads = "Step, ms (quartiles)", "Over the first", "After backward, mean ms", "Added, of a step"
    print(f"\n| {title} | {' | '.join(heads)} |\n{'|---' * 5}|")
    means = {name: 1e3 * statistics.mean(each[4:]) for name, each in endings.items()}
    first = rows[names[0]]["wall_us"]["median"] / 1e3
    for name, row in rows.items():
        low, middle, high = (row["wall_us"][key] / 1e3 for key in ("q1", "median", "q3"))
        spread, added = f"{middle:.1f} ({low:.1f} to {high:.1f})", means[name] - means[names[0]]
        ending = f"{means[name]:.2f} | {added / first:.1%}"
        print(f"| {name} | {spread} | {middle / first:.3f} | {ending} |")


def _start_up() -> None:
    """Time Python's start in a process under `run`, and without its variables."""
    names, ours = ["PYTHONPATH", "GRADNORM_RUN"], [sys.executable, "-m", "gradnorm"]
    command = [*ours, "run", "--guard", "printenv", *names]
    values = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    times: dict[str, list[float]] = {"without": [], "under `run --guard`": []}
    for _ in range(40):
        for own, variables in zip(times.values(), ({}, dict(zip(names, values)))):
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", "pass"], env=variables, check=True)
            own.append(1e3 * (time.perf_counter() - start))
    print("| A Python process that does not train | ms (quartiles) |\n|---|---|")
    for name, own in times.items():
        low, middle, high = statistics.quantiles(own)
        print(f"| {name} | {middle:.1f} ({low:.1f} to {high:.1f}) |")


def gpt2(tokens: int) -> Task:
    from transformers import GPT2Config, GPT2LMHeadModel

    text = torch.randint(50257, (max(1, tokens // 1024), min(tokens, 1024)))
    return GPT2LMHeadModel(GPT2Config()), {"input_ids": text, "labels": text}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=default)
    parser.add_argument("--seconds", type=float, default=40, help="for each table")
    parser.add_argument("--only", choices=["gpt2", "small"])
    options = parser.parse_args()
    is_gpu = options.device.type == "cuda"
    _start_up()
    with tempfile.TemporaryDirectory() as folder:
        gradnorm.install(guard=True, history_dir=folder)
        guard = Settings.guard
        for clips in (True, False) if options.only != "small" else ():
            tokens = 8192 if is_gpu else 256
            title = f"GPT-2 on {tokens} tokens, {'a' if clips else 'no'} clip, fused AdamW"
            how = {"has_groups": False, "clips": clips, "guard": guard}
            _table(title, [PLAIN, GUARD], gpt2(tokens), options, **how)
        for title, (build, has_groups) in TASKS.items() if options.only != "gpt2" else ():
            task, how = build(384 if is_gpu else 64), {"clips": True, "guard": guard}
            names = [WRITTEN, LOGGED, ADAMW, BOTH, PLAIN]
            _table(title, names, task, options, has_groups=has_groups, **how)
        gradnorm.uninstall()


if __name__ == "__main__":
    main()
