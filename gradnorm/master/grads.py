"""Gives each trainable half-precision parameter of a model an fp32 master."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import checkpoint
from ..distributed.topology import Group
from ..torch_private import is_fsdp1_wrapper, is_fsdp2_module, parameter_dict_of
from .modules import ModuleHooks, watched_by_module
from .reducer import Reducer, give_back, require_plain, take_over
from .steps import watch_optimizers
from .weight import (
    Master,
    by_model_weight,
    copy_to_model,
    end_step,
    follow_model,
    link,
    master_types,
    reconcile,
    unlink,
)

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_live: "WeakValueDictionary[int, MasterGrads]" = WeakValueDictionary()


class MasterGrads:
    """Gives a model's fp16 and bf16 parameters fp32 gradients and fp32 weights, the masters.

    Give `parameters()` to the optimizer. Gradients accumulate and are all-reduced in fp32, and
    the model's weights are refreshed after each step. A master and its parameter have one `.grad`
    between them, so it can be read, assigned or cleared through either. The model keeps its
    MasterGrads alive, until `remove()`.

    Args:
        model: a module that has its dtype and is not on the meta device. It may be wrapped in
            DistributedDataParallel before or after, but not in FSDP.

    Example:
        >>> model = torch.nn.Linear(2, 1, bias=False).bfloat16()
        >>> masters = gradnorm.MasterGrads(model)
        >>> optimizer = torch.optim.AdamW(masters.parameters())
        >>> for _ in range(300):  # a bf16 sum would stop at 256
        ...     model(torch.ones(2).bfloat16()).backward()
        >>> model.weight.grad
        tensor([[300., 300.]])
        >>> optimizer.step()
    """

    _model: nn.Module

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"MasterGrads takes a module, not {type(model).__name__}")
        if any(_inner(other._model) is _inner(model) for other in _live.values()):
            raise ValueError(
                "this model already has MasterGrads; use the same one, whose parameters() "
                "include any that were unfrozen or added since"
            )
        if has_flat_shards(model) or any(map(is_fsdp2_module, model.modules())):
            raise ValueError(
                "FSDP keeps fp32 weights itself; use its mixed-precision policy instead"
            )
        if any(p.is_meta and p.requires_grad for p in model.parameters()):
            raise ValueError(
                "the model is on the meta device; construct MasterGrads once it is loaded"
            )
        for ddp in _wrappers_in(model):
            require_plain(ddp)
        self._model, self._removed = model, False
        self._named: dict[str, nn.Parameter] = {}
        self._masters: list[Master] = []
        self._hooks: list[ModuleHooks] = []
        self._ddps: WeakSet[DistributedDataParallel] = WeakSet()  # seen to run the model
        self._read_model()
        self._first_names = set(self._by_saved_name())
        for ddp in _wrappers_in(model):
            self._under_ddp(ddp)
        _live[id(self)] = self
        watch_optimizers()

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The trainable parameters, with its master in place of each half-precision one.

        Each call reads the model again. A parameter that was unfrozen or added gets a master
        now, and one that was frozen since keeps its place.

        Returns:
            Pairs of the name in the model and the parameter for the optimizer.
        """
        self._read_model()
        reconcile(self._masters)
        return iter(self._named.items())

    def parameters(self) -> Iterator[nn.Parameter]:
        """What to give the optimizer.

        Returns:
            The parameters of `named_parameters()`, without their names.
        """
        return (parameter for _, parameter in self.named_parameters())

    def zero_grad(self) -> None:
        """Free the gradients, as the model's and the optimizer's zero_grad() do too."""
        self._model.zero_grad()

    def refresh(self) -> None:
        """Give new parameters their masters, and pass on what was written to masters or model.

        Running, saving or stepping passes writes on by itself. Call this if you write to a master
        and then read the model's parameter directly, or the other way round.

        Raises:
            RuntimeError: a master and its parameter were both written, with different values.
        """
        self._read_model()
        follow_model(self._masters)

    def state_dict(self) -> dict[str, Any]:
        """The fp32 weights, which hold digits that the model's own state_dict lacks.

        An optimizer's state_dict holds them too, so a checkpoint with one does not need this.

        Returns:
            A dict of format version 1. Its "weights" are the masters themselves, not copies, by
            their names inside any DistributedDataParallel.
        """
        self.refresh()
        weights = {name: master.detach() for name, master in self._by_saved_name().items()}
        return checkpoint.stamped("MasterGrads", weights=weights)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load the fp32 weights and refresh the model from them.

        Args:
            state_dict: from `state_dict()`. Unfreeze what was unfrozen when it was saved first.
                It may lack parameters that were unfrozen or added later; they stay as they are.

        Raises:
            ValueError: it does not fit, and nothing was loaded.
        """
        self._read_model()
        saved = state_dict.get("weights") if isinstance(state_dict, Mapping) else None
        masters = {
            name: master
            for name, master in self._by_saved_name().items()
            if name in self._first_names or (isinstance(saved, Mapping) and name in saved)
        }
        checkpoint.require_like(state_dict, checkpoint.stamped("MasterGrads", weights=masters))
        if any(weight.is_meta for weight in state_dict["weights"].values()):
            raise ValueError("cannot load this MasterGrads state: it is on the meta device")
        for name, master in masters.items():
            master.detach().copy_(state_dict["weights"][name])
        copy_to_model(list(masters.values()))
        end_step(list(masters.values()))

    def remove(self) -> None:
        """Leave an ordinary half-precision model, as torch.export and torch.jit.script need.

        The model keeps the latest weights, its gradients are rounded to its dtype, and DDP gets
        its own reducer back. This object and an optimizer of its masters raise from then on.
        """
        if self._removed:
            return
        reconcile(self._masters)
        for hooks in self._hooks:
            hooks.remove()
        for master in self._masters:
            if not master.removed:
                unlink(master)
        for ddp in self._ddps:
            if not any(id(parameter) in by_model_weight for parameter in ddp.parameters()):
                give_back(ddp)
        self._named, self._masters, self._hooks = {}, [], []
        self._removed = True
        del _live[id(self)]

    def __getstate__(self) -> dict[str, Any]:
        watched = [hooks.watched for hooks in self._hooks]
        return vars(self) | {"_ddps": None, "watched": watched}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore without reading the model, which is not complete yet if it holds this object."""
        if "_pairs" in state:
            state = _from_first_release(state)
        for hooks, watched in zip(state["_hooks"], state.pop("watched")):
            hooks.watched, hooks.all_masters = watched, state["_masters"]
            hooks.under_ddp = self._under_ddp
        vars(self).update(state, _ddps=WeakSet())
        if not self._removed:
            _live[id(self)] = self
        watch_optimizers()

    def _read_model(self) -> None:
        if self._removed:
            raise RuntimeError("this MasterGrads was removed; construct a new one")
        known = set(map(id, self._named.values()))
        named: dict[str, Any] = {}
        for name, parameter in self._model.named_parameters():
            master = by_model_weight.get(id(parameter))
            if master is None and parameter.requires_grad and parameter.dtype in _HALF_DTYPES:
                with torch.inference_mode(False):
                    master = link(parameter, parameter.detach().float())
            if master is not None:
                named[name] = master
            elif parameter.requires_grad or id(parameter) in known:
                named[name] = parameter
        if self._hooks and _ids(named) == _ids(self._named):
            return
        self._named = named
        self._masters = [p for p in named.values() if type(p) in master_types]
        for hooks in self._hooks:
            hooks.remove()
        self._hooks = []
        for module, watched in watched_by_module(self._model).items():
            self._hooks.append(hooks := ModuleHooks(module))
            hooks.watched, hooks.all_masters = watched, self._masters
            hooks.under_ddp = self._under_ddp
        for reducer in self._reducers():
            reducer.read_parameters()

    def _reducers(self) -> list[Reducer]:
        return [ddp.reducer for ddp in self._ddps if isinstance(ddp.reducer, Reducer)]

    def _by_saved_name(self) -> dict[str, Master]:
        """Return the masters by their names in a checkpoint, which leave DDP's prefix out."""
        inside = {id(p): name for name, p in _inner(self._model).named_parameters()}
        outside = {id(master): name for name, master in self._named.items()}
        return {inside.get(id(m.model_weight), outside[id(m)]): m for m in self._masters}

    def _under_ddp(self, ddp: DistributedDataParallel) -> None:
        if ddp in self._ddps:
            return
        if not set(ddp.modules()).isdisjoint(self._model.modules()):
            for reducer in self._reducers():
                reducer.disarm()
            take_over(ddp, on_change=self._read_model)
        self._ddps.add(ddp)


