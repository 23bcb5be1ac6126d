"""Follows a model, whose parameters and buffers may be added or replaced between steps."""

import weakref
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .. import _C
from ..distributed.layout import are_gradients_averaged
from ..torch_private import is_flattened
from .buffers import Buffers, remove_hooks
from .forwards import Listener, WeakHook
from .owners import calling_module, calling_stage
from .parameters import Parameters, read_again
from .sources import Source


class FollowedModel(Listener):
    """The model as it is now. Telling that nothing has changed costs nanoseconds a parameter.

    Attributes:
        is_watched: whether `end_step` has anything to do.
    """

    def __init__(self, source: Source, parameters: Parameters) -> None:
        self.source, self.buffers = source, Buffers()
        self.parameters = self._as_read = parameters
        self._steps, self._is_outdated = 0, False
        self._has_seen_pass = self._knows_layout = False
        # Whether each DDP's latest training pass was outside `no_sync`.
        self._is_synced: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()
        self._hooks: list[Any] = []
        weakref.finalize(self, remove_hooks, self._hooks)
        # For each module that has been called, which of the modules with buffers are inside it.
        self._inside: WeakKeyDictionary[nn.Module, frozenset[int]] = WeakKeyDictionary()
        self._note_structure()

    def follow(self, *, force: bool = False) -> None:
        """Read the model again, unless it is known to be unchanged."""
        source = self.source
        if (
            force
            or self._is_outdated
            or not _C.has_contents(self._containers, self._contents)
            or (self._group_policies and self._group_policies != source.group_policies())
        ):
            self.parameters = self._as_read = read_again(source, self._as_read)
            self._note_structure()
        holders = self._as_read.local.holders
        if holders.ddps:
            are_averaged = all(
                are_gradients_averaged(x) and self._is_synced[x] for x in holders.ddps
            )
            self.parameters = self._as_read if are_averaged else self._as_read.without_replicas
        if holders.unplaced and self.parameters.settings.group is None:
            raise ValueError(
                "FSDP1 shards these parameters, and the Clipper has not seen their module run; "
                "construct it from the FSDP module, or before the first forward pass"
            )

    def _note_structure(self) -> None:
        source, local = self.source, self.parameters.local
        known = len(source.owners.modules)
        source.owners.look_for(
            local.holders.unplaced if source.module is not None else source.read().values()
        )
        self._is_outdated = len(source.owners.modules) > known
        self._containers: list[Any] = source.containers()
        self._contents = _C.contents_of(self._containers)
        self._group_policies = source.group_policies()
        for ddp in self._as_read.local.holders.ddps:
            self._watch(ddp)
        self._read_buffers()
        self._listen_if_needed()

    def _watch(self, ddp: Any) -> None:
        """DDP's own flags do not tell `no_sync` from an evaluation that came after backward."""
        if ddp not in self._is_synced:
            self._is_synced[ddp] = ddp.require_backward_grad_sync
            self._hooks.append(ddp.register_forward_pre_hook(WeakHook(self._before_ddp)))

    def _before_ddp(self, ddp: Any) -> None:
        if torch.is_grad_enabled():
            self._is_synced[ddp] = ddp.require_backward_grad_sync

    def _read_buffers(self) -> None:
        self.buffers.read(self.source.modules())
        self._inside.clear()

    def _listen_if_needed(self) -> None:
        missing = self.source.owners.missing or self._may_find_layout()
        self.is_watched = bool(missing or self.buffers.all)
        self.listen(bool(missing or self.buffers.saved))

    def _may_find_layout(self) -> bool:
        """Whether to ask the first step's passes what runs the model, which has no link to that."""
        return not self._knows_layout and dist.is_initialized()

    def _find_layout(self, module: nn.Module) -> None:
        source = self.source
        if source.stage is None and (stage := calling_stage(self.parameters.pipeline.items)):
            source.stage, self._is_outdated = stage, True
        if source.module is not None and module not in self._inside:  # a wrapper may be around it
            ddps = [m for m in module.modules() if isinstance(m, DistributedDataParallel)]
            around = {id(p) for ddp in ddps if ddp not in self._is_synced for p in ddp.parameters()}
            own = source.module.parameters()
            source.owners.look_for(p for p in own if is_flattened(p) or id(p) in around)

    def adopt(self, modules: list[nn.Module]) -> bool:
        """Take those of these modules as owners that hold parameters without one."""
        if claimed := [module for module in modules if self.source.owners.claim(module)]:
            self._is_outdated = self.is_watched = True
            self._read_buffers()
        return bool(claimed)

    def before_forward(self, module: nn.Module, *, is_eager: bool) -> bool:
        self._has_seen_pass = True
        if self._may_find_layout():
            self._find_layout(module)
        is_new = module not in self._inside
        is_sought = is_new and is_eager and self.source.owners.missing
        is_claimed = is_new and self.adopt(
            [*([calling_module(module)] if is_sought else ()), module]
        )
        if is_new:
            self._inside[module] = self.buffers.held_by(module)
        # Evaluation is no part of a step, and what is written after it must still be saved.
        is_training = module.training or torch.is_grad_enabled()
        if not (is_eager and is_training and (self._inside[module] or is_claimed)):
            return False
        if not _C.has_contents(self._containers, self._contents):
            self.buffers.read(self.source.modules())
        self.buffers.before_forward(self._inside[module])
        return True

    def after_forward(self) -> None:
        self.buffers.after_forward()

    def end_step(self, skipped: torch.Tensor) -> None:
        """Restore the buffers if the step was skipped, and get ready for the next forward pass."""
        if self.buffers.all:
            self.buffers.end_step(skipped)
        if self._steps:  # the first step's passes may have run before the Clipper was there
            self.source.owners.give_up_on_used()
        self._steps += 1
        self._knows_layout = self._has_seen_pass or self._steps > 1
        self._listen_if_needed()
