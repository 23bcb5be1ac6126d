"""A Clipper in the transformers Trainer: `attach(trainer)`."""

import base64
import io
import warnings
from typing import Any

import torch
from accelerate import DistributedType
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor
from torch.optim import Optimizer
from transformers import Trainer, TrainerCallback, TrainingArguments

from .. import _C
from ..arguments import Threshold
from ..clipper import Clipper, Report
from ..policies import Policy
from ..policies.base import Fixed, as_policy
from ..policies.tree import describe, thresholds_in
from ..tensors import stepped_parameters
from .adapter import Adapter, check_settings, overrides
from .patching import require_hook

_KEY = "gradnorm.Clipper"  # in trainer_state.json


class _Callback(TrainerCallback):
    def __init__(self, trainer: Trainer, settings: dict[str, Any]) -> None:
        self._trainer, self._settings, self._log = trainer, settings, trainer.log
        self._adapter: Adapter | None = None
        self._clipped: tuple[Any, ...] | None = None  # the gradients, until they are stepped
        self._hook: Any = None

    @property
    def clipper(self) -> Clipper:
        if self._adapter is None:
            raise AttributeError("the Clipper is constructed when training begins")
        return self._adapter.clipper

    @property
    def report(self) -> Report | None:
        """Of the latest step."""
        return self._adapter.report if self._adapter else None

    def _optimizer(self) -> Optimizer:
        optimizer: Any = self._trainer.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        return optimizer

    def _new_adapter(self, model: Any) -> Adapter:
        wrapper = self._trainer.model_wrapped
        return Adapter.of(model, self._optimizer(), wrapper=wrapper, settings=self._settings)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._adapter = self._new_adapter(kwargs["model"])
        if saved := state.stateful_callbacks.get(_KEY):
            file = io.BytesIO(base64.b64decode(saved))
            self.clipper.load_state_dict(torch.load(file, weights_only=True), strict=False)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._clipped is None:
            raise RuntimeError(
                "this Trainer stepped without calling _get_grad_norm, so nothing was clipped or "
                "checked. If a subclass has a training loop of its own, call gradnorm there"
            )
        self._clipped = None
        self._hook.remove()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_save or control.should_evaluate:  # an evaluation may lead to a save
            self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        torch.save(self.clipper.state_dict(), file := io.BytesIO())
        state.stateful_callbacks[_KEY] = base64.b64encode(file.getvalue()).decode()

    def _require_clipped_gradients(self, optimizer: Optimizer, *_: object) -> None:
        """Other callbacks run between the clip and the step."""
        clipped = {*map(id, self._clipped or ()), id(None)}
        if not clipped.issuperset(map(id, _C.gradients_of(stepped_parameters([optimizer])))):
            raise RuntimeError(
                "a gradient was replaced or added after it was clipped. Change gradients in place, "
                "and add parameter groups in on_step_begin or on_step_end"
            )

    # The Trainer clips before any callback runs, so these take the place of its methods.

    def _clip_grad_norm(self, model: Any) -> None:
        return None

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Tensor:
        assert self._adapter is not None
        scaler, step = self._trainer.accelerator.scaler, self._trainer.state.global_step + 1
        optimizer = self._optimizer()
        hooks_follow = any(
            overrides(callback, TrainerCallback, "on_pre_optimizer_step")
            for callback in self._trainer.callback_handler.callbacks
        )
        report = self._adapter.before_step(
            optimizer, scaler=scaler, step=step, hooks_follow=hooks_follow
        )
        self._clipped = tuple(_C.gradients_of(stepped_parameters([optimizer])))
        if self._hook:
            self._hook.remove()
        self._hook = optimizer.register_step_pre_hook(self._require_clipped_gradients)
        return report.total_norm

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._adapter and "grad_norm" in logs:
            logs = logs | self._adapter.take_metrics()
        self._log(logs, *args, **kwargs)


class _DeepSpeedCallback(_Callback):
    """The engine clips and steps within the last backward pass, so the Trainer only looks on."""

    def _new_adapter(self, model: Any) -> Adapter:
        from .deepspeed.clipping import clipper_in

        return clipper_in(self._trainer.model_wrapped, self._settings).adapter

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        return None

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Tensor:
        assert self.report is not None
        return self.report.total_norm


def _warn_if_unused(max_grad_norm: float | None, policy: Policy) -> None:
    """The user may expect the policy to work below the Trainer's own threshold."""
    chosen = max_grad_norm and max_grad_norm not in (TrainingArguments.max_grad_norm, float("inf"))
    if chosen and not any(type(t) is float and t == max_grad_norm for t in thresholds_in(policy)):
        used = describe(policy.max_norm if type(policy) is Fixed else policy)
        warnings.warn(
            f"the Trainer's max_grad_norm={max_grad_norm} has no effect, since the Clipper has "
            f"max_norm={used}. Give the Clipper that threshold, or set max_grad_norm=0",
            stacklevel=3,
        )


def attach(
    trainer: Trainer, max_norm: Threshold | Policy | None = None, **settings: Any
) -> _Callback:
    """Make a Trainer clip with a Clipper.

    Args:
        trainer: a Trainer that has not begun to train.
        max_norm: a number, a 0-d tensor, a function of the step, or a policy. It replaces the
            Trainer's `max_grad_norm`, which is also its default.
        settings: any other arguments of `gradnorm.Clipper`.

    Returns:
        The callback, whose `clipper` and `report` are set once training runs.
    """
    if trainer.accelerator.distributed_type == DistributedType.XLA:
        raise ValueError("on XLA the Trainer's own clip also averages the gradients; keep that")
    if any(isinstance(other, _Callback) for other in trainer.callback_handler.callbacks):
        raise ValueError("this Trainer already has a Clipper")
    own = trainer.args.max_grad_norm
    settings["max_norm"] = (own if own and own > 0 else "inf") if max_norm is None else max_norm
    check_settings(settings)
    if max_norm is not None:
        _warn_if_unused(own, as_policy(max_norm))
    callback = (_DeepSpeedCallback if trainer.is_deepspeed_enabled else _Callback)(
        trainer, settings
    )
    hooks = {name: getattr(callback, name) for name in ("_clip_grad_norm", "_get_grad_norm")}
    for name, hook in hooks.items():
        require_hook(trainer, name, hook)
    vars(trainer).update(hooks, log=callback.log)
    trainer.add_callback(callback)
    return callback
