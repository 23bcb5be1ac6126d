"""Whether the weights move, under real optimizers, and experts that die inside one weight."""

import copy
import math
import os
import warnings
from functools import partial

import pytest
import torch
from cluster import grid, on
from syncs import no_sync
from torch import nn, optim
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import gradnorm
from gradnorm import Clipper


def network(device="cpu", dtype=torch.float32):
    return nn.Sequential(nn.Linear(8, 40), nn.Tanh(), nn.Linear(40, 8)).to(device, dtype)


def train(model, optimizer, steps=70, rate=None, ending="step", clipper=None):
    clipper, weight = clipper or Clipper(model), next(model.parameters())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(steps):
            if rate:
                optimizer.param_groups[0]["lr"] = rate(step)
            model.zero_grad()
            x = torch.randn(16, 8).to(weight.device, weight.dtype)
            (model(x) - x).square().mean().backward()
            if ending == "step":
                clipper.step(optimizer)
            else:
                clipper.clip_(), optimizer.step()
    return clipper.findings(), [str(x.message) for x in caught if "gradnorm: " in str(x.message)]


FAULTS = {
    "the learning rate was 0": lambda model: optim.AdamW(model.parameters(), 0),
    "does not hold them": lambda model: optim.SGD(model[0].parameters(), 0.1),
    "eps of 1000": lambda model: optim.AdamW(model.parameters(), eps=1e3),
    "too small for their precision": lambda model: optim.SGD(model.parameters(), 1e-12),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_weights_that_do_not_move_are_a_fact_that_warns(cause):
    (found,), said = train(model := network(), FAULTS[cause](model))
    assert (found.kind, found.certain, found.ongoing, found.step) == ("not_updating", True, True, 0)
    assert cause in found.summary and len(said) == 1
    assert "hold" not in cause or found.suspects == ["2.weight", "2.bias"]


def test_a_loop_that_steps_by_itself_is_seen_too():
    model = network()
    (found,), _ = train(model, optim.SGD(model[0].parameters(), 0.1), ending="clip_")
    assert found.kind == "not_updating" and found.suspects[0] == "2.weight"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", ["nearest", "stochastic", "fp32_weights"])
def test_bf16_loses_updates_only_by_rounding_to_nearest(precision):
    model = network(dtype=torch.bfloat16)
    found, _ = train(model, gradnorm.optim.AdamW(model.parameters(), 1e-6, precision=precision))
    assert [each.kind for each in found] == ["not_updating"] * (precision == "nearest")


@pytest.mark.parametrize("rate", [lambda step: 1e-13 * step, lambda step: 0.1 * 0.7**step])
def test_a_warm_up_and_the_end_of_a_schedule_are_quiet(rate):
    model = network()
    assert train(model, optim.SGD(model.parameters()), 100, rate) == ([], [])


def test_unused_rows_frozen_layers_and_a_gans_other_half_are_quiet():
    model = nn.Sequential(nn.Embedding(64, 8), network(), network(), nn.Linear(8, 1))
    model[3].requires_grad_(False)
    halves = [optim.SGD(part.parameters(), 0.1) for part in (model[:2], model[2])]
    clipper = Clipper(model)
    for step in range(100):
        model.zero_grad()
        (model(torch.randint(8, (16,))) - torch.randn(16, 1)).square().mean().backward()
        clipper.step(halves[step % 2])
    assert not clipper.findings()


def test_steps_that_are_too_large_are_a_hint_that_does_not_warn():
    model = network()
    found, said = train(model, optim.AdamW(model.parameters(), 2, (0.0, 0.0)), 16, lambda _: 1e-4)
    assert not found
    model, rate = network(), lambda step: 1e-4 if step < 20 else min(0.1, 1e-4 * 1.3 ** (step - 20))
    found, said = train(model, optim.Adam(model.parameters(), 0, (0.0, 0.0)), 100, rate)
    assert "update" in [each.kind for each in found] and not said


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.filterwarnings("ignore")
def test_the_metrics_of_small_weights_are_exact(device, dtype):
    model = nn.Linear(9, 7).to(device, dtype)
    optimizer, clipper = optim.SGD(model.parameters(), 0.1), Clipper(model)

    def step():
        model(torch.ones(9).to(device, dtype)).sum().backward()
        return clipper.step(optimizer, zero_grad=True).metrics()

    flat = lambda: torch.cat([p.detach().cpu().double().flatten() for p in model.parameters()])  # noqa: E731
    before, metrics = flat(), step()
    assert metrics["grad/weight_norm"] == pytest.approx(before.norm().item(), 1e-6)
    ratio = (flat() - before).norm() / before.norm()
    assert metrics["grad/update_ratio"] == pytest.approx(ratio.item(), 1e-6)
    assert "grad/update_ratio" not in step()


@pytest.mark.gpu
def test_on_a_gpu_it_warns_without_a_sync(gpu):
    model, x = network(gpu), torch.randn(4, 8, device=gpu)
    optimizer, clipper = gradnorm.optim.AdamW(model.parameters(), 1e-20), Clipper(model)
    with pytest.warns(UserWarning, match="did not move"), no_sync():
        for _ in range(97):
            model(x).sum().backward()
            clipper.step(optimizer, zero_grad=True)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.filter = nn.Parameter(torch.randn(6, 8, 8) / 3), nn.Conv1d(1, 3, 2)
        self.alive = torch.ones(6, 1, 1)

    def forward(self, x):
        mixed = (x @ (self.w1 * self.alive.to(x))).mean(0)
        return mixed + self.filter(x[:, None])[:, 1, :1]  # two of its three filters are unused


def collapse(model, experts):
    run = partial(train, model, optim.SGD(model.parameters(), 0.01), clipper=Clipper(model))
    assert run(40) == ([], [])
    experts.alive[[1, 5]] = 0
    return run(32)


def test_experts_that_get_no_gradient_are_named_and_convolutions_are_not():
    model = nn.Sequential(nn.Linear(8, 8), Experts())
    (found,), said = collapse(model, model[1])
    assert (found.kind, found.step, found.suspects) == ("dead", 40, ["1.w1[1]", "1.w1[5]"])
    assert not (said or found.certain)


@on(2, 4)
@pytest.mark.parametrize("dim", [0, 1], ids=["whole experts", "a part of each"])
def test_under_fsdp2_every_rank_has_all_experts_and_the_norm_of_all_weights(ranks, dim):
    model = nn.Sequential(nn.Linear(8, 8), Experts()).to(ranks.device)
    whole = copy.deepcopy(model).cpu().double()
    mesh = grid(ranks, "copies", "dp") if ranks.world == 4 else grid(ranks, "dp")
    w1 = model[1].w1
    fully_shard(model, mesh=mesh, shard_placement_fn=lambda p: Shard(dim) if p is w1 else None)
    clipper, x = Clipper(model), torch.randn(4, 8)
    model(x.to(ranks.device)).sum().backward(), whole(x.double()).sum().backward()
    metrics = clipper.step(optim.SGD(model.parameters(), 0.0)).metrics()
    weights = torch.cat([p.flatten() for p in whole.parameters()])
    assert metrics["grad/weight_norm"] == pytest.approx(weights.norm().item(), 1e-6)
    history = clipper._history()
    own = history.slice_norms[0, [history.slice_names.index(f"1.w1[{at}]") for at in range(6)]]
    torch.testing.assert_close(own, whole[1].w1.grad.norm(dim=(1, 2)).float())
    (found,), _ = collapse(model, model[1])
    assert found.suspects == ["1.w1[1]", "1.w1[5]"]
    assert "2 of 6 slices" in found.summary


@pytest.mark.parametrize("rows", [256, 2100], ids=["whole chunks", "chunks across two experts"])
def test_large_experts_are_not_read_again(device, rows, monkeypatch):
    experts = nn.ParameterList(torch.zeros(3, rows, 128, device=device) for _ in range(2))
    sizes = torch.tensor([[1.0, 0.0, 3.0], [0.0, 5.0, 6.0]])
    for weight, own in zip(experts, sizes):
        weight.grad = own.view(3, 1, 1).expand_as(weight).contiguous().to(device)
    clipper, norm, shapes = Clipper(experts), torch.linalg.vector_norm, []

    def spy(tensor, *arguments, **keywords):
        shapes.append(keywords.get("dim"))
        return norm(tensor, *arguments, **keywords)

    monkeypatch.setattr(torch.linalg, "vector_norm", spy)
    clipper.clip_()
    assert ((1, 2) in shapes) == (os.environ["GRADNORM_BACKEND"] == "torch")
    expected = sizes.flatten() * (rows * 128) ** 0.5
    torch.testing.assert_close(clipper._history().slice_norms[0], expected)


def test_metrics_have_plain_names():
    wrapped = nn.ModuleDict({"module": nn.ModuleDict({"_orig_mod": network()})})
    wrapped["module"]["_orig_mod"](torch.ones(8)).sum().backward()
    metrics = Clipper(wrapped, per_parameter=True).clip_().metrics()
    assert math.isfinite(metrics["grad/layer/0"])
