"""Averages fp32 gradients for DistributedDataParallel.

DDP's own reducer keeps buckets in the parameters' dtype and refuses gradients of any other. This
one takes its place, and likewise reduces buckets while backward is still running.

Ranks may use different parameters, in different orders and more than once, but they all run the
same collectives: every bucket once, in order, and then again those that any rank reported in the
last bucket as having received a gradient after they had left.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from .. import torch_private
from ..tensors import is_capturing
from ..torch_private import AFTER_FORWARD

_ALIGNMENT = 4  # elements, so that the kernels can read each gradient 16 bytes at a time


class _Bucket:
    def __init__(self, parameters: list[nn.Parameter], dtype: torch.dtype) -> None:
        self.parameters, self.dtype = parameters, dtype
        self.sizes = [-(-p.numel() // _ALIGNMENT) * _ALIGNMENT for p in parameters]
        self.strides = [torch.empty_like(p, device="meta").stride() for p in parameters]
        self.reset()

    def reset(self) -> None:
        self.waiting = set(map(id, self.parameters))
        self.streams: set[torch.Stream] = set()  # on which its gradients were accumulated
        self.work: Any = None
        self.late = False  # a gradient came after the bucket had left
        self.absent: list[int] = []
        self.flags: Any = None  # whether any rank holds each gradient, and then `extra_flags`

    def launch(self, group: "dist.ProcessGroup", extra_flags: Sequence[bool] = ()) -> None:
        """Start the all-reduce. The gradients move into its buffer, so there is no second copy."""
        flags = [*(p.grad is not None for p in self.parameters), *extra_flags]
        count, device = len(self.parameters), self.parameters[0].device
        here: Any = torch.accelerator.current_stream(device) if self.streams else None
        for stream in self.streams - {here}:
            here.wait_stream(stream)
        flat = torch.zeros(sum(self.sizes) + len(flags), dtype=self.dtype, device=device)
        *parts, self.flags = flat.split([*self.sizes, len(flags)])
        self.flags[:count].fill_(1)
        self.absent = [at for at in range(count) if not flags[at]]
        for at in self.absent:
            self.flags[at].zero_()
        for at, flag in enumerate(extra_flags, count):
            if flag:
                self.flags[at].fill_(1)
        views = [
            part.as_strided(p.shape, s) for part, p, s in zip(parts, self.parameters, self.strides)
        ]
        held = [
            (view, p.grad.to_dense())
            for view, p in zip(views, self.parameters)
            if p.grad is not None
        ]
        if held:
            torch_private.foreach_copy(
                [view for view, _ in held], [gradient for _, gradient in held]
            )
        for stream in self.streams - {here}:  # they would reuse the old gradients' memory too soon
            stream.wait_stream(here)
        for view, parameter in zip(views, self.parameters):
            parameter.grad = view
        self.work = dist.all_reduce(flat.div_(group.size()), group=group, async_op=True)

    def finish(self) -> None:
        self.work.wait()
        if self.absent:
            if is_capturing():
                raise RuntimeError("a CUDA graph cannot hold DDP's search for unused parameters")
            held = self.flags.tolist()
            for at in self.absent:
                if not held[at]:  # unused on every rank
                    self.parameters[at].grad = None

    def extra_flags(self) -> list[float]:
        return list(self.flags[len(self.parameters) :].tolist())


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()


def _weakly(method: Callable[..., None], *args: Any) -> Callable[[Any], None]:
    """Make a hook that holds the method weakly, since no cycle through a hook is collected."""
    reference = weakref.WeakMethod(method)

    def hook(value: Any) -> None:
        if (alive := reference()) is not None:
            alive(*args, value)

    return hook


class Reducer:
    def __init__(self, ddp: DistributedDataParallel, on_change: Callable[[], None]) -> None:
        self._ddp, self._on_change = ddp, on_change
        self._armed = self._running = self._accumulates = False
        self._launched = 0
        self._buckets: list[_Bucket] = []
        self._handles: list[RemovableHandle] = []
        self.remove_hooks = weakref.finalize(self, _remove, self._handles)
        self.read_parameters()

    def read_parameters(self) -> None:
        """Fill the buckets with the parameters that are trainable now."""
        _remove(self._handles)
        self._parameters = list(self._ddp.module.parameters())
        self._trainable = [parameter.requires_grad for parameter in self._parameters]
        self._buckets, self._running, self._launched = [], False, 0
        filling: dict[tuple[torch.device, torch.dtype], list[nn.Parameter]] = defaultdict(list)
        sizes: dict[tuple[torch.device, torch.dtype], int] = defaultdict(int)
        # Backward meets the parameters in reverse order, and the buckets fill in that order.
        for parameter in reversed(torch_private.averaged_parameters(self._ddp)):
            key = parameter.device, parameter.grad_dtype or parameter.dtype
            filling[key].append(parameter)
            sizes[key] += parameter.numel() * key[1].itemsize
            if sizes[key] >= self._ddp.bucket_bytes_cap:
                self._buckets.append(_Bucket(filling.pop(key), key[1]))
                del sizes[key]
        self._buckets += [_Bucket(rest, dtype) for (_, dtype), rest in filling.items()]
        for at, bucket in enumerate(self._buckets):
            before, after = _weakly(self._before_accumulating, at), _weakly(self._on_ready, at)
            for parameter in bucket.parameters:
                self._handles.append(parameter.register_hook(before))
                self._handles.append(parameter.register_post_accumulate_grad_hook(after))

    def after_forward(self, output: Any) -> Any:
        if torch.is_grad_enabled():
            self._armed = False  # until DDP asks for a reduction, which it does not under no_sync
        output = getattr(type(self._ddp), AFTER_FORWARD)(self._ddp, output)
        if self._armed:
            for tensor in torch_private.find_tensors(output):
                if tensor.requires_grad:
                    tensor.register_hook(_weakly(self._start))
        return output

    def _start(self, _: object = None) -> None:
        if not self._running:
            self._running = True
            # autograd.grad, as for a gradient penalty, accumulates nothing and needs no average.
            self._accumulates = torch_private.is_accumulating_backward()
            self._finish_after_backward()

    def _finish_after_backward(self, _: object = None) -> None:
        torch_private.autograd_engine.queue_callback(self._finish)

    def _before_accumulating(self, at: int, _: Tensor) -> None:
        if work := self._buckets[at].work:  # a weight that two checkpointed segments share
            work.wait()

    @torch.no_grad()
    def _on_ready(self, at: int, parameter: Tensor) -> None:
        if self._armed:
            self._start()  # if the loss does not come from an output in which a tensor was found
        if not self._running:
            return
        self._accumulates = True
        self._buckets[at].waiting.discard(id(parameter))
        if not parameter.is_cpu:
            self._buckets[at].streams.add(torch.accelerator.current_stream(parameter.device))
        self._buckets[at].late = at < self._launched
        # Buckets leave in a fixed order, since ranks may fill them in different ones.
        while self._launched < len(self._buckets) - 1 and not self._buckets[self._launched].waiting:
            self._buckets[self._launched].launch(self._ddp.process_group)
            self._launched += 1

    @torch.no_grad()
    def _finish(self) -> None:
        if not self._running or self._postpone():
            return
        self._running = False
        if not (self._accumulates and self._buckets):
            return
        group, (*early, last) = self._ddp.process_group, self._buckets
        for bucket in early[self._launched :]:
            bucket.launch(group)
        last.launch(group, extra_flags=[bucket.late for bucket in early])
        for bucket in self._buckets:
            bucket.finish()
        again = [bucket for bucket, late in zip(early, last.extra_flags()) if late] if early else []
        for bucket in again:  # a rank holds the mean and its late part, so this mean is the whole
            bucket.launch(group)
        for bucket in again:
            bucket.finish()
        self._armed &= torch_private.current_autograd_node() is not None  # an outer pass may go on
        self._reset()

    def _postpone(self) -> bool:
        """Wait for the outer backward pass, if reentrant checkpointing has nested this one."""
        outer = torch_private.current_autograd_node()
        following = [] if outer is None else [node for node, _ in outer.next_functions if node]
        handles: list[RemovableHandle] = []

        def resume(_: object) -> None:
            _remove(handles)
            self._finish_after_backward()

        handles += [node.register_prehook(resume) for node in following]
        return bool(handles)

    def disarm(self) -> None:
        """Forget a forward pass that had no backward pass, now that another DDP has taken over."""
        self._armed = False

    def _reset(self) -> None:
        self._running, self._launched = False, 0
        for bucket in self._buckets:
            bucket.reset()

    # What DDP calls on its reducer and its logger.

    def _rebuild_buckets(self) -> None:
        if self._trainable != [parameter.requires_grad for parameter in self._parameters]:
            self._on_change()
            self.read_parameters()

    def prepare_for_backward(self, outputs: object) -> None:
        if len(self._buckets) > 1 and is_capturing():
            raise RuntimeError(
                "with several buckets, MasterGrads ends each backward pass in a host sync, which a "
                "CUDA graph cannot hold; give DDP a bucket_cap_mb that fits all fp32 gradients"
            )
        self._armed = True
        in_backward = torch_private.current_backward_id() >= 0  # a checkpoint is being recomputed
        if self._running and not in_backward:  # the last backward pass ended in an error
            self._reset()

    def _nothing(self) -> None: ...

    prepare_for_forward = _delay_all_reduce = set_runtime_stats_and_log = _nothing

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"under MasterGrads, DDP takes no communication hook and no join ({name})"
        )


def _post_forward(ddp: DistributedDataParallel, output: Any) -> Any:
    """Replace DDP's method. A copy of DDP keeps this one, but starts with torch's reducer."""
    if isinstance(ddp.reducer, Reducer):
        return ddp.reducer.after_forward(output)
    return getattr(type(ddp), AFTER_FORWARD)(ddp, output)


def require_plain(ddp: DistributedDataParallel) -> None:
    torch_private.require_members(ddp, torch_private.DDP_MEMBERS, "MasterGrads")
    if ddp.mixed_precision or torch_private.has_custom_averaging(ddp):
        raise ValueError(
            "MasterGrads averages the gradients itself, in fp32, so DDP must have no communication "
            "hook, mixed precision, delayed all-reduce or Python reducer of its own"
        )


def take_over(ddp: DistributedDataParallel, on_change: Callable[[], None]) -> None:
    """Replace DDP's reducer. `on_change` is called when a parameter was frozen or unfrozen."""
    if isinstance(ddp.reducer, Reducer):
        return
    require_plain(ddp)
    torch_private.remove_ddp_hooks(ddp)
    reducer = Reducer(ddp, on_change)
    vars(ddp).update({AFTER_FORWARD: partial(_post_forward, ddp)}, reducer=reducer, logger=reducer)


def give_back(ddp: DistributedDataParallel) -> None:
    if isinstance(ddp.reducer, Reducer):
        ddp.reducer.remove_hooks()
        del vars(ddp)[AFTER_FORWARD]
        torch_private.rebuild_reducer(ddp)
