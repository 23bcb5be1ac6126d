"""Optimizers that are wrapped or subclassed in ways that could get round the Clipper's guard."""

import contextlib
import functools
import types

import pytest
import torch
from spy import kernel_calls
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

import gradnorm.optim
from gradnorm import Clipper, MasterGrads

CLIPPED = pytest.approx([-0.6, -0.8], 1e-6)


class Run:
    def __init__(self, optimizer=optim.SGD, scaled=True, **settings):
        self.net = nn.Linear(2, 1, bias=False)
        nn.init.zeros_(self.net.weight)
        self.optimizer = optimizer(self.net.parameters(), 1, **settings)
        self.clipper, self.scaler = Clipper(self.net), torch.amp.GradScaler("cpu", enabled=scaled)
        self.backward()

    def backward(self, x=(3.0, 4.0)):
        self.net.zero_grad()
        self.scaler.scale(self.net(torch.tensor(x))).backward()

    def weights(self):
        return self.net.weight[0].tolist()


class Wrapper:
    __slots__ = ("inner", "scaler")
    param_groups = property(lambda self: self.inner.param_groups)

    def __init__(self, inner, scaler=None):
        self.inner, self.scaler = inner, scaler

    def step(self):
        self.scaler.step(self.inner) if self.scaler else self.inner.step()


class InDict:
    param_groups = property(lambda self: self.parts["inner"].param_groups)

    def __init__(self, inner, scaler):
        self.parts = {"inner": inner, "scaling": scaler}

    def step(self):
        self.parts["scaling"].step(self.parts["inner"])


@pytest.mark.parametrize("wrap", [Wrapper, InDict])
@pytest.mark.parametrize("trainer_steps", [False, True])
def test_a_wrappers_scaler_is_found(wrap, trainer_steps):
    run = Run()
    wrapper = wrap(run.optimizer, run.scaler)
    if trainer_steps:
        run.clipper.before_step(wrapper)
        wrapper.step()
    else:
        run.clipper.step(wrapper)
    assert run.weights() == CLIPPED


def test_a_scaler_that_a_wrapper_gets_later():
    run = Run()
    run.backward((0.0, 0.0))
    run.clipper.step(wrapper := Wrapper(run.optimizer))
    wrapper.scaler = run.scaler
    run.backward()
    run.clipper.step(wrapper)
    assert run.weights() == CLIPPED


def test_a_subclass_that_unscales():
    class Unscaling(optim.SGD):
        def step(self):
            self.scaler.unscale_(self)
            super().step()

    run = Run(Unscaling)
    run.optimizer.scaler = run.scaler
    run.clipper.step(run.optimizer)
    assert run.weights() == CLIPPED


def test_the_scaler_is_given_a_wrapper_and_the_clipper_what_is_inside():
    run = Run()
    run.scaler.unscale_(wrapper := Wrapper(run.optimizer))
    with pytest.raises(RuntimeError, match="give both calls the same object"):
        run.clipper.step(run.optimizer, run.scaler)
    assert run.weights() == [0, 0]

    run = Run()
    run.clipper.before_step(run.optimizer, run.scaler)
    run.scaler.step(wrapper := Wrapper(run.optimizer))
    assert run.weights() == CLIPPED and wrapper


def test_another_optimizer_is_still_unscaled_after_before_step():
    run, other = Run(), Run(scaled=False)
    other.scaler = run.scaler
    other.backward()
    run.clipper.before_step(run.optimizer, run.scaler)
    run.scaler.step(other.optimizer)
    assert other.weights() == [-3, -4]


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, Wrapper])
def test_an_optimizer_that_is_listed_twice(wrap):
    run = Run(scaled=False)
    with pytest.raises(ValueError, match="twice"):
        run.clipper.step([run.optimizer, wrap(run.optimizer)])
    assert run.weights() == [0, 0]


@pytest.mark.parametrize("how", ["subclass", "hook"])
def test_users_code_in_gradnorms_adamw_sees_clipped_gradients(how):
    def look(*_):
        seen.extend((-run.net.weight.grad[0]).tolist())

    class Looking(gradnorm.optim.AdamW):
        def step(self):
            look(), super().step()

    run, seen = Run(Looking if how == "subclass" else gradnorm.optim.AdamW), []
    if how == "hook":
        run.optimizer.register_step_pre_hook(look)
    run.clipper.step(run.optimizer, run.scaler)
    assert seen == CLIPPED


