"""A few faults of `make faults` that the diagnosis finds, so that it goes on finding them."""

import pytest
from histories import latest_in
from programs import ROOT

from gradnorm.diagnose import files


@pytest.fixture
def faults(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from bench import injected_runs

    return injected_runs


@pytest.mark.parametrize("task", ["gpt2", "resnet"])
def test_the_layer_and_the_step_are_found(faults, task, tmp_path):
    kinds = [kind for kind in faults.KINDS if "flows" in kind or "NaN" in kind]
    faults.record(task, 1, tmp_path, kinds, steps=30)
    outcomes = list(faults.outcomes(task, 1, tmp_path))
    assert len(outcomes) == 4 and not latest_in(files.load(tmp_path / f"{task}.1.sound.pt"))
    for outcome in outcomes:
        assert outcome.right and abs(outcome.step - outcome.fault.step) <= 2, outcome
