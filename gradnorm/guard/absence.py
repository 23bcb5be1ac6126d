"""Joins the guard's all-reduce for a rank whose program has left the step out.

`if loss.isfinite(): optimizer.step()` does that on one rank, while DDP has given its NaN to all.
The others would wait for this one, and it for them in its next pass.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ..model.buffers import remove_hooks
from ..model.forwards import WeakHook
from ..stages.join import join_without_gradients
from ..stepping.step import Stepper
from ..torch_private import find_tensors, is_under_join, without_dynamo


class Absence:
    """Gives each averaged backward pass one all-reduce: in the step, or else in the next pass.

    Backward is the one thing that DDP makes all ranks do together.
    """

    def __init__(self, stepper: Stepper, ddp: Any) -> None:
        self._stepper, self.owes_all_reduce = stepper, False
        self._hooks = [
            ddp.register_forward_pre_hook(WeakHook(self._before_forward)),
            ddp.register_forward_hook(WeakHook(self._after_forward, with_output=True)),
        ]
        weakref.finalize(self, remove_hooks, self._hooks)

    @without_dynamo
    def _before_forward(self, ddp: Any) -> None:
        if not (self.owes_all_reduce and ddp.training and torch.is_grad_enabled()):
            return
        self.owes_all_reduce, parameters = False, self._stepper.model.parameters
        if (terms := self._stepper.latest_terms) and not is_under_join(ddp):
            groups = parameters.pipeline.groups()
            join_without_gradients(groups, terms, near=parameters.device, failed=False)

    @without_dynamo
    def _after_forward(self, ddp: nn.Module, output: Any) -> None:
        alive = weakref.ref(self)

        def in_backward(_: Tensor) -> None:
            if absence := alive():
                absence.owes_all_reduce = True

        for tensor in find_tensors(output) if ddp.require_backward_grad_sync else ():
            if tensor.grad_fn is not None:
                tensor.register_hook(in_backward)
