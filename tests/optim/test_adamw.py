"""gradnorm's AdamW on its own behaves as torch's does."""

import copy
import inspect
import io
import math
import pickle
from functools import partial

import oracle
import pytest
import torch
from adamw_oracle import no_step, one_step, parameters_like
from torch import nn
from torch.optim import lr_scheduler

import gradnorm
from gradnorm import arguments
from gradnorm.optim import AdamW, adamw, groups, state
from gradnorm.stages.update import PendingClip

TORCH_KINDS = [{}, {"foreach": True}, {"fused": True}]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2)).double()


def train(model, optimizer, steps=range(4), scheduler=None):
    for step in steps:
        optimizer.zero_grad()
        batch = torch.randn(5, 6, generator=torch.Generator().manual_seed(step))
        model(batch.double()).square().sum().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return list(model.parameters())


def assert_alike(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-12)


def stepped(*shape, **options):
    parameters = parameters_like(torch.randn(5), torch.randn(shape or (3, 4)))
    optimizer = AdamW([{"params": [pair]} for pair in zip("ab", parameters)], lr=0.1, **options)
    optimizer.step()
    return optimizer, parameters[1]


def halving():
    return PendingClip(torch.tensor(0.5, dtype=torch.float64), None, torch.tensor(False))


@pytest.mark.parametrize("lr", [0.1, torch.tensor(0.1, dtype=torch.float64)], ids=type)
@pytest.mark.parametrize(
    "schedule",
    [
        partial(lr_scheduler.OneCycleLR, max_lr=0.2, total_steps=9),  # it writes betas too
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: step / 4),
    ],
)
def test_groups_and_schedulers(lr, schedule):
    results = []
    for kind in AdamW, torch.optim.AdamW:
        model = network()
        optimizer = kind(model[0].parameters(), copy.copy(lr) + 0, weight_decay=0.3)
        optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.01, "eps": 0.1})
        results.append(train(model, optimizer, range(8), schedule(optimizer)))
    assert_alike(*results)


def test_the_defaults_are_torchs():
    ours, theirs = (kind(network().parameters()).defaults for kind in (AdamW, torch.optim.AdamW))
    assert ours == theirs | {"precision": None}


def test_it_takes_the_arguments_of_torchs():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]
        for kind in (AdamW, torch.optim.AdamW)
    )
    assert ours[:-1] == theirs
    options = {"maximize": True, "foreach": False, "capturable": True, "fused": True}
    optimizer = AdamW(parameters_like(torch.randn(3)), **options)
    assert options.items() <= optimizer.param_groups[0].items()
    with one_step(optimizer):
        optimizer.step()


def test_numbers_as_a_configuration_file_spells_them():
    parameters = parameters_like(torch.randn(3), torch.randn(3))
    given = [{"params": parameters[0]}, {"params": parameters[1], "weight_decay": "1e-1"}]
    optimizer = AdamW(given, lr="1e-2", betas=[0, "0.5"], eps="1e-3", weight_decay=0)
    lr_scheduler.ExponentialLR(optimizer, 0.5)
    assert optimizer.param_groups[1]["weight_decay"] == 0.1
    with one_step(optimizer):
        optimizer.step()


def test_hooks_and_a_closure():
    model, events = network(), []
    optimizer = AdamW(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: events.append("before"))
    optimizer.register_step_post_hook(lambda *_: events.append(len(optimizer.state)))

    def closure():
        events.append("closure")
        model(torch.ones(6).double()).sum().backward()
        return 7

    with torch.no_grad():
        assert optimizer.step(closure) == 7
    assert events == ["before", "closure", 4]


def test_a_clip_made_inside_the_closure_is_taken():
    optimizer, _ = stepped()
    with one_step(optimizer, 0.5):
        optimizer.step(lambda: setattr(optimizer, "pending_clip", halving()))


@pytest.mark.parametrize("where", ["hook", "closure"])
def test_a_clip_does_not_outlive_a_step_that_raises(where):
    optimizer, _ = stepped()
    if where == "hook":
        optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    optimizer.pending_clip = halving()
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert optimizer.pending_clip is None


def test_autograd_sees_the_write():
    optimizer, parameter = stepped()
    loss = (parameter * parameter).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_compiled_step():
    optimizer, _ = stepped()
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for _ in range(2):
        with one_step(optimizer):
            step()


