"""The files that release 7e7bfa5 wrote still resume."""

import json

import pytest
import torch
from histories import latest_in

import gradnorm
from gradnorm.diagnose import files
from release import (
    PRECISIONS,
    SECOND,
    THIRD,
    coefficients,
    network,
    normalised_network,
    noted_steps,
)

RUN = json.loads((THIRD / "run.json").read_text())


def load(name, weights_only=False):
    return torch.load(THIRD / name, weights_only=weights_only)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("pickled", [False, True])
def test_adamws_state_in_each_precision(precision, pickled):
    saved = load("adamw.pt")[precision]
    model, optimizer = saved["pickled"]
    if not pickled:
        model = network(torch.bfloat16)
        optimizer = gradnorm.optim.AdamW(model.parameters(), precision=precision)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    state = load("adamw.pt")[precision]["optimizer"]["state"][0]
    torch.testing.assert_close(optimizer.state[model.weight], state, rtol=0, atol=0)
    assert torch.equal(optimizer.fp32_weight(model.weight), saved["weight"])
    assert optimizer.param_groups[0]["precision"] == precision
    model(torch.ones(2).bfloat16()).backward()
    optimizer.step()
    assert optimizer.state[model.weight]["step"] == 4


@pytest.mark.parametrize("precision", ["stochastic", "fp32_weights", "fp32"])
def test_adamw_tells_the_precision_from_the_tensors(precision):
    saved, model = load("adamw.pt")[precision], network(torch.bfloat16)
    optimizer = gradnorm.optim.AdamW(model.parameters())
    optimizer.load_state_dict(saved["optimizer"])
    state = saved["optimizer"]["state"][0]
    torch.testing.assert_close(optimizer.state[model.weight], state, rtol=0, atol=0)


def assert_is_the_runs_history(history):
    assert history.steps.tolist() == [*range(6)]
    assert history.labels == {(at // 2, at % 2): f"file {at}" for at in range(12)}
    assert history.pass_norms[-1].tolist() == pytest.approx(RUN["passes"])
    finding = latest_in(history)
    assert (finding.step, finding.micro_batch, finding.label) == (2, 1, "file 5")


def test_a_history_with_passes_and_labels():
    assert_is_the_runs_history(files.load(THIRD / "history.pt"))


def test_a_pickle_of_model_masters_optimizer_clipper_report_and_finding(tmp_path):
    model, masters, optimizer, clipper, report, finding = load("run.pt")
    assert (report.micro_batch_norms(), report.norms()) == (RUN["passes"], RUN["norms"])
    assert finding.step == 2 and "file 5" in str(finding)
    clipper.save_history(tmp_path / "history.pt")
    assert_is_the_runs_history(files.load(tmp_path / "history.pt"))
    noted_steps(model, optimizer, clipper, range(6, 9))
    torch.testing.assert_close([each.tolist() for each in masters.parameters()], RUN["weights"])
    assert clipper.skipped_steps == 1


def test_a_pickled_clipper_restores_the_statistics_in_its_first_step():
    model, _, optimizer, clipper, *_ = load("run.pt")
    before = model[1].running_mean.clone()
    assert noted_steps(model, optimizer, clipper, [2]).skipped
    assert torch.equal(model[1].running_mean, before)


def test_the_state_dicts_of_a_run_with_masters():
    masters = gradnorm.MasterGrads(model := normalised_network())
    optimizer, saved = gradnorm.optim.AdamW(masters.parameters()), load("states.pt", True)
    for name, part in {"model": model, "masters": masters, "optimizer": optimizer}.items():
        part.load_state_dict(saved[name])
    for name, master in masters.named_parameters():
        assert torch.equal(master, saved["masters"]["weights"][name])
    assert optimizer.state[master]["step"] == 5


def test_a_pickled_model_with_clippers():
    clippers = (model := load("model_with_clippers.pt")).clippers
    expected = torch.load(SECOND / "policies.pt")
    for source, policy in {"parameters": "AdaGC", "ClipMeter": "ClipMeter"}.items():
        found = coefficients(clippers[source], model, range(6, 9))
        torch.testing.assert_close(found, expected[policy]["next"], rtol=1e-12, atol=0)
    assert coefficients(clippers["groups"], model, [0]) == [pytest.approx([0.1, 0.25], 1e-5)]
    model.bias.register_hook(lambda gradient: 9 * gradient)  # it is not counted
    assert coefficients(clippers["counted"], model, [0]) == [pytest.approx([0.25], 1e-5)]


def test_a_pickled_lightning_callback():
    callback = load("callback.pt")
    (clipper,) = callback.clippers
    assert clipper.skipped_steps == 1 and clipper.explain().label == "batch 2"
    assert callback.report.total_norm > 0
