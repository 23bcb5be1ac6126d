"""Around any optimizer's step, the masters follow the model, and then the model the masters."""

from collections.abc import Callable
from functools import cache, partial
from operator import ne
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..tensors import stepped_parameters
from ..torch_private import check_in_compiled_autograd
from .optimizer_state import mark, unmark, wrap_state_dicts
from .weight import (
    begin_step,
    by_model_weight,
    copy_to_model,
    end_step,
    follow_model,
    master_types,
    masters_held_by,
    reconcile,
    writes_since_agreed,
)


def _require_masters(optimizer: Optimizer) -> None:
    for parameter in stepped_parameters([optimizer]):
        if type(parameter) in master_types:
            if vars(parameter)["removed"]:
                raise RuntimeError(
                    "this optimizer holds the masters of a MasterGrads that was removed, so it "
                    "would not train the model; construct a new one from model.parameters()"
                )
        elif id(parameter) in by_model_weight and parameter.grad is not None:
            raise ValueError(
                f"the optimizer holds a {parameter.dtype} parameter of shape "
                f"{list(parameter.shape)} that has an fp32 master; give it the master, from "
                "MasterGrads.named_parameters(), instead"
            )


def check_masters(optimizer: Optimizer) -> None:
    """Raise now whatever the hook before this optimizer's step would raise."""
    if by_model_weight:
        _require_masters(optimizer)
        reconcile(masters_held_by(optimizer))


def _then_begin(
    closure: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_then_begin)(closure, optimizer, *args, **kwargs)
    reconcile(masters := masters_held_by(optimizer))  # a second call may follow an update
    loss = closure(*args, **kwargs)
    follow_model(masters)
    unmark(optimizer, masters)
    begin_step(masters)
    return loss


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling():  # which sees neither a master's type nor its version
        return torch.compiler.disable(_before_step)(optimizer, args, kwargs)
    if not by_model_weight:
        return None
    _require_masters(optimizer)
    if not (masters := masters_held_by(optimizer)):
        return None
    follow_model(masters, use=True)
    # With a closure, the update begins once that has run the model and made the gradients.
    if callable(closure := kwargs.get("closure")):
        return args, kwargs | {"closure": partial(_then_begin, closure, optimizer)}
    if len(args) > 1 and callable(args[1]):
        return (args[0], partial(_then_begin, args[1], optimizer), *args[2:]), kwargs
    unmark(optimizer, masters)
    begin_step(masters)
    return None


def _after_step(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_after_step)(optimizer)
    if not (masters := masters_held_by(optimizer)):
        return None
    stale = masters
    if getattr(optimizer, "writes_model_weights", False):
        # The weights are current, unless a hook or a subclass has written a master once more.
        stale = [master for master in masters if ne(*writes_since_agreed(master))]
    copy_to_model(stale)
    end_step(masters)
    mark(optimizer, masters, stepped=True)


def _refuse_compiled_autograd(leaf: Tensor) -> None:
    if by_model_weight and leaf.dtype.itemsize == 2 and leaf.grad_dtype is torch.float32:
        raise RuntimeError(
            "compiled autograd cannot give a half-precision parameter the fp32 gradient of "
            "MasterGrads; turn compiled autograd off, and compile the model alone"
        )


@cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    wrap_state_dicts()
    check_in_compiled_autograd(_refuse_compiled_autograd)