def test_an_update_that_comes_before_the_closure_is_undone():
    class Early(optim.SGD):
        def step(self, closure):
            super().step(), closure()

    run = Run(Early, scaled=False)
    with pytest.raises(RuntimeError, match="before it called the closure"):
        run.clipper.step(run.optimizer, closure=run.backward)
    assert run.weights() == [0, 0]


def test_a_move_that_is_taken_back_is_no_update():
    class SharpnessAware(optim.SGD):
        def step(self, closure):
            start = run.net.weight.detach().clone()
            run.net.weight.detach().add_(1)
            closure()
            run.net.weight.data = start
            super().step()

    run = Run(SharpnessAware, scaled=False, fused=True)
    run.clipper.step(run.optimizer, closure=run.backward)
    assert run.weights() == CLIPPED


def test_undoing_a_step_of_masters_restores_the_model():
    run, inputs = Run(scaled=False), iter([(3.0, 4.0), (3.0, torch.nan)])
    optimizer = optim.LBFGS(MasterGrads(run.net.bfloat16()).parameters())

    def closure():
        optimizer.zero_grad()
        (loss := run.net(torch.tensor(next(inputs)).bfloat16()).sum()).backward()
        return loss

    assert run.clipper.step(optimizer, closure=closure).skipped and run.weights() == [0, 0]


def by_assignment(optimizer, look):
    inner = optimizer.step
    optimizer.step = lambda: (look(), inner())


def by_wraps_around_a_scheduler(optimizer, look):
    optim.lr_scheduler.ConstantLR(optimizer, 1)
    inner = optimizer.step
    optimizer.step = functools.wraps(inner)(lambda: (look(), inner()))


def by_a_method_inside_a_scheduler(optimizer, look):
    inner = optimizer.step
    optimizer.step = types.MethodType(lambda self: (look(), inner()), optimizer)
    optim.lr_scheduler.ConstantLR(optimizer, 1)


def by_patching_the_class(optimizer, look):
    inner = type(optimizer).step
    step = functools.wraps(inner)(lambda self: (look(), inner(self)))
    optimizer.__class__ = type("Patched", (type(optimizer),), {"step": step})


def by_a_post_hook(optimizer, look):
    return optimizer.register_step_post_hook(look)


def by_a_global_hook(optimizer, look):
    return register_optimizer_step_pre_hook(look)


@pytest.mark.parametrize(
    "intrude",
    [
        by_assignment,
        by_wraps_around_a_scheduler,
        by_a_method_inside_a_scheduler,
        by_patching_the_class,
        by_a_post_hook,
        by_a_global_hook,
    ],
)
@pytest.mark.parametrize("into", ["adamw", "another"])
def test_code_that_is_added_to_a_step_later_sees_no_stale_gradient(intrude, into):
    def look(*_):
        seen[:] = (-run.net.weight.grad[0]).tolist()

    run, seen = Run(gradnorm.optim.AdamW), []
    optimizers = [optim.SGD([{"params": []}]), run.optimizer][into == "adamw" :]
    run.clipper.step(optimizers, run.scaler)
    run.scaler.update()
    run.backward()
    with intrude(optimizers[0], look) or contextlib.nullcontext():
        run.clipper.step(optimizers, run.scaler)
    assert seen == CLIPPED


def test_a_scheduler_does_not_make_the_clipper_write():
    run = Run(gradnorm.optim.AdamW, scaled=False)
    optim.lr_scheduler.ConstantLR(run.optimizer)
    with kernel_calls() as calls:
        run.clipper.step(run.optimizer)
    assert calls == {"measure": 1}


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, Wrapper])
def test_what_our_adamw_refuses_changes_nothing(wrap):
    run = Run(gradnorm.optim.AdamW, scaled=False)
    run.optimizer.param_groups[0]["betas"] = 2, 2
    before = repr(run.clipper.state_dict())
    with pytest.raises(ValueError, match="betas"):
        run.clipper.step(wrap(run.optimizer))
    assert run.net.weight.grad.tolist() == [[3, 4]] and repr(run.clipper.state_dict()) == before


def test_an_optimizer_of_the_weights_under_masters_is_refused_first():
    run = Run(scaled=False)
    MasterGrads(run.net.bfloat16())
    with pytest.raises(ValueError, match="has an fp32 master"):
        run.clipper.step(run.optimizer)
    assert run.net.weight.grad.tolist() == [[3, 4]]
