"""A Clipper in a DeepSpeed engine. It changes one engine's methods, and needs no `install()`."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.moe.utils import is_moe_param
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.utils import is_model_parallel_parameter
from deepspeed.utils.bwc import bwc_tensor_model_parallel_rank
from torch import Tensor

from ...arguments import Threshold
from ...backends.base import Write
from ...clipper import Clipper, Report
from ...clipper.clipper import decide_without_writing
from ...distributed import zero_shards
from ...distributed.topology import Group
from ...distributed.zero_shards import Shard
from ...policies import Policy
from ...stages.apply import apply
from ...stages.gather import gather
from ...tensors import stepped_parameters
from ..adapter import Adapter
from . import zero
from .common import is_pipe_copy

_KEY = "gradnorm.Clipper"  # in a checkpoint's client state


class Attached:
    """A Clipper that decides a DeepSpeed engine's steps.

    Attributes:
        clipper: the Clipper, whose `max_norm` can be set between steps.
        report: the report of the latest step, or None before the first.
    """

    def __init__(
        self,
        engine: Any,
        parameters: list[Any],
        settings: dict[str, Any],
        *,
        group: Group,
        counted: Callable[[Any], bool],
    ) -> None:
        self._engine, self._optimizer = engine, engine.optimizer
        self._gradients: dict[int, Tensor] = {}  # by the parameter's id, during a step
        left = {id(parameter): parameter for parameter in parameters}
        names = engine.module.named_parameters()
        named = [(name, left.pop(id(p))) for name, p in names if id(p) in left]
        self._parameters = [parameter for _, parameter in named] + list(left.values())
        chosen = settings.pop("counted", None) or (lambda name, parameter: True)
        self.clipper = Clipper(
            [*named, *left.values()],
            group=group,
            counted=lambda name, parameter: counted(parameter) and chosen(name, parameter),
            grad_of=lambda name, parameter: self._gradients.get(id(parameter)),
            **settings,
        )
        self.adapter = Adapter(self.clipper)

    @property
    def report(self) -> Report | None:
        return self.adapter.report

    def _note(self, report: Report) -> bool:
        """Returns whether the step is skipped."""
        self._gradients = {}
        return bool(self.adapter.note(report, self._engine.global_steps + 1).skipped)

    def _set_norm(self, owner: Any, report: Report) -> None:
        """For `get_global_grad_norm()`, where DeepSpeed shows an overflow as inf."""
        owner._global_grad_norm = math.inf if report.found_nonfinite else report.total_norm


class _InZero(Attached):
    """ZeRO asks for overflow and for the norm, then copies each group to fp32 and scales that."""

    def __init__(self, engine: Any, settings: dict[str, Any]) -> None:
        optimizer = engine.optimizer
        groups = (
            optimizer.fp16_groups if zero_shards.is_stage3(optimizer) else optimizer.bit16_groups
        )
        reductions = {zero.reduction_of(optimizer, index) for index in range(len(groups))}
        if len(reductions) > 1:
            raise ValueError("ZeRO partitions these parameters among different ranks")
        (reduction,) = reductions
        super().__init__(
            engine,
            [parameter for group in groups for parameter in group],
            settings,
            group=_spanning(reduction.groups),
            counted=lambda parameter: zero.is_counted(optimizer, parameter, reduction),
        )
        self._slot_of = {id(parameter): slot for slot, parameter in enumerate(self._parameters)}
        self._places: list[list[tuple[int, int, int]]] = []  # by group: slot, start and length
        self._write: Write | None = None
        self._own_step, self._own_update_scale = optimizer.step, optimizer._update_scale
        hooks: dict[str, Any] = {"step": self._step, "_update_scale": self._update_scale}
        if zero_shards.is_stage3(optimizer):
            hooks["_get_norm_groups"] = lambda: [self._decide()]
            hooks["unscale_and_clip_grads"] = lambda index, norm: self._scale_group(index)
            hooks["_grad_scale_for_cpu_adam"] = lambda index, norm: None
        else:
            hooks["scaled_global_norm"] = self._decide
            hooks["unscale_and_clip_grads"] = lambda flat, norm: self._scale_group(
                self._index_of(*flat)
            )
        vars(optimizer).update(hooks)

    def _step(self, closure: Any = None) -> None:
        # ZeRO skips on an infinite norm only with these set. Its own check would read again.
        during_step = {
            "check_grad_overflow": True,
            "compute_grad_norm": True,
            "check_overflow": lambda partition_gradients=True: None,
        }
        before = self.report
        with _overriding(self._optimizer, during_step):
            self._own_step(closure)
        if self.report is None or self.report is before:
            raise RuntimeError("this version of DeepSpeed stepped without asking for the norm")
        self._set_norm(self._optimizer, self.report)

    def _decide(self) -> Tensor:
        """Stands in for the norm, of which ZeRO now needs to know only whether it is finite."""
        optimizer = self._optimizer
        indices = range(len(zero_shards.parameter_groups(optimizer)))
        groups = [zero_shards.shards_of(optimizer, index) for index in indices]
        self._gradients = {id(s.parameter): s.gradient for shards in groups for s in shards}
        self._places = [list(map(self._place_of, shards)) for shards in groups]
        report, self._write = decide_without_writing(self.clipper, optimizer.loss_scale)
        return torch.tensor(math.inf if self._note(report) else 1.0)

    def _place_of(self, shard: Shard) -> tuple[int, int, int]:
        return self._slot_of[id(shard.parameter)], shard.start, shard.gradient.numel()

    def _update_scale(self, has_overflow: bool = False) -> None:
        """A spike is no reason to lower the loss scale."""
        self._own_update_scale(bool(has_overflow and self.report and self.report.found_nonfinite))

    def _index_of(self, flat: Tensor) -> int:
        indices = range(len(self._places))
        return next(i for i in indices if zero_shards.flat_gradient(self._optimizer, i) is flat)

    def _scale_group(self, index: int) -> None:
        assert self._write is not None
        flat = zero_shards.flat_gradient(self._optimizer, index)
        by_slot: list[Tensor | None] = [None] * len(self._parameters)
        for slot, start, length in self._places[index]:
            by_slot[slot] = flat.narrow(0, start, length)
        apply(gather(by_slot, None, write=True), self._write)


class _Unsharded(Attached):
    """Data-parallel ranks hold the same whole gradients, which are clipped before the step."""

    def __init__(self, engine: Any, parameters: list[Any], settings: dict[str, Any]) -> None:
        if any(map(is_moe_param, parameters)):
            raise ValueError("with experts, a Clipper needs one of ZeRO's own optimizers")
        is_first = bwc_tensor_model_parallel_rank(engine.mpu) == 0
        super().__init__(
            engine,
            parameters,
            settings,
            group=None if engine.mpu is None else engine.mpu.get_model_parallel_group(),
            counted=lambda p: not is_pipe_copy(p) and (is_first or is_model_parallel_parameter(p)),
        )


class _InHalfPrecision(_Unsharded):
    def __init__(self, engine: Any, settings: dict[str, Any]) -> None:
        optimizer = engine.optimizer
        self._is_bf16 = type(optimizer) is BF16_Optimizer
        groups = optimizer.bf16_groups if self._is_bf16 else optimizer.fp16_groups
        super().__init__(engine, [parameter for group in groups for parameter in group], settings)
        self._own_step, optimizer.step = optimizer.step, self._step

    def _step(self, closure: Any = None) -> None:
        optimizer, scale = self._optimizer, None
        if self._is_bf16:
            lists = optimizer.bf16_groups, optimizer.fp32_groups_gradients
            groups = zip(*lists, optimizer.fp32_groups_has_gradients)
            self._gradients = {id(p): g for each in groups for p, g, has in zip(*each) if has}
        else:
            self._gradients = {id(parameter): parameter.grad for parameter in self._parameters}
            scale = optimizer.loss_scale_config.cur_scale
        report = self.clipper.clip_(scale, unscale=False)  # the optimizer unscales, in fp32
        if not self._note(report):
            with _overriding(optimizer, {"clip_grad": 0.0}):
                self._own_step(closure)
        elif self._is_bf16:
            optimizer.overflow = True
            optimizer.clear_hp_grads()
            optimizer.clear_lp_grads()
        elif report.found_nonfinite:
            optimizer._skip_invalid_grad_norm()
        else:
            optimizer.overflow = True
            optimizer.zero_grad(set_to_none=True)
        self._set_norm(optimizer, report)


class _InFullPrecision(_Unsharded):
    def __init__(self, engine: Any, settings: dict[str, Any]) -> None:
        super().__init__(engine, list(stepped_parameters([engine.optimizer])), settings)
        self._own_step, engine._take_model_step = engine._take_model_step, self._step

    def _step(self, *args: Any, **kwargs: Any) -> None:
        engine, optimizer = self._engine, self._optimizer
        self._gradients = {id(parameter): parameter.grad for parameter in self._parameters}
        report = self.clipper.before_step(optimizer, engine.torch_autocast_z0_gradscaler)
        optimizer.overflow = self._note(report)  # where the engine looks for a skip
        with _overriding(engine, {"gradient_clipping": lambda: 0.0}):
            self._own_step(*args, **kwargs)
        self._set_norm(engine, report)


@contextmanager
def _overriding(owner: Any, attributes: dict[str, Any]) -> Iterator[None]:
    """Only for a while, since DeepSpeed saves some of these in its checkpoints."""
    members = vars(owner)
    before = {name: members[name] for name in attributes if name in members}
    members.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del members[name]
        members.update(before)


def _spanning(groups: tuple[Any, ...]) -> Group:
    """One group with the ranks that an all-reduce on each of these would reach."""
    if len(groups) == 1 and groups[0] is not None:
        return groups[0]
    if math.prod(map(dist.get_world_size, groups)) != dist.get_world_size():
        raise ValueError("ZeRO's data-parallel and model-parallel groups do not span all ranks")
    return dist.group.WORLD


def _in_optimizer(engine: Any, settings: dict[str, Any]) -> Attached:
    optimizer = engine.optimizer
    kind = type(optimizer)
    if kind in (BF16_Optimizer, FP16_Optimizer, FP16_UnfusedOptimizer):
        return _InHalfPrecision(engine, settings)
    if not engine.zero_optimization() and optimizer is getattr(engine, "basic_optimizer", engine):
        return _InFullPrecision(engine, settings)
    if not zero.is_served(optimizer):
        inner = type(getattr(optimizer, "optimizer", None)).__name__
        raise ValueError(f"a Clipper cannot serve {kind.__name__} around {inner} on this device")
    if getattr(optimizer, "swap_optimizer", False):
        raise ValueError("a Clipper cannot read gradients on NVMe; offload them to the CPU")
    if optimizer.torch_autocast_gradscaler:
        raise ValueError("under ZeRO a Clipper needs DeepSpeed's fp16 or bf16, not a GradScaler")
    zero.require_fit()
    return _InZero(engine, settings)


def _keep_in_checkpoints(engine: Any, clipper: Clipper) -> None:
    save, load = engine.save_checkpoint, engine.load_checkpoint

    @wraps(save)
    def save_checkpoint(
        save_dir: Any, tag: Any = None, client_state: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        state = {**(client_state or {}), _KEY: clipper.state_dict()}
        return save(save_dir, tag, state, *args, **kwargs)

    @wraps(load)
    def load_checkpoint(*args: Any, **kwargs: Any) -> Any:
        path, client_state = load(*args, **kwargs)
        saved = client_state.pop(_KEY, None) if client_state else None
        given = inspect.signature(load).bind(*args, **kwargs).arguments
        if saved and given.get("load_optimizer_states", True) and not given.get("load_module_only"):
            clipper.load_state_dict(saved, strict=False)
        return path, client_state

    vars(engine).update(save_checkpoint=save_checkpoint, load_checkpoint=load_checkpoint)


def clipper_in(engine: Any, settings: dict[str, Any]) -> Attached:
    """For a trainer's adapter, which keeps the state in checkpoints of its own."""
    if not hasattr(engine, "_take_model_step"):
        raise TypeError(f"expected the engine of deepspeed.initialize, not {type(engine).__name__}")
    if "_gradnorm" in vars(engine):
        raise ValueError("this engine already has a Clipper")
    if given := [key for key in ("group", "replicas", "grad_of") if settings.get(key) is not None]:
        raise ValueError(f"leave out {given[0]}: DeepSpeed's layout is read from the engine")
    rest = {key: settings[key] for key in settings.keys() - {"group", "replicas", "grad_of"}}
    attached = vars(engine)["_gradnorm"] = _in_optimizer(engine, rest)
    return attached


