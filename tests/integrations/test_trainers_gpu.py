"""The trainers' own CUDA code, on a real or a simulated GPU."""

import math
import os
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from cluster import leave, on
from engines import (
    SPOILED_STEP,
    USES,
    Exact,
    Setup,
    assert_as_reference,
    backward,
    engine_of,
    factor_of,
    needs_deepspeed,
    train,
    using,
)
from spy import installed

import gradnorm

pytestmark = [pytest.mark.trainers, pytest.mark.gpu]
pytestmark += [pytest.mark.filterwarnings("ignore:gradnorm skipped", "ignore:::lightning")]
OPTIMIZERS = pytest.mark.parametrize(
    "kind", [torch.optim.AdamW, gradnorm.optim.AdamW], ids=["torch", "ours"]
)


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"needs {package}")


def as_launched(rank):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ.update({key: str(value) for key, value in place.items()}, MASTER_ADDR="127.0.0.1")


def transformers_logs(folder, use, kind=torch.optim.AdamW, nan_at=None, **settings):
    from transformers_runs import logged, trainer

    made = trainer(folder, use_cpu=False, max_steps=5, optimizer=kind, **settings)
    made.model.lm_head.register_forward_hook(  # FSDP would drop a hook on a parameter
        lambda *call: call[-1] * (math.nan if made.state.global_step + 1 == nan_at else 1)
    )
    if use == "attach":
        gradnorm.integrations.transformers.attach(made)
    with installed() if use == "install" else torch.enable_grad() as calls:
        made.train()
    assert calls or use != "install"
    assert next(made.model.parameters()).is_cuda
    return {key: logged(made, key) for key in ("loss", "grad_norm", "learning_rate")}, made


def assert_same_logs(ours, theirs, tolerance):
    for key, values in theirs.items():
        finite = [[v if math.isfinite(v) else -1 for v in each] for each in (ours[key], values)]
        assert finite[0] == pytest.approx(finite[1], tolerance), key


@needs("transformers")
@OPTIMIZERS
@pytest.mark.parametrize("use", USES)
def test_the_transformers_trainer_in_fp16(tmp_path, use, kind):
    stock, _ = transformers_logs(tmp_path, None, fp16=True, nan_at=3)
    ours, made = transformers_logs(tmp_path, use, kind, fp16=True, nan_at=3)
    assert stock["learning_rate"][2] == stock["learning_rate"][3]  # the schedule has waited
    assert made.accelerator.scaler.get_scale() == 2**15
    assert_same_logs(ours, stock, 2**-9)


@needs("transformers")
@pytest.mark.two_gpus
@on(2, gloo=False)
@pytest.mark.parametrize("version", [1, 2])
def test_the_transformers_trainer_under_fsdp(ranks, tmp_path, version):
    as_launched(ranks.rank)
    config = {"version": version, "transformer_layer_cls_to_wrap": ["GPT2Block"]}
    settings = {"fsdp": True, "fsdp_config": config}
    stock, made = transformers_logs(tmp_path, None, **settings)
    assert "FSDP" in type(made.model_wrapped).__name__ or hasattr(made.model_wrapped, "_handle")
    assert min(stock["grad_norm"]) > 0.2
    for use, kind in zip(USES, (torch.optim.AdamW, gradnorm.optim.AdamW)):
        assert_same_logs(transformers_logs(tmp_path, use, kind, **settings)[0], stock, 1e-4)
    spoiled = transformers_logs(tmp_path, "attach", nan_at=2 * ranks.rank, **settings)[0]
    assert [math.isfinite(norm) for norm in spoiled["grad_norm"]] == [1, 0, 1, 1, 1]
    dist.barrier()
    leave()  # accelerate's global state should not meet other tests


