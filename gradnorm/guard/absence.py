"""Joins the guard's all-reduce for a rank whose program has left the step out.

`if loss.isfinite(): optimizer.step()` does that on one rank, while backward has given its NaN to
all. The others would wait for this one, and it for them in its next collective.

So each backward pass that all ranks take together leaves a debt of one all-reduce. The step pays
it, or else the next forward pass or collective does. Between micro-batches all ranks pay in that
way, which does no harm as long as they do so alike. So nothing here may depend on when an optimizer
or a model is freed.
"""

import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..model.buffers import remove_hooks
from ..model.forwards import WeakHook
from ..stages.join import Groups, Terms, join_without_gradients
from ..tensors import is_capturing
from ..torch_private import (
    current_backward_id,
    find_tensors,
    is_accumulating_backward,
    is_coalescing,
    is_under_join,
    watch_collectives,
    without_dynamo,
)
from ..tracing import is_traced


class Debt:
    """The all-reduce that the step of some parameters of a module owes to the other ranks.

    Attributes:
        join: the groups, terms and device of the latest step's all-reduce.
        groups: those that the latest backward pass has reduced over.
        collectives: those of the program since that pass, or None once a step has followed it.
        most_before_step: the most of them that any step has come after.
    """

    def __init__(self, debts: "Debts", module: nn.Module, parameters: set[int]) -> None:
        self._debts, self.parameters = debts, parameters
        self.world, self.thread = weakref.ref(dist.group.WORLD), threading.get_ident()
        self.join: tuple[Groups, Terms, torch.device] | None = None
        self.groups: set[Any] = set()
        self.collectives: int | None = None
        self.most_before_step = 0
        self.hooks = [
            module.register_forward_pre_hook(WeakHook(self._before_forward), prepend=True),
            module.register_forward_hook(WeakHook(self._after_forward, with_output=True)),
        ]

    @without_dynamo
    def _before_forward(self, module: Any) -> None:
        # One rank may evaluate by itself, unless DDP is about to broadcast the buffers.
        broadcasts = (
            isinstance(module, DistributedDataParallel) and module.will_sync_module_buffers()
        )
        if broadcasts or (module.training and torch.is_grad_enabled()):
            self._debts.pay_up_to(self)

    @without_dynamo
    def _after_forward(self, module: Any, output: Any) -> None:
        is_ddp = isinstance(module, DistributedDataParallel)
        if is_ddp and (is_under_join(module) or not module.require_backward_grad_sync):
            return

        known = [module.process_group] if is_ddp else []  # DDP reduces in C++, out of sight

        def in_backward(_: Tensor) -> None:
            if not is_accumulating_backward():  # one rank may call `autograd.grad` by itself
                return
            if self.join and self not in self._debts.unpaid:
                self.groups = set(known)
                self._debts.unpaid.add(self)
            self.collectives = 0

        for tensor in find_tensors(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(in_backward)

    def has_joined_all_ranks(self) -> bool:
        """Whether the pass reduced over the world, or along each dimension of a mesh of it."""
        if self.world() is not dist.group.WORLD:  # the program has begun a new one
            return False
        sizes = [group.size() for group in self.groups]
        if dist.get_world_size() in sizes:
            return True
        lines = {frozenset(dist.get_process_group_ranks(group)) for group in self.groups}
        cross_only_here = len({*chain(*lines)}) == 1 + sum(len(each) - 1 for each in lines)
        return cross_only_here and math.prod(map(len, lines)) == dist.get_world_size()


class Debts:
    """The debts of this process. They are paid in the order of their first steps.

    Attributes:
        unpaid: those whose backward pass has run.
    """

    def __init__(self) -> None:
        self.unpaid: set[Debt] = set()
        self._of_module: weakref.WeakKeyDictionary[nn.Module, list[Debt]]
        self._of_module = weakref.WeakKeyDictionary()
        self._in_order: weakref.WeakValueDictionary[int, Debt] = weakref.WeakValueDictionary()
        self._numbers, self._is_busy = count(), False
        self._stop_watching: Callable[[], None] | None = None

    def add(self, module: nn.Module, parameters: set[int]) -> Debt:
        """Return a debt that lasts until the module is freed, or another has these parameters."""
        self._stop_watching = self._stop_watching or watch_collectives(self._before_collective)
        own = self._of_module.setdefault(module, [])
        for old in [each for each in own if each.parameters & parameters]:
            self.cancel(old)
            own.remove(old)
        self._in_order[next(self._numbers)] = debt = Debt(self, module, parameters)
        own.append(debt)
        return debt

    def cancel(self, debt: Debt) -> None:
        remove_hooks(debt.hooks)
        self.unpaid.discard(debt)
        debt.join = None

    def close(self) -> None:
        for debt in [*self._in_order.values()]:
            self.cancel(debt)
        if self._stop_watching:
            self._stop_watching()

    @contextmanager
    def paid_by_step(self, debt: Debt) -> Iterator[None]:
        self.unpaid.discard(debt)
        debt.most_before_step = max(debt.most_before_step, debt.collectives or 0)
        debt.collectives = None
        self.pay_up_to(debt)
        with self._busy():
            yield

    @contextmanager
    def _busy(self) -> Iterator[None]:
        """The guard's own collectives are not the program's."""
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False

    def pay_up_to(self, last: Debt) -> None:
        if not self.unpaid or current_backward_id() >= 0 or is_capturing() or is_traced():
            return
        for debt in [*self._in_order.values()]:
            is_due = debt in self.unpaid and debt.has_joined_all_ranks()
            self.unpaid.discard(debt)
            if is_due and debt.join:
                with self._busy():
                    join_without_gradients(*debt.join[:2], near=debt.join[2], failed=False)
            if debt is last:
                break

    @without_dynamo
    def _before_collective(self, name: str, group: "dist.ProcessGroup") -> None:
        if current_backward_id() >= 0:
            for debt in [*self.unpaid] if "reduce" in name else ():
                debt.groups.add(group)
            return
        # Only a collective of all ranks, in the thread that trains, has one place on all.
        is_everywhere = dist.is_initialized() and group.size() == dist.get_world_size()
        if self._is_busy or is_coalescing() or not is_everywhere:
            return
        for debt in [*self._in_order.values()]:
            if debt.collectives is not None and debt.thread == threading.get_ident():
                debt.collectives += 1
                if debt in self.unpaid and debt.collectives > debt.most_before_step:
                    self.pay_up_to(debt)
