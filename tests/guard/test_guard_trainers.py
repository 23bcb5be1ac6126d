"""Trainers whose loops nobody edits, in this process. test_programs.py starts whole programs."""

import math

import torch
from cluster import on
from engines import Setup, engine_of, needs_deepspeed, setups
from guarding import assert_same_bits, batch, installed, network, values_of
from torch import nn

import gradnorm


def lightning_run(bad=(), callbacks=()):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, x):
            return self.net(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    clipping = {"callbacks": list(callbacks)} if callbacks else {"gradient_clip_val": 0.1}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, **quiet, **clipping
    )
    batches = [batch(at, is_bad=at in bad) for at in range(8)]
    trainer.fit(module := Module(), torch.utils.data.DataLoader(batches, batch_size=None))
    return values_of(module)


def test_lightning():
    with installed(guard=False):
        expected = lightning_run()
    with installed():
        assert_same_bits(lightning_run(), expected)
    with installed() as run:
        assert all(each.isfinite().all() for each in lightning_run(bad=[5]))
    assert [(each.step, each.suspects[0][:4]) for each in run.findings] == [(2, "net.")]
    with installed() as run:
        lightning_run(bad=[5], callbacks=[gradnorm.integrations.lightning.ClipperCallback()])
    assert not (run.summary or run.runs)


@needs_deepspeed
@on(2, nccl=False)
@setups(Setup(0), Setup(2, "bf16"), others=[Setup(1), Setup(3, "bf16"), Setup(2, "fp16")])
def test_deepspeed(ranks, setup):
    def train(bad=None):
        engine = engine_of(setup)
        for step in range(8):
            tokens = torch.randint(31, (2, 5), generator=torch.Generator().manual_seed(step))
            loss = engine(tokens).float().square().mean()
            engine.backward(loss * (math.nan if step == bad and ranks.rank else 1))
            engine.step()
        return [getattr(p, "ds_tensor", p).detach().clone() for p in engine.parameters()]

    with installed(guard=False):
        expected = train()
    with installed() as run:
        assert_same_bits(train(), expected)
    assert "guarded 4 steps and skipped 0." in run.summary
    with installed() as run:
        assert all(each.isfinite().all() for each in train(bad=3))
    assert "guarded 4 steps and skipped 1." in run.summary
    assert setup.dtype == "fp16" or "At step 2" in run.summary  # as DeepSpeed counts, from 1


def test_masters_have_the_models_names():
    model = nn.Sequential(nn.Linear(8, 8)).bfloat16()
    with installed() as run:
        optimizer = torch.optim.AdamW(gradnorm.MasterGrads(model).parameters())
        before = values_of(model)
        model(batch(0, is_bad=True).bfloat16()).sum().backward(), optimizer.step()
    assert_same_bits(values_of(model), before)
    assert run.runs[0].history.names == ["0.weight", "0.bias"]
