"""A precision's state: its size, its checkpoints, and moving it to other optimizers."""

import copy
import io
import pickle
import warnings

import oracle
import pytest
import torch
from adamw_oracle import exact_weight, no_step, one_step, parameters_like, tensors_of
from torch import nn

from gradnorm.optim import AdamW

BYTES = {"nearest": 8, "stochastic": 8, "fp32_weights": 10, "fp32": 14}
each_precision = pytest.mark.parametrize("precision", BYTES)
pytestmark = pytest.mark.filterwarnings("error")


def network(dtype=torch.bfloat16):
    torch.manual_seed(0)
    return nn.Conv2d(3, 5, 2).to(dtype, memory_format=torch.channels_last)


def train(model, optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    return [tensor for p in model.parameters() for tensor in tensors_of(optimizer, p)]


def trained(precision, steps=3):
    optimizer = AdamW((model := network()).parameters(), 1e-4, precision=precision)
    train(model, optimizer, range(steps))
    return model, optimizer


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@each_precision
def test_bytes_a_parameter_and_no_temporary(precision):
    (parameter,) = parameters_like(torch.randn(1 << 16).bfloat16())
    optimizer = AdamW([parameter], precision=precision)
    optimizer.step()
    held = [*tensors_of(optimizer, parameter), parameter.grad]
    assert sum(t.untyped_storage().nbytes() for t in held) == BYTES[precision] << 16
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.profiler.profile(profile_memory=True) as profile:
            optimizer.step()
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) <= 128


def test_precision_differs_by_group_in_any_letter_case():
    parameters = parameters_like(*torch.randn(3, 20).bfloat16())
    groups = [{"params": parameters[0]}, {"params": parameters[1], "precision": "Nearest"}]
    optimizer = AdamW(groups, precision=" FP32 ")
    optimizer.add_param_group({"params": parameters[2], "precision": "fp32_weights"})
    with one_step(optimizer):
        optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert [g["precision"] for g in optimizer.param_groups] == ["fp32", "nearest", "fp32_weights"]
    assert [sum(t.itemsize for t in tensors_of(optimizer, p)) for p in parameters] == [12, 6, 8]


def test_saved_groups_that_a_trainer_copies_in_leave_the_precision():
    model, optimizer = trained("fp32")
    saved = optimizer.state_dict()["param_groups"][0]
    optimizer.param_groups[0].update(saved, params=list(model.parameters()))
    expected = train(*trained("fp32"), [3])
    assert all(map(oracle.same_bits, train(model, optimizer, [3]), expected))


def test_torchs_generator_is_untouched():
    _, optimizer = trained("stochastic")
    before = torch.get_rng_state()
    optimizer.step()
    assert torch.equal(torch.get_rng_state(), before)


@each_precision
@pytest.mark.parametrize("way", ["model first", "optimizer first", "pickle", "deepcopy"])
@pytest.mark.parametrize("chosen", [False, True])
def test_a_resume_gives_the_same_bits(precision, way, chosen):
    model, optimizer = trained(precision)
    if not chosen:
        saved, optimizer = optimizer.state_dict(), AdamW(model.parameters())
        optimizer.load_state_dict(saved)
        assert optimizer.param_groups[0].get("precision", "stochastic") == precision
    if way == "pickle":
        twin, other = pickle.loads(pickle.dumps((model, optimizer)))
    elif way == "deepcopy":
        twin, other = copy.deepcopy((model, optimizer))
    else:
        other = AdamW((twin := network()).parameters(), precision=precision if chosen else None)
        for new, old in [(twin, model), (other, optimizer)][:: 1 if way == "model first" else -1]:
            new.load_state_dict(through_a_file(old.state_dict()))
    ends = train(*trained(precision), range(3, 6)), train(twin, other, range(3, 6))
    assert len(ends[0]) == len(ends[1]) and all(map(oracle.same_bits, *ends))