def attach(engine: Any, max_norm: Threshold | Policy | None = None, **settings: Any) -> Attached:
    """Make a Clipper check and clip an engine's gradients, and decide its steps.

    All ranks call it together, before any `load_checkpoint`. The Clipper's state goes into the
    engine's checkpoints, and a step that it skips counts in `engine.skipped_steps`.

    Args:
        engine: from `deepspeed.initialize`, with or without ZeRO.
        max_norm: a number, a 0-d tensor, a function of the step, or a policy. It replaces the
            config's "gradient_clipping", which is also its default.
        settings: other arguments of `gradnorm.Clipper`, but not `group`, `replicas` or `grad_of`.

    Returns:
        An object with the `clipper`, and the latest step's `report`.
    """
    if max_norm is None and hasattr(engine, "gradient_clipping"):
        max_norm = own if (own := engine.gradient_clipping()) > 0 else "inf"
    attached = clipper_in(engine, settings | {"max_norm": max_norm})
    if engine.loaded_checkpoint_dp_world_size is not None:
        warnings.warn(
            "the engine has already loaded a checkpoint, so the Clipper starts afresh. "
            "To resume it too, call attach() before load_checkpoint()",
            stacklevel=2,
        )
    _keep_in_checkpoints(engine, attached.clipper)
    return attached
