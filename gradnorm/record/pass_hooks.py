"""Hooks that measure each backward pass's gradients, before they are added up or reduced."""

import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from .. import _C, torch_private
from ..backends import chosen_backend, kernels_for, torch_ops
from ..stages.gather import gather
from ..stages.measure import measure
from ..tensors import device_of, dtensor_type, is_capturing, move

MOST_PASSES = 1024  # in one step

_will_execute = torch_private.find("torch._C._will_engine_execute_node", "micro_batches")


def _is_accumulating() -> bool:
    """Whether the running hook's gradient goes to `.grad`, and not to `torch.autograd.grad`."""
    node = torch_private.current_autograd_node()
    if isinstance(_will_execute, torch_private.Missing):
        _will_execute.fail()
    with suppress(RuntimeError):  # which is how it answers under torch.autograd.grad
        return bool(_will_execute(node))
    return False


class _PassEnd:
    """Calls `finish` when the outermost backward pass ends.

    Only autograd holds this object, so it is gone once the pass has ended or raised.
    """

    def __init__(self, finish: Callable[[], None]) -> None:
        self._finish, self._node_hook = finish, None
        self._queue()

    def _queue(self, *_: Any) -> None:
        if self._node_hook:
            self._node_hook.remove()
        torch_private.autograd_engine.queue_callback(self)

    def __call__(self) -> None:
        # Reentrant checkpointing runs a pass of its own inside a node of the outer one.
        if node := torch_private.current_autograd_node():
            self._node_hook = node.register_hook(self._queue)
        else:
            self._finish()


