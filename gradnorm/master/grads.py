"""Pairs each half-precision parameter with an fp32 weight, and keeps the two in step."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .. import checkpoint
from ..distributed.topology import Group
from ..tensors import stepped_parameters, unwrapped
from .reducer import around_accumulation, take_over

_by_model: WeakKeyDictionary[nn.Module, "MasterGrads"] = WeakKeyDictionary()


class _Pair:
    """The two share one fp32 gradient, so that zero_grad() works on model or optimizer."""

    def __init__(self, half: nn.Parameter) -> None:
        self.half, self.master = half, nn.Parameter(half.detach().float())
        earlier, half.grad = half.grad, None
        half.grad_dtype = torch.float32  # autograd now converts a gradient before it adds it
        self.shared = half.grad = self.master.grad = None if earlier is None else earlier.float()
        # Loaders write through `.data`, which no version shows, so the first use compares values.
        self.versions = -1, self.master._version

    def note_versions(self) -> None:
        self.versions = self.half._version, self.master._version

    def share_gradient(self, _: object = None) -> None:
        if self.half.grad is not self.shared:
            self.shared = self.master.grad = self.half.grad
        elif self.master.grad is not self.shared:
            self.shared = self.half.grad = self.master.grad

    def share_weight(self) -> None:
        """Follow a change made outside a step, such as load_state_dict() on the model."""
        if (self.half._version, self.master._version) == self.versions:
            return
        with torch.no_grad():
            if self.half._version == self.versions[0]:
                self.half.copy_(self.master)
            else:  # where the two still agree, the master has more digits
                agree = self.master.to(self.half.dtype) == self.half
                self.master.copy_(torch.where(agree, self.master, self.half))
        self.note_versions()


class MasterGrads:
    """Gives a model's fp16 and bf16 parameters fp32 gradients and fp32 weights.

    Give `parameters()` to the optimizer. Gradients accumulate and are all-reduced in fp32, and
    the model's weights are refreshed after each step. Construct it once the model has its device,
    its dtype and its frozen parameters.
    """

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"MasterGrads takes a module, not {type(model).__name__}")
        wrapped = _wrappers_in(model)
        inner = wrapped[0].module if wrapped else model
        if inner in _by_model:
            raise ValueError("this model already has MasterGrads; use the same one")
        if has_flat_shards(model) or any(hasattr(m, "_get_fsdp_state") for m in model.modules()):
            raise ValueError(
                "FSDP keeps fp32 weights itself; use its mixed-precision policy instead"
            )
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if any(p.is_meta for p in trainable.values()):
            raise ValueError(
                "the model is on the meta device; construct MasterGrads once it is loaded"
            )
        for ddp in wrapped:
            take_over(ddp, self._set_grad)
        self._pairs = {
            name: _Pair(p)
            for name, p in trainable.items()
            if p.dtype in (torch.float16, torch.bfloat16)
        }
        self._named = trainable | {name: pair.master for name, pair in self._pairs.items()}
        # A checkpoint's names do not depend on DDP's prefix.
        unwrapped = {id(p): name for name, p in inner.named_parameters()}
        self._saved = {
            unwrapped.get(id(pair.half), name): pair for name, pair in self._pairs.items()
        }
        self._by_half = {id(pair.half): pair for pair in self._pairs.values()}
        self._group, self._backward = data_parallel_group(model), -1
        for pair in self._pairs.values():
            around_accumulation(inner, pair.half, self._before_accumulating, pair.share_gradient)
        _by_model[inner] = self
        inner.register_forward_pre_hook(_before_forward)
        _watch_optimizers()

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The trainable parameters, with an fp32 weight in place of each half-precision one."""
        self._share_gradients()
        return iter(self._named.items())

    def parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def zero_grad(self) -> None:
        """Free the gradients now. The model's and the optimizer's zero_grad() work too."""
        for parameter in self.parameters():
            parameter.grad = None
        self._share_gradients()

    def state_dict(self) -> dict[str, Any]:
        """The fp32 weights, which hold digits that the model's own state_dict lacks."""
        for pair in self._pairs.values():
            pair.share_weight()
        weights = {name: pair.master.detach() for name, pair in self._saved.items()}
        return checkpoint.stamped("MasterGrads", weights=weights)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load the fp32 weights and refresh the model from them."""
        checkpoint.require_like(state_dict, self.state_dict())
        for name, pair in self._saved.items():
            pair.master.detach().copy_(state_dict["weights"][name])
            pair.share_weight()

    def _share_gradients(self) -> None:
        for pair in self._pairs.values():
            pair.share_gradient()

    def _counterparts(self, named: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
        """For a half-precision parameter its master, and the reverse."""
        other: dict[int, Tensor] = {}
        for pair in self._pairs.values():
            other |= {id(pair.half): pair.master, id(pair.master): pair.half}
        return {name: other.get(id(tensor)) for name, tensor in named.items()}

    def _set_grad(self, parameter: nn.Parameter, gradient: Tensor | None) -> None:
        parameter.grad = gradient
        if pair := self._by_half.get(id(parameter)):
            pair.share_gradient()

    def _before_accumulating(self, _: Tensor) -> None:
        # Once a backward pass, and for all: an unused parameter must lose its old gradient too.
        if (backward := torch._C._current_graph_task_id()) != self._backward:
            self._backward = backward
            self._share_gradients()


def share_gradients(masters: MasterGrads) -> None:
    """Lets the model see a zero_grad() of the optimizer, and the reverse."""
    masters._share_gradients()


def counterparts(masters: MasterGrads, named: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
    """For a half-precision parameter its master, and the reverse."""
    return masters._counterparts(named)


def owners_of(parameters: Iterable[Tensor]) -> list[MasterGrads]:
    """The MasterGrads that hold any of these, as a half-precision parameter or as a master."""
    wanted = set(map(id, parameters))
    return [
        masters
        for masters in _by_model.values()
        if any(id(p.half) in wanted or id(p.master) in wanted for p in masters._pairs.values())
    ]


def model_weights(tensors: Iterable[Tensor]) -> list[Tensor | None]:
    """For each tensor, the half-precision parameter whose master it is, or None."""
    halves = {id(p.master): p.half for each in _by_model.values() for p in each._pairs.values()}
    return [halves.get(id(tensor)) for tensor in tensors]


def masters_of(model: Any) -> MasterGrads | None:
    """The MasterGrads of a module, under any wrappers."""
    if isinstance(model, MasterGrads):
        return model
    modules = model.modules() if _by_model and isinstance(model, nn.Module) else ()
    return next((_by_model[module] for module in modules if module in _by_model), None)


def data_parallel_group(model: Any) -> Group:
    """The group of the DDP in a module, or of the one that MasterGrads was given."""
    if isinstance(model, MasterGrads):
        return model._group
    return next((ddp.process_group for ddp in _wrappers_in(model)), None)


def has_flat_shards(model: nn.Module) -> bool:
    """Whether FSDP1 wraps any of it."""
    return any("_fsdp_wrapped_module" in module._modules for module in model.modules())


def _wrappers_in(model: Any) -> list[DistributedDataParallel]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return [module for module in modules if isinstance(module, DistributedDataParallel)]


def _before_forward(model: nn.Module, _: object) -> None:
    """Holds no state, so that a copy of the model is an ordinary model."""
    if torch.compiler.is_compiling() or (masters := _by_model.get(model)) is None:
        return
    if (ddp := DistributedDataParallel._get_active_ddp_module()) is not None:
        take_over(ddp, masters._set_grad)  # the model was wrapped after MasterGrads was constructed
    for pair in masters._pairs.values():
        pair.share_gradient()
        pair.share_weight()


def _around_step(before: bool, optimizer: Optimizer, *_: object) -> None:
    if not _by_model:
        return
    stepped = set(map(id, stepped_parameters([optimizer])))
    pairs = [
        p
        for masters in _by_model.values()
        for p in masters._pairs.values()
        if id(p.master) in stepped
    ]
    if not before and pairs and not getattr(optimizer, "writes_model_weights", False):
        with torch.no_grad():
            halves, weights = [pair.half for pair in pairs], [pair.master for pair in pairs]
            torch._foreach_copy_(unwrapped(halves), unwrapped(weights))
    for pair in pairs:
        if before:
            pair.share_gradient()
            pair.share_weight()
        else:
            pair.note_versions()


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(partial(_around_step, True))
    register_optimizer_step_post_hook(partial(_around_step, False))
