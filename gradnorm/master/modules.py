"""Brings a module's weights up to date before it runs, is saved, is copied or is converted."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..torch_private import CONVERT, active_ddp, read_before_compiled_code, retype_parameter_dict
from .steps import watch_optimizers
from .weight import Master, by_model_weight, follow_conversion, is_settled, reconcile


class ModuleHooks:
    """The hooks of one module, through which the module keeps its MasterGrads alive.

    In a copy of the module they do nothing, unless the MasterGrads was copied with it.
    """

    watched: Sequence[Master] = ()  # what the module may read when it runs
    all_masters: Sequence[Master] = ()
    under_ddp: Any = None  # called with the DDP that runs the module

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._handles = [
            module.register_forward_pre_hook(self.before_forward, prepend=True),
            module.register_state_dict_pre_hook(self.catch_up),
            module.register_load_state_dict_pre_hook(self.before_load),
            module.register_load_state_dict_post_hook(self.catch_up),
        ]
        # `Module.to` has no hook, so `_apply` is replaced. It becomes the module's first attribute,
        # so that a copy of the module calls `__getstate__` below before it copies the weights.
        attributes = {CONVERT: None, **vars(module)} | {CONVERT: self.convert}
        vars(module).clear()
        vars(module).update(attributes)
        # torch.compile would reuse the code of a like module that has no hooks. Its guards overlook
        # hooks, but do see the type of this dict.
        retype_parameter_dict(module, OrderedDict)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        if vars(self.module).get(CONVERT) == self.convert:
            del vars(self.module)[CONVERT]
            retype_parameter_dict(self.module, dict)

    def __getstate__(self) -> dict[str, Any]:
        self.catch_up()
        return {"module": self.module, "_handles": self._handles}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        watch_optimizers()  # an optimizer may be arriving with the model, in a new process

    def before_forward(self, *_: object) -> None:
        if torch.compiler.is_dynamo_compiling():
            read_before_compiled_code(self)
        elif not torch.compiler.is_compiling():
            self._prepare()

    @property
    def is_ready(self) -> bool:
        """Compiled code runs no hook, but its guards read this before each call."""
        self._prepare()
        return True

    def _prepare(self) -> None:
        if self.under_ddp is None:
            return
        if (ddp := active_ddp()) is not None:
            self.under_ddp(ddp)
        if not is_settled(self.watched):
            reconcile(self.all_masters, use=True)

    def catch_up(self, *_: object) -> None:
        reconcile(self.watched)

    def before_load(self, *_: object) -> None:
        reconcile(self.watched, loading=True)

    def convert(self, *args: Any, **kwargs: Any) -> nn.Module:
        """Run `Module._apply`, without its rounding of the gradients to the model's dtype."""
        masters = masters_in(self.module, recurse=False)
        reconcile(masters)
        before = [(master, master.grad, master.model_weight.data) for master in masters]
        for master in masters:
            master.grad = None
        try:
            return getattr(type(self.module), CONVERT)(self.module, *args, **kwargs)
        finally:
            for master, gradient, old_weight in before:
                follow_conversion(master, gradient, old_weight)


def masters_in(module: nn.Module, *, recurse: bool) -> list[Master]:
    found = (by_model_weight.get(id(p)) for p in module.parameters(recurse))
    return [master for master in found if master is not None]


def _entries(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost modules that can be called. A container or a wrapper is seen through."""
    yield module
    has_forward = type(module).forward is not nn.Module.forward
    if not has_forward or isinstance(module, DistributedDataParallel):
        for child in module.children():
            yield from _entries(child)


def watched_by_module(model: nn.Module) -> dict[nn.Module, list[Master]]:
    """Find the modules that need hooks: those that a call enters by or that hold a weight."""
    entries = set(_entries(model))
    found = {m: masters_in(m, recurse=m in entries) for m in model.modules()}
    return {
        module: masters
        for module, masters in found.items()
        if (masters or module is model) and not isinstance(module, torch.jit.ScriptModule)
    }
