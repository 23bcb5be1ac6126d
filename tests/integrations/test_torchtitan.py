"""torchtitan's training program on two GPUs, real or simulated."""

import math
from importlib.util import find_spec

import pytest
import torch
from cluster import assert_same_everywhere, on
from spy import installed
from torch.optim.optimizer import register_optimizer_step_pre_hook

import gradnorm
from gradnorm import policies

pytestmark = [pytest.mark.trainers, pytest.mark.gpu, pytest.mark.two_gpus]
pytestmark += [pytest.mark.skipif(not find_spec("torchtitan"), reason="needs torchtitan")]


def assert_same_run(ours, theirs):
    # Attention runs in bf16, where a weight's last bit can tip a rounding.
    assert ours["loss"] == pytest.approx(theirs["loss"], 1e-4)
    assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], 1e-3)


@on(2, gloo=False)
@pytest.mark.parametrize("parallelism", ["data_parallel_shard", "tensor_parallel"])
def test_the_same_losses(ranks, tmp_path, parallelism):
    from torchtitan_runs import MAX_NORM, STEPS, recipe, train

    ours, degree = gradnorm.integrations.torchtitan, {f"{parallelism}_degree": 2}
    stock = train(recipe(tmp_path, **degree))
    assert len(stock["loss"]) == STEPS and min(stock["grad_norm"]) > MAX_NORM
    with installed() as calls:
        assert_same_run(train(recipe(tmp_path, **degree)), stock)
    assert calls["clip_grads_with_norm_"] >= STEPS
    for config in (recipe(tmp_path, **degree), recipe(tmp_path, adamw=ours.AdamW, **degree)):
        run = train(ours.attach(config))
        assert_same_run(run, stock)
        assert run["grad/norm"] == pytest.approx(run["grad_norm"])
    unclipped = train(ours.attach(recipe(tmp_path, **degree), "inf"))
    assert unclipped["loss"] != pytest.approx(stock["loss"], 1e-3)


@on(2, gloo=False)
def test_a_nan_is_skipped_and_the_state_resumes(ranks, tmp_path):
    from torchtitan_runs import recipe, train

    ours = gradnorm.integrations.torchtitan

    def config(policy=None):
        made = recipe(tmp_path, adamw=ours.AdamW, saves=True)
        return ours.attach(made, policy or policies.ClipMeter(thresh=0.5), per_parameter=True)

    with pytest.warns(UserWarning, match="skipped step 2: .*NaN"):
        whole = train(config(), nan_at=2)
    assert [math.isfinite(loss) for loss in whole["loss"]] == [True, False, True, True]
    assert whole["grad/skipped_steps"] == [0, 1, 1, 1] and "grad/layer/layers.1" in whole
    assert_same_everywhere(whole["grad/max_norm"])

    resumed = train(config(), "--resume-step", "2")
    for key in ("loss", "grad/max_norm", "grad/skipped_steps"):
        assert resumed[key] == whole[key][2:]
    with pytest.warns(UserWarning, match="resumes in part"):
        assert train(config(policies.AdaGC()), "--resume-step", "2")["grad/skipped_steps"] == [1, 1]


@on(2, gloo=False)
def test_a_clipper_joins_a_run_that_had_none(ranks, tmp_path):
    from torchtitan_runs import recipe, train

    stock, config = train(recipe(tmp_path, saves=True)), recipe(tmp_path, saves=True)
    config.checkpointer.exclude_from_loading = ["clipper"]
    resumed = train(gradnorm.integrations.torchtitan.attach(config), "--resume-step", "2")
    assert_same_run(resumed, {key: values[2:] for key, values in stock.items()})


@on(2, gloo=False)
def test_a_skipped_step_runs_the_optimizers_hooks_and_0_does_not_clip(ranks, tmp_path):
    from torchtitan.components.optim import OptimizersContainer
    from torchtitan_runs import STEPS, recipe, train

    calls = []
    hook = register_optimizer_step_pre_hook(lambda optimizer, *_: calls.append(type(optimizer)))
    with hook, pytest.warns(UserWarning, match="skipped step 2"):
        run = train(gradnorm.integrations.torchtitan.attach(recipe(tmp_path), 0), nan_at=2)
    assert sum(issubclass(kind, OptimizersContainer) for kind in calls) == STEPS
    assert run["grad/max_norm"] == [math.inf] * STEPS


def test_the_dummy_step_that_creates_the_state_is_not_counted():
    from torchtitan.components.optim.utils import init_optim_state

    kind, weight = gradnorm.integrations.torchtitan.AdamW, torch.nn.Parameter(torch.zeros(2))
    optimizer = kind(kind.Config(pattern="", lr=0.1), params=[weight])
    init_optim_state(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    weight.grad = torch.tensor([3.0, -4.0])
    optimizer.step()
    assert weight.tolist() == pytest.approx([-0.1, 0.1])


@on(2, gloo=False)
def test_refusals(ranks, tmp_path):
    from torchtitan_runs import recipe, train

    attach, config = gradnorm.integrations.torchtitan.attach, recipe(tmp_path)
    with pytest.raises(TypeError, match="config of torchtitan's Trainer"):
        attach(config.optim)
    with pytest.raises(ValueError, match="on_nonfinite"):
        attach(config, on_nonfinite="never")
    with pytest.raises(ValueError, match="already"):
        attach(attach(config))
    config.training.disable_cuda_graphs, config.optim.enable_cuda_graph = False, True
    config.dataloader.max_num_documents = 1
    with pytest.raises(ValueError, match="enable_cuda_graph"):
        train(attach(config))
