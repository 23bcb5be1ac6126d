"""Trains sound runs, and runs with faults of the kind that happen by themselves.

No fault touches a gradient. Each continues a copy of a sound run from a random step.
"""

import copy
import math
import random
import warnings
import zlib
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

import gradnorm

from .recipes import IGNORED, RECIPES, Experts, digits, schedule

# Each fault, and the kinds of finding that are right for it.
FAULTS = {
    "rate too high from the start": "rate",
    "rate jumps": "rate",
    "junk in one micro-batch": "batch",
    "NaN in one micro-batch": "batch",
    "labels all masked": "no_gradient",
    "detached layers": "detached",
    "frozen layer": "detached",
    "zero_grad forgotten": "zero_grad",
    "fp16 underflow": "underflow",
    "fp16 overflow": "overflow",
    "expert or layer dies": "dead",
    "rate of 0": "not_updating",
    "optimizer holds half": "not_updating",
    "eps far too large": "not_updating",
    "slow divergence": "update",
    "data that stays corrupt": "batch",
}
RANK_FAULTS = {"junk on one rank": "batch", "NaN on one rank": "batch"}
# These need a run that was set up for them.
RESUMED, MUON, ROUTER = "rate jumps at a resume", "rate jumps beside Muon's", "router collapses"
OWN_RUN_FAULTS = {RESUMED: "rate", MUON: "rate", ROUTER: "dead"}
STEPS, _STEPS_AFTER, _PASSES = 120, 16, 4
SLOW_FAULTS = ROUTER, "rate of 0", "optimizer holds half", "eps far too large", "slow divergence"
_FROM_THE_START = "rate too high from the start", "optimizer holds half", "eps far too large"


class Fault(NamedTuple):
    name: str
    step: int
    rank: int = 0
    micro_batch: int = 0
    size: float = 0.0  # from 0 to 1


