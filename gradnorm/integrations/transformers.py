"""A Clipper in the transformers Trainer: `attach(trainer)`."""

import re
import warnings
from typing import Any

import transformers
from accelerate import DistributedType
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor
from torch.optim import Optimizer
from transformers import Trainer, TrainerCallback, TrainingArguments

from .. import _C
from ..arguments import Threshold
from ..clipper import Clipper, Report
from ..distributed.shards import has_dtensor
from ..policies import Policy
from ..policies.base import Fixed, as_policy
from ..policies.tree import describe, thresholds_in
from ..tensors import stepped_parameters
from .adapter import Adapter, check_settings, load_packed_state, pack_state, trainers_threshold
from .safeguards import Duty, Misfit, overrides, require_attributes, require_hook, require_version

_KEY = "gradnorm.Clipper"  # in trainer_state.json


def _threshold_of(trainer: Trainer) -> float | str:
    return own if (own := trainer.args.max_grad_norm) and own > 0 else "inf"


def _require_supported(trainer: Any, settings: dict[str, Any]) -> None:
    """Refuse the options under which a Clipper would not see, or not decide, every update."""
    if trainer.accelerator.distributed_type == DistributedType.XLA:
        raise ValueError("on XLA the Trainer's own clip also averages the gradients; keep that")
    chosen = (trainer.optimizer_cls_and_kwargs or [None])[0] or type(trainer.optimizer)
    inner = type(getattr(trainer.optimizer, "optimizer", None))
    names = [getattr(each, "__name__", "") for each in (chosen, inner)]
    names += (
        [str(trainer.args.optim)] if chosen is type(None) or "lomo" in trainer.args.optim else []
    )
    if name := next((n for n in names if re.search("lomo|layerwise", n, re.IGNORECASE)), None):
        raise ValueError(
            f"the optimizer {name} steps inside backward, before any norm is known, so a Clipper "
            "could neither clip nor skip; choose another"
        )
    is_split = (getattr(trainer.model, "_tp_size", None) or 1) > 1
    has_dtensors = has_dtensor([*trainer.model.parameters()])
    if is_split and not (has_dtensors or trainer.is_deepspeed_enabled or "group" in settings):
        raise ValueError(
            "this version of transformers keeps the shards of a `tp_plan` in plain tensors, which "
            "do not show their layout; upgrade it, or pass `group` and `counted`"
        )


