"""A Clipper pickles as its arguments, its state and its history."""

import copy
import pickle
import re
import threading

import pytest
import torch
from oracle import loss_of, net
from torch import nn, optim

from gradnorm import Clipper
from gradnorm.diagnose import files
from gradnorm.policies import ClipMeter, ZClip


def pickled(value):
    return pickle.loads(pickle.dumps(value))


def norm_of_a_step(model, clipper, x=(3.0, 4.0)):
    model.zero_grad()
    loss_of(model, x).backward()
    return clipper.clip_().total_norm


def test_a_model_that_holds_a_lambda_leaves_its_parameters():
    model = net()
    model.activation = lambda x: x
    clipper = Clipper(model, ClipMeter())
    norm_of_a_step(model, clipper)
    weight, twin = pickled((model.weight, clipper))
    weight.grad = torch.tensor([[6.0, 8.0]])
    assert twin.clip_().max_norm.item() == pytest.approx(1.5 * 5 * 1.05)
    model, twin = copy.deepcopy((model, clipper))  # a lambda can be copied, so the model comes too
    model.weight = nn.Parameter(torch.zeros(1, 2))
    assert norm_of_a_step(model, twin) == 5


def test_a_model_that_cannot_be_copied_leaves_its_parameters():
    model = net()
    model.lock = threading.Lock()
    norm_of_a_step(model, clipper := Clipper(model, ClipMeter()))
    weight, twin = copy.deepcopy((model.weight, clipper))
    weight.grad = torch.tensor([[6.0, 8.0]])
    report = twin.clip_()
    assert report.total_norm == 10 and report.max_norm.item() == pytest.approx(1.5 * 5 * 1.05)


def test_a_lambda_for_counted_leaves_its_answers():
    model = nn.Linear(2, 1)
    model, clipper = pickled((model, Clipper(model, counted=lambda name, _: name == "weight")))
    assert norm_of_a_step(model, clipper) == 5
    model.more = nn.Parameter(torch.ones(1))
    with pytest.raises(ValueError, match="'more' is new"):
        clipper.clip_()


@pytest.mark.parametrize("duplicate", [pickled, copy.copy, lambda x: pickled(pickled(x))])
def test_state_history_and_attributes_come_along(duplicate, tmp_path):
    clipper = Clipper(model := net(), ZClip(), history=4)
    clipper.name = "generator"
    for size in range(1, 7):
        norm_of_a_step(model, clipper, (0.0, float(size)))
    twin = duplicate(clipper)
    assert twin.name == "generator" and repr(twin.state_dict()) == repr(clipper.state_dict())
    twin.save_history(tmp_path / "history.pt")
    history = files.load(tmp_path / "history.pt")
    assert (history.steps.tolist(), history.total_norm.tolist()) == ([2, 3, 4, 5], [3, 4, 5, 6])
    assert history.backward_order == ["weight"]


def test_a_pickle_names_none_of_the_clippers_parts():
    stream = pickle.dumps(Clipper(net(), ZClip()))
    modules = set(re.findall(rb"gradnorm\.[a-z]+\.[a-z_]+", stream))
    assert modules == {b"gradnorm.clipper.clipper", b"gradnorm.policies.running"}


def test_a_copy_reads_the_thresholds_of_the_copied_optimizer():
    optimizer = optim.SGD([{"params": [net().weight], "max_norm": 1.0}])
    optimizer, clipper = pickled((optimizer, Clipper(optimizer.param_groups)))
    (group,) = optimizer.param_groups
    group["max_norm"], group["params"][0].grad = 2.5, torch.tensor([[3.0, 4.0]])
    assert clipper.clip_().coefficient[0].item() == pytest.approx(0.5)


def test_only_a_setting_cannot_be_assigned():
    clipper, policy = Clipper(net()), ZClip()
    clipper.name = policy.name_in_logs = "x"
    with pytest.raises(AttributeError, match="norm_type"):
        clipper.norm_type = 1