class Run:
    def __init__(self, recipe: str, seed: int) -> None:
        torch.manual_seed(seed)
        self.recipe, dice = recipe, random.Random(f"{recipe} {seed}")
        self.model: Any = RECIPES[recipe].model()
        self.peak, self.warm_up = dice.uniform(*RECIPES[recipe].rates), dice.randrange(10, 31)
        self.optimizer = RECIPES[recipe].optimizer(self.model.parameters(), lr=self.peak)
        self.others: list[torch.optim.Optimizer] = []  # with a rate that no fault changes
        self.rank, self.passes, self.steps = 0, _PASSES, 0
        if dist.is_initialized():
            self.model = nn.parallel.DistributedDataParallel(self.model)
            self.rank, self.passes = dist.get_rank(), _PASSES // dist.get_world_size()
            torch.manual_seed(seed + 1000 * self.rank)
        self.clipper = gradnorm.Clipper(self.model, micro_batches=True)
        self.scaler = torch.amp.GradScaler("cpu", enabled=False)

    def _loss(self, fault: Fault | None, index: int) -> Tensor:
        name = fault.name if fault else ""
        is_hit = fault and fault[1:4] == (self.steps, self.rank, index)
        is_junk = is_hit and "junk" in name
        is_junk = is_junk or (fault and "corrupt" in name and index == fault.micro_batch)
        inputs, labels = RECIPES[self.recipe].batch(junk=bool(is_junk))
        weights = torch.ones(labels.shape)
        if is_hit and "NaN" in name:  # a pixel, or for text a token's weight in the loss
            (inputs if inputs.is_floating_point() else weights).view(-1)[:8] = math.nan
        if name == "labels all masked":
            labels = torch.full_like(labels, IGNORED)
        with torch.autocast("cpu", torch.float16, enabled="fp16" in name):
            logits = self.model(inputs)
        losses = functional.cross_entropy(
            logits.float().flatten(0, -2), labels.flatten(), reduction="none"
        )
        loss = (losses * weights.flatten()).sum() / (labels != IGNORED).sum()
        if name == "labels all masked":
            loss = functional.cross_entropy(logits.flatten(0, -2), labels.flatten())
        return loss

    def step(self, fault: Fault | None = None) -> None:
        """Take a step. `fault` is one that has begun."""
        name, rate = fault.name if fault else "", self.peak
        if fault and name.startswith("rate"):
            rate *= 20 * 5**fault.size * (name != "rate of 0")
        elif fault and name == "slow divergence":  # a schedule that climbs where it should fall
            rate *= 1.1 ** (self.steps - fault.step)
        if name != "rate too high from the start":
            rate *= schedule(self.steps, self.warm_up, 2 * STEPS)
        self.optimizer.param_groups[0]["lr"] = rate
        if name != "zero_grad forgotten":
            self.model.zero_grad()
        share = 1 / self.passes
        if fault and name == "fp16 underflow":  # no loss scale, and a mean over 4M to 16M labels
            share = int(RECIPES[self.recipe].batch()[1].ne(IGNORED).sum()) / 2 ** (
                22 + 2 * fault.size
            )
        for index in range(self.passes):
            is_early = dist.is_initialized() and index < self.passes - 1
            with self.model.no_sync() if is_early else nullcontext():
                loss = self._loss(fault, index)
                self.clipper.note(loss, label=f"batch {self.steps}.{index}")
                self.scaler.scale(loss * share).backward()
        self.clipper.step([*self.others, self.optimizer], self.scaler)
        self.scaler.update()
        self.steps += 1

    def begin(self, fault: Fault) -> None:
        """Make the change to the model with which a fault begins."""
        if fault.name in RANK_FAULTS:
            return
        layers = self.model.layers
        layer = layers[int(fault.size * len(layers))]
        if fault.name == "detached layers":
            layer.register_forward_hook(lambda module, inputs, output: output.detach())
        elif fault.name == "frozen layer":
            layer.requires_grad_(False)
        elif fault.name == "optimizer holds half":
            parameters = list(self.model.parameters())
            self.optimizer = RECIPES[self.recipe].optimizer(parameters[len(parameters) // 2 :])
        elif fault.name == "eps far too large":
            self.optimizer = torch.optim.AdamW(
                self.model.parameters(), eps=10 ** (1 + 7 * fault.size)
            )
        elif fault.name == "expert or layer dies":
            _kill(layer)
        elif fault.name == ROUTER:
            layer.mlp.balance[0] = 100
        elif fault.name == "fp16 overflow":  # as when a checkpoint from bf16 is resumed in fp16
            self.scaler = torch.amp.GradScaler("cpu")
            for parameter in layer.parameters():
                parameter.detach().mul_(1e6 if RECIPES[self.recipe].batch is digits else 3e3)


def _kill(layer: nn.Module) -> None:
    """Starve an expert of tokens, or push the inputs of a ReLU or a gate below zero."""
    parts = list(layer.modules())
    if experts := [part for part in parts if isinstance(part, Experts)]:
        experts[0].balance[1] = -100
    elif hasattr(mlp := getattr(layer, "mlp", None), "gate"):
        mlp.gate.register_forward_hook(lambda module, inputs, output: output - 200)  # type: ignore[union-attr]
    else:
        relu = next(at for at, part in enumerate(parts) if isinstance(part, nn.ReLU))
        parts[relu - 1].bias.detach().sub_(100)  # type: ignore[operator]


def _suffer(run: Run, fault: Fault, folder: Path, stem: str) -> None:
    run.begin(fault)
    for _ in range(64 if fault.name in SLOW_FAULTS else _STEPS_AFTER + 16 * (fault.step == 0)):
        run.step(fault)
    if run.rank == 0:
        run.clipper.save_history(folder / f"{stem}.{fault.name}.pt")


def draw(recipe: str, seed: int, names: list[str], ranks: int = 1) -> Iterator[Fault]:
    for name in names:
        dice = random.Random(f"{recipe} {seed} {name}")
        step = 0 if name in _FROM_THE_START else dice.randrange(40, 100 if ranks == 1 else 50)
        place = dice.randrange(ranks), dice.randrange(_PASSES // ranks)
        yield Fault(name, step, *place, size=dice.random())


def record(recipe: str, seed: int, folder: Path) -> None:
    """Save the history of a sound run, and of each fault that branches off it."""
    warnings.filterwarnings("ignore", "gradnorm: ")
    run, stem = Run(recipe, seed), f"{recipe}.{seed}"
    faults = list(draw(recipe, seed, list(FAULTS)))
    for step in range(STEPS):
        for fault in faults:
            if fault.step == step:
                with torch.random.fork_rng():
                    _suffer(copy.deepcopy(run), fault, folder, stem)
        run.step()
    run.clipper.save_history(folder / f"{stem}.sound.pt")


def record_own_runs(recipe: str, seed: int, folder: Path) -> None:
    """Save each of OWN_RUN_FAULTS. The resumed run leaves a log, and the others a history."""
    warnings.filterwarnings("ignore", "gradnorm: ")
    stem = f"{recipe}.{seed}"
    for fault in draw(recipe, seed, list(OWN_RUN_FAULTS)):
        run = (
            Run("stacked", zlib.crc32(stem.encode())) if fault.name == ROUTER else Run(recipe, seed)
        )
        logged = partial(gradnorm.Clipper, run.model, history_dir=folder / f"{stem}.{fault.name}")
        if fault.name == RESUMED:
            run.clipper = logged()
        elif fault.name == MUON:
            named = dict(run.model.named_parameters())
            hidden = [name for name, p in named.items() if p.ndim == 2 and "layers" in name]
            run.others = [torch.optim.Muon(map(named.pop, hidden or ["head.3.weight"]), 0.02)]
            run.optimizer = RECIPES[recipe].optimizer(named.values(), lr=run.peak)
        for _ in range(fault.step):
            run.step()
        if fault.name == RESUMED:
            state, run.clipper = run.clipper.state_dict(), logged()
            run.clipper.load_state_dict(state)
        _suffer(run, fault, folder, stem)


def record_on_ranks(rank: int, runs: list[tuple[str, int]], folder: Path, store: str) -> None:
    """Save the histories of faults on one of two ranks, under DDP."""
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "gradnorm: ")
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    for recipe, seed in runs:
        for fault in draw(recipe, seed, list(RANK_FAULTS), ranks=2):
            run = Run(recipe, seed)
            for _ in range(fault.step):
                run.step()
            _suffer(run, fault, folder, f"{recipe}.{seed}")
    dist.destroy_process_group()
