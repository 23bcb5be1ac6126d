"""An exception at every Python call inside a step: what follows is right, is skipped, or raises."""

import gc
import sys
from contextlib import contextmanager, nullcontext, suppress
from itertools import count

import pytest
import torch
import torch.distributed as dist
from cluster import assert_same_everywhere, on
from oracle import CLIPPED, assert_weights, loss_of, net
from torch import nn, optim

import gradnorm.optim
from gradnorm import Clipper
from gradnorm.policies import ClipMeter
from gradnorm.stepping.step import Stepper

pytestmark = pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning", "ignore:grad and param do not obey"
)


class Injected(KeyboardInterrupt):
    pass


@contextmanager
def failing_at(call):
    """Raises at that call by gradnorm's code, while the step function runs."""
    calls, outcome = count(), {"reached": False, "raised": False, "inside": False}

    def profile(frame, event, _):
        caller = frame.f_back and frame.f_back.f_globals["__name__"]
        if event == "return" and frame.f_code is Stepper.step.__code__:
            outcome["inside"] = False
        if event != "call" or not caller.startswith("gradnorm."):
            return
        outcome["inside"] |= caller == "gradnorm.stepping.step"
        # Nobody can tell whether torch had begun the all-reduce that it was called for.
        is_collective = frame.f_globals["__name__"] == "torch.distributed.c10d_logger"
        if outcome["inside"] and not is_collective and next(calls) == call:
            outcome["reached"] = True
            raise Injected

    gc.disable()
    sys.setprofile(profile)
    try:
        yield outcome
    except Injected:
        outcome["raised"] = True
    finally:
        sys.setprofile(None)
        gc.enable()
        torch.set_grad_enabled(True)  # the exception may have come in the exit of a no_grad


class Updating:
    def __init__(self, inner, scaler):
        self.inner, self.scaler, self.param_groups = inner, scaler, inner.param_groups

    def step(self):
        self.scaler.step(self.inner)
        self.scaler.update()


def sgd(parameters):
    return optim.SGD(parameters, 1)


def adamw(parameters):
    """With so large an eps and lr, it steps as SGD does."""
    return gradnorm.optim.AdamW(parameters, 2**30, (0, 0), 2**30, 0)


class Run:
    """The gradient is [3, 4] in two parameters, of which the second fits no table.

    `many` adds so many others that a second thread measures them.
    """

    def __init__(self, optimizers, scaled, strided=False, many=False, **settings):
        self.model = nn.ParameterList([torch.zeros(2), torch.zeros(4)[:: 1 + strided]])
        self.model.extend(torch.zeros(4096) for _ in range(130 * many))
        self.scaler = torch.amp.GradScaler("cpu", 1024, enabled=scaled)
        self.inner = OPTIMIZERS[optimizers](list(self.model))
        wrapped = optimizers == "wrapper"
        self.optimizers = [Updating(*self.inner, self.scaler)] if wrapped else self.inner
        self.clipper, self.strided = Clipper(self.model, **settings), strided

    def backward(self):
        self.scaler.scale(3 * self.model[0][0] + 4 * self.model[1][0]).backward()
        for each in self.model[2:]:
            each.grad = torch.zeros(4096)
        if self.strided and self.model[1].grad.is_contiguous():
            self.model[1].grad = self.model[1].grad.repeat_interleave(2)[::2]

    def step(self, how="step"):
        if how == "step":
            return self.clipper.step(self.optimizers, self.scaler)
        report = self.clipper.before_step(self.optimizers, self.scaler)
        for each in self.inner:
            self.scaler.step(each)
        return report

    def weights(self):
        return torch.stack([each[0] for each in self.model[:2]]).detach()


OPTIMIZERS = {
    "sgd": lambda both: [sgd(both)],
    "adamw": lambda both: [adamw(both)],
    "both": lambda both: [adamw(both[:1]), sgd(both[1:])],
    "wrapper": lambda both: [sgd(both)],
}
ONE_STEP = torch.tensor(CLIPPED)


def next_batch(run):
    run.model.zero_grad()
    run.backward()
    return run.weights(), 5


def zeroed_in_place(run):
    run.model.zero_grad(set_to_none=False)
    run.backward()
    return run.weights(), 5


def retry(run):
    return torch.zeros(2), 5


def update_and_retry(run):
    with suppress(AssertionError):  # it has checked nothing yet
        run.scaler.update()
    run.clipper = Clipper(run.model)
    return torch.zeros(2), 5


def add_another_batch(run):
    run.backward()
    return torch.zeros(2), 10


@pytest.mark.parametrize(
    ("optimizers", "scaled", "how", "strided"),
    [
        ("sgd", False, "step", True),
        ("sgd", True, "unscale first", False),
        ("adamw", True, "step", False),
        pytest.param("sgd", True, "step", False, marks=pytest.mark.slow),
        pytest.param("sgd", True, "before_step", False, marks=pytest.mark.slow),
        pytest.param("both", True, "step", False, marks=pytest.mark.slow),
        pytest.param("wrapper", True, "step", False, marks=pytest.mark.slow),
    ],
)
def test_one_process(optimizers, scaled, how, strided):
    continuations = [next_batch, zeroed_in_place, retry, update_and_retry, add_another_batch]
    if how == "unscale first":  # the other two would mix scales without any step of ours
        continuations = continuations[:3]
    refusals = dict.fromkeys(continuations, 0)
    for call in count():
        for go_on in continuations:
            run = Run(optimizers, scaled, strided, history=0)
            run.backward()
            if how == "unscale first":
                run.scaler.unscale_(*run.inner)
            with failing_at(call) as outcome:
                run.step(how.replace("unscale first", "step"))
            if not outcome["raised"]:
                break
            start, norm = go_on(run)
            before = run.weights()
            try:
                report = run.step(how.replace("unscale first", "step"))
            except RuntimeError as error:
                assert "scaler.update()" in str(error)
                report = None
            if report is None or report.skipped:
                assert torch.equal(run.weights(), before)
                refusals[go_on] += 1
            else:
                assert report.total_norm == norm, (call, go_on)
                torch.testing.assert_close(run.weights() - start, ONE_STEP)
        if not outcome["reached"]:
            break
    assert call > 50 and refusals[retry]
    assert how == "unscale first" or not (refusals[next_batch] or refusals[zeroed_in_place])
    assert how == "unscale first" or refusals[retry] < call


