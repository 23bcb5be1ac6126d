"""Habits of sound scripts that look like a fault, beside the faults that they resemble."""

import math

import pytest
import torch
from guarding import installed
from torch import nn, optim
from torch.nn import functional
from torch.optim import lr_scheduler as schedulers


def network():
    return nn.Sequential(nn.Linear(8, 40), nn.Tanh(), nn.Linear(40, 8))


def loss_of(model):
    x = torch.randn(16, 8).to(next(model.parameters()))
    return (model(x) - x).square().mean()


def steps(count, model, optimizer, loss=loss_of):
    """Yields the number of each step, after it."""
    for step in range(count):
        optimizer.zero_grad(set_to_none=False)
        loss(model).backward()
        optimizer.step()
        yield step


def clamped(model):
    for _ in steps(80, model, optim.RMSprop(model.parameters(), 5e-5)):
        for p in model.parameters():
            p.data.clamp_(-0.01, 0.01)


def pruned(model):
    masks = {p: torch.rand_like(p) < 0.2 for p in model.parameters()}
    for _ in steps(80, model, optim.Adam(model.parameters())):
        for p, mask in masks.items():
            p.data.mul_(mask)


def one_row_trained(_):
    table = nn.Embedding(4096, 8)
    others, old = torch.arange(4096) != 1, table.weight.detach().clone()
    loss = lambda table: table(torch.arange(4096)).square().mean()  # noqa: E731
    for _ in steps(80, table, optim.Adam(table.parameters(), 0.01), loss):
        table.weight.data[others] = old[others]


def converged(_):
    model, x, y = nn.Linear(8, 1), torch.randn(100, 8), torch.randn(100, 1)
    loss = lambda model: functional.mse_loss(model(x), y)  # noqa: E731
    list(steps(600, model, optim.SGD(model.parameters(), 0.1), loss))


def converged_by_lbfgs(_):
    model, x, y = nn.Linear(8, 1), torch.randn(100, 8), torch.randn(100, 1)
    optimizer = optim.LBFGS(model.parameters())

    def closure():
        optimizer.zero_grad()
        (loss := functional.mse_loss(model(x), y)).backward()
        return loss

    for _ in range(80):
        optimizer.step(closure)


def rate_cut_on_a_plateau(model):
    for step in steps(500, model, optimizer := optim.Adam(model.parameters())):
        optimizer.param_groups[0]["lr"] = 1e-3 if step < 62 else 1e-11


def scheduled(model, factor, count=150):
    scheduler = schedulers.LambdaLR(optimizer := optim.SGD(model.parameters(), 0.1), factor)
    for _ in steps(count, model, optimizer):
        scheduler.step()


def frozen_by_a_rate_of_0(model):
    groups = [{"params": model[0].parameters(), "lr": 0}, {"params": model[2].parameters()}]
    list(steps(80, model, optim.AdamW(groups)))


def frozen_later(model):
    for step in steps(80, model, optim.SGD(model.parameters(), 0.01)):
        model[0].requires_grad_(step < 20)


def without(part, since, until):
    def script(_):
        model, step = nn.ModuleList([network(), network()]), 0
        loss = lambda m: loss_of(m[1 - part]) + (not since <= step < until) * loss_of(m[part])  # noqa: E731
        for step in steps(100, model, optim.SGD(model.parameters(), 0.01), loss):  # noqa: B007
            pass

    return script


def late_discriminator(model):
    critic = nn.Linear(8, 8)
    idle = steps(80, critic, optim.Adam(critic.parameters()), lambda m: 0 * loss_of(m))
    list(zip(steps(80, model, optim.Adam(model.parameters())), idle))


def attacked(model):
    optimizer = optim.SGD(model.parameters(), 0.01)
    for _ in range(80):
        loss_of(model).backward()  # for the inputs' gradients
        list(steps(1, model, optimizer))


def large_eps_and_rate(model):
    optimizer = optim.Adam(model.parameters(), 300.0, eps=1e3)
    list(steps(80, model, optimizer))


def lone_temperature(_):
    model = nn.ParameterList([torch.zeros(())])
    list(steps(80, model, optim.Adam(model.parameters()), lambda m: m[0] * 1))


SOUND = {
    "a clamp after each step": (clamped, []),
    "a pruning mask": (pruned, []),
    "all rows but one are put back": (one_row_trained, []),
    "convergence": (converged, []),
    "convergence by LBFGS": (converged_by_lbfgs, []),
    "a rate that has been cut": (rate_cut_on_a_plateau, []),
    "a warm-up by epochs": (lambda m: scheduled(m, lambda at: 1e-9 + at // 70 / 5), []),
    "the same from 0": (lambda m: scheduled(m, lambda at: at // 70 / 5), ["not_updating"]),
    "a group with a rate of 0": (frozen_by_a_rate_of_0, ["not_updating"]),
    "a frozen layer that keeps zeros": (frozen_later, ["dead"]),
    "a decoder's loss is dropped": (without(1, 20, math.inf), ["dead"]),
    "a policy waits for its critic": (without(0, 0, 90), ["dead"]),
    "a discriminator starts late": (late_discriminator, ["no_gradient"]),
    "zeroing after an attack's pass": (attacked, []),
    "a large eps with a large rate": (large_eps_and_rate, []),
    "a lone parameter that starts at 0": (lone_temperature, []),
}


def findings_of(script):
    model = network()
    with installed() as run:
        script(model)
    return [found for each in run.runs for found in each.ledger.findings()]


@pytest.mark.parametrize("habit", SOUND)
def test_a_habit_is_no_fact(habit):
    script, hints = SOUND[habit]
    assert [(x.kind, x.certain) for x in findings_of(script)] == [(kind, False) for kind in hints]


def lost_after_a_long_warm_up(model):
    model.bfloat16()
    for step in steps(400, model, optimizer := optim.AdamW(model.parameters(), 0.0)):
        optimizer.param_groups[0]["lr"] = 1e-6 * min(1, (step + 1) / 300)


def second_moments_overflow(model):
    for step in steps(150, model, optimizer := optim.Adam(model.parameters())):
        for state in optimizer.state.values() if step == 70 else ():
            state["exp_avg_sq"].fill_(math.inf)


FAULTY = {
    "updates are lost after a warm-up": (lost_after_a_long_warm_up, 399),
    "Adam's state has overflowed": (second_moments_overflow, 149),
    "a scheduler stays at 0": (lambda m: scheduled(m, lambda at: 0, 600), 599),
    "a schedule ends before the run": (lambda m: scheduled(m, lambda at: at < 50), 149),
}


@pytest.mark.parametrize("fault", FAULTY)
def test_the_fault_that_it_resembles_is_one_fact_to_the_end(fault):
    script, last = FAULTY[fault]
    facts = [(x.kind, x.last_step) for x in findings_of(script) if x.certain]
    assert facts == [("not_updating", last)]
