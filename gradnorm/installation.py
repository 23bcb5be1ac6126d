"""Routes torch's own clipping functions to gradnorm."""

import logging
from collections import Counter
from collections.abc import Callable
from types import CellType
from typing import Any

from torch.compiler import is_compiling
from torch.nn import utils

from . import functional

_NAMES = ("clip_grad_norm_", "get_total_norm", "clip_grads_with_norm_", "clip_grad_value_")
_originals: list[tuple[CellType, Any]] = []
_calls: Counter[str] = Counter()


def _cell_of(name: str) -> CellType:
    """Each of torch's functions is a wrapper, and all who imported it call through this cell."""
    wrapper = getattr(utils, name)
    for cell in getattr(wrapper, "__closure__", None) or ():
        if cell.cell_contents is getattr(wrapper, "__wrapped__", cell):
            return cell
    raise RuntimeError(
        f"cannot route torch.nn.utils.{name}: this torch, or another package, has changed it. "
        f"Nothing was installed; call gradnorm.{name} directly"
    )


def _counting(name: str) -> Callable[..., Any]:
    function = getattr(functional, name)

    def routed(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            if name not in _calls:
                logging.getLogger("gradnorm").info("torch.nn.utils.%s runs on gradnorm", name)
            _calls[name] += 1
        return function(*args, **kwargs)

    return routed


def install() -> Counter[str]:
    """Make torch's four clipping functions run gradnorm's, also where they are already imported.

    Returns:
        A live count of each function's eager calls, which shows that a trainer reaches them.

    Example:
        >>> calls = gradnorm.install()
        >>> torch.nn.utils.get_total_norm(torch.tensor([3.0, 4.0]))
        tensor(5.)
        >>> calls["get_total_norm"]
        1
        >>> gradnorm.uninstall()
    """
    if not _originals:
        _calls.clear()
        for name, cell in {name: _cell_of(name) for name in _NAMES}.items():
            _originals.append((cell, cell.cell_contents))
            cell.cell_contents = _counting(name)
    return _calls


def uninstall() -> None:
    """Give torch its functions back."""
    while _originals:
        cell, original = _originals.pop()
        cell.cell_contents = original