@pytest.mark.parametrize("optimizers", ["sgd", "adamw"])
def test_a_retry_and_a_second_unscale_with_a_second_measuring_thread(two_threads, optimizers):
    run = Run(optimizers, True, many=True)
    run.backward()
    with run.inner[0].register_step_post_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        run.step()
    assert run.step().skipped
    torch.testing.assert_close(run.weights(), ONE_STEP)
    run.scaler.update(), next_batch(run)
    assert run.step("before_step").total_norm == 5
    with pytest.raises(RuntimeError, match="already unscaled"):
        run.clipper.step(sgd(run.model), run.scaler)


@on(2, nccl=False)
@pytest.mark.parametrize(
    ("optimizers", "scaled"), [("sgd", False), pytest.param("adamw", True, marks=pytest.mark.slow)]
)
def test_one_of_two_ranks(ranks, optimizers, scaled):
    went_on = 0
    for call in count():
        run = Run(optimizers, scaled, max_norm=ClipMeter(), replicas=dist.group.WORLD, history=0)
        run.backward()
        with suppress(RuntimeError), failing_at(call if ranks.rank else -1) as outcome:
            run.step()
            run.scaler.update()
        next_batch(run)
        try:
            state = run.step().total_norm, run.weights(), run.clipper.state_dict()
            went_on += 1
        except RuntimeError:
            state = "raised"
        assert_same_everywhere(state)
        dist.broadcast(reached := torch.tensor(outcome["reached"]), 1)
        if not reached:
            break
    assert 50 < went_on < call - 20


class Failing(optim.SGD):
    fails = True

    def step(self):
        if self.fails:
            self.fails = False
            raise torch.OutOfMemoryError
        super().step()


def out_of_memory(scaled=True):
    model, scaler = net(), torch.amp.GradScaler("cpu", 1024, enabled=scaled)
    optimizer, clipper = Failing(model.parameters(), 1), Clipper(model)
    scaler.scale(loss_of(model)).backward()
    with pytest.raises(torch.OutOfMemoryError):
        clipper.step(optimizer, scaler)
    return model, scaler, optimizer, clipper


def test_the_scaler_skips_the_gradients_of_a_failed_step():
    model, scaler, optimizer, _ = out_of_memory()
    scaler.step(optimizer)
    assert_weights(model, [0, 0])


def test_a_failed_step_leaves_the_loss_scale_as_it_is():
    scaler = out_of_memory()[1]
    scaler.update()
    assert scaler.get_scale() == 1024


def test_a_loop_that_zeroes_in_place_goes_on():
    model, scaler, optimizer, clipper = out_of_memory()
    optimizer.zero_grad(set_to_none=False)
    scaler.scale(loss_of(model)).backward()
    assert clipper.step(optimizer, scaler).total_norm == 5
    assert_weights(model, CLIPPED)


def test_a_trainers_step_that_fails_does_not_leave_the_next_batch_scaled():
    model, scaler = net(), torch.amp.GradScaler("cpu", 1024)
    optimizer, clipper = Failing(model.parameters(), 1), Clipper(model)
    scaler.scale(loss_of(model)).backward()
    clipper.before_step(optimizer, scaler)
    with pytest.raises(torch.OutOfMemoryError):
        scaler.step(optimizer)
    optimizer.zero_grad()
    scaler.scale(loss_of(model)).backward()
    with pytest.raises(RuntimeError, match=r"call scaler\.update"):
        clipper.before_step(optimizer, scaler)


def test_gradients_that_raised_for_a_nan_can_be_mended_and_stepped():
    optimizer = optim.SGD((model := net()).parameters(), 1)
    clipper = Clipper(model, on_nonfinite="raise")
    loss_of(model, (3.0, torch.nan)).backward()
    with pytest.raises(RuntimeError, match="nothing was changed"):
        clipper.step(optimizer)
    model.weight.grad.nan_to_num_(4)
    clipper.step(optimizer)
    assert_weights(model, CLIPPED)


@on(2, nccl=False)
def test_ranks_go_on_once_all_have_loaded_a_state(ranks):
    optimizer = Failing((model := net()).parameters(), 1)
    optimizer.fails = ranks.rank == 1
    clipper = Clipper(model, ClipMeter(), replicas=dist.group.WORLD)
    for expected in (torch.OutOfMemoryError if ranks.rank else None, RuntimeError, RuntimeError):
        model.zero_grad()
        loss_of(model).backward()
        with pytest.raises(expected) if expected else nullcontext():
            clipper.step(optimizer)
    clipper.load_state_dict(clipper.state_dict())
    assert clipper.step(optimizer).total_norm == 5