@pytest.mark.parametrize("unscaled", [False, True])
def test_a_scaler_without_a_clipper(device, unscaled):
    optimizer = AdamW(parameters_like(torch.randn(9, device=device)), eps=1.0, fused=True)
    gradient = optimizer.param_groups[0]["params"][0].grad
    scaler = torch.amp.GradScaler(device.type, 64.0)
    scaler.scale(torch.ones((), device=device))
    for value in math.inf, 3.0:
        gradient.fill_(value)
        if unscaled:
            scaler.unscale_(optimizer)
        factor = 1 if unscaled else 1 / 32
        with no_step(optimizer) if value == math.inf else one_step(optimizer, factor, written=True):
            scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 32


@pytest.mark.parametrize("layout", ["apart", "one tensor", "overlapping", "strided"])
def test_a_scaler_alone_unscales_each_element_once(device, layout):
    memory = torch.randn(40, device=device)
    views = {
        "apart": [memory[:20], memory[20:]],
        "one tensor": [memory, memory],
        "overlapping": [memory[:30], memory[10:]],
        "strided": [memory[::2], memory],
    }[layout]
    optimizer = AdamW([{"params": p} for p in parameters_like(*views)], eps=1.0, fused=True)
    scaler = torch.amp.GradScaler(device.type, 64.0)
    scaler.scale(torch.ones((), device=device))
    for _ in range(2):
        with one_step(optimizer, 1 / 64, written=True):
            scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize("loaded", [False, True])
def test_without_fused_a_scaler_skips_by_not_calling_step(loaded):
    """That is how accelerate sees a skip, and it lets Lightning clip before the step."""
    (optimizer, parameter), scaler, calls = stepped(), torch.amp.GradScaler("cpu", 64.0), []
    if loaded:
        optimizer.load_state_dict(stepped(fused=True)[0].state_dict())
    optimizer.register_step_pre_hook(lambda *_: calls.append(parameter.grad[0, 0].item()))
    scaler.scale(torch.ones(()))
    for value in math.inf, 96.0:
        parameter.grad.fill_(value)
        scaler.step(optimizer)
        scaler.update()
    assert calls == [3]


def test_torchs_adamw_does_not_become_fused_by_loading_our_state():
    """Its fused CPU kernel is wrong where a moment has other strides than its parameter."""
    (parameter,) = parameters_like(torch.randn(2, 3, 4, 5))
    ours = AdamW([parameter], 0.1)
    ours.step()
    parameter.data = parameter.data.to(memory_format=torch.channels_last)
    theirs = torch.optim.AdamW([parameter])
    theirs.load_state_dict(ours.state_dict())
    assert theirs.param_groups[0]["fused"] is None
    with one_step(theirs):
        theirs.step()


def test_a_scaler_that_the_clipper_was_not_given_is_refused():
    optimizer, _ = stepped(fused=True)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    optimizer.pending_clip = halving()
    with no_step(optimizer), pytest.raises(RuntimeError, match="without the GradScaler"):
        scaler.step(optimizer)


@pytest.mark.parametrize("options", TORCH_KINDS, ids=str)
@pytest.mark.parametrize("ours_first", [True, False])
def test_state_loads_both_ways(options, ours_first):
    kinds = [AdamW, partial(torch.optim.AdamW, **options)][:: 1 if ours_first else -1]
    model, straight, file = network(), network(), io.BytesIO()
    first = kinds[0](model.parameters(), 0.05, (0.5, 0.9))
    train(model, first, range(3))
    torch.save(first.state_dict(), file)
    file.seek(0)
    second = kinds[1](model.parameters())
    second.load_state_dict(torch.load(file))
    expected = train(straight, torch.optim.AdamW(straight.parameters(), 0.05, (0.5, 0.9)), range(6))
    assert_alike(train(model, second, range(3, 6)), expected)


