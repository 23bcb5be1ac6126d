"""A Clipper in a DeepSpeed engine. It changes one engine's methods, and needs no `install()`."""

import inspect
import math
import warnings
from collections.abc import Callable
from functools import cached_property, partial, wraps
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...arguments import Threshold
from ...backends.base import Action, Write
from ...clipper import Clipper, Report
from ...clipper.clipper import decide_without_writing
from ...distributed.topology import Group
from ...policies import Policy
from ...tensors import stepped_parameters
from ..adapter import Adapter, Held, is_deepspeed_engine, trainers_threshold
from ..patching import overriding
from ..safeguards import Duty, Gate, require_attributes
from .layouts import layout_of, require_deepspeed, why_unserved
from .step import ByParameter, Groups, Layout, Step, write_to
from .unsharded import UNSCALED_LOSS, Fp16, holders_of_whole, why_experts_are_unserved

_KEY = "gradnorm.Clipper"  # in a checkpoint's client state
_REMEDY = "Use a version of DeepSpeed that gradnorm's manual lists, and step with engine.step()"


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
        holders: tuple[Groups, Callable[[Any], bool]],
        settings: dict[str, Any],
    ) -> None:
        self._engine, self._optimizer = engine, engine.optimizer
        self._gradients: dict[int, Tensor] = {}  # by the parameter's id, during a step
        left = {id(parameter): parameter for parameter in parameters}
        names = engine.module.named_parameters()
        named = [(name, left.pop(id(p))) for name, p in names if id(p) in left]
        self.slot_of = {key: slot for slot, key in enumerate([*(id(p) for _, p in named), *left])}
        groups, counted = holders
        chosen = settings.pop("counted", None) or (lambda name, parameter: True)
        self.clipper = Clipper(
            Held([engine.module], [*named, *left.values()]),
            group=_spanning(groups),
            counted=lambda name, parameter: counted(parameter) and chosen(name, parameter),
            grad_of=lambda name, parameter: self._gradients.get(id(parameter)),
            **settings,
        )
        self.adapter = Adapter(self.clipper)

    @property
    def report(self) -> Report | None:
        return self.adapter.report

    def _note(self, report: Report) -> None:
        self.adapter.note(report, self._engine.global_steps + 1)


def _show_norm(owner: Any, report: Report) -> None:
    """Set what `get_global_grad_norm()` returns, where DeepSpeed shows an overflow as inf."""
    owner._global_grad_norm = math.inf if report.found_nonfinite else report.total_norm


class _InOptimizer(Attached):
    """Under ZeRO and in half precision, one of DeepSpeed's optimizers does the clipping."""

    def __init__(self, engine: Any, layout: Layout, settings: dict[str, Any]) -> None:
        super().__init__(engine, layout.parameters, layout.holders(), settings)
        optimizer = engine.optimizer
        earlier = vars(optimizer).get("step")

        def step(optimizer: Any, closure: Any = None) -> Any:
            # The class's step is looked up each time, since install() and uninstall() change it.
            own_step = earlier or partial(type(optimizer).step, optimizer)
            clipping = _ClipperStep(layout, self)
            result = layout.run(clipping, partial(own_step, closure))
            _show_norm(optimizer, clipping.finished())
            return result

        # A method, as torch's schedulers expect when they wrap it.
        vars(optimizer).update(step=MethodType(step, optimizer), _gradnorm=self)

    def decide(self, gradients: ByParameter, loss_scale: float) -> tuple[Report, Write]:
        found = {id(parameter): gradient for parameter, gradient in gradients}
        with overriding(self, {"_gradients": found}):
            report, write = decide_without_writing(self.clipper, loss_scale)
        self._note(report)
        return report, write


class _ClipperStep(Step):
    has_clipper = True

    def __init__(self, layout: Layout, attached: _InOptimizer) -> None:
        super().__init__(layout)
        self._attached, self._has_scaled = attached, False
        self._deciding = Duty("DeepSpeed", "its overflow check", _REMEDY)
        self._scaling = Duty("DeepSpeed", "the function that scales its gradients", _REMEDY)

    @cached_property
    def _decided(self) -> tuple[Report, Write]:
        self._deciding.is_done = True
        return self._attached.decide(self.layout.gradients(), self.loss_scale)

    @property
    def norm(self) -> Tensor:
        """DeepSpeed now only needs to know whether it may go on."""
        return torch.tensor(math.inf if self.skipped else 1.0, device="cpu")

    @property
    def nonfinite(self) -> bool:
        return bool(self._decided[0].found_nonfinite)

    @cached_property
    def skipped(self) -> bool:
        return bool(self._decided[0].skipped)

    def scale(
        self, whole: list[Tensor], parts: Callable[[], ByParameter], unscale: bool = True
    ) -> None:
        self._deciding.require()
        write = self._decided[1]
        if not unscale:
            write = write._replace(value=write.value * self.loss_scale)
        tensors: list[Any] = whole
        if write.action is Action.SCALE_EACH:
            tensors = [None] * len(self._attached.slot_of)
            for parameter, part in parts():
                tensors[self._attached.slot_of[id(parameter)]] = part
        write_to(tensors, write)
        self._scaling.is_done = self._has_scaled = not self.skipped

    def before_update(self) -> None:
        self._scaling.require_and_renew()

    def after_updates(self) -> None:
        self._scaling.is_done = self._has_scaled
        self._scaling.require()

    def finished(self) -> Report:
        self._deciding.require()
        return self._decided[0]