class _Callback(TrainerCallback):
    def __init__(self, trainer: Trainer, settings: dict[str, Any]) -> None:
        self._trainer, self._settings, self._log = trainer, settings, trainer.log
        self._adapter: Adapter | None = None
        self._clipped: tuple[Any, ...] | None = None  # the gradients, until they are stepped
        self._hook: Any = None
        self._backward: Any = None
        self._own_threshold: Any = None  # the Trainer's, as it was last read, if that is followed
        self._save_checkpoint = trainer._save_checkpoint
        self._state_before_step: str | None = None  # from the clip until the update
        remedy = "If a subclass has a training loop of its own, call gradnorm there"
        self._clipping = Duty("this Trainer", "_get_grad_norm", remedy)
        self._schedule_waits = False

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
        return Adapter.of(
            model, self._optimizer(), wrapper=wrapper, settings=self._first_settings()
        )

    def _first_settings(self) -> dict[str, Any]:
        """A search over hyperparameters gives each of its runs another `max_grad_norm`."""
        self._own_threshold = _threshold_of(self._trainer)
        return {"max_norm": self._own_threshold} | self._settings

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        _require_supported(self._trainer, self._settings)
        self._adapter, accelerator = self._new_adapter(kwargs["model"]), self._trainer.accelerator
        if accelerator.backward != self.backward:  # a search may have made a new accelerator
            self._backward, vars(accelerator)["backward"] = accelerator.backward, self.backward
        self._clipping.is_done, self._state_before_step = False, None
        if saved := state.stateful_callbacks.get(_KEY):
            load_packed_state(self.clipper, saved)

    def backward(self, loss: Tensor, **kwargs: Any) -> Any:
        """Take the place of the accelerator's, to note each loss before its pass."""
        if self._adapter and self._trainer.is_in_train:
            # The Trainer logs the sum of a step's losses, and the history takes their mean.
            self.clipper.note(loss.detach() * self._trainer.current_gradient_accumulation_steps)
        return self._backward(loss, **kwargs)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        own = _threshold_of(self._trainer)
        if "max_norm" not in self._settings and own != self._own_threshold:
            self.clipper.max_norm = self._own_threshold = own

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._clipping.require()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._clipping.require()
        self._clipped = self._state_before_step = None
        self._hook.remove()
        if self.report and self.report.skipped:
            self._make_schedule_wait(True)
            if not self._trainer.accelerator.optimizer_step_was_skipped:
                raise Misfit("gradnorm cannot tell this version of accelerate of a skipped step")

    def _make_schedule_wait(self, waits: bool) -> None:
        """accelerate sets this flag by itself only with a GradScaler, and only for an overflow."""
        if waits or self._schedule_waits:
            optimizer: Any = self._trainer.optimizer
            optimizer._is_overflow = self._schedule_waits = waits

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._clipping.require_and_renew()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.stateful_callbacks[_KEY] = pack_state(self.clipper)  # for `save_state()`

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._make_schedule_wait(False)

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        """Every checkpoint comes through here, also one that a signal asks for within a step."""
        if self._adapter:
            saved = self._state_before_step or pack_state(self.clipper)
            self._trainer.state.stateful_callbacks[_KEY] = saved  # type: ignore[call-overload,index]
        return self._save_checkpoint(*args, **kwargs)

    def _require_clipped_gradients(self, optimizer: Optimizer, *_: object) -> None:
        """Other callbacks run between the clip and the step."""
        clipped = {*map(id, self._clipped or ()), id(None)}
        if not clipped.issuperset(map(id, _C.gradients_of(stepped_parameters([optimizer])))):
            raise RuntimeError(
                "a gradient was replaced or added after it was clipped. Change gradients in place, "
                "and add parameter groups in on_step_begin or on_step_end"
            )

    def _begun_adapter(self) -> Adapter:
        if self._adapter is None or self not in self._trainer.callback_handler.callbacks:
            raise Misfit(
                "this Trainer trains without calling gradnorm's callback, so it has no Clipper. "
                "Keep that callback, and call on_train_begin in a training loop of your own"
            )
        return self._adapter

    # The Trainer clips before any callback runs, so these take the place of its methods.

    def _clip_grad_norm(self, model: Any) -> None:
        return None

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Tensor:
        adapter, trainer = self._begun_adapter(), self._trainer
        scaler, step = trainer.accelerator.scaler, trainer.state.global_step + 1
        optimizer, callbacks = self._optimizer(), trainer.callback_handler.callbacks
        self._make_schedule_wait(False)
        # Another callback may save a checkpoint before the update, from which the step is redone.
        others = (each for each in callbacks if each is not self)
        if any(overrides(each, TrainerCallback, "on_pre_optimizer_step") for each in others):
            self._state_before_step = pack_state(self.clipper)
        report = adapter.before_step(optimizer, scaler=scaler, step=step)
        self._clipped = tuple(_C.gradients_of(stepped_parameters([optimizer])))
        if self._hook:
            self._hook.remove()
        self._hook = optimizer.register_step_pre_hook(self._require_clipped_gradients)
        self._clipping.is_done = True
        return report.total_norm

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self._trainer.is_in_train:
            self._begun_adapter()
        if self._adapter and "grad_norm" in logs:
            logs = logs | self._adapter.take_metrics()
        self._log(logs, *args, **kwargs)


class _DeepSpeedCallback(_Callback):
    """The engine clips and steps within the last backward pass, so the Trainer only looks on."""

    _seen: Report | None = None  # the report of the Trainer's latest step

    def _new_adapter(self, model: Any) -> Adapter:
        from .deepspeed.clipping import clipper_in

        self._seen = None
        return clipper_in(self._trainer.model_wrapped, self._first_settings()).adapter

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        return None

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Tensor:
        report = self._begun_adapter().report
        self._clipping.is_done = report is not self._seen
        self._clipping.require()
        assert report is not None
        self._seen = report
        return report.total_norm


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
            Trainer's `max_grad_norm`, which is also its default. 0 means no clipping.
        settings: any other arguments of `gradnorm.Clipper`.

    Returns:
        The callback, whose `clipper` and `report` are set once training runs.
    """
    require_version(transformers, "5.3")
    if any(isinstance(other, _Callback) for other in trainer.callback_handler.callbacks):
        raise ValueError("this Trainer already has a Clipper")
    _require_supported(trainer, settings)
    if max_norm is not None:
        settings["max_norm"] = trainers_threshold(max_norm)
        _warn_if_unused(trainer.args.max_grad_norm, as_policy(settings["max_norm"]))
    check_settings(settings)
    require_attributes(trainer, "_save_checkpoint")
    callback = (_DeepSpeedCallback if trainer.is_deepspeed_enabled else _Callback)(
        trainer, settings
    )
    hooks = {name: getattr(callback, name) for name in ("_clip_grad_norm", "_get_grad_norm")}
    for name, hook in hooks.items():
        require_hook(trainer, name, hook)
    vars(trainer).update(hooks, log=callback.log, _save_checkpoint=callback.save_checkpoint)
    trainer.add_callback(callback)
    return callback
