"""The adapters note the loss, measure each pass, and number the steps as their trainer does."""

import lightning_runs
import pytest
import torch
import transformers_runs
from lightning.pytorch.plugins import MixedPrecision

from gradnorm.integrations.lightning import ClipperCallback
from gradnorm.integrations.transformers import attach


def test_the_transformers_trainer(tmp_path):
    trainer = transformers_runs.trainer(
        tmp_path, nan_at=3, max_steps=4, gradient_accumulation_steps=2
    )
    callback = attach(trainer, micro_batches=True)
    with pytest.warns(UserWarning, match="skipped step 3: At step 3,"):
        trainer.train()
    history = callback.clipper._history()
    assert history.steps.tolist() == [1, 2, 3, 4] and len(callback.report.micro_batch_norms()) == 2
    logged = transformers_runs.logged(trainer, "loss")
    assert history.pass_losses.mean(1).tolist() == pytest.approx(logged, 1e-3)
    assert history.loss.tolist() == pytest.approx(logged, 1e-3)


def test_lightning_with_a_loss_scale():
    module, callback = lightning_runs.Module(), ClipperCallback(micro_batches=True)
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64))
    lightning_runs.fit(module, callback, plugins=plugin, accumulate_grad_batches=2, max_steps=2)
    history = callback.clippers[0]._history()
    assert history.pass_losses.flatten().tolist() == pytest.approx(module.losses, 1e-5)
    assert history.labels[1, 1] == "batch 3"
    assert (history.pass_norms.sum(1) / history.total_norm).sub(1.5).abs().max() <= 0.5
