"""A Clipper in a DeepSpeed engine, and the checks on ZeRO's gradients."""

import math
import os
from functools import partial
from importlib import import_module

import oracle
import pytest
import torch
import torch.distributed as dist
from cluster import assert_same_everywhere, leave, on
from engines import (
    MAX_NORM,
    Exact,
    Setup,
    assert_same_run,
    backward,
    batch,
    config_of,
    engine_of,
    launched,
    needs_deepspeed,
    network,
    setups,
    split_network,
    splitting_the_model,
    train,
    weights_of,
    whole_weights,
)
from spy import installed, kernel_calls

import gradnorm
from gradnorm import checks, policies

pytestmark = needs_deepspeed
OFFLOADED = [Setup(2, offload=True), Setup(3, offload=True)]
ACCUMULATING = [Setup(stage, "bf16", accumulate_in_fp32=True) for stage in (1, 2)]


def attach(engine, *args, **settings):
    return gradnorm.integrations.deepspeed.attach(engine, *args, **settings)


@on(2, nccl=False)
@setups(
    Setup(2, "bf16"),
    Setup(3, "fp16"),
    others=[Setup(1), Setup(2, "fp16"), *OFFLOADED, *ACCUMULATING],
)
def test_a_plain_threshold_trains_as_deepspeed_does(ranks, setup):
    expected, engine = train(engine_of(setup)), engine_of(setup)
    attached = attach(engine)
    with pytest.warns(UserWarning, match="skipped step 3: .*NaN or inf"), kernel_calls() as kernels:
        assert_same_run(train(engine), expected, setup)
    assert kernels["measure"] == 5 and attached.clipper.skipped_steps == 1
    assert engine.optimizer.clip_grad == MAX_NORM


@on(2, nccl=False)
def test_a_threshold_of_0_does_not_clip(ranks):
    attached = attach(engine := engine_of(Setup(1)), 0)
    train(engine, range(1), spoil=False)
    assert attached.report.max_norm == math.inf and attached.report.coefficient == 1


def reference_gradients(step):
    model = network().double()
    losses = [model(batch(step, part, rank)) for part in range(2) for rank in range(2)]
    (sum(losses) / 4).backward()
    return model, {name: parameter.grad for name, parameter in model.named_parameters()}


@on(2, nccl=False)
@setups(Setup(2), Setup(3), others=[Setup(0), Setup(1), *OFFLOADED])
def test_groups_and_figures_by_name(ranks, setup):
    engine, limits = engine_of(setup), {"layers.0.": 0.1, "embedding.": math.inf, "": 0.2}
    policy = policies.PerGroup({"layers.0.*": 0.1, "embedding.*": "inf"}, default=0.2)
    attached = attach(engine, policy, per_parameter=True)
    backward(engine, 0)
    with installed():  # which must not clip as well
        engine.step()
    model, gradients = reference_gradients(0)
    norms = {name: oracle.norm([gradient]) for name, gradient in gradients.items()}
    assert attached.report.norms() == pytest.approx(norms, 1e-4)
    assert engine.get_global_grad_norm() == pytest.approx(oracle.norm(gradients.values()), 1e-5)

    group_of = {name: next(key for key in limits if name.startswith(key)) for name in gradients}
    expected = {}
    for name, parameter in model.named_parameters():
        total = oracle.norm([g for n, g in gradients.items() if group_of[n] == group_of[name]])
        step = gradients[name] * oracle.coefficient(total, limits[group_of[name]])
        expected[name] = parameter.detach() * (1 - 0.001 * (parameter.ndim > 1)) - 0.1 * step
    torch.testing.assert_close(whole_weights(engine), expected, rtol=0, atol=2e-7)


@on(2, nccl=False)
@setups(
    Setup(2, "fp16"),
    others=[Setup(3, "fp16"), Setup(0, "fp16"), Setup(0), ACCUMULATING[0], OFFLOADED[0]],
)
def test_a_spike_is_skipped_and_only_an_overflow_lowers_the_loss_scale(ranks, setup):
    engine = engine_of(setup)
    attached = attach(engine, policies.SkipSpikes(window=4, warmup_steps=4, sigmas=30))
    for step in range(4):
        backward(engine, step, 0.1)
        engine.step()
    weights, scale = weights_of(engine), engine._get_optimizer_loss_scale()
    for factor, message in ((20, "is a spike"), (math.nan if ranks.rank else 1, "NaN or inf")):
        assert engine._get_optimizer_loss_scale() == scale
        backward(engine, 0, factor)
        with pytest.warns(UserWarning, match=message):
            engine.step()
    assert engine.skipped_steps == 2 and torch.equal(weights_of(engine), weights)
    assert (
        setup.dtype != "fp16" or not setup.stage or engine._get_optimizer_loss_scale() == scale / 2
    )
    backward(engine, 0, 0.1)
    engine.step()
    assert attached.report.total_norm < 1 and not torch.equal(weights_of(engine), weights)