def test_loaded_state_takes_the_form_that_the_kernels_need(monkeypatch):
    parameters = parameters_like(torch.randn(4, 3).T, torch.randn(2), torch.randn(2))
    optimizer, shared = AdamW(parameters), torch.tensor(5.0)
    saved = {
        position: {"step": step, "exp_avg": torch.randn(p.shape), "exp_avg_sq": torch.rand(p.shape)}
        for position, (p, step) in enumerate(zip(parameters, (5, shared, shared)))
    }
    old_group = {"params": [0, 1, 2], "lr": 0.1, "betas": (0.9, 0.99), "eps": 0, "weight_decay": 0}
    optimizer.load_state_dict({"state": saved, "param_groups": [old_group]})
    monkeypatch.setattr(state, "prepare", None)
    with one_step(optimizer):
        optimizer.step()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_steps_its_own_tensors(duplicate):
    original, _ = stepped()
    optimizer = duplicate(original)
    optimizer.param_groups[1]["params"][0].grad = torch.randn(3, 4)
    with no_step(original), one_step(optimizer):
        optimizer.step()


@pytest.mark.parametrize("what", ["data", "exp_avg", "step", "number", "entry", "state", "group"])
def test_replaced_tensors_are_followed(what):
    optimizer, parameter = stepped()
    optimizer.step()
    own = optimizer.state[parameter]
    old = [parameter.data, *own.values()]  # alive, so that their addresses are not used again
    if what == "data":
        parameter.data = torch.randn(3, 4)
    elif what in own:
        own[what] = own[what] + 1
    elif what == "number":
        own["step"] = 9
    elif what == "entry":
        del optimizer.state[parameter]
    elif what == "state":
        optimizer.state = {}
    else:
        optimizer.param_groups[1]["params"][0] = parameters_like(torch.randn(2))[0]
    with one_step(optimizer):
        optimizer.step()
    del old


def _set_state(key, value):
    return lambda optimizer, parameter: optimizer.state[parameter].update({key: value})


def _set_option(key, value):
    return lambda optimizer, _: optimizer.param_groups[1].update({key: value})


def _strided(*strides):
    return lambda _, p: setattr(p, "data", torch.ones(30).as_strided(p.shape, strides))


def test_interleaved_strides_are_no_overlap():
    optimizer, parameter = stepped()
    _strided(4, 3)(optimizer, parameter)
    with one_step(optimizer):
        optimizer.step()


def _convert(dtype):
    def convert(_, parameter):
        parameter.grad, parameter.data = None, parameter.data.to(dtype)
        parameter.grad = torch.ones_like(parameter)

    return convert


@pytest.mark.parametrize("method", ["step", "validate"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_set_option("amsgrad", True), "amsgrad=True"),
        (_set_option("differentiable", True), "differentiable=True"),
        (_set_option("decoupled_weight_decay", False), "decoupled_weight_decay=False"),
        (_set_option("precision", "kahan"), "precision must be one of .*'stochastic'.*'kahan'"),
        (_strided(0, 1), "'b' has several elements at one address"),
        (_strided(1, 1), "'b' has several elements at one address"),
        (_strided(6, 3), "'b' has several elements at one address"),
        (_set_state("exp_avg", torch.ones(4).expand(3, 4)), "'b' has an exp_avg with several"),
        (_set_state("step", None), "'b' has a step count that is not one number"),
        (_set_option("eps", -1e-8), "eps must be finite and 0 or more"),
        (_set_option("weight_decay", math.inf), "weight_decay must be finite"),
        (_set_option("betas", (0.9, 0.9, 0.9)), "betas must be two numbers"),
        (_set_option("lr", torch.ones(2)), "lr must be one real number"),
        (_set_option("betas", (0.9, 1.0)), "betas must be below 1"),
        (_set_option("betas", (torch.ones((), device="meta"), 0.5)), "only lr can be"),
        (_convert(torch.float16), "'b' is fp16.*MasterGrads"),
        (_convert(torch.complex64), "'b' holds torch.complex64"),
        (_convert(torch.float64), "'b' is torch.float64 on cpu, but its exp_avg is torch.float32"),
        (lambda _, p: setattr(p, "grad", p.grad.to_sparse()), "'b' or its gradient is sparse"),
        (lambda _, p: setattr(p, "data", torch.ones(30)), "'b' has changed its shape"),
        (lambda optimizer, p: optimizer.state[p].pop("exp_avg"), "'b' has the state"),
        (_set_state("exp_avg_sq", torch.ones(4, 3)), r"its exp_avg_sq \[4, 3\]"),
        (_set_state("step", torch.ones(2)), "'b' has a step count that is not one number"),
    ],
)
def test_refusals_come_before_any_write(spoil, message, method):
    optimizer, parameter = stepped()
    spoil(optimizer, parameter)
    with no_step(optimizer), pytest.raises(ValueError, match=message):
        getattr(optimizer, method)()


