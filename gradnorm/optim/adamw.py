"""AdamW, with the clip, the loss scale and the skip taken in its own kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from .. import _C, torch_private
from ..backends.base import Clip
from ..backends.torch_bf16 import add_remainder
from ..master.grads import model_weights
from ..master.weight import by_model_weight
from ..stages.update import Operands, PendingClip, Routes, route, update
from ..tensors import is_capturing, move, unwrapped
from . import loading
from . import state as states
from .base import ClippingOptimizer
from .groups import DEFAULT_PRECISION, TORCH_OPTIONS, cleaned, precision_of, settings_of


class _Checked(NamedTuple):
    """A step that can be taken."""

    parameters: list[Tensor]  # those that have a gradient, as the groups and the state know them
    written: list[Tensor]  # the same, and the model's weights of those that are masters
    routes: Routes


class AdamW(ClippingOptimizer):
    """torch's AdamW in one pass over memory, which learns in bf16 and does a Clipper's writing.

    Given to `Clipper.step`, it applies the coefficient, the loss scale and the skip as it reads
    each gradient, so clipping takes no pass of its own. For the masters of a
    `MasterGrads` it writes the model's weights too. Its `state_dict` and that of
    `torch.optim.AdamW` load into each other.

    Args:
        params: fp32, bf16 or fp64 parameters, (name, parameter) pairs, or parameter groups.
        lr: the learning rate. A tensor is read on its device, so a CUDA graph follows it.
        betas: how much of the average gradient, and of its average square, each step keeps.
        eps: what is added to the root of the average square before dividing by it.
        weight_decay: each step takes `lr * weight_decay` of every weight away.
        amsgrad: must be False.
        maximize: whether to climb the gradient instead of descending it.
        foreach: accepted as in torch, and without effect.
        capturable: accepted as in torch, and without effect. A CUDA graph can capture any step.
        differentiable: must be False.
        fused: with True, `GradScaler.step` leaves the loss scale and the skip to the kernel, and
            does not wait for the device. The kernels are the same either way.
        precision: how bf16 parameters are stored, which can differ by group. "stochastic" rounds
            weights and moments up or down at random, so that small updates add up.
            "fp32_weights" keeps each weight's other 16 bits in the state, for 2 more bytes.
            "fp32" also keeps the moments in fp32, for 6 more. "nearest" rounds as torch does,
            which loses small updates. None is "stochastic", or the precision of a loaded state.

    Example:
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = gradnorm.optim.AdamW(model.parameters(), lr=1e-3)
        >>> clipper = gradnorm.Clipper(model, max_norm=1.0)
        >>> model(torch.ones(4)).backward()
        >>> report = clipper.step(optimizer)
        >>> optimizer.state[model.bias]["step"]
        tensor(1.)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        precision: str | None = None,
    ) -> None:
        defaults = TORCH_OPTIONS | {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "precision": precision,
        }
        # Not super(), so that a subclass can have torch's AdamW as a base too.
        Optimizer.__init__(self, params, defaults | cleaned(defaults, defaults))
        # With this, a GradScaler sets grad_scale and found_inf and always calls step. Trainers then
        # cannot see its skips or clip before it, so it is the user's choice, as in torch.
        torch_private.set_reads_found_inf(self, bool(fused))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters, as to any torch optimizer.

        Args:
            param_group: its "params", and the hyperparameters that differ from the defaults.
        """
        if isinstance(param_group, dict):  # torch refuses anything else
            param_group.update(cleaned(self.defaults | param_group, self.defaults))
        super().add_param_group(param_group)
        if param_group["precision"] is None:  # torch's flattened states load only with its own keys
            del param_group["precision"]

    def state_dict(self) -> dict[str, Any]:
        """Return the state as any torch optimizer does, with each group's precision."""
        with self.register_state_dict_post_hook(loading.finish_saving, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state of this AdamW under any precision, or that of torch's AdamW.

        A group takes the saved precision, unless one was chosen for it. Then it keeps that one,
        and warns if digits are lost. The optimizer keeps its own `fused`.

        Args:
            state_dict: what `state_dict()` returned.
        """
        # This is the last hook, so that the user's hooks see the state as it was saved.
        with self.register_load_state_dict_pre_hook(loading.hide_from_torch):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Take over a state. Both unpickling and load_state_dict end here."""
        unpickling = "defaults" in state
        if unpickling and "precision" not in state["defaults"]:
            # Such a pickle rounded to nearest, and says fused=True without its user's choice.
            for group in state["defaults"], *state["param_groups"]:
                group.update(precision="nearest", fused=None)
        own = state if unpickling else vars(self)
        loading.adopt(state, own["param_groups"], own["defaults"])
        super().__setstate__(state)
        torch_private.set_reads_found_inf(self, bool(self.defaults["fused"]))

    @torch.no_grad()
    def fp32_weight(self, parameter: Tensor) -> Tensor:
        """Return a copy of a parameter in fp32, with the digits that the state keeps for it.

        Args:
            parameter: one of this optimizer's parameters. A DTensor gives a DTensor.

        Returns:
            The weight that the next step starts from.
        """
        groups = (g for g in self.param_groups if any(p is parameter for p in g["params"]))
        if (group := next(groups, None)) is None:
            raise ValueError("this tensor is not one of the optimizer's parameters")
        result = parameter.detach().to(torch.float32, copy=True)
        state, precision = self.state.get(parameter), precision_of(group, self.defaults)
        if state and "remainder_high" in states.dtypes_of(parameter.dtype, precision):
            if reason := states.why_not_state(parameter, state, precision):
                raise ValueError(f"this parameter {reason}")
            parts = parameter, state["remainder_high"], state["remainder_low"]
            unwrapped([result])[0].copy_(add_remainder(*unwrapped(parts)))
        return result

    def plan_step(self, slot_of: dict[int, int] | None) -> _Checked:
        # A capture has refusals of its own, so settings_of then reads every group.
        by_default = None if is_capturing() else self.defaults["precision"] or DEFAULT_PRECISION
        check = partial(settings_of, defaults=self.defaults)
        parameters, gradients, own_states, groups = _C.operands_of(
            tuple(self.param_groups), self.state, by_default, check
        )
        slots = None
        if slot_of is not None:
            try:
                slots = list(map(slot_of.__getitem__, map(id, parameters)))
            except KeyError as error:
                name = self._name(error.args[0])
                raise RuntimeError(f"{name} has a gradient that the Clipper did not see") from None
        weights = model_weights(parameters)
        halves = [each for each in weights if each is not None] if by_model_weight else []
        tensors = parameters.copy()
        if halves:  # a master is of a subclass, which no kernel takes
            tensors = [
                p if weight is None else p.detach() for p, weight in zip(parameters, weights)
            ]
        routes = route(Operands(tensors, gradients, own_states, groups, weights, slots, {}))
        for position in routes.fallback:  # whatever a kernel takes is sound
            parameter = parameters[position]
            precision = routes.operands.settings_of(position).precision
            reason = states.why_not(parameter, gradients[position], weights[position])
            if reason := reason or states.why_not_state(parameter, own_states[position], precision):
                raise ValueError(f"{self._name(id(parameter))} {reason}")
        if is_capturing() and (on_cpu := [p for p in parameters if p.is_cpu]):
            name = self._name(id(on_cpu[0]))
            raise ValueError(f"{name} is on the CPU, where a CUDA graph's replay would not step it")
        return _Checked(parameters, parameters + halves, routes)

    @torch_private.without_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step every parameter that has a gradient.

        Args:
            closure: a function that computes the gradients and returns the loss.

        Returns:
            What the closure returned, or None.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        pending = vars(self).pop("pending_clip", None)  # Lightning clips inside the closure
        checked = (pending and pending.planned) or self.plan_step(pending and pending.slot_of)
        take_planned_step(self, checked, pending)
        return loss

    def _clip_from(self, pending: PendingClip | None) -> Clip:
        """Return what a Clipper and a GradScaler ask of this step."""
        factors, skipped = (pending.factors, pending.skipped) if pending else (None, None)
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if isinstance(found_inf, Tensor):  # it is the number 0 when there are no gradients
            overflowed = found_inf.reshape(()) != 0
            skipped = overflowed if skipped is None else skipped | move(overflowed, skipped.device)
        if scale is not None:
            if pending:
                raise RuntimeError(
                    "the gradients were clipped without the GradScaler that now steps them; "
                    "call clipper.step(optimizer, scaler)"
                )
            factors = scale.double().reciprocal()
            if skipped is not None:  # as in torch's fused AdamW, an overflow writes nothing
                factors.masked_fill_(move(skipped, factors.device), 1)
        if factors is None:
            return Clip(None, skipped)
        factors = factors if factors.ndim else factors.reshape(1)
        return Clip(factors, skipped, not pending or pending.writes_back)

    def _prepared(self, checked: _Checked) -> tuple[Routes, bool]:
        """Create missing state and place gradients, after which kernels take most of the rest.

        Also returns whether the step reads a copy of any gradient.
        """
        routes, operands = checked.routes, checked.routes.operands
        is_copy: dict[int, bool] = {}
        if routes.fallback:  # `step` still needs the gradients that are replaced here
            operands = operands._replace(gradients=_C.TensorList(operands.gradients))
        # A shard that was taken falls back too, if it shares memory with one that is prepared here.
        while waiting := [position for position in routes.fallback if position not in is_copy]:
            for position in waiting:
                state = self.state.setdefault(checked.parameters[position], {})
                is_copy[position] = states.prepare(operands, position, state)
            routes = route(operands)
        return routes, any(is_copy.values())

    def _name(self, identity: int) -> str:
        identities = [list(map(id, group["params"])) for group in self.param_groups]
        index = next(index for index, own in enumerate(identities) if identity in own)
        position = identities[index].index(identity)
        if names := self.param_groups[index].get("param_names"):
            return repr(names[position])
        return f"parameter {position} of group {index}"


def take_planned_step(optimizer: AdamW, checked: _Checked, pending: PendingClip | None) -> None:
    """Do what `step` does after its closure and its checks. `--adamw` needs no more than that."""
    clip = optimizer._clip_from(pending)
    routes, has_copies = optimizer._prepared(checked)
    update(routes, clip, checked.routes.operands.gradients, has_copies=has_copies)
    _C.bump_versions(checked.written)