def _ids(named: Mapping[str, Tensor]) -> list[tuple[str, int]]:
    return [(name, id(tensor)) for name, tensor in named.items()]


def counterparts(masters: MasterGrads, named: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
    """Return the master of each half-precision parameter, and the parameter of each master."""
    other: dict[int, Tensor] = {}
    for master in masters._masters:
        other |= {id(master.model_weight): master, id(master): master.model_weight}
    return {name: other.get(id(tensor)) for name, tensor in named.items()}


def model_weights(tensors: Collection[Any]) -> list[Tensor | None]:
    """Return for each tensor the half-precision parameter whose master it is, or None."""
    if not by_model_weight:
        return [None] * len(tensors)
    return [t.model_weight if type(t) in master_types and not t.removed else None for t in tensors]


def masters_of(model: Any) -> MasterGrads | None:
    """Return the MasterGrads of a module under any wrappers, or None if it has none."""
    if isinstance(model, MasterGrads):
        return model
    if not _live or not isinstance(model, nn.Module):
        return None
    owners = {id(hooks.module): owner for owner in _live.values() for hooks in owner._hooks}
    return next((owners[id(m)] for m in model.modules() if id(m) in owners), None)


def module_of(model: Any) -> Any:
    """Return the module that a MasterGrads was given. Anything else is returned as it is."""
    return model._model if isinstance(model, MasterGrads) else model


def data_parallel_group(model: Any) -> Group:
    """Return the process group of the DDP in a module or a MasterGrads, or None."""
    return next((ddp.process_group for ddp in _wrappers_in(module_of(model))), None)


def has_flat_shards(model: nn.Module) -> bool:
    """Whether FSDP1 wraps any part of the model."""
    return any(map(is_fsdp1_wrapper, model.modules()))


def _wrappers_in(model: Any) -> list[DistributedDataParallel]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return [module for module in modules if isinstance(module, DistributedDataParallel)]


def _inner(model: nn.Module) -> nn.Module:
    return next((ddp.module for ddp in _wrappers_in(model)), model)


# Pickles of the first release (1f2d543) name the function and the class below.


def _before_forward(model: nn.Module, _: object) -> None:
    """Do nothing, as this hook did in a copy of a model."""


class _Pair:
    half: nn.Parameter
    master: nn.Parameter


def _from_first_release(state: dict[str, Any]) -> dict[str, Any]:
    """Convert an old MasterGrads. It held no model, so one is made of its parameters."""
    model, pairs = nn.Module(), state["_pairs"]
    for name, parameter in state["_named"].items():
        parameter_dict_of(model)[name] = pairs[name].half if name in pairs else parameter
    return {
        "_model": model,
        "_removed": False,
        "_named": state["_named"],
        "_masters": [link(pair.half, pair.master) for pair in pairs.values()],
        "_first_names": set(pairs),
        "_hooks": [],
        "watched": [],
    }
