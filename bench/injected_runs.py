"""Injects faults into real training runs, by multiplying a gradient or a weight.

Each fault continues a copy of a healthy run from a random step, in a random layer.
"""

import copy
import json
import math
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import gradnorm
from gradnorm.diagnose import files
from gradnorm.diagnose.history import History
from gradnorm.diagnose.ledger import findings, latest

from .tasks import TASKS, Task

KINDS = [
    "spike in a module's own gradients",
    "spike that flows on through backward",
    "blow-up of a module's own gradients",
    "blow-up that flows on through backward",
    "blow-up of a layer's weights",
    "NaN in backward",
    "NaN in forward",
]
_FIRST_FAULT, _STEPS_AFTER = 20, 3


class Fault(NamedTuple):
    kind: str
    step: int
    layer: str
    module: str  # one with parameters, in that layer
    factors: list[float]  # one for each step that the fault lasts


class Outcome(NamedTuple):
    task: str
    fault: Fault
    named: str | None  # the first suspect or, for a NaN in forward, the module that `locate` found
    step: int | None

    @property
    def right(self) -> bool:
        return f"{self.named}.".startswith(f"{self.fault.layer}.")


class Run:
    def __init__(self, task: Task) -> None:
        self.model = task.model
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), task.learning_rate, betas=(0.9, 0.95), fused=True
        )
        self.clipper = gradnorm.Clipper(self.model)

    def step(self, batch: dict[str, Tensor]) -> None:
        self.model(**batch).loss.backward()
        self.clipper.step(self.optimizer)
        self.optimizer.zero_grad()


def draw(task: Task, kind: str, steps: int, dice: random.Random) -> Fault:
    layer = dice.choice(task.layers)
    inside = task.model.get_submodule(layer).named_modules(prefix=layer)
    module = dice.choice([name for name, each in inside if list(each.parameters(recurse=False))])
    if kind.startswith("spike"):
        factors = [20 * 10 ** dice.random()]
    elif kind.startswith("blow-up"):  # until it has grown 300-fold
        rate = dice.uniform(1.1, 1.4)
        factors = [rate ** (at + 1) for at in range(math.ceil(math.log(300, rate)))]
    else:
        factors = [math.nan]
    return Fault(kind, dice.randrange(_FIRST_FAULT, steps), layer, module, factors)


def _on_output(module: nn.Module, change: Callable[[Tensor], Tensor | None]) -> list[Any]:
    return [module.register_forward_hook(lambda module, inputs, output: change(output))]


def inject(model: nn.Module, fault: Fault, factor: float) -> list[Any]:
    """Prepares one faulty step, and returns the hooks to remove after it."""
    module = model.get_submodule(fault.module)

    def spoil(tensor: Tensor) -> Tensor:
        if not math.isnan(factor):
            return tensor * factor
        return tensor.flatten().index_fill(0, torch.tensor(0), math.nan).view_as(tensor)

    def spoil_gradient(output: Tensor) -> None:
        output.register_hook(spoil)

    if fault.kind.endswith("own gradients"):
        return [parameter.register_hook(spoil) for parameter in module.parameters()]
    if fault.kind.endswith("weights"):
        for parameter in model.get_submodule(fault.layer).parameters():
            parameter.detach().mul_(fault.factors[0])
        return []
    return _on_output(module, spoil if fault.kind.endswith("forward") else spoil_gradient)


def _suffer(task: Task, run: Run, fault: Fault) -> tuple[History, str | None]:
    """Return the history and, after a NaN, the module that `locate` finds."""
    located = None
    for factor in fault.factors:
        hooks, batch = inject(run.model, fault, factor), task.batch()
        run.step(batch)
        if math.isnan(factor):
            with gradnorm.locate(run.model) as located:
                run.model(**batch).loss.backward()
            run.optimizer.zero_grad()
        for hook in hooks:
            hook.remove()
    for _ in range(_STEPS_AFTER):
        run.step(task.batch())
    return run.clipper._history(), located.module if located else None


def record(
    name: str, seed: int, folder: Path, kinds: Sequence[str] = KINDS, steps: int = 100
) -> None:
    """Save the history of each fault, and a list of what was injected."""
    torch.manual_seed(seed)
    task, dice = TASKS[name](), random.Random(f"{name} {seed}")
    faults, run, truths = [draw(task, kind, steps, dice) for kind in kinds], Run(task), []
    for step in range(steps):
        for fault in faults:
            if fault.step == step:
                history, located = _suffer(task, copy.deepcopy(run), fault)
                files.save(history, folder / f"{name}.{seed}.{fault.kind}.pt")
                truths.append([fault, located])
        run.step(task.batch())
    run.clipper.save_history(folder / f"{name}.{seed}.sound.pt")
    (folder / f"{name}.{seed}.json").write_text(json.dumps(truths))


def outcomes(name: str, seed: int, folder: Path) -> Iterator[Outcome]:
    for fields, located in json.loads((folder / f"{name}.{seed}.json").read_text()):
        fault = Fault(*fields)
        finding = latest(findings(files.load(folder / f"{name}.{seed}.{fault.kind}.pt")))
        named = next(iter(finding.suspects), None) if finding else None
        # As a user would, who is told that the gradients cannot show where it arose.
        named = located if "gradnorm.locate" in str(finding) else named
        yield Outcome(name, fault, named, finding.step if finding else None)
