"""A checkpoint of the model and the optimizer alone resumes the masters."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import gradnorm
from gradnorm.master.optimizer_state import KEY

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Stateless(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-3})

    def step(self, closure=None):
        (group,) = self.param_groups
        for parameter in (p for p in group["params"] if p.grad is not None):
            assert not self.state[parameter]
            parameter.data.sub_(parameter.grad.sign(), alpha=group["lr"])


OPTIMIZERS = {
    "SGD": optim.SGD,
    "momentum": lambda masters: optim.SGD(masters, momentum=0.9),
    "AdamW": optim.AdamW,
    "Adagrad": optim.Adagrad,
    "ours": gradnorm.optim.AdamW,
    "stateless": Stateless,
}


class Run:
    def __init__(self, optimizer, place="cpu", width=3, steps=0):
        self.model = nn.Sequential(nn.Linear(width, 2), nn.Linear(2, 1)).to(place, torch.bfloat16)
        self.masters = gradnorm.MasterGrads(self.model)
        self.parameters = list(self.masters.parameters())
        self.optimizer = OPTIMIZERS[optimizer](self.parameters)
        self.train(steps)

    def train(self, steps, layers=2):
        for _ in range(steps):
            self.model[:layers](torch.ones_like(self.model[0].weight)).square().sum().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def assert_resumes(self, saved):
        assert not torch.equal(saved.parameters[0], saved.parameters[0].bfloat16())
        for _ in range(2):
            assert all(map(torch.equal, self.parameters, saved.parameters))
            assert all(map(torch.equal, self.model.parameters(), saved.model.parameters()))
            self.train(2), saved.train(2)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("order", [("model", "optimizer"), ("optimizer", "model")])
def test_torch_save(place, optimizer, order):
    saved, resumed = Run(optimizer, place), Run(optimizer, place)
    saved.train(3, layers=1)  # so that the second layer has no state
    torch.save({part: getattr(saved, part).state_dict() for part in order}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)
    for part in order:
        getattr(resumed, part).load_state_dict(loaded[part])
        resumed.model.state_dict()
    resumed.assert_resumes(saved)


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW", "ours"])
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("older", [False, True])
def test_distributed_checkpoint(tmp_path, optimizer, flat, older):
    """An older checkpoint has the masters beside the optimizer's state, and not in it."""
    options = StateDictOptions(flatten_optimizer_state_dict=flat)

    def state_of(run):
        weights, state = get_state_dict(run.model, run.optimizer, options=options)
        return {"model": weights, "optimizer": state} | ({"masters": run.masters} if older else {})

    def without_masters(state):
        kept = {key: value for key, value in state.items() if not key.endswith(KEY)}
        return {key: without_masters(v) if isinstance(v, dict) else v for key, v in kept.items()}

    saved, resumed = Run(optimizer, steps=3), Run(optimizer)
    dcp.save(without_masters(state_of(saved)) if older else state_of(saved), checkpoint_id=tmp_path)
    dcp.load(state := state_of(resumed), checkpoint_id=tmp_path)
    parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    set_state_dict(resumed.model, resumed.optimizer, **parts, options=options)
    if not older:  # a state that was not loaded in place
        other = Run(optimizer)
        set_state_dict(other.model, other.optimizer, **copy.deepcopy(parts), options=options)
        assert all(map(torch.equal, other.parameters, saved.parameters))
    resumed.assert_resumes(saved)


def test_loading_an_optimizer_changes_no_weight_of_the_model():
    saved, other = Run("SGD", steps=3), Run("SGD")
    before = copy.deepcopy(other.model)
    other.optimizer.load_state_dict(saved.optimizer.state_dict())
    other.optimizer.step()
    for weights in other.parameters, other.model.parameters():
        assert all(map(torch.equal, weights, before.parameters()))


def test_a_plain_model_takes_the_checkpoint():
    saved = Run("AdamW", steps=3)
    model = copy.deepcopy(saved.model).float()
    (optimizer := optim.AdamW(model.parameters())).load_state_dict(saved.optimizer.state_dict())
    model(torch.ones(3)).backward()
    optimizer.step()
    assert optimizer.state[model[0].weight]["step"] == 4


def test_masters_of_another_shape_are_refused():
    saved, other = Run("SGD", width=1), Run("SGD")
    before = [master.clone() for master in other.parameters]
    with pytest.raises(ValueError, match=r"shape \[2, 1\], not \[2, 3\]"):
        other.optimizer.load_state_dict(saved.optimizer.state_dict())
    assert all(map(torch.equal, other.parameters, before))
