"""Lists of tiny tensors, where the host's time is all that counts, under each reader."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import utils

import gradnorm
from gradnorm import _C, reader

from .clipping import Settings
from .optimizer import LR, MAX_NORM, clip_as_loss_scale, clip_then
from .peers import OURS, TORCH
from .timing import Call, Row, Trial, race
from .workloads import Gradients, uniform

READERS = {OURS: reader.in_use()}
if reader.in_use() == reader.LINKED:
    READERS[f"{OURS} through DLPack"] = reader.DLPACK


@contextmanager
def trial(renew: Callable[[], None], call: Call, name: str = READERS[OURS]) -> Iterator[Call]:
    """Give the call fresh gradients, and the reader of this name."""
    renew()
    reader.use(name)
    yield call
    reader.use(READERS[OURS])


def under_each_reader(renew: Callable[[], None], call: Call) -> dict[str, Trial]:
    return {peer: partial(trial, renew, call, name) for peer, name in READERS.items()}


def _walk(parameters: tuple[Any, ...]) -> None:
    """Find each gradient, put it in a table and raise its version. No kernel runs."""
    table = _C.gather_one(parameters, True, False, 2.0, 1)
    assert table
    _C.bump_versions(table.tensors)


def _by_hand(gradients: Gradients) -> None:
    held = gradients.held()
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(held)))
    torch._foreach_mul_(held, (MAX_NORM / (norm + 1e-6)).clamp(max=1))


def _cases(gradients: Gradients, with_adamw: bool) -> dict[str, tuple[Call, dict[str, Call]]]:
    """Return for each case gradnorm's call, and those of its peers."""
    parameters = gradients.parameters
    if with_adamw:
        for parameter in parameters:
            parameter.data = torch.ones_like(parameter, memory_format=torch.contiguous_format)
        fused = torch.optim.AdamW(parameters, LR, fused=True)
        step = gradnorm.Clipper(parameters, MAX_NORM).step
        peers: dict[str, Call] = {
            TORCH: partial(clip_then, fused, parameters),
            "torch, clip as loss scale": lambda: clip_as_loss_scale(fused, gradients.held()),
        }
        return {"clip and AdamW": (partial(step, gradnorm.optim.AdamW(parameters, LR)), peers)}
    peers = {
        TORCH: partial(utils.clip_grad_norm_, parameters, MAX_NORM, foreach=True),
        "foreach by hand": partial(_by_hand, gradients),
        f"{OURS} Clipper": gradnorm.Clipper(parameters, MAX_NORM).clip_,
    }
    return {
        "walk": (partial(_walk, tuple(parameters)), {}),
        "clip": (partial(gradnorm.clip_grad_norm_, parameters, MAX_NORM), peers),
    }


def host(settings: Settings) -> Iterator[Row]:
    lists = [(100, 16, False), (300, 16, False), (10_000, 64, False), (2000, 64, True)]
    for count, size, with_adamw in lists[: 1 if settings.quick else None]:
        name, shapes = uniform(count, size)
        workload = f"{name}, by reader"  # other suites race some of the same lists
        gradients = Gradients(shapes, torch.float32, settings.device, fresh=True)
        for case, (ours, peers) in _cases(gradients, with_adamw).items():
            trials = under_each_reader(gradients.renew, ours)
            trials |= {peer: partial(trial, gradients.renew, call) for peer, call in peers.items()}
            head = {"workload": workload, "dtype": "fp32", "case": case, "tensors": count}
            for peer, row in race(trials, settings.device, 2 * settings.seconds, warm_up=3).items():
                yield head | {"peer": peer} | row
