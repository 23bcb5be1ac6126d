"""Puts a function in the place of a trainer's own, where the trainer has no extension point."""

import inspect
import logging
import re
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from . import silence

Function = TypeVar("Function", bound=Callable[..., Any])

logger = logging.getLogger("gradnorm")
originals: dict[Callable[..., Any], Callable[..., Any]] = {}  # by their replacements
all_calls: Counter[str] = Counter()  # what `gradnorm.install()` returns
installed: dict[str, "Integration"] = {}


class Swap(NamedTuple):
    """A change that has been checked, and not yet made."""

    make: Callable[[], None]
    undo: Callable[[], None]


class Integration:
    """The replacements for one trainer, which are made together or not at all."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.calls: Counter[str] = Counter()
        self._swaps: list[Swap] = []

    def count(self, function: str) -> None:
        if function not in self.calls:
            logger.info("%s's %s runs on gradnorm", self.name, function)
        self.calls[function] += 1
        all_calls[f"{self.name}.{function}"] += 1

    def counting(self, function: Function) -> Function:
        @wraps(function)
        def counted(*args: Any, **kwargs: Any) -> Any:
            self.count(function.__name__)
            return function(*args, **kwargs)

        return cast(Function, counted)

    def install(self, plan: Callable[[], list[Swap]]) -> Counter[str]:
        """`plan` raises if the installed version of the trainer does not fit."""
        if self.name not in installed:
            self._swaps = plan()
            self.calls.clear()
            if not installed:
                all_calls.clear()
            for swap in self._swaps:
                swap.make()
            installed[self.name] = self
            silence.start_watching(installed)
        return self.calls

    def uninstall(self) -> None:
        del installed[self.name]
        while self._swaps:
            self._swaps.pop().undo()
        if not installed:
            silence.stop_watching()


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    """Also through DeepSpeed's `instrument_w_nvtx`, which keeps the function as `func`."""
    signature = inspect.signature(function)
    if list(signature.parameters) == ["args", "kwargs"] and inspect.isfunction(function):
        return inspect.signature(inspect.getclosurevars(function).nonlocals.get("func", function))
    return signature


def require_hook(owner: Any, name: str, like: Callable[..., Any]) -> Any:
    """The attribute of `owner`, if it still takes the arguments that `like` does."""
    hook, wanted = getattr(owner, name, None), list(inspect.signature(like).parameters)
    if not callable(hook) or list(_signature(hook).parameters) != wanted:
        found = f"takes {_signature(hook)}" if callable(hook) else "does not exist"
        raise RuntimeError(
            f"gradnorm replaces {getattr(owner, '__name__', type(owner).__name__)}.{name}"
            f"({', '.join(wanted)}), but in the installed version that {found}. Nothing was changed"
        )
    return hook


def require_mention(module: str, *patterns: str) -> None:
    """That the module's source has these. It is read, since importing it may need a GPU."""
    spec = find_spec(module)
    source = Path(spec.origin).read_text("utf-8") if spec and spec.origin else ""
    for pattern in patterns:
        if not re.search(rf"\b{re.escape(pattern)}", source):
            lacks = f"call {pattern[:-1]}" if pattern.endswith("(") else f"have {pattern}"
            raise RuntimeError(
                f"in the installed version {module} does not {lacks}, which gradnorm relies on. "
                "Nothing was changed"
            )


def _rebind(name: str, old: Any, new: Any, *, keep: str = "") -> None:
    for module_name, loaded in list(sys.modules.items()):
        if (
            inspect.ismodule(loaded)
            and module_name != keep
            and object.__getattribute__(loaded, "__dict__").get(name) is old
        ):
            setattr(loaded, name, new)


def function_swaps(home: str, caller: str | None, *replacements: Callable[..., Any]) -> list[Swap]:
    """For the functions of these names in `home`, and wherever they have been imported.

    `caller` is the module that must still call them.
    """
    module = import_module(home)
    hooks = {ours: require_hook(module, ours.__name__, ours) for ours in replacements}
    if caller:
        require_mention(caller, *(f"{ours.__name__}(" for ours in replacements))
    return [function_swap(ours, theirs) for ours, theirs in hooks.items()]


def function_swap(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Swap:
    originals[ours] = theirs
    return Swap(
        make=partial(_rebind, ours.__name__, theirs, ours),
        undo=partial(_rebind, ours.__name__, ours, theirs, keep=ours.__module__),
    )


def attribute_swaps(owner: Any, *replacements: Callable[..., Any]) -> list[Swap]:
    """For the methods of these names in a class, or the functions in one module alone."""
    swaps = []
    for ours in replacements:
        theirs = originals[ours] = require_hook(owner, ours.__name__, ours)
        make, undo = (partial(setattr, owner, ours.__name__, each) for each in (ours, theirs))
        swaps.append(Swap(make, undo))
    return swaps


def replace(home: str, caller: str | None, *replacements: Callable[..., Any]) -> None:
    """Make the `function_swaps` for good."""
    for swap in function_swaps(home, caller, *replacements):
        swap.make()
