"""Clipping and AdamW on a bf16 model, against the other ways not to lose its updates."""

import gc
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch

import gradnorm

from .clipping import Settings
from .optimizer import LR, MASTERS, MAX_NORM, Weights, clip_as_loss_scale, clip_then, timed, trial
from .peers import OURS, TORCH
from .timing import Call, Row, Trial
from .workloads import MODELS, Shapes, fits, llama3, shard, size_of, uniform

_AS_LOSS_SCALE = "torch with masters, clip as loss scale"
_TORCHAO = "torchao with stochastic rounding"


def _race(settings: Settings, workload: str, shapes: Shapes, precision: str) -> Iterator[Row]:
    device, size = settings.device, size_of(shapes, torch.bfloat16)
    head = {"workload": workload, "dtype": f"bf16, {precision}", "case": "clip and AdamW"}
    if not fits(18 * size, device):
        yield head | {"peer": "all", "missing": "does not fit in memory"}
        return
    ours, masters = Weights(shapes, "bf16", device, True), Weights(shapes, MASTERS, device, False)
    optimizer = gradnorm.optim.AdamW(ours.parameters, LR, precision=precision)
    fused = torch.optim.AdamW(masters.parameters, LR, fused=True)

    def with_masters(step: Call) -> None:
        """Backward leaves bf16 gradients, so the masters' are copied first. `trial` copies back."""
        torch._foreach_copy_(masters.gradients, ours.gradients)
        step()

    our_step = partial(gradnorm.Clipper(ours.source, MAX_NORM).step, optimizer)
    steps = {
        TORCH: partial(clip_then, fused, masters.parameters),
        _AS_LOSS_SCALE: partial(clip_as_loss_scale, fused, masters.gradients),
    }
    trials: dict[str, Trial] = {OURS: partial(trial, ours, our_step)}
    trials |= {name: partial(trial, masters, partial(with_masters, s)) for name, s in steps.items()}
    for name in OURS, _AS_LOSS_SCALE:
        with trials[name]() as call:
            call()
    torch.testing.assert_close(  # a first moment shows the coefficient
        optimizer.state[ours.parameters[-1]]["exp_avg"].float(),
        fused.state[masters.parameters[-1]]["exp_avg"],
        rtol=0.05,
        atol=0,
    )

    if device.type == "cuda":
        trials[f"{OURS} triton"] = partial(trial, ours, our_step, "triton")
    if precision == "stochastic" and not settings.quick:
        if find_spec("torchao"):
            theirs = Weights(shapes, "bf16", device, False)
            adamw = import_module("torchao.optim")._AdamW
            peer = adamw(theirs.parameters, LR, bf16_stochastic_round=True)
            trials[_TORCHAO] = partial(trial, theirs, partial(clip_then, peer, theirs.parameters))
        else:
            yield head | {"peer": _TORCHAO, "missing": "torchao is not installed"}

    # measure reads the gradient. update reads and writes it, the weight and the state.
    state = (tensor for own in optimizer.state.values() for tensor in own.values() if tensor.ndim)
    traffic = 5 * size + 2 * sum(tensor.nbytes for tensor in state)
    for row in timed(settings, trials, traffic):
        yield head | row | {"bytes": size, "tensors": len(shapes)}


def bf16(settings: Settings) -> Iterator[Row]:
    workloads = dict([uniform(200, 4096)]) if settings.quick else {"GPT-2": MODELS["GPT-2"]}
    if settings.device.type == "cuda" and not settings.quick:
        workloads["Llama-3 8B / 8"] = shard(llama3(), 8)
    for workload, shapes in workloads.items():
        for precision in "stochastic", "fp32_weights", "fp32":
            yield from _race(settings, workload, shapes, precision)
            gc.collect()
