"""Clipping followed by AdamW. Every step clips."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn import utils

import gradnorm

from .clipping import Settings
from .peers import OURS, TORCH
from .timing import Call, Row, Trial, footprint, race
from .workloads import (
    DTYPES,
    MODELS,
    Shapes,
    backward_into,
    fits,
    is_small,
    llama3,
    shard,
    size_of,
    uniform,
)

MASTERS = "fp32 masters of bf16"
_CLIPPER_ONLY = f"{OURS} Clipper with torch's AdamW"
LR = 1e-6
MAX_NORM = 1e-4  # far below any norm here


class Weights:
    """A list of parameters with gradients, the same for every call with the same arguments."""

    def __init__(self, shapes: Shapes, dtype: str, device: torch.device, ours: bool) -> None:
        generator = torch.Generator(device).manual_seed(0)
        kind = DTYPES.get(dtype, torch.bfloat16)
        self.model = nn.ParameterList(torch.ones(s, dtype=kind, device=device) for s in shapes)
        self.source: Any = self.model
        if dtype == MASTERS:
            self.source = (
                gradnorm.MasterGrads(self.model)
                if ours
                else nn.ParameterList(weight.detach().float() for weight in self.model)
            )
        self.parameters = list(self.source.parameters())
        self.gradients = [torch.empty_like(p).normal_(generator=generator) for p in self.parameters]
        for parameter, gradient in zip(self.parameters, self.gradients):
            parameter.grad = gradient
        self.copies = list(self.model) if dtype == MASTERS and not ours else []
        self.norm = gradnorm.get_total_norm(self.gradients).item()
        self.fresh = is_small(shapes) and dtype != MASTERS

    @torch.no_grad()
    def copy_back(self) -> None:
        if self.copies:
            torch._foreach_copy_(self.copies, self.parameters)


@contextmanager
def trial(weights: Weights, step: Call, backend: str | None = None) -> Iterator[Call]:
    if weights.fresh:
        backward_into(weights.parameters, weights.gradients)
    with mock.patch.dict(os.environ, {"GRADNORM_BACKEND": backend} if backend else {}):
        yield lambda: (step(), weights.copy_back())
    # Undoes the clip. All contenders get this, so that they all find the same in the cache.
    norm = gradnorm.get_total_norm(weights.gradients).item()
    torch._foreach_mul_(weights.gradients, weights.norm / norm)


@cache
def _deepspeed_adam() -> Any:
    """DeepSpeed's optimizer for the CPU, which it compiles at first use, or why it is missing."""
    try:
        adam = import_module("deepspeed.ops.adam").DeepSpeedCPUAdam
        adam([nn.Parameter(torch.zeros(1))])
    except (ImportError, RuntimeError) as error:
        return str(error).partition("\n")[0]
    return adam


def clip_then(optimizer: torch.optim.Optimizer, parameters: list[Any]) -> None:
    utils.clip_grad_norm_(parameters, MAX_NORM, foreach=True)
    optimizer.step()


def clip_as_loss_scale(optimizer: Any, gradients: list[Any]) -> None:
    """torch's fused AdamW divides by a loss scale, which can stand in for the clip."""
    norm = utils.get_total_norm(gradients, foreach=True)
    optimizer.grad_scale = ((norm.float() + 1e-6) / MAX_NORM).clamp(min=1)
    optimizer.step()
    del optimizer.grad_scale


def timed(settings: Settings, trials: dict[str, Trial], traffic: float) -> Iterator[Row]:
    """Race the trials. `traffic` is the bytes that gradnorm's step must read and write."""
    device = settings.device
    for peer, row in race(trials, device, 3 * settings.seconds).items():
        row |= footprint(trials[peer], device) if peer in (OURS, TORCH) else {}
        for clock in "wall", "device":
            if f"{clock}_us" in row:
                speed = traffic / row[f"{clock}_us"]["median"] / 1e3
                row[f"{clock}_gb_s"] = round(speed, 1)
                if device.type == "cuda":  # the CPU's bandwidth is that of reading alone
                    row[f"{clock}_share"] = round(speed / settings.bandwidth, 3)
        yield {"peer": peer} | row