@on(2, nccl=False)
@setups(Setup(3), others=[Setup(2, "bf16")])
def test_the_state_is_in_the_engines_checkpoint(ranks, setup, tmp_path):
    engines = [engine_of(setup) for _ in range(3)]
    first, second = (attach(each, policies.AdaGC(warmup_steps=2)) for each in engines[:2])
    train(engines[0], range(3), spoil=False)
    engines[0].save_checkpoint(tmp_path, client_state={"epoch": 7})
    assert engines[1].load_checkpoint(tmp_path)[1]["epoch"] == 7
    runs = [train(engine, range(3, 5), spoil=False) for engine in engines[:2]]
    assert_same_run(*runs, setup)
    assert first.report.max_norm.tolist() == second.report.max_norm.tolist()
    engines[2].load_checkpoint(tmp_path)
    with pytest.warns(UserWarning, match="before load_checkpoint"):
        attach(engines[2])


@on(2, nccl=False)
@setups(Setup(2), Setup(3), others=[Setup(1), *OFFLOADED, ACCUMULATING[1]])
def test_the_checks_see_the_partitions(ranks, setup):
    engine, world = engine_of(setup), dist.group.WORLD
    with pytest.raises(checks.CheckFailed, match="nothing to check"):
        checks.assert_finite(engine, group=world)
    backward(engine, 0)
    checks.assert_finite(engine.module, group=world)
    checks.assert_all_have_grads(engine)
    with pytest.raises(checks.CheckFailed, match="stale"):
        checks.assert_zeroed(engine, group=world)
    engine.step()
    checks.assert_zeroed(engine, group=world)
    backward(engine, 1, math.nan if ranks.rank else 1)
    with pytest.raises(checks.CheckFailed, match=r"'embedding\.weight'.* NaN"):
        checks.assert_finite(engine.module, group=world)


@on(2, nccl=False)
@setups(
    Setup(2, "bf16"),
    others=[Setup(0), Setup(0, "bf16"), ACCUMULATING[0], Setup(3, "fp16"), *OFFLOADED],
)
def test_our_adamw_trains_and_resumes_as_torchs(ranks, setup, tmp_path):
    def engine_with(kind):
        engine = engine_of(setup, model=Exact(), kind=partial(kind, lr=0.01, eps=0.01))
        attach(engine)
        return engine

    theirs, first, second = map(engine_with, [torch.optim.AdamW, *[gradnorm.optim.AdamW] * 2])
    with pytest.warns(UserWarning, match="skipped step 3"):
        train(theirs), train(first, range(3))
    first.save_checkpoint(tmp_path)
    second.load_checkpoint(tmp_path)
    train(second, range(3, 5))
    torch.testing.assert_close(weights_of(second), weights_of(theirs), rtol=1e-5, atol=1e-8)


@on(2, nccl=False)
def test_statistics_leave_out_the_padding_of_zero_3(ranks):
    attached = attach(engine := engine_of(Setup(3)), statistics=True)
    train(engine, range(1))
    elements = {name: found.elements for name, found in attached.report.statistics().items()}
    assert elements == {name: p.numel() for name, p in network().named_parameters()}


@on(2, nccl=False)
def test_running_statistics_survive_a_skipped_step(ranks):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    attach(engine := engine_of(Setup(2), model=model, more={"gradient_accumulation_steps": 1}))
    engine.backward(engine(torch.eye(2)).square().sum()), engine.step()
    before = model[1].running_mean.clone()
    with pytest.warns(UserWarning, match="skipped step 2"):
        engine.backward(engine(torch.eye(2) * math.nan).square().sum()), engine.step()
    assert before.all() and torch.equal(model[1].running_mean, before)


