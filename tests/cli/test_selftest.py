"""The `gradnorm` command passes sound kernels, and names each one that is wrong or raises."""

import re
import sys
from functools import partial

import pytest
import torch
from syncs import SIMULATED

from gradnorm import cli
from gradnorm.backends import BACKENDS
from gradnorm.cli import selftest
from gradnorm.cli.transformer import Transformer


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command on a small model, and returns its exit status and what it printed."""
    monkeypatch.setattr(selftest, "Transformer", partial(Transformer, width=8, depth=1))
    monkeypatch.setattr(sys, "argv", ["gradnorm"])
    return lambda: (cli.main(), capsys.readouterr().out)


def rows_with(word, shown):
    return {re.split(r"\s\s+", line.strip())[0] for line in shown.splitlines() if word in line}


def test_sound_kernels_pass(command):
    status, shown = command()
    assert status == 0 and shown.endswith("Every check passed.\n") and "clip, ms" in shown


def test_a_norm_that_is_slightly_off(command, monkeypatch):
    right = selftest.clip_grad_norm_
    monkeypatch.setattr(selftest, "clip_grad_norm_", lambda *a, **k: right(*a, **k) * 1.00001)
    status, shown = command()
    assert status == 1 and "gradnorm, cpu" in rows_with("WRONG", shown) and "FAILED on cpu" in shown


@pytest.mark.parametrize(
    ("kernel", "row"),
    [
        ("apply", "clamp"),
        ("apply", "Clipper with a skip"),
        ("update", "AdamW with a skip"),
        ("fingerprint", "fingerprints"),
        ("follow", "masters"),
    ],
)
def test_a_kernel_that_does_nothing(command, monkeypatch, kernel, row):
    monkeypatch.setattr(BACKENDS["cpu"], kernel, lambda *arguments: None)
    status, shown = command()
    assert status == 1 and row in rows_with("WRONG", shown)


def test_a_kernel_that_raises_leaves_the_others_their_verdict(command, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("planted")

    monkeypatch.setattr(BACKENDS["cpu"], "statistics", fail)
    status, shown = command()
    assert status == 1 and "statistics, on cpu: RuntimeError: planted" in shown
    assert "AdamW with a skip" in rows_with("ok", shown) and "WRONG" not in shown


@pytest.mark.gpu
def test_on_a_gpu(command):
    status, shown = command()
    on_gpu = shown[shown.index("cuda:0 (") :]
    assert status == 0 and "cuda    works" in on_gpu and "triton  works" in on_gpu
    assert re.search(r"the step in a graph( +\S+ ok){3}\n", on_gpu)
    assert ("clip, ms" in on_gpu) != SIMULATED


@pytest.mark.gpu
def test_a_graph_that_replays_nothing_and_a_backend_that_cannot_run(command, monkeypatch):
    monkeypatch.setenv("CC", "absent-cc")
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    status, shown = command()
    assert status == 1 and rows_with("WRONG", shown) == {"the step in a graph"}
    assert "triton  Triton needs a C compiler" in shown
