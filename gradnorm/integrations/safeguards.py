"""How every integration fails closed.

Before it changes anything, an integration checks the trainer with the `require_` functions. While
the trainer runs, a `Duty` or a `Gate` raises if a step was taken without gradnorm's part in it.
"""

import inspect
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch.optim import Optimizer


class Misfit(RuntimeError):
    """A trainer's version or setup does not work the way that its integration relies on."""


def _name_of(owner: Any) -> str:
    return getattr(owner, "__name__", type(owner).__name__)


def require_version(package: ModuleType, oldest: str) -> None:
    """Refuse releases before `oldest`. Later ones are judged by what they do."""
    found, wanted = ([*map(int, re.findall(r"\d+", v)[:2])] for v in (package.__version__, oldest))
    if found < wanted:
        raise Misfit(
            f"gradnorm needs {package.__name__} {oldest} or later, and {package.__version__} is "
            "installed. Nothing was changed"
        )


def require_attributes(owner: Any, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise Misfit(
                f"gradnorm relies on {_name_of(owner)}.{name}, which the installed version does "
                "not have. Nothing was changed"
            )


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    """Also looks through DeepSpeed's `instrument_w_nvtx`, which keeps the function as `func`."""
    signature = inspect.signature(function)
    if list(signature.parameters) == ["args", "kwargs"] and inspect.isfunction(function):
        return inspect.signature(inspect.getclosurevars(function).nonlocals.get("func", function))
    return signature


def require_hook(owner: Any, name: str, like: Callable[..., Any]) -> Any:
    """Return the attribute of `owner`, if it still takes the arguments that `like` does."""
    hook, wanted = getattr(owner, name, None), list(inspect.signature(like).parameters)
    if not callable(hook) or list(_signature(hook).parameters) != wanted:
        found = f"takes {_signature(hook)}" if callable(hook) else "does not exist"
        raise Misfit(
            f"gradnorm replaces {_name_of(owner)}.{name}({', '.join(wanted)}), but in the "
            f"installed version that {found}. Nothing was changed"
        )
    return hook


def overrides(item: object, base: type, *methods: str) -> bool:
    """Whether `item` runs other code than `base` in any of these, from its class or set on it."""
    return any(
        getattr(getattr(item, name), "__func__", None) is not getattr(base, name)
        for name in methods
        if hasattr(base, name) and hasattr(item, name)
    )


class Duty:
    """A hook of ours that the trainer must call before it goes on."""

    def __init__(self, trainer: str, hook: str, remedy: str) -> None:
        self._message = (
            f"{trainer} took a step without calling {hook}, so gradnorm's clip and check were "
            f"left out. {remedy}"
        )
        self.is_done = False

    def require(self) -> None:
        if not self.is_done:
            raise Misfit(self._message)

    def require_and_renew(self) -> None:
        """Check that the hook has run, and demand that it runs again before the next check."""
        self.require()
        self.is_done = False


class Gate:
    """Keeps an optimizer from stepping until `open()`, for trainers in which users can call it."""

    def __init__(self, optimizer: Optimizer, duty: Duty) -> None:
        self._duty = duty
        self._hooks = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(lambda *_: duty.require()),
        ]

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        # A closure may yet open the gate, so such a step can only be judged once it is over.
        if not any(map(callable, [*args[1:], *kwargs.values()])):
            self._duty.require()

    def open(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