def lightning_losses(package, use, kind, **settings):
    from lightning_runs import fit, module_in

    module = module_in(import_module(package))(nan_at=settings.pop("nan_at", None))
    module.configure_optimizers = lambda: kind(module.parameters(), 0.05, eps=1e-2)
    # Lightning's DDP broadcasts the weights on a side stream, and does not wait for that.
    module.on_train_start = torch.cuda.synchronize
    callbacks = [gradnorm.integrations.lightning.ClipperCallback(0.1)] if use == "attach" else []
    settings["gradient_clip_val"] = None if callbacks else 0.1
    with installed() if use == "install" else torch.enable_grad() as calls:
        fit(module, *callbacks, **{"accelerator": "cuda", "devices": 1, "max_steps": 5} | settings)
    assert calls or use != "install"
    return module.losses


@needs("lightning")
@OPTIMIZERS
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize("use", USES)
def test_lightning_in_fp16(package, use, kind):
    settings = {"precision": "16-mixed", "nan_at": 2}
    stock = lightning_losses(package, None, torch.optim.AdamW, **settings)
    assert lightning_losses(package, use, kind, **settings) == pytest.approx(stock, 2**-9)


@needs("lightning")
@pytest.mark.two_gpus
@on(2, gloo=False)
@pytest.mark.parametrize(
    "strategy", ["FSDPStrategy", pytest.param("DeepSpeedStrategy", marks=needs_deepspeed)]
)
def test_lightnings_strategies(ranks, strategy):
    from lightning.pytorch import strategies
    from lightning.pytorch.plugins.environments import LightningEnvironment

    def losses(strategy, use, kind):
        more = {"logging_batch_size_per_gpu": 4} if "DeepSpeed" in strategy else {}
        made = getattr(strategies, strategy)(cluster_environment=LightningEnvironment(), **more)
        settings = {"strategy": made, "devices": 2, "use_distributed_sampler": False}
        return lightning_losses("lightning.pytorch", use, kind, **settings)

    as_launched(ranks.rank)
    stock = losses("DDPStrategy", None, torch.optim.AdamW)
    for name in ("DDPStrategy", strategy):
        assert losses(name, "attach", gradnorm.optim.AdamW) == pytest.approx(stock, 1e-4)
    dist.barrier()
    leave()  # Lightning's environment variables should not meet other tests


@needs_deepspeed
@pytest.mark.two_gpus
@on(2, gloo=False)
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    "setup",
    [
        Setup(0),
        Setup(0, "bf16"),
        Setup(1, "bf16", accumulate_in_fp32=True),
        *(Setup(stage, "fp16", offload) for stage in (2, 3) for offload in (False, True)),
    ],
    ids=str,
)
def test_deepspeed(ranks, setup, use):
    engine, spoil = engine_of(setup, model=Exact()), setup != Setup(0) or use == "attach"
    assert engine.device.type == "cuda"
    with using(use, engine):
        run = train(engine, spoil=spoil)
    assert not spoil or (run.skipped == 1 and run.norms.pop(SPOILED_STEP) == math.inf)
    assert_as_reference(engine, run.norms if spoil else None, setup, spoil=spoil)


@needs_deepspeed
@pytest.mark.two_gpus
@on(2, gloo=False)
@pytest.mark.parametrize("stage", [2, 3])
def test_a_clipper_waits_for_gradients_on_their_way_to_the_host(ranks, stage):
    """Here the copies to pinned memory only begin in `engine.step()`."""
    setup, offload = Setup(stage, offload=True), {"device": "cpu", "pin_memory": True}
    more = {
        "managed_gradient_accumulation": False,
        "zero_optimization": {"offload_optimizer": offload},
    }
    engine, norms = engine_of(setup, model=Exact(), more=more), []
    attached = gradnorm.integrations.deepspeed.attach(engine)
    for step in range(5):
        backward(engine, step, factor_of(step, True, engine.module))
        engine.step()
        norms += [] if attached.report.skipped else [attached.report.total_norm.item()]
    assert_as_reference(engine, norms, setup)
