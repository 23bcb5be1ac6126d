"""The manual's counts of host syncs for a Clipper, by the page that gives them.

Those of the checks, masters, `locate` and ranks are in the `_gpu` file of each one's folder.
"""

import math

import pytest
import torch
from oracle import holding, worked_example
from syncs import count_syncs, no_sync
from torch import nn

import gradnorm
from gradnorm.policies import PerGroup

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:gradnorm skipped")]
# For a sound step, a skipped one and a sound one. After a skip the host also reads the counters.
ON_THE_HOST = [1, 2, 1]
OPTIMIZERS = {
    "ours": gradnorm.optim.AdamW,
    "fused Adam": lambda parameters: torch.optim.Adam(parameters, fused=True),
    "fused SGD": lambda parameters: torch.optim.SGD(parameters, fused=True),
    "fused SGD with momentum": lambda p: torch.optim.SGD(p, momentum=0.9, fused=True),
    "plain SGD": torch.optim.SGD,
    "plain AdamW": torch.optim.AdamW,
}


class Wrapper:
    def __init__(self, optimizer):
        self.optimizer, self.param_groups = optimizer, optimizer.param_groups

    def step(self):
        self.optimizer.step()


class Loop:
    def __init__(self, optimizer="ours", **settings):
        self.model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).cuda()
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())
        self.clipper = gradnorm.Clipper(self.model, **settings)

    def backward(self, size=1.0, scale=lambda loss: loss):
        self.model.zero_grad()
        scale(self.model(size * torch.randn(3, 4, device="cuda")).square().sum()).backward()

    def syncs(self, call=None, sizes=(1.0, math.nan, 1.0), **backward):
        """Returns the number of syncs in each of some steps."""
        counts = []
        for size in sizes:
            self.backward(size, **backward)
            with count_syncs() as syncs:
                call() if call else self.clipper.step(self.optimizer)
            counts.append(syncs.count)
        return counts


# precision.md


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        ("ours", [0, 0, 0]),
        ("fused Adam", [0, 0, 0]),
        ("fused SGD", [0, 0, 0]),
        ("fused SGD with momentum", [1, 0, 0]),
        ("plain SGD", ON_THE_HOST),
        ("plain AdamW", ON_THE_HOST),
    ],
)
def test_a_step_costs_a_sync_unless_the_optimizer_skips_on_the_device(optimizer, expected, scaled):
    loop, scaler = Loop(optimizer), torch.amp.GradScaler(init_scale=4, enabled=scaled)

    def step():
        loop.clipper.step(loop.optimizer, scaler)
        scaler.update()

    assert loop.syncs(step, scale=scaler.scale) == expected
    assert loop.clipper.skipped_steps == 1


def test_a_wrapper_costs_one_sync():
    loop = Loop("fused Adam")
    loop.optimizer = Wrapper(loop.optimizer)
    assert loop.syncs() == ON_THE_HOST


# api.md


def test_raise_waits_at_every_step():
    assert Loop(on_nonfinite="raise").syncs(sizes=[1.0] * 3) == [1, 1, 1]


@pytest.mark.parametrize("on_nonfinite", ["skip", "poison"])
def test_clipping_alone_takes_no_sync(gpu, on_nonfinite):
    loop = Loop(on_nonfinite=on_nonfinite)
    assert loop.syncs(loop.clipper.clip_) == [0, 0, 0]


def test_before_step_costs_one_sync():
    loop = Loop("plain SGD")
    assert loop.syncs(lambda: loop.clipper.before_step(loop.optimizer)) == ON_THE_HOST


def test_too_many_skips_are_noticed_without_a_sync_and_at_most_16_steps_late():
    loop = Loop(max_consecutive_skips=20)
    for _ in range(20):
        assert loop.syncs(sizes=[math.nan]) == [0]
    with pytest.raises(RuntimeError, match="in a row"):
        for _ in range(1 + 16):
            assert loop.syncs(sizes=[math.nan]) == [0]


def test_the_guard_checks_further_parameters_without_a_sync():
    loop = Loop()
    loop.clipper = gradnorm.Clipper(loop.model[0])
    with pytest.warns(UserWarning, match="optimizer"):
        assert loop.syncs() == [0, 0, 0]


def test_a_reports_fields_take_no_sync_and_its_metrics_one_copy():
    loop = Loop(per_parameter=True, statistics=True, max_norm=PerGroup({"0.*": 1}, 2))
    loop.backward()
    with no_sync():
        report = loop.clipper.step(loop.optimizer)
        names = "total_norm", "max_norm", "coefficient", "found_nonfinite", "skipped"
        assert all(getattr(report, name).is_cuda for name in names)
    with count_syncs() as syncs:
        report.metrics()
    assert syncs.count == 1


# thresholds.md and torch.md


@pytest.mark.parametrize("value", [6.5, -1.0, math.nan])
def test_a_threshold_on_the_gpu_takes_no_sync_even_if_it_is_bad(gpu, value):
    gradients, limit = worked_example(gpu), torch.ones((), device=gpu)
    clipper = gradnorm.Clipper(holding(*gradients), limit)
    others = holding(*worked_example(gpu))
    with no_sync():
        limit.fill_(value)
        report = clipper.clip_()
        gradnorm.clip_grad_norm_(others, limit)
    assert report.skipped == (value != 6.5) == others[0].grad.isnan().all()
    assert gradients[0].tolist() == pytest.approx([1.5, -2] if value == 6.5 else [3, -4])


def test_a_schedule_takes_no_sync():
    assert Loop(max_norm=PerGroup({"0.*": lambda step: 1 + step}, 2)).syncs() == [0, 0, 0]


# diagnosis.md


def test_history_statistics_and_the_watch_for_trouble_add_no_sync(gpu, tmp_path):
    loop = Loop(history_dir=tmp_path, statistics=True, per_parameter=True)
    assert loop.syncs(sizes=[1.0] * 40) == [0] * 40
    assert list(tmp_path.iterdir())