def test_a_gradient_that_the_clipper_did_not_see_is_refused():
    optimizer, parameter = stepped()
    optimizer.pending_clip = halving()._replace(slot_of={id(parameter): 0})
    with no_step(optimizer), pytest.raises(RuntimeError, match="'a' has a gradient that"):
        optimizer.step()


def test_validate_creates_no_state():
    optimizer = AdamW(parameters_like(torch.ones(2)))
    optimizer.validate()
    assert not optimizer.state


@pytest.mark.parametrize(
    "bad",
    [
        {"lr": -1},
        {"lr": math.nan},
        {"lr": torch.ones(2)},
        {"betas": 0.9},
        {"betas": (-0.1, 0.9)},
        {"eps": -1},
        {"weight_decay": "some"},
        {"amsgrad": True},
        {"differentiable": True},
        {"precision": torch.float32},
    ],
    ids=str,
)
def test_bad_hyperparameters_are_named(bad):
    optimizer, _ = stepped()
    with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
        AdamW(network().parameters(), **bad)
    with pytest.raises(ValueError, match=next(iter(bad))):
        optimizer.add_param_group({"params": network().named_parameters()} | bad)
    assert len(optimizer.param_groups) == 2


@pytest.mark.parametrize(
    ("other", "message"),
    [(partial(torch.optim.AdamW, amsgrad=True), "amsgrad"), (torch.optim.SGD, "lacks.*betas")],
)
def test_state_of_another_rule_is_refused(other, message):
    model = network()
    ours, theirs = AdamW(model.parameters()), other(model.parameters())
    train(model, theirs)
    with pytest.raises(ValueError, match=message):
        ours.load_state_dict(theirs.state_dict())
    assert not ours.state and not ours.param_groups[0]["amsgrad"]


def test_what_a_graph_would_get_wrong_is_refused(monkeypatch):
    for module in arguments, adamw, groups, state:
        monkeypatch.setattr(module, "is_capturing", lambda: True)
    optimizer = AdamW(parameters_like(torch.ones(2)))
    with pytest.raises(ValueError, match=r"parameter 0 of group 0 .* a step before capturing"):
        optimizer.step()
    lr_scheduler.ExponentialLR(optimizer, 0.5)
    with pytest.raises(ValueError, match="cannot follow a scheduler's lr"):
        optimizer.step()
    optimizer.param_groups[0]["lr"] = torch.tensor(0.1)
    with pytest.raises(ValueError, match="lr on the CPU"):
        optimizer.step()


def test_masters_follow_a_model_that_was_loaded_between_steps():
    model = nn.Linear(4, 4).bfloat16()
    masters = gradnorm.MasterGrads(model)
    optimizer = AdamW(masters.parameters(), lr=1e-4, weight_decay=0)
    for value in 1.0, 2.0:
        model.load_state_dict({"weight": torch.full((4, 4), value), "bias": torch.zeros(4)})
        for _ in range(3):  # each step is too small for bf16, and the master keeps them
            optimizer.zero_grad()
            model(torch.ones(4).bfloat16()).sum().backward()
            optimizer.step()
        master = next(masters.parameters())
        torch.testing.assert_close(master.detach(), torch.full((4, 4), value - 3e-4))
        assert oracle.same_bits(model.weight, master.bfloat16())


def test_a_copy_skips_an_overflow_without_writing_the_gradients():
    optimizer, scaler = copy.deepcopy(stepped(fused=True)[0]), torch.amp.GradScaler("cpu", 256)
    first, second = (group["params"][0] for group in optimizer.param_groups)
    scaler.scale(first.sum() * math.inf + second.sum()).backward()
    with no_step(optimizer):
        scaler.step(optimizer)
    assert (second.grad == 256).all()


def test_a_loaded_moment_of_another_shape_is_refused_and_not_broadcast():
    optimizer, _ = stepped()
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][1]["exp_avg"] = torch.ones(4)
    optimizer.load_state_dict(saved)
    with no_step(optimizer), pytest.raises(ValueError, match="exp_avg"):
        optimizer.step()
