"""The real Lightning Trainer, and Fabric."""

import json
import math
import os
from importlib import import_module

import lightning
import oracle
import pytest
import torch
import torch.distributed as dist
from cluster import leave, on
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from lightning_runs import BATCHES, PACKAGES, STEPS, Module, fit, loader, module_in, trainer_for
from spy import installed, kernel_calls
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gradnorm.integrations.lightning import ClipperCallback
from gradnorm.optim import AdamW
from gradnorm.policies import PerGroup, ZClip

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning")


@pytest.mark.parametrize("package", PACKAGES)
def test_same_losses(package):
    stock, routed, adapted, unclipped = (module_in(import_module(package))() for _ in range(4))
    fit(stock, gradient_clip_val=0.1), fit(unclipped)
    with kernel_calls() as calls:
        with installed():
            fit(routed, gradient_clip_val=0.1)
        fit(adapted, ClipperCallback(0.1))
    assert calls["measure"] == calls["apply"] == 2 * STEPS
    assert routed.losses == pytest.approx(stock.losses, 1e-5) == adapted.losses
    assert unclipped.losses != pytest.approx(stock.losses, 1e-3)


@pytest.mark.filterwarnings("ignore:gradnorm skipped")
@pytest.mark.parametrize("fused", [False, True])
def test_fp16_keeps_the_loss_scale_right(fused):
    stock, ours = Module(idle_at=4), Module(idle_at=4, fused=fused)
    plugins = [
        MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**20)) for _ in "ab"
    ]
    fit(stock, gradient_clip_val=0.1, plugins=plugins[0])
    fit(ours, ClipperCallback(0.1), plugins=plugins[1])
    assert 2**14 <= plugins[0].scaler.get_scale() == plugins[1].scaler.get_scale() < 2**20
    assert ours.losses == pytest.approx(stock.losses, 2**-10)


def test_nan_is_skipped_named_and_logged_with_a_fused_optimizer_in_bf16(tmp_path):
    module, logger = Module(nan_at=2, fused=True), TensorBoardLogger(tmp_path)
    with pytest.warns(UserWarning, match=r"skipped step 2: .* 'model\.norm\.bias'\n"):
        fit(
            module,
            ClipperCallback(per_parameter=True),
            logger=logger,
            log_every_n_steps=2,
            precision="bf16-mixed",
        )
    assert all(map(math.isfinite, module.losses))
    events = EventAccumulator(logger.log_dir).Reload()
    assert [(e.step, e.value) for e in events.Scalars("grad/skipped_steps")] == [
        (1, 0),
        (3, 1),
        (5, 1),
        (7, 1),
    ]
    assert all(event.value > 0 for event in events.Scalars("grad/layer/model.layers.1"))


def test_resumes_with_the_same_policy_state(tmp_path):
    whole, first, second = (ClipperCallback(ZClip(warmup_steps=3)) for _ in range(3))
    fit(Module(), whole, max_epochs=2)
    fit(Module(), first).save_checkpoint(tmp_path / "saved.ckpt")
    fit(Module(), second, checkpoint=tmp_path / "saved.ckpt", max_epochs=2)
    expected, state = (callback.clippers[0].state_dict()["state"] for callback in (whole, second))
    assert state == expected and state["steps"] == 2 * STEPS


def test_parameters_that_join_the_optimizer_later_are_clipped():
    class Unfreezing(Module):
        def configure_optimizers(self):
            return torch.optim.SGD(self.model.norm.parameters(), 0.1)

        def on_train_epoch_end(self):
            if self.current_epoch == 0:
                self.trainer.optimizers[0].add_param_group({"params": self.model.embedding.weight})

    fit(Unfreezing(), callback := ClipperCallback(), max_epochs=2)
    assert "model.embedding.weight" in callback.report.names


def test_groups_and_a_schedule():
    policy = PerGroup({"*.embedding.*": lambda step: 0.001 * (step + 1)}, default="inf")
    fit(Module(), callback := ClipperCallback(policy))
    embedding, rest = callback.report.groups().values()
    assert embedding.max_norm == pytest.approx(0.001 * STEPS)
    assert embedding.coefficient < rest.coefficient == 1


