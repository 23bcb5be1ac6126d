"""Quiet trouble in real loops: a run that stops learning, and gradients that pile up."""

import warnings

import pytest
import torch
from oracle import holding
from torch import nn

import gradnorm
from gradnorm import Clipper


def train(steps, change=lambda model, step: 1, zero=nn.Module.zero_grad, optimizer=torch.optim.SGD):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    optimizer, clipper = optimizer(model.parameters(), 1e-3), Clipper(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(steps):
            zero(model)
            factor = change(model, step)
            (model(torch.randn(64, 4)).square().mean() * factor).backward()
            report = clipper.step(optimizer)
    return clipper, report, [str(each.message) for each in caught]


def detach(model, step):
    if step == 20:
        model[1].register_forward_hook(lambda module, inputs, output: output.detach())
    return 1


@pytest.mark.parametrize(
    ("change", "kind", "step"),
    [
        (detach, "detached", 20),
        (lambda model, step: step < 40, "no_gradient", 40),
        (lambda model, step: 0, "no_gradient", 0),
    ],
)
def test_a_run_that_has_stopped_learning_warns_once(change, kind, step):
    clipper, _, said = train(100, change)
    (finding,) = clipper.findings()
    assert (finding.kind, finding.step, finding.ongoing) == (kind, step, True)
    assert len(said) == 1 and f"gradnorm: From step {step}" in said[0]
    assert finding.certain and "has stopped learning" in finding.summary


@pytest.mark.parametrize("period", [16, 128])
def test_a_long_pause_after_short_ones_is_no_fact_once_those_have_left_the_history(period):
    clipper = Clipper(holding(gradient := torch.ones(4)))
    for step in range(400):  # as a hinge loss goes, whose margins are met more and more
        gradient.fill_(step < 40 or (step < 140 and step % 5 == 0))
        clipper.clip_()
        if step % period == 6:  # so that one history begins with the last gradient
            clipper.findings()
    assert not clipper.findings()


def test_one_frozen_layer_is_a_finding_and_no_warning():
    clipper, _, said = train(70, lambda model, step: bool(model[2].requires_grad_(step < 20)))
    assert (
        not said
        and not clipper.explain().certain
        and clipper.explain().suspects == ["2.bias", "2.weight"]
    )


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, gradnorm.optim.AdamW])
def test_a_forgotten_zero_grad(optimizer):
    finding = train(12, zero=lambda model: None, optimizer=optimizer)[0].explain()
    assert "gradnorm: From step 1 backward added" in train(40, zero=lambda model: None)[2][0]
    assert (finding.kind, finding.step, finding.ongoing) == ("zero_grad", 1, True)


def test_zeroing_in_place_is_not_forgetting():
    def behind_autograds_back(model):
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad.data.zero_()

    clipper, _, said = train(40, zero=behind_autograds_back)
    assert not said and clipper.explain() is None
    assert (clipper._history().leftover == 0).sum() >= 6


def test_half_a_model_that_is_frozen_on_purpose_is_no_fact():
    clipper, _, said = train(100, lambda model, step: bool(model[:2].requires_grad_(step < 20)))
    assert not said and not clipper.explain().certain


def test_batches_without_a_gradient_are_nothing_if_the_run_has_had_them_before():
    clipper, _, said = train(150, lambda model, step: step < 60 and step % 9 < 5)
    assert not said and not clipper.findings()


def test_the_share_of_zeros():
    parameters = holding(torch.tensor([0.0, 0, 1]), torch.zeros(1))
    metrics = Clipper(parameters, statistics=True).clip_().metrics("")
    assert (metrics["zero_share"], metrics["zero_gradients"]) == (0.75, 1)
