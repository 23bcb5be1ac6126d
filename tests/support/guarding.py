"""Loops that know nothing of gradnorm, to run with the guard and without it."""

import copy
import gc
import math
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn

import gradnorm
from gradnorm.diagnose import log
from gradnorm.guard.turn import Settings


@contextmanager
def installed(guard=True, adamw=False):
    """Yields what has the `summary`, the `warnings` and the logs' `findings` once it has ended."""
    result = SimpleNamespace()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gradnorm.install(guard=guard, history_dir=folder if guard else None, adamw=adamw)
        summary = Settings.summary
        try:
            yield result
        finally:
            gradnorm.uninstall()
            gc.collect()
        result.summary, result.warnings = summary.text(), [str(each.message) for each in caught]
        paths = [path for path, start in log.logs_in(Path(folder)).items() if not start["rank"]]
        result.runs = [log.read_run(path) for path in paths]
        found = [each for run in result.runs for each in run.ledger.findings() if each.certain]
        result.findings = sorted(found, key=lambda each: each.step)


class Spoiler(nn.Module):
    """Multiplies the gradient that flows back through it by `factor`."""

    factor = 1.0

    def forward(self, x):
        if x.requires_grad and self.factor != 1:
            x = x.clone()
            x.register_hook(lambda gradient, factor=self.factor: gradient * factor)
        return x


def network(device="cpu"):
    torch.manual_seed(0)
    layers = nn.Linear(8, 8), nn.BatchNorm1d(8), Spoiler(), nn.Tanh(), nn.Linear(8, 8)
    return nn.Sequential(*layers).to(device)


def batch(step, device="cpu", *, rank=0, is_bad=False):
    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(100 * rank + step))
    return (x * math.nan if is_bad else x).to(device)


def local(tensor):
    return getattr(tensor, "_local_tensor", tensor).detach().cpu().clone()


def values_of(model, *optimizers):
    """Copies of this rank's weights, buffers and optimizer state."""
    found = [*model.parameters(), *model.buffers()]
    for optimizer in optimizers:
        states = (optimizer.state.get(p, {}) for g in optimizer.param_groups for p in g["params"])
        found += [x for state in states for x in state.values() if isinstance(x, torch.Tensor)]
    return copy.deepcopy(list(map(local, found)))


def assert_same_bits(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