class _InEngine(Attached):
    """In fp32 without ZeRO, the engine itself clips, and steps the user's optimizer."""

    def __init__(self, engine: Any, settings: dict[str, Any]) -> None:
        parameters = list(stepped_parameters([engine.optimizer]))
        if feature := why_experts_are_unserved(parameters):
            raise ValueError(f"a Clipper cannot serve {feature}")
        require_attributes(engine, "torch_autocast_z0_gradscaler", "gradient_clipping")
        super().__init__(engine, parameters, holders_of_whole(engine.mpu), settings)
        self._parameters = parameters
        self._duty = Duty("DeepSpeed", "the engine's _take_model_step", _REMEDY)
        self._gate = Gate(engine.optimizer, self._duty)
        self._own_step, engine._take_model_step = engine._take_model_step, self._step

    def _step(self, *args: Any, **kwargs: Any) -> None:
        engine, optimizer = self._engine, self._optimizer
        self._gate.open()
        try:
            gradients = {id(parameter): parameter.grad for parameter in self._parameters}
            with overriding(self, {"_gradients": gradients}):
                report = self.clipper.before_step(optimizer, engine.torch_autocast_z0_gradscaler)
            self._note(report)
            optimizer.overflow = bool(report.skipped)  # where the engine looks for a skip
            with overriding(engine, {"gradient_clipping": lambda: 0.0}):
                self._own_step(*args, **kwargs)
        finally:
            self._gate = Gate(optimizer, self._duty)
        _show_norm(engine, report)


def _spanning(groups: Groups) -> Group:
    """Return one group with the ranks that an all-reduce on each of these would reach."""
    if not groups or (len(groups) == 1 and groups[0] is not None):
        return groups[0] if groups else None
    if math.prod(map(dist.get_world_size, groups)) != dist.get_world_size():
        raise ValueError("ZeRO's data-parallel and model-parallel groups do not span all ranks")
    return dist.group.WORLD


def _attached_to(engine: Any, settings: dict[str, Any]) -> Attached:
    optimizer = engine.optimizer
    layout = None if optimizer is None else layout_of(optimizer)
    if layout is None:
        if engine.zero_optimization() or optimizer is not getattr(
            engine, "basic_optimizer", engine
        ):
            raise ValueError(f"a Clipper cannot serve {type(optimizer).__name__} as the optimizer")
        return _InEngine(engine, settings)
    if feature := why_unserved(layout):
        raise ValueError(f"a Clipper cannot serve {feature}")
    if getattr(optimizer, "swap_optimizer", False):
        raise ValueError("a Clipper cannot read gradients on NVMe; offload them to the CPU")
    if getattr(optimizer, "torch_autocast_gradscaler", None):
        raise ValueError("under ZeRO a Clipper needs DeepSpeed's fp16 or bf16, not a GradScaler")
    if isinstance(layout, Fp16) and layout.misses_loss_scale():
        raise ValueError(UNSCALED_LOSS)
    return _InOptimizer(engine, layout, settings)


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
    require_deepspeed()
    if not is_deepspeed_engine(engine):
        raise TypeError(f"expected the engine of deepspeed.initialize, not {type(engine).__name__}")
    if "_gradnorm" in vars(engine):
        raise ValueError("this engine already has a Clipper")
    if given := [key for key in ("group", "replicas", "grad_of") if settings.get(key) is not None]:
        raise ValueError(f"leave out {given[0]}: DeepSpeed's layout is read from the engine")
    rest = {key: settings[key] for key in settings.keys() - {"group", "replicas", "grad_of"}}
    attached = vars(engine)["_gradnorm"] = _attached_to(engine, rest)
    return attached


def attach(engine: Any, max_norm: Threshold | Policy | None = None, **settings: Any) -> Attached:
    """Make a Clipper check and clip an engine's gradients, and decide its steps.

    All ranks call it together, before any `load_checkpoint`. The Clipper's state goes into the
    engine's checkpoints, and a step that it skips counts in `engine.skipped_steps`.

    Args:
        engine: from `deepspeed.initialize`, with or without ZeRO.
        max_norm: a number, a 0-d tensor, a function of the step, or a policy. It replaces the
            config's "gradient_clipping", which is also its default. 0 means no clipping.
        settings: other arguments of `gradnorm.Clipper`, but not `group`, `replicas` or `grad_of`.

    Returns:
        An object with the `clipper`, and the latest step's `report`.
    """
    if max_norm is None and hasattr(engine, "gradient_clipping"):
        max_norm = own if (own := engine.gradient_clipping()) > 0 else "inf"
    attached = clipper_in(engine, settings | {"max_norm": trainers_threshold(max_norm)})
    if engine.loaded_checkpoint_dp_world_size is not None:
        warnings.warn(
            "the engine has already loaded a checkpoint, so the Clipper starts afresh. "
            "To resume it too, call attach() before load_checkpoint()",
            stacklevel=2,
        )
    _keep_in_checkpoints(engine, attached.clipper)
    return attached
