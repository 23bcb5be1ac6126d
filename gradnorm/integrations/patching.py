"""Puts a function in the place of a trainer's own, where the trainer has no extension point."""

import inspect
import re
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

originals: dict[Callable[..., Any], Callable[..., Any]] = {}  # by their replacements


def require_hook(owner: Any, name: str, like: Callable[..., Any]) -> Any:
    """The attribute of `owner`, if it still takes the arguments that `like` does."""
    hook, wanted = getattr(owner, name, None), list(inspect.signature(like).parameters)
    if not callable(hook) or list(inspect.signature(hook).parameters) != wanted:
        found = f"takes {inspect.signature(hook)}" if callable(hook) else "does not exist"
        raise RuntimeError(
            f"gradnorm replaces {getattr(owner, '__name__', type(owner).__name__)}.{name}"
            f"({', '.join(wanted)}), but in the installed version that {found}. Nothing was changed"
        )
    return hook


def replace(home: str, caller: str | None, *replacements: Callable[..., Any]) -> None:
    """Replace the functions of these names in `home`, and wherever they have been imported.

    `caller` is the module that must still call them. It is read, since importing it may need a GPU.
    """
    module = import_module(home)
    hooks = {ours: require_hook(module, ours.__name__, ours) for ours in replacements}
    if caller:
        spec = find_spec(caller)
        source = Path(spec.origin).read_text("utf-8") if spec and spec.origin else ""
        for ours in replacements:
            if not re.search(rf"\b{ours.__name__}\(", source):
                raise RuntimeError(
                    f"in the installed version {caller} does not call {ours.__name__}, so "
                    "replacing it would do nothing. Nothing was changed"
                )
    for ours, theirs in hooks.items():
        originals.setdefault(ours, theirs)
        for loaded in list(sys.modules.values()):
            if (
                inspect.ismodule(loaded)
                and object.__getattribute__(loaded, "__dict__").get(ours.__name__) is theirs
            ):
                setattr(loaded, ours.__name__, ours)