class PassMeter:
    """The norms of a step's passes so far. The device counts them, so a graph's replays count too.

    Attributes:
        figures: float64 [2, MOST_PASSES + 1], each pass's norm and the loss that was noted for it.
        count: int64 [1], the passes since `clear`.
        host_count: the same, without those that a CUDA graph has replayed.
        repeated: a slot that got two gradients in one pass, whose sum no hook sees.
    """

    def __init__(
        self, weights: list[Tensor], p: float, backend: str | None, device: torch.device
    ) -> None:
        self._p, self._backend_name = p, backend
        # Room for the norm of each chunk of each gradient, which may be fp32 for a narrower weight.
        self._chunks = [w.numel() * max(w.itemsize, 4) // _C.CHUNK_BYTES + 1 for w in weights]
        self.host_count, self.has_seen_pass = 0, False
        self.repeated: int | None = None
        self._seen: set[int] = set()
        self._end: Callable[[], _PassEnd | None] = lambda: None
        self._in_graphs: list[Tensor] = []  # kept alive, since replays write to them
        with torch.inference_mode(False):
            self.figures = torch.empty(2, MOST_PASSES + 1, dtype=torch.float64, device=device)
            self.count = torch.zeros(1, dtype=torch.int64, device=device)
            self._move_to(device)
        self.clear()

    def _move_to(self, device: torch.device) -> None:
        self.figures, self.count = move(self.figures, device), move(self.count, device)
        self._norms = self.figures.new_zeros(sum(self._chunks))
        self._outputs = self._norms.split(self._chunks)
        self._index = -1 if device.type == "cpu" else device.index
        self._kernels = None
        with suppress(RuntimeError):  # the backend may be meant for the gradients' final device
            self._kernels = kernels_for(chosen_backend(self._backend_name), device)
        if self._kernels and device != device_of(self._index):
            self._kernels = None
        is_native = device.type == "cpu" and self._kernels is kernels_for("cpu", device)
        self._on_cpu = [each.data_ptr() for each in self._outputs] if is_native else None

    def clear(self) -> None:
        self.figures.fill_(torch.nan)
        self.count.zero_()
        self.host_count, self.repeated = 0, None

    def note(self, loss: Tensor) -> None:
        """Keep the loss of the pass that comes next."""
        self._follow(loss.device)
        self.figures[1].index_copy_(0, self.count, move(loss, self.count.device).view(1))

    def _follow(self, device: torch.device) -> None:
        """Leave the CPU for a GPU that the model has moved to, since copying back would sync."""
        if self.count.is_cpu and device.type != "cpu":
            if is_capturing():
                raise RuntimeError("micro_batches needs one eager step before a CUDA graph")
            self._move_to(device)

    def hook(self, slot: int) -> Callable[[Tensor], None]:
        """Return a parameter's hook. It keeps no gradient, which autograd would have to copy."""

        def take(gradient: Tensor | None) -> None:
            if gradient is None or (self._end() is None and not self._begin(gradient.device)):
                return
            if slot in self._seen:
                self.repeated = slot
            self._seen.add(slot)
            if self._on_cpu and _C.measure_on_cpu(
                gradient, self._p, self._on_cpu[slot], torch.get_num_threads()
            ):
                return
            table = _C.gather_one((gradient,), False, False, self._p, 1)
            fits = table is not None and table.chunks <= self._chunks[slot]
            if fits and table and table.index == self._index and self._kernels:
                self._kernels.measure_chunks(table, self._p, self._outputs[slot])
            elif gradient.numel():
                norm = torch_ops.norm(gradient.detach(), self._p)
                self._outputs[slot][0] = move(norm, self._norms.device)

        return unserializable_hook(take)

    def _begin(self, device: torch.device) -> bool:
        if not _is_accumulating():
            return False
        self._follow(device)
        if self._seen:  # the last pass raised
            self._norms.zero_()
            self._seen.clear()
        self._end = weakref.ref(_PassEnd(self._finish))
        return True

    def _finish(self) -> None:
        if is_capturing():
            self._in_graphs += [self.figures, self.count, self._norms]
        total = move(measure(gather([self._norms], "auto"), self._p).total, self.count.device)
        self.figures[0].index_copy_(0, self.count, total.view(1))
        self.count.add_(1).clamp_(max=MOST_PASSES)
        self._norms.zero_()
        self._seen.clear()
        self._end = lambda: None
        self.host_count, self.has_seen_pass = self.host_count + 1, True


def fsdp2_modules(module: nn.Module | None) -> list[nn.Module]:
    """Return the modules that `fully_shard` was called on. It imports nothing."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [each for each in module.modules() if isinstance(each, kind)] if module else []


class PassHooks:
    """Puts a meter's hooks on the tensors that backward reaches, until this is collected.

    Attributes:
        unhooked: the slots of sharded parameters whose whole copy no forward pass has shown yet.
    """

    def __init__(self, meter: PassMeter, weights: list[Tensor], module: nn.Module | None) -> None:
        self._handles: list[Any] = []
        self.unhooked: set[int] = set()
        self._plain: list[Tensor] = []
        for slot, weight in enumerate(weights):
            if isinstance(weight, dtensor_type() or ()):
                self.unhooked.add(slot)
            else:
                _register(weight, meter.hook(slot), self._handles)
                self._plain.append(weight)
        self._attributes = list(map(vars, self._plain))
        slot_of = {id(weights[slot]): slot for slot in self.unhooked}
        for sharded in fsdp2_modules(module):
            places = [
                (held, name, slot_of[id(parameter)])
                for held in map(torch_private.parameter_dict_of, sharded.modules())
                for name, parameter in held.items()
                if id(parameter) in slot_of
            ]
            hook = partial(_hook_whole_copies, meter, places, self.unhooked, self._handles)
            self._handles.append(sharded.register_forward_pre_hook(torch.compiler.disable(hook)))

    def restore_swapped(self) -> bool:
        """Put the hooks back on weights that `module.to()` has swapped, and say if there were any.

        A swap leaves a tensor's hooks with its old data, and gives it a new dict of attributes.
        """
        if all(map(is_, map(vars, self._plain), self._attributes)):
            return False
        for weight, attributes in zip(self._plain, self._attributes):
            if vars(weight) is not attributes:
                torch_private.renew_tensor_hooks(weight)
        self._attributes = list(map(vars, self._plain))
        return True

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    __del__ = remove


def _register(weight: Tensor, hook: Callable[[Tensor], None], handles: list[Any]) -> None:
    """Hook a frozen parameter too, since it may be unfrozen later."""
    if (weight.is_floating_point() or weight.is_complex()) and not weight.is_inference():
        is_trained = weight.requires_grad
        handles.append(weight.requires_grad_().register_hook(hook))
        weight.requires_grad_(is_trained)


def _hook_whole_copies(
    meter: PassMeter, places: list[Any], unhooked: set[int], handles: list[Any], *_: Any
) -> None:
    """Run before forward, when FSDP2 has put whole copies in place. It keeps them for good."""
    for held, name, slot in places if unhooked else ():
        if slot in unhooked and not isinstance(held[name], dtensor_type()):
            _register(held[name], meter.hook(slot), handles)
            unhooked.remove(slot)