def fit_under_fsdp(package, rank):
    class Sharded(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.seen = torch.nn.Linear(2, 1, bias=False), []
            self.idle = torch.nn.Parameter(torch.zeros(2))  # rank 0's shard, so it has no gradient
            torch.nn.init.zeros_(self.net.weight)

        def training_step(self, batch, index):
            return self.net(torch.tensor([3.0, math.nan if index else 4.0])).sum()

        def on_train_batch_end(self, *_):
            self.seen.append(callback.report)

        def configure_optimizers(self):
            return torch.optim.SGD(self.net.parameters(), 1)

    class OnTheCpu(package.strategies.FSDPStrategy):
        """Lightning allows no plain FSDPStrategy there, and names a GPU by its index."""

        def _setup_model(self, model):
            return torch.distributed.fsdp.FullyShardedDataParallel(
                model, device_id=torch.device("cpu"), use_orig_params=True
            )

    module, callback = Sharded(), ClipperCallback()
    environment = import_module(".plugins.environments", package.__name__).LightningEnvironment()
    strategy = OnTheCpu(cluster_environment=environment, process_group_backend="gloo")
    with pytest.warns(UserWarning, match="skipped step 1"):
        fit(module, callback, strategy=strategy, devices=2, max_steps=2)
    assert module.seen[0].total_norm == 5 and module.seen[1].skipped
    assert module.net.weight.flatten().tolist() == pytest.approx([[], [-0.6, -0.8]][rank])


@on(2, nccl=False)
def test_under_fsdp_all_ranks_share_one_norm_and_one_skip(ranks):
    os.environ.update(LOCAL_RANK=str(ranks.rank), MASTER_ADDR="127.0.0.1")
    for package in PACKAGES:
        fit_under_fsdp(import_module(package), ranks.rank)
    dist.barrier()
    leave()  # Lightning's environment variables should not meet other tests


@pytest.mark.parametrize("with_closure", [False, True])
def test_a_step_behind_lightnings_back_raises(with_closure):
    class Manual(Module):
        def training_step(self, batch, index):
            optimizer = self.optimizers(use_pl_optimizer=index == 0)
            self.manual_backward(self.model(batch))
            self.before = self.model.norm.bias.detach().clone()
            optimizer.step(**{"closure": lambda: None} if with_closure else {})

    module = Manual()
    module.automatic_optimization = False
    with pytest.raises(RuntimeError, match=r"without calling its clipping hook.*optimizers"):
        fit(module, ClipperCallback())
    assert module.global_step == 1
    assert with_closure or torch.equal(module.model.norm.bias, module.before)
    module.trainer.optimizers[0].step()  # once the fit is over, it is the user's again


def test_our_adamw_leaves_clipped_gradients():
    module, seen = Module(), []

    def look(*_, **__):
        seen.append(oracle.norm(parameter.grad for parameter in module.parameters()))

    optimizer = AdamW(module.parameters())
    optimizer.register_step_post_hook(look)
    module.configure_optimizers = lambda: optimizer
    fit(module, ClipperCallback(0.1), max_steps=1)
    assert seen == [pytest.approx(0.1, 1e-5)]


@pytest.mark.parametrize("factor", [0.01, 100])
def test_gradients_that_the_module_changes_are_clipped_as_lightning_clips_them(factor):
    stock, ours = Module(), Module()
    for module in (stock, ours):
        module.on_before_optimizer_step = lambda optimizer: [
            p.grad.mul_(factor) for p in optimizer.param_groups[0]["params"]
        ]
    fit(stock, gradient_clip_val=0.1), fit(ours, ClipperCallback(0.1))
    assert ours.losses == pytest.approx(stock.losses, 1e-5)


@pytest.mark.parametrize("zero", [0, 0.0, "0"])
def test_a_threshold_of_0_does_not_clip(zero):
    stock, ours = Module(), Module()
    fit(stock, gradient_clip_val=0), fit(ours, ClipperCallback(zero))
    assert ours.losses == stock.losses


class Searching(Module):
    lr = 0.5

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


@pytest.mark.parametrize("how", ["callback", "tuner"])
def test_a_search_for_the_rate_is_clipped_and_leaves_no_trace(tmp_path, how):
    def run(*callbacks, **settings):
        module, search = Searching(), {"num_training": 14, "max_lr": 30, "update_attr": False}
        if how == "callback":
            search["num_training_steps"] = search.pop("num_training")
            callbacks += (LearningRateFinder(**search),)
        trainer = trainer_for(module, *callbacks, default_root_dir=tmp_path, **settings)
        if how == "tuner":
            Tuner(trainer).lr_find(module, loader(), **search)
        trainer.fit(module, loader())
        return module.losses

    stock, callback = run(gradient_clip_val=0.1), ClipperCallback(0.1)
    assert len(stock) > STEPS and run(callback) == pytest.approx(stock, 1e-4)
    assert json.loads(callback.clippers[0].state_dict()["policy"])["steps"] == STEPS


class Adversaries(Module):
    def __init__(self):
        super().__init__()
        self.other, self.automatic_optimization = torch.nn.Linear(2, 1), False

    def training_step(self, batch, index):
        spoil = math.nan if index == 5 else 1
        for optimizer, loss in zip(self.optimizers(), (self.model(batch), self.other.bias.sum())):
            optimizer.zero_grad()
            self.manual_backward(loss * spoil)
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.model, self.other)]


def test_two_optimizers_each_have_a_record_at_the_trainers_steps(tmp_path):
    callback, logger = ClipperCallback(history_dir=tmp_path / "runs"), TensorBoardLogger(tmp_path)
    with pytest.warns(UserWarning, match="skipped step 5:"):
        fit(Adversaries(), callback, logger=logger, log_every_n_steps=2)
    events = EventAccumulator(logger.log_dir).Reload()
    for key in ("grad/norm", "grad1/norm"):
        assert [event.step for event in events.Scalars(key)] == [1, 3, 5, 7]
    assert [clipper.explain().step for clipper in callback.clippers] == [5, 5]
    assert all(any((tmp_path / "runs" / f"optimizer-{at}").iterdir()) for at in range(2))


def test_refusals():
    with pytest.raises(ValueError, match="max_norm"):
        ClipperCallback(-1)
    with pytest.raises(ValueError, match="gradient_clip_val"):
        fit(Module(), ClipperCallback(), gradient_clip_val=1)


def test_fabric():
    fabric, module = lightning.Fabric(accelerator="cpu"), Module()
    model, optimizer = fabric.setup(module.model, module.configure_optimizers())
    fabric.backward(model(BATCHES[0]))
    with installed(), kernel_calls() as calls:
        assert fabric.clip_gradients(model, optimizer, max_norm=0.1) > 0.1
    assert calls == {"measure": 1, "apply": 1}
    assert fabric.clip_gradients(model, optimizer, max_norm=9).item() == pytest.approx(0.1, 1e-5)
