"""One whole training step: forward, backward, clip and fused AdamW."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import utils

import gradnorm
from gradnorm.cli.transformer import Transformer

from .clipping import Settings
from .peers import OURS, TORCH
from .timing import Row, plain, race

_MAX_NORM = 1e-4  # so that every step clips


def step(settings: Settings) -> Iterator[Row]:
    device = settings.device
    large = device.type == "cuda" and not settings.quick
    vocabulary, width, depth, batch = (
        (50304, 768, 12, (8, 1025)) if large else (4096, 256, 6, (2, 33))
    )
    with device:
        model, tokens = Transformer(vocabulary, width, depth), torch.randint(vocabulary, batch)
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, 1e-6, fused=True)
    clipper = gradnorm.Clipper(model, _MAX_NORM)

    def run(finish: Callable[[], object]) -> None:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=large):
            loss = model(tokens)
        loss.backward()
        finish()

    endings: dict[str, Callable[[], object]] = {
        OURS: lambda: (gradnorm.clip_grad_norm_(parameters, _MAX_NORM), optimizer.step()),
        "gradnorm Clipper": lambda: clipper.step(optimizer),
        TORCH: lambda: (utils.clip_grad_norm_(parameters, _MAX_NORM), optimizer.step()),
    }
    rows = race(
        {name: plain(partial(run, end)) for name, end in endings.items()},
        device,
        4 * settings.seconds,
    )
    millions = sum(parameter.numel() for parameter in parameters) / 1e6
    name = f"{millions:.0f}M transformer, {batch[0]} × {batch[1] - 1} tokens"
    for peer, row in rows.items():
        yield {
            "workload": name,
            "dtype": "autocast" if large else "fp32",
            "case": "training step",
            "peer": peer,
        } | row
