"""The files that release da86728 wrote still resume."""

import json

import pytest
import torch
from histories import latest_in

from gradnorm import Clipper
from gradnorm.diagnose import files
from release import SECOND, adamw_run, clipped_steps, coefficients, network, second_policies

RUN = json.loads((SECOND / "run.json").read_text())
NORMS = [[(x * x + 16) ** 0.5, 1] for x in (3, 4, 3, 4, 5)]  # of the steps 0 to 5, without 2


def load(name, weights_only=False):
    return torch.load(SECOND / name, weights_only=weights_only)


def assert_resumes(clipper, model, name):
    found = coefficients(clipper, model, range(6, 9))
    torch.testing.assert_close(found, load("policies.pt")[name]["next"], rtol=1e-12, atol=0)
    assert clipper.skipped_steps == 1


@pytest.mark.parametrize(("name", "policy"), second_policies().items())
def test_each_policys_state(name, policy):
    clipper = Clipper(model := network(), policy)
    clipper.load_state_dict(load("policies.pt", weights_only=True)[name]["state"])
    assert_resumes(clipper, model, name)


@pytest.mark.parametrize("kind", ["fp32", "bf16", "masters"])
@pytest.mark.parametrize("pickled", [False, True])
def test_adamws_state(kind, pickled):
    saved = load("adamw.pt")[kind]
    model, masters, optimizer = saved["pickled"].values() if pickled else adamw_run(kind)
    if not pickled:
        for name, part in {"model": model, "masters": masters, "optimizer": optimizer}.items():
            if part:
                part.load_state_dict(saved[name])
    saved = load("adamw.pt")[kind]["optimizer"]["state"]  # a copy that no step changes
    weight = optimizer.param_groups[0]["params"][0]
    for key, value in saved[0].items():
        assert torch.equal(optimizer.state[weight][key], value), key

    start, mean, square = (
        t.double() for t in (weight, saved[0]["exp_avg"], saved[0]["exp_avg_sq"])
    )
    clipped_steps(model, optimizer, Clipper(model, "inf"), [3])
    gradient = torch.tensor([[3.0, 4.0]])
    mean = (0.9 * mean + 0.1 * gradient) / (1 - 0.9**4)
    square = (0.999 * square + 0.001 * gradient**2) / (1 - 0.999**4)
    expected = start * (1 - 0.01 / 64) - mean / (square.sqrt() + 1e-8) / 64
    one_rounding = 2**-9 if kind == "bf16" else 1e-6  # the weights are between 0.25 and 0.5
    torch.testing.assert_close(weight.double(), expected, rtol=0, atol=one_rounding)


def assert_is_the_runs_history(history):
    assert history.names == ["weight", "bias"] and history.steps.tolist() == [*range(6)]
    assert history.skipped.tolist() == [step == 2 for step in range(6)]
    torch.testing.assert_close(history.norms[~history.skipped], torch.tensor(NORMS))
    assert latest_in(history).step == RUN["finding"] == 2


def test_a_history_file():
    assert_is_the_runs_history(files.load(SECOND / "history.pt"))


def test_a_pickle_of_model_masters_optimizer_and_clipper(tmp_path):
    model, masters, optimizer, clipper = load("run.pt")
    clipper.save_history(tmp_path / "history.pt")
    assert_is_the_runs_history(files.load(tmp_path / "history.pt"))
    weights = clipped_steps(model, optimizer, clipper, range(6, 9))
    assert weights == pytest.approx(RUN["weights"], 1e-6) and clipper.skipped_steps == 1
    assert torch.equal(model.weight, next(masters.parameters()).bfloat16())


def test_a_pickled_model_with_clippers_and_a_report():
    model = load("model_with_clippers.pt")
    clippers = model.clippers
    assert model.report.norms() == {"weight": 5, "bias": 1}
    assert model.report.statistics()["weight"] == (5, 4, 0, 0, 2)
    assert_resumes(clippers["module"], model, "AdaGC")
    assert_resumes(clippers["subclass"], model, "ClipMeter")
    assert clippers["subclass"].title == "mine"
    assert coefficients(clippers["groups"], model, [0]) == [pytest.approx([0.1, 0.25], 1e-5)]
    model.bias.register_hook(lambda gradient: 9 * gradient)  # it is not counted
    assert coefficients(clippers["counted"], model, [0]) == [pytest.approx([0.25], 1e-5)]
    model.extra = torch.nn.Parameter(torch.ones(1))
    assert clippers["module"].clip_().names == ["weight", "bias", "extra"]
