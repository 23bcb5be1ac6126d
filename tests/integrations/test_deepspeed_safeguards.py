"""A DeepSpeed that does not behave as expected gets an error, and never a step left unclipped."""

import math
from functools import partial
from unittest import mock

import pytest
import torch
from cluster import assert_same_everywhere, on
from engines import (
    SGD,
    USES,
    Exact,
    Setup,
    assert_as_reference,
    assert_same_run,
    backward,
    engine_of,
    launched,
    loss_scale_of,
    needs_deepspeed,
    setups,
    train,
    using,
    whole_weights,
)
from spy import installed

import gradnorm

pytestmark = needs_deepspeed


def attach(engine, *args, **settings):
    return gradnorm.integrations.deepspeed.attach(engine, *args, **settings)


def renamed(optimizer, method):
    """As if DeepSpeed's step now called this method under a name that gradnorm does not know."""
    kind = type(optimizer)
    own, step = getattr(kind, method), kind.step

    def step_past_the_hook(self, closure=None):
        with mock.patch.object(self, method, own.__get__(self)):
            return step(self, closure)

    return mock.patch.object(kind, "step", step_past_the_hook)


@on(2, nccl=False)
@setups(Setup(3), others=[Setup(2, "bf16"), Setup(3, offload=True)])
def test_a_clip_that_is_not_applied_raises_before_the_update(ranks, setup):
    attach(engine := engine_of(setup))
    before = whole_weights(engine)
    backward(engine, 0)
    with (
        renamed(engine.optimizer, "unscale_and_clip_grads"),
        pytest.raises(RuntimeError, match="without calling the function that scales"),
    ):
        engine.step()
    torch.testing.assert_close(whole_weights(engine), before, rtol=0, atol=0)


@on(2, nccl=False)
def test_after_install_a_norm_that_is_not_asked_for_raises(ranks):
    engine = engine_of(Setup(2))
    backward(engine, 0)
    with (
        renamed(engine.optimizer, "scaled_global_norm"),
        installed(),
        pytest.raises(RuntimeError, match="without calling its norm's function"),
    ):
        engine.step()


@on(2, nccl=False)
def test_a_step_behind_the_engines_back_raises(ranks):
    attach(engine := engine_of(Setup(0)))
    train(engine, range(1))
    with pytest.raises(RuntimeError, match=r"engine\.step\(\)"):
        engine.optimizer.step()


@on(2, nccl=False)
def test_what_an_optimizer_does_decides_whether_it_is_served(ranks):
    def subclassed(**members):
        engine = engine_of(Setup(2), model=Exact())
        engine.optimizer.__class__ = type("Theirs", (type(engine.optimizer),), members)
        return engine

    with using("install", engine := subclassed(greet=print)):
        assert_as_reference(engine, train(engine, range(1)).norms, Setup(2), steps=range(1))
    with pytest.raises(ValueError, match="Theirs, which has a copy_grads_in_partition of its own"):
        attach(subclassed(copy_grads_in_partition=print))

    engine = engine_of(Setup(2))
    engine.optimizer.scaled_global_norm = lambda: torch.tensor(7.0)
    with installed() as calls:
        assert train(engine, range(1)).norms == [7] and not calls
    with pytest.raises(ValueError, match="scaled_global_norm has been replaced"):
        attach(engine)

    engine = engine_of(Setup(3))
    engine.optimizer.zenflow = True  # under ZeRO-3, ZenFlow is this flag on the plain class
    with pytest.raises(ValueError, match="ZenFlow"):
        attach(engine)
    assert "step" not in vars(engine.optimizer)


@on(2, nccl=False)
def test_a_loss_scale_that_is_never_applied(ranks):
    engine = engine_of(Setup(0, "fp16"), more={"fp16": {"loss_scale": 0}})
    with pytest.raises(ValueError, match="loss scale that it never applies"):
        attach(engine)
    engine = engine_of(Setup(0, "fp16"), more={"fp16": {"loss_scale": 256}})
    with installed(), pytest.raises(ValueError, match="loss scale that it never applies"):
        train(engine, range(1))


