"""Averages fp32 gradients for DistributedDataParallel.

DDP's own reducer keeps buckets in the parameters' dtype and refuses gradients of any other. This
one takes its place, and likewise reduces buckets while backward is still running.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _find_tensors

Hook = Callable[[Tensor], None]
SetGrad = Callable[[nn.Parameter, Tensor | None], None]
_ALIGNMENT = 4  # elements, so that the kernels can read each gradient 16 bytes at a time


def around_accumulation(owner: nn.Module, parameter: Tensor, before: Hook, after: Hook) -> None:
    """Hooks that go with their owner. The collector cannot see the cycles that they close."""
    for hook in (
        parameter.register_hook(before),
        parameter.register_post_accumulate_grad_hook(after),
    ):
        weakref.finalize(owner, hook.remove)


class _Bucket:
    def __init__(self, parameters: list[nn.Parameter], dtype: torch.dtype) -> None:
        self.parameters, self.dtype = parameters, dtype
        self.sizes = [-(-p.numel() // _ALIGNMENT) * _ALIGNMENT for p in parameters]
        self.strides = [torch.empty_like(p, device="meta").stride() for p in parameters]
        self.reset()

    def reset(self) -> None:
        self.waiting = set(map(id, self.parameters))
        self.work: Any = None
        self.stale = False
        self.absent: list[int] = []
        self.holders: Tensor | None = None

    def launch(self, group: "dist.ProcessGroup", set_grad: SetGrad) -> None:
        """The gradients move into one buffer and stay there, so there is never a second copy."""
        count, device = len(self.parameters), self.parameters[0].device
        flat = torch.zeros(sum(self.sizes) + count, dtype=self.dtype, device=device)
        *parts, self.holders = flat.split([*self.sizes, count])
        self.holders.fill_(1)
        views = [
            part.as_strided(p.shape, s) for part, p, s in zip(parts, self.parameters, self.strides)
        ]
        held = [
            (view, p.grad.to_dense())
            for view, p in zip(views, self.parameters)
            if p.grad is not None
        ]
        if held:
            torch._foreach_copy_([view for view, _ in held], [gradient for _, gradient in held])
        for at, (view, parameter) in enumerate(zip(views, self.parameters)):
            if parameter.grad is None:
                self.absent.append(at)
                self.holders[at].zero_()
            set_grad(parameter, view)
        self.work = dist.all_reduce(flat.div_(group.size()), group=group, async_op=True)

    def finish(self, set_grad: SetGrad) -> None:
        self.work.wait()
        if self.absent and self.holders is not None:
            holders = self.holders.tolist()
            for at in self.absent:
                if not holders[at]:  # unused on every rank
                    set_grad(self.parameters[at], None)
        self.reset()


class Reducer:
    def __init__(self, ddp: DistributedDataParallel, set_grad: SetGrad) -> None:
        self._group, self._set_grad = ddp.process_group, set_grad
        self._armed = self._running = False
        self._launched = 0
        self._buckets: list[_Bucket] = []
        filling: dict[tuple[torch.device, torch.dtype], list[nn.Parameter]] = defaultdict(list)
        sizes: dict[tuple[torch.device, torch.dtype], int] = defaultdict(int)
        for parameter in reversed(ddp._build_params_for_reducer()[0]):  # as backward will meet them
            key = parameter.device, torch.promote_types(parameter.dtype, torch.float32)
            filling[key].append(parameter)
            sizes[key] += parameter.numel() * key[1].itemsize
            if sizes[key] >= ddp.bucket_bytes_cap:
                self._buckets.append(_Bucket(filling.pop(key), key[1]))
                del sizes[key]
        self._buckets += [_Bucket(rest, dtype) for (_, dtype), rest in filling.items()]
        for bucket in self._buckets:
            hooks = partial(self._before_accumulating, bucket), partial(self._on_ready, bucket)
            for parameter in bucket.parameters:
                around_accumulation(ddp, parameter, *hooks)

    def after_forward(self, post_forward: Callable[[Any], Any], output: Any) -> Any:
        if torch.is_grad_enabled():
            self._armed = False  # until DDP asks for a reduction, which it does not under no_sync
        output = post_forward(output)
        if self._armed:
            for tensor in _find_tensors(output):
                if tensor.requires_grad:
                    tensor.register_hook(self._start)
        return output

    def _start(self, _: object = None) -> None:
        # Queued from an output's hook, this waits for the outermost backward pass. Reentrant
        # checkpointing runs the parameters' hooks in inner ones.
        if not self._running:
            self._running = True
            torch.autograd.Variable._execution_engine.queue_callback(self._finish)

    def _before_accumulating(self, bucket: _Bucket, _: Tensor) -> None:
        if bucket.work:  # a weight that two checkpointed segments share
            bucket.work.wait()
            bucket.stale = True

    @torch.no_grad()
    def _on_ready(self, bucket: _Bucket, parameter: Tensor) -> None:
        if self._armed and not self._running:
            self._start()  # the output is of a kind in which no tensor could be found
        if not self._running:
            return
        bucket.waiting.discard(id(parameter))
        # In a fixed order, since ranks may finish their buckets in different ones.
        while self._launched < len(self._buckets) and not self._buckets[self._launched].waiting:
            self._buckets[self._launched].launch(self._group, self._set_grad)
            self._launched += 1

    @torch.no_grad()
    def _finish(self) -> None:
        if all(len(bucket.waiting) == len(bucket.parameters) for bucket in self._buckets):
            self._running = False  # autograd.grad, as for a gradient penalty: backward is to come
            return
        for bucket in self._buckets:
            if bucket.stale or not bucket.work:  # the mean of means is the same mean
                bucket.launch(self._group, self._set_grad)
        for bucket in self._buckets:
            bucket.finish(self._set_grad)
        self._armed = self._running = False
        self._launched = 0

    # What DDP calls on its reducer and its logger.

    def prepare_for_backward(self, outputs: object) -> None:
        self._armed = True
        if self._running:  # the last backward pass ended in an error
            self._running, self._launched = False, 0
            for bucket in self._buckets:
                bucket.reset()

    def _nothing(self) -> None: ...

    prepare_for_forward = _rebuild_buckets = _delay_all_reduce = set_runtime_stats_and_log = (
        _nothing
    )

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"under MasterGrads, DDP takes no communication hook and no join ({name})"
        )


def take_over(ddp: DistributedDataParallel, set_grad: SetGrad) -> None:
    if isinstance(ddp.reducer, Reducer):
        return
    if (
        ddp._comm_hooks
        or ddp.mixed_precision
        or ddp._use_python_reducer
        or ddp._delay_all_reduce_params
    ):
        raise ValueError(
            "MasterGrads averages the gradients itself, in fp32, so DDP must have no communication "
            "hook, mixed precision, delayed all-reduce or Python reducer of its own"
        )
    ddp._remove_autograd_hooks()
    reducer = Reducer(ddp, set_grad)
    post_forward = partial(reducer.after_forward, ddp._post_forward)
    vars(ddp).update(reducer=reducer, logger=reducer, _post_forward=post_forward)
