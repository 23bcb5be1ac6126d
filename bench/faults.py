"""Injects faults into real training runs, and counts how often the diagnosis names their layer.

Each fault continues a copy of a healthy run from a random step, in a random layer.
"""

import argparse
import copy
import math
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import gradnorm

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


def suffer(name: str, task: Task, run: Run, fault: Fault) -> Outcome:
    located = None
    for factor in fault.factors:
        hooks, batch = inject(run.model, fault, factor), task.batch()
        run.step(batch)
        # As a user would, who is told that the gradients cannot show where it arose.
        if math.isnan(factor) and "gradnorm.locate" in str(run.clipper.explain()):
            with gradnorm.locate(run.model) as located:
                run.model(**batch).loss.backward()
            run.optimizer.zero_grad()
        for hook in hooks:
            hook.remove()
    for _ in range(_STEPS_AFTER):
        run.step(task.batch())
    if not (finding := run.clipper.explain()):
        return Outcome(name, fault, named=None, step=None)
    named = located.module if located else finding.suspects[0]
    return Outcome(name, fault, named=named, step=finding.step)


def study(name: str, seed: int, kinds: Sequence[str], steps: int) -> Iterator[Outcome | str]:
    """The outcome of each fault, and then any false alarm that the healthy run raised."""
    torch.manual_seed(seed)
    task, dice = TASKS[name](), random.Random(f"{name} {seed}")
    faults, run = [draw(task, kind, steps, dice) for kind in kinds], Run(task)
    alarm = None
    for step in range(steps):
        for fault in faults:
            if fault.step == step:
                yield suffer(name, task, copy.deepcopy(run), fault)
        run.step(task.batch())
        alarm = alarm or run.clipper.explain()
    if alarm:
        yield f"{name}, seed {seed}: {alarm}"


def _row(label: str, outcomes: list[Outcome]) -> str:
    errors = [abs(each.step - each.fault.step) for each in outcomes if each.step is not None]
    late = f"{statistics.median(errors):g} | {max(errors)}" if errors else " | "
    right = sum(each.right for each in outcomes)
    return f"| {label} | {len(outcomes)} | {len(errors)} | {right} | {late} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[100, 101, 102])
    parser.add_argument("--steps", type=int, default=100, help="of each healthy run")
    options = parser.parse_args()
    outcomes, alarms = [], 0
    for name in options.tasks:
        for seed in options.seeds:
            for result in study(name, seed, KINDS, options.steps):
                if isinstance(result, str):
                    alarms += 1
                    print(f"False alarm in {result}", flush=True)
                    continue
                outcomes.append(result)
                if not result.right:
                    kind, step, _, module, _ = result.fault
                    print(f"Missed {kind} at step {step} in {module}: {result.named}", flush=True)
    print("\n| Fault | Injected | Noticed | Right layer | Steps off, median | Steps off, most |")
    print("|---|---|---|---|---|---|")
    for kind in KINDS:
        print(_row(kind, [each for each in outcomes if each.fault.kind == kind]))
    for name in options.tasks:
        print(_row(f"any in {name}", [each for each in outcomes if each.task == name]))
    print(_row("all", outcomes))
    print(f"\n{alarms} of {len(options.tasks) * len(options.seeds)} healthy runs raised an alarm.")


if __name__ == "__main__":
    main()
