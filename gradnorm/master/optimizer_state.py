"""Carries the masters in their optimizer's state_dict, so that a usual checkpoint holds them."""

import sys
from collections.abc import Sequence
from functools import cache, wraps
from typing import Any

from torch import Tensor
from torch.optim import SGD, Optimizer

from .weight import Master, master_types, masters_held_by, reconcile, uncounted

# In a parameter's state this holds None, which a state_dict replaces by the master. The key has to
# be there, since torch.distributed.checkpoint loads only the keys of a flat state that it finds.
KEY = "gradnorm_master"


def mark(optimizer: Optimizer, masters: Sequence[Master], *, stepped: bool = False) -> None:
    """Put the key in the masters' states. Adam takes any state that is not empty for its own."""
    states, takes_any = optimizer.state, isinstance(optimizer, SGD)
    for master in masters:
        if own := states.get(master):
            own[KEY] = None
        elif takes_any or (stepped and master.grad is not None):
            states.setdefault(master, {})[KEY] = None


def unmark(optimizer: Optimizer, masters: Sequence[Master]) -> None:
    """Before a step, empty the states that hold the key alone, for the optimizer to fill."""
    for master in masters:
        own = optimizer.state.get(master, ())
        if len(own) == 1 and master.grad is not None:
            own.pop(KEY, None)


def _add_masters(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    states = state_dict["state"]
    for group, saved in zip(optimizer.param_groups, state_dict["param_groups"]):
        for parameter, index in zip(group["params"], saved["params"]):
            if KEY in states.get(index, ()) and type(parameter) in master_types:
                states[index] = states[index] | {KEY: uncounted(parameter)}


def _take_masters(optimizer: Optimizer, masters: Sequence[Master]) -> None:
    """Move the loaded values into the masters, and leave the model as it is.

    The model may be loaded before or after. Where it then disagrees, the next step follows it.
    """
    loaded = [(master, (optimizer.state.get(master) or {}).get(KEY)) for master in masters]
    mark(optimizer, masters)
    found = [(master, values) for master, values in loaded if isinstance(values, Tensor)]
    for master, values in found:
        if values.shape != master.shape:
            raise ValueError(
                f"this optimizer state is for a parameter of shape {list(values.shape)}, "
                f"not {list(master.shape)}"
            )
    for master, _ in found:
        master.unused = False
    reconcile(masters, loading=True)
    for master, values in found:
        uncounted(master).copy_(values.detach())


@cache
def _let_older_checkpoints_load(planner: Any) -> None:
    """torch.distributed.checkpoint refuses a checkpoint that lacks a key, as older ones do this."""
    set_up = planner.set_up_planner

    @wraps(set_up)
    def set_up_planner(self: Any, *args: Any, **kwargs: Any) -> None:
        set_up(self, *args, **kwargs)
        saved = self.metadata.state_dict_metadata if self.metadata else self.state_dict
        for name in [name for name in self.state_dict if str(name).endswith(f".{KEY}")]:
            if name not in saved:
                del self.state_dict[name]

    planner.set_up_planner = set_up_planner


def wrap_state_dicts() -> None:
    """torch has no hook for all optimizers, and a new one is loaded before any step shows it."""
    save, load = Optimizer.state_dict, Optimizer.load_state_dict

    @wraps(save)
    def state_dict(self: Optimizer) -> dict[str, Any]:
        if not (masters := masters_held_by(self)):
            return save(self)
        reconcile(masters)
        mark(self, masters)
        if module := sys.modules.get("torch.distributed.checkpoint"):
            _let_older_checkpoints_load(module.DefaultLoadPlanner)
        with self.register_state_dict_post_hook(_add_masters, prepend=True):
            return save(self)

    @wraps(load)
    def load_state_dict(self: Optimizer, state_dict: dict[str, Any]) -> None:
        if not (masters := masters_held_by(self)):
            return load(self, state_dict)
        with self.register_load_state_dict_post_hook(
            lambda _: _take_masters(self, masters), prepend=True
        ):
            return load(self, state_dict)

    Optimizer.state_dict = state_dict  # type: ignore[method-assign]
    Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign]