@on(2, nccl=False)
@pytest.mark.parametrize("use", USES)
def test_the_step_on_which_the_loss_scale_grows_is_unscaled_by_the_old_one(ranks, use):
    setup = Setup(2, "fp16")
    engine = engine_of(setup, model=Exact(), more={"fp16": {"loss_scale_window": 2}})
    with using(use, engine):
        run = train(engine, range(4), spoil=False)
    assert loss_scale_of(engine) > 256
    assert_as_reference(engine, run.norms, setup, steps=range(4), spoil=False)


class Branching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.branch = (torch.nn.Parameter(torch.ones(2)) for _ in "ab")
        self.matrix = torch.nn.Parameter(torch.ones(2, 2))

    def forward(self, tokens):
        loss = 3 * self.trunk[0] + 0 * self.matrix.sum()
        return loss + 8 * self.branch[0] if torch.distributed.get_rank() else loss


@on(2, nccl=False)
@pytest.mark.parametrize("use", USES)
def test_the_bf16_optimizer_with_a_branch_that_one_rank_uses(ranks, use):
    engine = engine_of(Setup(1, "bf16", accumulate_in_fp32=True), model=Branching())
    with using(use, engine):
        assert train(engine, range(1)).norms == [pytest.approx(5, 1e-6)]
    assert engine.module.branch[0].item() == pytest.approx(1 - 0.1 * 0.4, 2**-8)
    assert_same_everywhere(engine.module.branch.tolist())


@pytest.mark.trainers
@on(2, nccl=False)
@pytest.mark.parametrize("fused", [False, True])
def test_the_fp16_optimizers_take_a_factor_for_each_parameter(ranks, fused):
    with (
        launched(),
        mock.patch("deepspeed.runtime.engine.FusedAdam", (int, torch.optim.SGD)[fused]),
    ):
        engine = engine_of(Setup(0, "fp16"), model=Branching())
    assert ("Unfused" not in type(engine.optimizer).__name__) == fused
    attach(engine, gradnorm.policies.PerTensor(3.5))
    engine.backward(3 * engine.module.trunk[0] + 4 * engine.module.branch[0])
    engine.step()
    engine.backward(3 * engine.module.trunk[0] + 4 * engine.module.branch[0])
    engine.step()
    moved = [1 - parameter[0].item() for parameter in (engine.module.trunk, engine.module.branch)]
    assert moved == pytest.approx([0.3, 0.35], abs=2**-10)


@pytest.mark.trainers
@on(2, nccl=False)
def test_an_optimizer_that_unscales_by_itself_as_lamb_does(ranks):
    class Lamb(torch.optim.SGD):
        def step(self, grads=(), output_params=None, scale=1):
            self.seen = math.hypot(*(g.norm() / scale for group in grads for g in group))

    engine = engine_of(Setup(0, "fp16"), kind=lambda groups: Lamb(groups, **SGD.keywords))
    engine.optimizer.fused_lamb_legacy = True
    attach(engine, 0.25)
    backward(engine, 0)
    engine.step()
    assert engine.optimizer.optimizer.seen == pytest.approx(0.25, 2**-9)


@pytest.mark.trainers
@pytest.mark.build
@on(2, nccl=False)
def test_cpu_adam_which_can_scale_the_gradients_itself(ranks):
    setup = Setup(3, "fp16", offload=True)
    with launched():
        from deepspeed.ops.adam import DeepSpeedCPUAdam

    def make():
        return engine_of(setup, model=Exact(), kind=partial(DeepSpeedCPUAdam, lr=0.01, eps=0.01))

    expected = train(make())
    for use in USES:
        with using(use, engine := make()):
            assert_same_run(train(engine), expected, setup)
    attach(engine := make())
    backward(engine, 0)
    with (
        renamed(engine.optimizer, "_grad_scale_for_cpu_adam"),
        pytest.raises(RuntimeError, match="without calling the function that scales"),
    ):
        engine.step()