def _race_list(settings: Settings, workload: str, shapes: Shapes, dtype: str) -> Iterator[Row]:
    device, size = settings.device, size_of(shapes, DTYPES.get(dtype, torch.float32))
    head = {"workload": workload, "dtype": dtype, "case": "clip and AdamW"}
    if not fits(9 * size, device):
        yield head | {"peer": "all", "missing": "does not fit in memory"}
        return
    ours, theirs = (Weights(shapes, dtype, device, ours) for ours in (True, False))
    optimizer = gradnorm.optim.AdamW(ours.parameters, LR, precision="nearest")  # as the peers round
    fused = torch.optim.AdamW(theirs.parameters, LR, fused=True)
    our_step = partial(gradnorm.Clipper(ours.source, MAX_NORM).step, optimizer)
    trials: dict[str, Trial] = {
        OURS: partial(trial, ours, our_step),
        TORCH: partial(trial, theirs, partial(clip_then, fused, theirs.parameters)),
    }
    for each in trials.values():
        with each() as call:
            call()
    torch.testing.assert_close(  # a first moment shows the coefficient
        optimizer.state[ours.parameters[-1]]["exp_avg"],
        fused.state[theirs.parameters[-1]]["exp_avg"],
        rtol=0.05,
        atol=0,
    )

    steps: dict[str, Call] = {
        _CLIPPER_ONLY: partial(gradnorm.Clipper(theirs.source, MAX_NORM).step, fused),
        "torch, clip as loss scale": lambda: clip_as_loss_scale(
            fused, [parameter.grad for parameter in theirs.parameters]
        ),
    }
    if device.type == "cuda":
        trials[f"{OURS} triton"] = partial(trial, ours, our_step, "triton")
    elif isinstance(adam := "not in --quick" if settings.quick else _deepspeed_adam(), str):
        yield head | {"peer": "DeepSpeed CPU Adam", "missing": adam}
    else:
        deepspeed = adam(theirs.parameters, LR, weight_decay=1e-2, fp32_optimizer_states=False)
        steps["DeepSpeed CPU Adam"] = partial(clip_then, deepspeed, theirs.parameters)
    trials |= {name: partial(trial, theirs, step) for name, step in steps.items()}

    # measure reads the gradient; update reads and writes four tensors, and a master's weight.
    traffic = size * (9.5 if dtype == MASTERS else 9)
    for row in timed(settings, trials, traffic):
        yield head | row | {"bytes": size, "tensors": len(shapes)}


def adamw(settings: Settings) -> Iterator[Row]:
    cases = [(*uniform(200, 4096), dtype) for dtype in ("fp32", MASTERS)]
    if not settings.quick:
        large = {"GPT-2": MODELS["GPT-2"]}
        if settings.device.type == "cuda":
            large["Llama-3 8B / 16"] = shard(llama3(), 16)
        cases = [(*model, dtype) for model in large.items() for dtype in ("fp32", MASTERS, "bf16")]
        cases += [(*uniform(2000, 4096), "fp32"), ("LoRA", MODELS["LoRA"], "fp32")]
    for workload, shapes, dtype in cases:
        yield from _race_list(settings, workload, shapes, dtype)
        gc.collect()  # while any master lives, every optimizer's step looks for masters


def _scheduled_trial(
    shapes: Shapes, device: torch.device, *, ours: bool, count: int, lr_as_tensor: bool
) -> Trial:
    """A step with `count` groups, whose rates a scheduler has just changed. That is not timed."""
    weights = Weights(shapes, "fp32", device, ours)
    rates = [LR * 0.99**at for at in range(count)]
    given = [
        {
            "params": weights.parameters[at::count],
            "lr": torch.tensor(lr, device=device) if lr_as_tensor else lr,
        }
        for at, lr in enumerate(rates)
    ]
    optimizer = gradnorm.optim.AdamW(given) if ours else torch.optim.AdamW(given, fused=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    step: Call = partial(clip_then, optimizer, weights.parameters)
    if ours:
        step = partial(gradnorm.Clipper(weights.source, MAX_NORM).step, optimizer)

    @contextmanager
    def scheduled() -> Iterator[Call]:
        with trial(weights, step) as call:
            yield call
        scheduler.step()

    return scheduled


def groups(settings: Settings) -> Iterator[Row]:
    """Layer-wise decay gives each tensor a parameter group of its own."""
    workload, shapes = uniform(465, 256)
    for lr_as_tensor in False, True:
        build = partial(_scheduled_trial, shapes, settings.device, lr_as_tensor=lr_as_tensor)
        trials = {
            OURS: build(ours=True, count=len(shapes)),
            f"{OURS} in one group": build(ours=True, count=1),
            TORCH: build(ours=False, count=len(shapes)),
        }
        case = f"clip and AdamW in 465 groups, lr as a {'tensor' if lr_as_tensor else 'number'}"
        for peer, row in race(trials, settings.device, settings.seconds).items():
            yield {"workload": workload, "dtype": "fp32", "case": case, "peer": peer} | row
