"""A Clipper in the transformers Trainer: `attach(trainer)`."""

import base64
import io
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor
from transformers import Trainer, TrainerCallback

from ..arguments import Number
from ..clipper import Clipper, Report
from ..policies import Policy
from .adapter import check_settings, clip_or_drop, clipper_for, metrics_of
from .patching import require_hook

_KEY = "gradnorm.Clipper"  # in trainer_state.json


class _Callback(TrainerCallback):
    clipper: Clipper
    report: Report | None = None  # of the latest step

    def __init__(self, trainer: Trainer, settings: dict[str, Any]) -> None:
        self._trainer, self._settings, self._log = trainer, settings, trainer.log

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._optimizer = kwargs["optimizer"]
        while isinstance(self._optimizer, AcceleratedOptimizer):
            self._optimizer = self._optimizer.optimizer
        self.clipper = clipper_for(kwargs["model"], self._optimizer, self._settings)
        if saved := state.stateful_callbacks.get(_KEY):
            self.clipper.load_state_dict(
                torch.load(io.BytesIO(base64.b64decode(saved)), weights_only=True)
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_save or control.should_evaluate:  # an evaluation may lead to a save
            self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        torch.save(self.clipper.state_dict(), file := io.BytesIO())
        state.stateful_callbacks[_KEY] = base64.b64encode(file.getvalue()).decode()

    # The Trainer clips before any callback runs, so these take the place of its methods.

    def _clip_grad_norm(self, model: Any) -> None:
        return None

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Tensor:
        scaler, step = self._trainer.accelerator.scaler, self._trainer.state.global_step + 1
        self.report = clip_or_drop(self.clipper, self._optimizer, scaler=scaler, step=step)
        return self.report.total_norm

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self.report and "grad_norm" in logs:
            logs = logs | metrics_of(self.clipper, self.report)
        self._log(logs, *args, **kwargs)


def attach(trainer: Trainer, max_norm: Number | Policy | None = None, **settings: Any) -> _Callback:
    """Make a Trainer clip with a Clipper.

    Args:
        trainer: a Trainer that has not begun to train.
        max_norm: a number, a 0-d tensor or a policy. By default the Trainer's `max_grad_norm`.
        settings: any other arguments of `gradnorm.Clipper`.

    Returns:
        The callback, whose `clipper` and `report` are set once training runs.
    """
    if trainer.is_deepspeed_enabled:
        raise ValueError("DeepSpeed clips inside its own engine, where a Clipper cannot reach")
    if any(isinstance(other, _Callback) for other in trainer.callback_handler.callbacks):
        raise ValueError("this Trainer already has a Clipper")
    own = trainer.args.max_grad_norm
    settings["max_norm"] = (own if own and own > 0 else "inf") if max_norm is None else max_norm
    check_settings(settings)
    callback = _Callback(trainer, settings)
    hooks = {name: getattr(callback, name) for name in ("_clip_grad_norm", "_get_grad_norm")}
    for name, hook in hooks.items():
        require_hook(trainer, name, hook)
    vars(trainer).update(hooks, log=callback.log)
    trainer.add_callback(callback)
    return callback
