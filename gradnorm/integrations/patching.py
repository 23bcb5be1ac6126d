"""Puts a function in the place of a trainer's own, where the trainer has no extension point."""

import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple, TypeVar, cast

from . import silence
from .safeguards import require_hook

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


def _rebind(name: str, old: Any, new: Any, *, keep: str = "") -> None:
    for module_name, loaded in list(sys.modules.items()):
        if (
            issubclass(type(loaded), ModuleType)  # a cffi library only claims to be one
            and module_name != keep
            and object.__getattribute__(loaded, "__dict__").get(name) is old
        ):
            setattr(loaded, name, new)


def function_swaps(home: str, *replacements: Callable[..., Any]) -> list[Swap]:
    """Swap the functions of these names in `home`, and wherever they have been imported."""
    module = import_module(home)
    return [function_swap(ours, require_hook(module, ours.__name__, ours)) for ours in replacements]


def function_swap(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Swap:
    originals[ours] = theirs
    return Swap(
        make=partial(_rebind, ours.__name__, theirs, ours),
        undo=partial(_rebind, ours.__name__, ours, theirs, keep=ours.__module__),
    )


def attribute_swaps(owner: Any, *replacements: Callable[..., Any]) -> list[Swap]:
    """Swap the methods of these names in a class."""
    swaps = []
    for ours in replacements:
        theirs = originals[ours] = require_hook(owner, ours.__name__, ours)
        make, undo = (partial(setattr, owner, ours.__name__, each) for each in (ours, theirs))
        swaps.append(Swap(make, undo))
    return swaps


@contextmanager
def overriding(owner: Any, attributes: dict[str, Any]) -> Iterator[None]:
    """Set attributes on one object or module, for the length of the block."""
    members = vars(owner)
    before = {name: members[name] for name in attributes if name in members}
    members.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del members[name]
        members.update(before)