@pytest.mark.parametrize("duplicate", [lambda x: x, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_loaded_precision_is_no_choice_of_the_users(duplicate):
    optimizer = AdamW(network().parameters())
    for precision in "nearest", "fp32", "fp32_weights", "stochastic", "fp32":
        optimizer.load_state_dict(trained(precision)[1].state_dict())
        optimizer = duplicate(optimizer)
        assert optimizer.param_groups[0].get("precision", "stochastic") == precision
    optimizer.param_groups[0]["precision"] = "fp32_weights"
    with pytest.warns(UserWarning, match="exp_avg, exp_avg_sq are lost"):
        optimizer.load_state_dict(trained("fp32")[1].state_dict())


def test_each_group_takes_its_own_saved_precision_unless_one_was_chosen():
    parameters = parameters_like(*torch.randn(3, 20).bfloat16())
    names = "fp32_weights", "nearest", "nearest"
    old = AdamW([{"params": p, "precision": name} for p, name in zip(parameters, names)])
    old.step()
    new = AdamW(
        [{"params": p} for p in parameters[:2]] + [{"params": parameters[2], "precision": "fp32"}]
    )
    new.load_state_dict(through_a_file(old.state_dict()))
    assert [group["precision"] for group in new.param_groups] == [*names[:2], "fp32"]
    for group, saved in zip(new.param_groups[:2], new.state_dict()["param_groups"]):
        group.update(saved, params=group["params"])  # as some trainers do
    before = new.fp32_weight(parameters[0])
    new.step()
    assert (new.fp32_weight(parameters[0]) - before).abs().sub(1e-3).abs().max() < 1e-4


@each_precision
@pytest.mark.parametrize("saved", BYTES)
def test_state_loads_under_another_precision(saved, precision):
    model, old = trained(saved)
    new, state = AdamW(model.parameters(), precision=precision), copy.deepcopy(old.state_dict())
    if BYTES[precision] < BYTES[saved]:
        with pytest.warns(UserWarning, match="exp_avg" if saved == "fp32" else "remainder"):
            new.load_state_dict(state)
    else:
        new.load_state_dict(state)
        assert torch.equal(new.state[model.bias]["exp_avg"], old.state[model.bias]["exp_avg"])
    keeps = BYTES[precision] > 8
    expected = old.fp32_weight(model.weight) if keeps else model.weight.float()
    assert torch.equal(new.fp32_weight(model.weight), expected)
    assert state["state"][0].keys() == old.state[model.weight].keys()  # the caller's is untouched
    assert new.param_groups[0]["precision"] == precision
    with one_step(new):
        new.step()


@each_precision
def test_state_goes_to_torchs_adamw_and_back(precision):
    model, ours = trained(precision)
    theirs = torch.optim.AdamW(model.parameters())
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    moment = theirs.state[model.weight]["exp_avg"]
    assert torch.equal(moment, ours.state[model.weight]["exp_avg"].bfloat16())
    theirs.step()
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    assert ours.state[model.weight]["step"] == 4
    assert torch.equal(ours.fp32_weight(model.weight).bfloat16(), model.weight)
    with one_step(ours):
        ours.step()


def test_the_state_of_an_fp32_run_loads_whole_or_warns():
    theirs = torch.optim.AdamW((wide := network(torch.float32)).parameters())
    train(wide, theirs, range(2))
    ours = AdamW((model := network()).parameters())
    ours.load_state_dict(theirs.state_dict())
    for key in "exp_avg", "exp_avg_sq":
        assert oracle.same_bits(ours.state[model.weight][key], theirs.state[wide.weight][key])
    with pytest.warns(UserWarning, match="exp_avg, exp_avg_sq are lost.*precision='fp32'"):
        AdamW(model.parameters(), precision="stochastic").load_state_dict(theirs.state_dict())


def test_a_users_load_hook_sees_the_saved_tensors():
    model, optimizer = trained("fp32")
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.register_load_state_dict_pre_hook(
        lambda _, state: state["state"][0].update(exp_avg=state["state"][0]["exp_avg"] * 0 + 0.1)
    )
    for _ in range(2):
        optimizer.load_state_dict(saved)
        assert (optimizer.state[model.weight]["exp_avg"] == torch.tensor(0.1)).all()


@pytest.mark.parametrize("precision", ["fp32_weights", "fp32"])
def test_a_precision_that_changes_between_steps_names_the_remedy(precision):
    _, optimizer = trained("stochastic")
    optimizer.param_groups[0]["precision"] = precision
    with no_step(optimizer), pytest.raises(ValueError, match="load_state_dict"):
        optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    with one_step(optimizer):
        optimizer.step()


@each_precision
@pytest.mark.parametrize("steps", [0, 3])
def test_the_fp32_weights_come_out(precision, steps):
    model = network()
    optimizer = AdamW(model.parameters(), 1e-4, precision=precision)
    if steps:
        train(model, optimizer, range(steps))
    found = optimizer.fp32_weight(model.weight)
    assert found.dtype is torch.float32 and not found.requires_grad
    assert torch.equal(found, exact_weight(model.weight, optimizer.state.get(model.weight)))
    assert torch.equal(found, model.weight) == (not steps or BYTES[precision] == 8)
    with pytest.raises(ValueError, match="not one of the optimizer's parameters"):
        optimizer.fp32_weight(model.state_dict()["weight"])
