"""The log in a `history_dir`, and verdicts that stand."""

import math
import signal
import subprocess
import sys

import pytest
import torch
from cluster import on
from histories import history_of, layer, sound_norms
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

from gradnorm import Clipper
from gradnorm.cli import report
from gradnorm.diagnose import log
from gradnorm.diagnose.ledger import Ledger, most_pressing

pytestmark = pytest.mark.filterwarnings("ignore:gradnorm. ")


class Run:
    def __init__(self, folder, wrap=lambda model: model, **settings):
        self.model = wrap(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)))
        self.optimizer = optim.SGD(self.model.parameters(), 0.01)
        self.clipper = Clipper(self.model, "inf", history_dir=folder, **settings)

    def steps(self, count, nan_at=(), label=None):
        for step in range(count):
            x = torch.randn(256, 8)
            loss = (self.model(x) - x[:, :1].sin()).square().mean()
            self.clipper.note(loss, label and f"{label} {step}")
            (loss * (math.nan if step in nan_at else 1)).backward()
            self.clipper.step(self.optimizer, zero_grad=True)
        return self.clipper.findings()


def newest(folder):
    return log.read_run(report._newest(folder))


PROGRAM = """
import os, sys, torch, gradnorm
model = torch.nn.Linear(2, 1)
clipper = gradnorm.Clipper(model, history_dir=sys.argv[1])
for step in range(66):
    model.zero_grad()
    (model(torch.ones(2)) * (torch.nan if step in (20, 40, 60) else 1)).backward()
    clipper.clip_()
os.kill(os.getpid(), int(sys.argv[2]))
"""


@pytest.mark.parametrize("ending", [0, signal.SIGKILL])
def test_every_nan_outlives_the_process(tmp_path, ending):
    done = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path, str(int(ending))])
    lines, _, ledger = newest(tmp_path)
    assert done.returncode == -ending and [each.step for each in ledger.findings()] == [20, 40, 60]
    assert len(lines.steps) >= (61 if ending else 66)


def test_it_holds_what_the_clipper_does_and_opens_when_torn(tmp_path):
    found = (run := Run(tmp_path)).steps(40, [10, 30])
    _, history, ledger = newest(tmp_path)
    assert ledger.findings() == found
    for name in "steps", "norms", "loss", "rates", "skipped", "update_ratio", "weight_norm":
        both = getattr(history, name), getattr(run.clipper._history(), name)
        torch.testing.assert_close(*both, rtol=0, atol=0, equal_nan=True)
    data = (path := next(tmp_path.iterdir())).read_bytes()
    for cut in 1, 13, 300:
        path.write_bytes(data[:-cut])
        assert len(newest(tmp_path).lines.steps) >= 31
    run.steps(5, [2])  # after a disk that was full, whole records follow a torn one
    assert newest(tmp_path).ledger.findings()[-1].step == 42


def test_a_resumed_run_goes_on_and_its_rates_jump_is_seen(tmp_path, capsys):
    (first := Run(tmp_path)).steps(60, [10])
    second = Run(tmp_path)
    second.model.load_state_dict(first.model.state_dict())
    second.clipper.load_state_dict(first.clipper.state_dict())
    first.steps(9, [4])  # steps after the checkpoint, which the resume undoes
    second.optimizer.param_groups[0]["lr"] = 2.0
    found = second.steps(8)
    assert [(each.kind, each.step) for each in found][:2] == [("nan", 10), ("rate", 60)]
    lines, _, ledger = newest(tmp_path)
    assert lines.steps.tolist() == list(range(68)) and ledger.findings() == found
    assert "others" not in capsys.readouterr().out


def test_two_runs_in_one_folder_keep_both(tmp_path, capsys):
    Run(tmp_path).steps(30, [20]), Run(tmp_path).steps(30, [20, 25])
    assert sorted(len(log.read_run(path).ledger.entries) for path in tmp_path.iterdir()) == [1, 2]
    assert report.run(tmp_path, None) == 0 and "the latest of 2" in capsys.readouterr().out


@on(2, nccl=False)
def test_a_label_of_another_rank_is_in_the_log(ranks, tmp_path):
    run = Run(tmp_path, DistributedDataParallel, micro_batches=True)
    run.steps(9, [5] * ranks.rank, label=f"rank {ranks.rank}, batch")
    torch.distributed.barrier()
    (found,) = newest(tmp_path).ledger.findings()
    assert (found.rank, found.label) == (1, "rank 1, batch 5")


def test_quiet_steps_are_thinned_and_a_facts_are_not(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "_FIRST_STEPS", 4)
    Run(tmp_path).steps(400, [300])
    lines, history, _ = newest(tmp_path)
    assert len(lines.steps) == 400
    assert history.steps.tolist() == [0, 1, 2, 3, 64, 128, 192, *range(236, 317), 320, 384]


def test_a_verdict_stands_and_a_hint_never_displaces_a_fact():
    norms = sound_norms(400)
    norms[30, :9] = math.nan
    norms[60:75, layer(3)] *= 3 ** torch.arange(1.0, 16)[:, None]
    history, ledger, known = history_of(norms), Ledger(), []
    for end in range(1, 400):
        ledger.judge(history.part(max(0, end - 64), end))
        now = [(each.kind, each.step, each.certain, each.summary) for each in ledger.entries]
        assert now[: len(known)] == known
        assert end <= 30 or most_pressing(ledger.findings()).step == 30
        known = now
    assert [each[0] for each in known] == ["nan", "layer"] and ledger.entries[1].last_step == 74
