"""A small transformer in the real Lightning Trainer, of either package."""

import math
from functools import cache
from importlib import import_module

import lightning.pytorch
import torch

from gradnorm.cli.transformer import Transformer

PACKAGES = ["lightning.pytorch", "pytorch_lightning"]
STEPS = 8
BATCHES = torch.randint(64, (STEPS, 4, 9), generator=torch.Generator().manual_seed(0))


class Training:
    def __init__(self, nan_at=None, idle_at=None, fused=False):
        super().__init__()
        torch.manual_seed(0)
        self.model, self.losses = Transformer(64, 16, 2), []
        self.fused, self.idle_at = fused, idle_at
        self.model.norm.bias.register_hook(
            lambda g: g * (math.nan if self.global_step == nan_at else 1)
        )

    def training_step(self, batch, index):
        loss = self.model(batch)
        self.losses.append(loss.item())
        return None if index == self.idle_at else loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5, 0.9, fused=self.fused)


class Module(Training, lightning.pytorch.LightningModule):
    pass


@cache
def module_in(package):
    return type("Module", (Training, package.LightningModule), {})


def loader():
    return torch.utils.data.DataLoader(BATCHES, None)


def trainer_for(module, *callbacks, **settings):
    package = import_module(PACKAGES[not isinstance(module, lightning.pytorch.LightningModule)])
    defaults = {"accelerator": "cpu", "max_epochs": 1, "logger": False}
    defaults |= dict.fromkeys(
        ["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    return package.Trainer(callbacks=list(callbacks), **defaults | settings)


def fit(module, *callbacks, checkpoint=None, **settings):
    trainer = trainer_for(module, *callbacks, **settings)
    trainer.fit(module, loader(), ckpt_path=checkpoint)
    return trainer