@on(2, nccl=False)
def test_refusals(ranks):
    engine = engine_of(Setup(2))
    with pytest.raises(TypeError, match="engine"):
        attach(engine.module)
    with pytest.raises(ValueError, match="leave out group"):
        attach(engine, group=dist.group.WORLD)
    attach(engine, on_nonfinite="raise")
    with pytest.raises(ValueError, match="already"):
        attach(engine)
    backward(engine, 0, math.nan)
    with pytest.raises(RuntimeError, match=r"NaN or inf in the gradients of 'embedding\.weight'"):
        engine.step()


@pytest.mark.trainers
@on(2, nccl=False)
def test_model_parallel(ranks):
    with splitting_the_model() as mpu:
        for setup in (Setup(2), ACCUMULATING[0]):
            theirs, ours = (engine_of(setup, model=split_network(), mpu=mpu) for _ in "ab")
            attach(ours)
            assert_same_run(train(ours), train(theirs), setup)


@pytest.mark.trainers
@on(2, nccl=False)
def test_the_transformers_trainer_on_zero_2(ranks, tmp_path):
    from transformers_runs import STEPS, logged, trainer

    from gradnorm.integrations.transformers import attach

    def run(start=lambda made: None, checkpoint=None, **settings):
        config = config_of(Setup(2), 0.2) | {"train_micro_batch_size_per_gpu": 4}
        with launched():
            made = trainer(tmp_path, deepspeed=config, **common, **settings)
            start(made)
            made.train(checkpoint)
        assert type(made.model_wrapped).__name__ == "DeepSpeedEngine"
        return made

    common = {"gradient_accumulation_steps": 2, "ddp_backend": "gloo", "optim": "adamw_torch"}
    os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    stock = run()
    with installed() as calls:
        routed = run()
    assert calls["deepspeed.scaled_global_norm"] == STEPS
    for ours in (routed, run(attach)):
        for key in ("loss", "grad_norm"):
            assert logged(ours, key) == pytest.approx(logged(stock, key), 1e-5)

    def adaptive(made):
        attach(made, policies.ClipMeter(thresh=0.2))

    whole = run(adaptive, nan_at=3, save_strategy="steps", save_steps=5)
    resumed = run(adaptive, str(tmp_path / "checkpoint-5"))
    assert logged(whole, "grad/skipped_steps") == [0, 0] + [1] * (STEPS - 2)
    assert logged(resumed, "grad/max_norm")[5:] == pytest.approx(logged(whole, "grad/max_norm")[5:])
    assert_same_everywhere(logged(whole, "grad/max_norm")[5:])
    dist.barrier()
    leave()  # accelerate's global state should not meet other tests


@pytest.mark.trainers
@on(2, nccl=False)
def test_lightning_on_zero_2(ranks):
    """Lightning's strategy asks for CUDA devices, which this one does without."""
    from lightning_runs import PACKAGES, STEPS, fit, module_in

    from gradnorm.integrations.lightning import ClipperCallback

    def run(package, *callbacks, max_norm=0, **settings):
        class OnTheCpu(package.strategies.DeepSpeedStrategy):
            setup_environment = package.strategies.DDPStrategy.setup_environment
            setup_distributed = package.strategies.DDPStrategy.setup_distributed
            root_device = torch.device("cpu", 0)

        config, module = config_of(Setup(2), max_norm), module_in(package)(**settings)
        del config["gradient_accumulation_steps"]  # Lightning sets it
        with launched():
            environment = import_module(
                ".plugins.environments", package.__name__
            ).LightningEnvironment()
            strategy = OnTheCpu(
                config=config, cluster_environment=environment, process_group_backend="gloo"
            )
            fit(module, *callbacks, strategy=strategy, devices=2, use_distributed_sampler=False)
        return module.losses

    os.environ.update(MASTER_ADDR="127.0.0.1")
    for package in map(import_module, PACKAGES):
        callback = ClipperCallback(0.1)
        assert run(package, callback) == pytest.approx(run(package, max_norm=0.1), 1e-5)
        assert callback.clippers[0].state_dict() and callback.report.coefficient < 1
        with pytest.warns(UserWarning, match=r"skipped step 3: .* 'model\.norm\.bias'"):
            losses = run(package, ClipperCallback(), nan_at=2)
        assert len(losses) == STEPS and all(map(math.isfinite, losses))
    dist.barrier()
    leave()
