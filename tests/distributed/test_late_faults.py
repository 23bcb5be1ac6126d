"""Under NCCL, a fault on one rank makes all skip on the device, and raise at one later step."""

import math
import warnings

import oracle
import pytest
import torch
import torch.distributed as dist
from cluster import assert_same_everywhere, on
from syncs import count_syncs
from torch import nn

import gradnorm
from gradnorm import Clipper
from gradnorm.policies import ZClip

pytestmark = pytest.mark.two_gpus


class Run:
    """Each rank holds the gradient [3, 4], and a weight that follows it as under SGD."""

    def __init__(self, backend="cuda", scaled=False, **settings):
        self.model, self.x = oracle.net().cuda(), torch.tensor([3.0, 4.0], device="cuda")
        self.optimizer = gradnorm.optim.AdamW(self.model.parameters(), 2**20, (0, 0), 2**20, 0)
        self.scaler = torch.amp.GradScaler(init_scale=4, enabled=scaled)
        settings = {"max_norm": ZClip(max_norm=99), "group": dist.group.WORLD} | settings
        self.clipper = Clipper(self.model, backend=backend, **settings)

    def step(self, optimizer=None):
        self.scaler.scale(self.model(self.x)).backward()
        try:
            report = self.clipper.step(optimizer or self.optimizer, self.scaler, zero_grad=True)
        finally:
            self.model.zero_grad()
        self.scaler.update()
        return report


def refuse(run):
    run.optimizer.param_groups[0]["amsgrad"] = True
    try:
        return run.step()
    finally:
        run.optimizer.param_groups[0]["amsgrad"] = False


def differ(run):
    run.clipper.max_norm.max_norm = 98.0
    try:
        return run.step()
    finally:
        run.clipper.max_norm.max_norm = 99.0


@on(2, gloo=False)
@pytest.mark.parametrize("fault", [refuse, differ])
@pytest.mark.parametrize(
    "settings",
    [{}, {"backend": "triton", "scaled": True}, {"statistics": True, "norm_type": 8}],
    ids=str,
)
def test_a_loop_catches_the_error_loads_a_state_and_goes_on(ranks, fault, settings):
    run, reports = Run(**settings), []
    run.step(), run.step()
    saved = run.clipper.state_dict()
    with warnings.catch_warnings(record=True) as caught, count_syncs() as syncs:
        warnings.simplefilter("always")
        reports.append(fault(run) if ranks.rank else run.step())
    assert not syncs.count and len(caught) == (fault is refuse and ranks.rank)
    expected = "differ" if fault is differ else "amsgrad" if ranks.rank else "rank 1"
    with pytest.raises(RuntimeError, match=expected):
        for _ in range(16):
            reports.append(run.step())
    assert [bool(each.skipped) for each in reports] == [True] + [False] * 12
    assert run.scaler.get_scale() == (4 if settings.get("scaled") else 1)
    assert run.model.weight[0].tolist() == pytest.approx([-3 * 14, -4 * 14], 1e-5)
    run.clipper.load_state_dict(saved)
    assert not any(run.step().skipped for _ in range(17))
    assert_same_everywhere(run.clipper.state_dict())


@on(2, gloo=False)
def test_parameters_that_change_on_one_rank(ranks):
    run, skips = Run(), []
    run.step()
    if ranks.rank:
        run.model.more = nn.Parameter(torch.zeros(1, device="cuda"))
    with pytest.raises(RuntimeError, match="differ"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        while True:
            skips.append(bool(run.step().skipped))
    assert skips == [True] * 14


@on(2, gloo=False)
def test_calls_that_wait_anyway_and_faults_of_all_raise_at_once(ranks):
    run = Run()
    with pytest.raises(TypeError, match="expected an optimizer"):
        run.step("nothing")
    run.step()
    run.model(run.x).backward()
    with pytest.raises((TypeError, RuntimeError), match="expected an" if ranks.rank else "rank 1"):
        run.clipper.before_step("nothing" if ranks.rank else run.optimizer)
    assert run.clipper.before_step(run.optimizer).total_norm.item() == pytest.approx(50**0.5)


@on(2, gloo=False)
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_a_drop_in_zeroes_the_gradients_and_raises_later(ranks, backend):
    gradient, group, norms = torch.ones(2, device="cuda"), dist.new_group(), []
    parameters = oracle.holding(gradient)
    with pytest.raises(RuntimeError, match="rank 1"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for step in range(17):
            gradient.fill_(1)
            limit = -1 if (step, ranks.rank) == (1, 1) else 9
            norms.append(gradnorm.clip_grad_norm_(parameters, limit, group=group, backend=backend))
            assert gradient.tolist() == [step != 1] * 2
    assert [each.item() for each in norms] == [2, math.inf] + [2] * 13
    assert gradnorm.clip_grad_norm_(parameters, 9, group=group) == 2
