"""Clipper.step with real optimizers and a real GradScaler."""

import copy
import math
from functools import partial

import oracle
import pytest
import torch
from torch import nn, optim

import gradnorm
from gradnorm import Clipper, MasterGrads
from gradnorm.backends import kernels_for
from gradnorm.policies import SkipSpikes

OPTIMIZERS = {
    "AdamW": partial(optim.AdamW, lr=1e-2),
    "fused AdamW": partial(optim.AdamW, lr=1e-2, fused=True),
    "SGD": partial(optim.SGD, lr=0.1, momentum=0.9),
    "fused SGD": partial(optim.SGD, lr=0.1, momentum=0.9, fused=True),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param


def network(place="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).to(place, dtype)


def loss_of(model, step):
    x = torch.randn(32, 8, generator=torch.Generator().manual_seed(step)).to(model[0].weight)
    return (model(x).float() - x.float().sum(1, keepdim=True)).square().mean()


def snapshot(model, optimizer):
    return copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("unscale_first", [False, True])
def test_fp16_run_follows_torch(place, name, unscale_first):
    runs = []
    for ours in (False, True):
        model, scales = network(place), []
        # torch itself leaves fused SGD's momentum unwritten when it skips the first step.
        optimizer = OPTIMIZERS[name if ours else name.removeprefix("fused ")](model.parameters())
        scaler = torch.amp.GradScaler(place, 2.0**18, growth_interval=4)
        clipper = Clipper(model, 0.5)
        for step in range(40):
            optimizer.zero_grad()
            with torch.autocast(place, torch.float16):
                scaler.scale(loss_of(model, step)).backward()
            if unscale_first or not ours:
                scaler.unscale_(optimizer)
            if ours:
                clipper.step(optimizer, scaler)
            else:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        runs.append((scales, model.state_dict()))
    assert runs[0][0] == runs[1][0]
    assert clipper.skipped_steps >= 6
    torch.testing.assert_close(runs[0][1], runs[1][1], rtol=0, atol=2**-10)  # fp16's step at 1


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("mode", ["skip", "poison"])
def test_a_bad_bf16_step_changes_nothing(place, name, mode):
    if (place, name) == ("cpu", "fused SGD") and torch.__version__ < "2.14":
        pytest.skip("torch 2.11's fused SGD does not update bf16 weights on the CPU")
    model, clean = network(place, torch.bfloat16), network(place, torch.bfloat16)
    optimizer, reference = (
        OPTIMIZERS[name](model.parameters()),
        OPTIMIZERS[name](clean.parameters()),
    )
    clipper = Clipper(model, on_nonfinite=mode)
    for step in range(5):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        if step in (0, 3):
            model[2].bias.grad[0] = math.nan
        else:
            reference.zero_grad()
            loss_of(clean, step).backward()
            Clipper(clean).clip_()
            reference.step()
        assert clipper.step(optimizer).skipped == (step in (0, 3))
        assert not hasattr(optimizer, "found_inf")
    torch.testing.assert_close(
        snapshot(model, optimizer), snapshot(clean, reference), rtol=0, atol=0
    )


def scaled_backward(model, place="cpu"):
    scaler = torch.amp.GradScaler(place, 64)
    scaler.scale(loss_of(model, 0)).backward()
    return scaler


def test_one_read_and_one_write(monkeypatch):
    model, calls = network(), []
    kernels, scaler = kernels_for("auto", torch.device("cpu")), scaled_backward(model)
    optimizer, clipper = optim.SGD(model.parameters()), Clipper(model, history=0)
    for name in ("measure", "apply"):
        real = getattr(kernels, name)
        monkeypatch.setattr(
            kernels, name, lambda *a, name=name, real=real: (calls.append(name), real(*a))
        )
    with torch.profiler.profile() as profile:
        clipper.step(optimizer, scaler)
    assert calls == ["measure", "apply"]
    assert not [event for event in profile.events() if "unscale" in event.name]


def test_an_overflow_that_a_clamp_hid_is_still_skipped():
    model = network()
    optimizer, scaler = optim.SGD(model.parameters()), scaled_backward(model)
    model[0].bias.grad[0] = math.inf
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_value_(model.parameters(), 1)
    assert Clipper(model).step(optimizer, scaler).skipped
    scaler.update()
    assert scaler.get_scale() == 32


def test_fp16_gradients_are_unscaled_by_a_fused_optimizer(place):
    model, exact = network(place, torch.float16), network(place, torch.float16).double()
    scaler = scaled_backward(model, place)
    gradients = [p.grad.double() / 64 for p in model.parameters()]
    with pytest.raises(ValueError, match="MasterGrads"):
        Clipper(model).step(optim.SGD(model.parameters()), scaler)
    report = Clipper(model).step(
        optim.AdamW(model.parameters(), 1, eps=1, weight_decay=0, fused=True), scaler
    )
    oracle.assert_norm(report.total_norm, oracle.norm(gradients))
    for new, old, gradient in zip(model.parameters(), exact.parameters(), gradients):
        clipped = gradient / oracle.norm(gradients)
        torch.testing.assert_close(
            new.double(), old - clipped / (clipped.abs() + 1), rtol=0, atol=2**-10
        )


def test_master_gradients_drive_the_loss_scale(place):
    model = network(place, torch.float16)
    masters, scaler = MasterGrads(model), torch.amp.GradScaler(place, 2.0**20)
    optimizer, clipper, losses = optim.AdamW(masters.parameters(), 3e-2), Clipper(masters), []
    for step in range(80):
        optimizer.zero_grad()
        losses.append(loss_of(model, step))
        scaler.scale(losses[-1]).backward()
        clipper.step(optimizer, scaler)
        scaler.update()
    assert scaler.get_scale() == 2.0 ** (20 - clipper.skipped_steps) < 2**16
    assert losses[-1] < losses[0] / 5


def test_several_optimizers_share_one_decision():
    model = network()
    first, second = optim.SGD(model[0].parameters()), optim.Adam(model[2].parameters(), fused=True)
    scaler, clipper, before = scaled_backward(model), Clipper(model), copy.deepcopy(model)
    with pytest.raises(ValueError, match="2 only the Clipper's"):
        clipper.step(first, scaler)
    clipper.step([first, second], scaler)
    assert not any(map(torch.equal, model.parameters(), before.parameters()))
    with pytest.raises(RuntimeError, match=r"scaler\.update"):
        clipper.step([first, second], scaler)


def test_a_disabled_or_unused_scaler():
    model = network()
    loss_of(model, 0).backward()
    optimizer, total = (
        optim.SGD(model.parameters()),
        oracle.norm(p.grad for p in model.parameters()),
    )
    with pytest.raises(RuntimeError, match="scaled no loss"):
        Clipper(model).step(optimizer, torch.amp.GradScaler("cpu"))
    with pytest.raises(TypeError, match="optimizer"):
        Clipper(model).step(model)
    report = Clipper(model).step(optimizer, torch.amp.GradScaler("cpu", enabled=False))
    oracle.assert_norm(report.total_norm, total)


def wrapped_by_fabric(optimizer):
    import lightning

    return lightning.Fabric(accelerator="cpu").setup_optimizers(optimizer)


def loaded_from_unfused(optimizer):
    optimizer.load_state_dict(optim.AdamW(optimizer.param_groups[0]["params"]).state_dict())
    return optimizer


@pytest.mark.parametrize("change", [wrapped_by_fabric, loaded_from_unfused])
def test_an_optimizer_that_only_seems_fused_is_skipped_on_the_host(change):
    model = network()
    optimizer, clipper = change(optim.AdamW(model.parameters(), fused=True)), Clipper(model)
    loss_of(model, 0).backward()
    clipper.step(optimizer)
    before = copy.deepcopy(model)
    model[0].bias.grad[0] = math.nan
    assert clipper.step(optimizer).skipped
    assert all(map(torch.equal, model.parameters(), before.parameters()))


def test_grad_of_leaves_no_gradient_scaled():
    model = network()
    scaler, copies = scaled_backward(model), list(copy.deepcopy(model[0]).parameters())
    clipper = Clipper(model[0], grad_of=lambda _, parameter: parameter.grad)
    with pytest.raises(ValueError, match="2 are only the optimizer's"):
        clipper.step(optim.SGD(model.parameters()), scaler)
    for master, parameter in zip(copies, model[0].parameters()):
        master.grad = parameter.grad.view_as(master)
    assert not clipper.step(optim.SGD(copies), scaler).skipped


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_step_gives_up_after_a_long_run_of_skips(name):
    model = network()
    optimizer, clipper = (
        OPTIMIZERS[name](model.parameters()),
        Clipper(model, max_consecutive_skips=2),
    )
    (loss_of(model, 0) * math.nan).backward()
    assert clipper.step(optimizer).skipped and clipper.step(optimizer).skipped
    with pytest.raises(RuntimeError, match="3 steps in a row"):
        clipper.step(optimizer)


def test_unscaling_only_some_optimizers_is_refused():
    model = network()
    first, second = optim.SGD(model[0].parameters()), optim.SGD(model[2].parameters())
    scaler, before = scaled_backward(model), copy.deepcopy(model)
    scaler.unscale_(first)
    with pytest.raises(RuntimeError, match="only some"):
        Clipper(model).step([first, second], scaler)
    assert all(map(torch.equal, model.parameters(), before.parameters()))


def test_the_loss_scale_does_not_stay_on_a_fused_optimizer():
    model, scaler = oracle.net(torch.float16), torch.amp.GradScaler("cpu", 256)
    optimizer = optim.SGD(model.parameters(), 1, fused=True)
    scaler.scale(oracle.loss_of(model).float()).backward()
    Clipper(model, 99).step(optimizer, scaler)
    optimizer.zero_grad()
    oracle.loss_of(model).backward()
    optimizer.step()
    oracle.assert_weights(model, [-6, -8])


MAKERS = OPTIMIZERS | {"ours": gradnorm.optim.AdamW}


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("source", ["module", "generator", "list", "groups"])
def test_the_gradients_after_a_step_and_after_a_skipped_spike(place, name, source):
    model, scaler = oracle.net().to(place), torch.amp.GradScaler(place, 65536)
    optimizer = MAKERS[name](model.parameters())
    given = {
        "generator": model.parameters(),
        "list": [model.weight],
        "groups": optimizer.param_groups,
    }
    clipper = Clipper(given.get(source, model), SkipSpikes(window=2, warmup_steps=2))
    for size in (1, 1, 1, 100):
        optimizer.zero_grad()
        scaler.scale(model(torch.tensor([3.0, 4.0], device=place) * size)).backward()
        before = model.weight.clone()
        assert (
            clipper.step(optimizer, scaler).skipped
            == torch.equal(model.weight, before)
            == (size > 1)
        )
        assert model.weight.grad[0].tolist() == pytest.approx([0.6, 0.8])
        scaler.update()


@pytest.mark.parametrize("name", MAKERS)
def test_zero_grad_drops_the_gradients_and_changes_no_result(place, name):
    results = []
    for zero_grad in (False, "True"):
        optimizer = MAKERS[name]((model := network(place)).parameters())
        clipper = Clipper(model, 0.1)
        for step in range(4):
            (loss_of(model, step) * (math.nan if step == 2 else 1)).backward()
            clipper.step(optimizer, zero_grad=zero_grad)
            assert all((p.grad is None) == bool(zero_grad) for p in model.parameters())
            optimizer.zero_grad()
        results.append(snapshot(model, optimizer))
    torch.testing.assert_close(*results, rtol=0, atol=0)
