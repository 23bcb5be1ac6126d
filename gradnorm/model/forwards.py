"""Tells listeners when a forward pass begins and ends, and leaves nothing on the model.

A hook that stayed on a module would be pickled, copied and scripted with it. So this uses one of
torch's global hooks, which is there only while somebody waits for a pass to begin.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from .. import torch_private
from ..tensors import is_capturing
from ..tracing import is_traced

_KEY = -1  # among torch's hooks. Compiled code depends on the keys, so this one never changes.
_lock = threading.RLock()
_waiting: dict[int, "weakref.ref[Listener]"] = {}
_exports: list[object] = []  # the captures that are running
# The modules that compiled code calls. It runs no hook, so these are only seen as it is traced.
compiled_modules: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


class WeakHook:
    """A module's hook that keeps nothing alive, and that does nothing in a copy of the module."""

    def __init__(self, method: Callable[..., None], *, with_output: bool = False) -> None:
        self._method, self._with_output = weakref.WeakMethod(method), with_output
        torch_private.never_compile_alone(WeakHook.__call__)  # so that it runs on a compiled DDP

    def __call__(self, module: nn.Module, *rest: object) -> None:
        if not is_dynamo_compiling() and (method := self._method()):
            method(module, *rest[1:] * self._with_output)

    def __reduce__(self) -> tuple[Any, ...]:
        """A tuple's `__init__` ignores its arguments, so a pickled model needs no gradnorm."""
        return getattr, ((), "__init__")


class Listener:
    """Hears of the outermost calls of the modules that it takes an interest in."""

    _end_hook: Any = None

    def before_forward(self, module: nn.Module, *, is_eager: bool) -> bool:
        """Return whether to be told of this call's end, and of no other call until then."""
        raise NotImplementedError

    def after_forward(self) -> None:
        raise NotImplementedError

    def listen(self, is_wanted: bool) -> None:
        """Wait for the next forward pass, or stop waiting."""
        if self._end_hook:
            self._end_hook.remove()
            self._end_hook = None
        if is_wanted != (id(self) in _waiting):
            key = id(self)
            _set_waiting(key, weakref.ref(self, lambda _: _set_waiting(key)) if is_wanted else None)

    def enter(self, module: nn.Module) -> None:
        if self.before_forward(module, is_eager=True):
            self.listen(False)
            # A scripted module refuses this method, but calls the hooks like any other.
            register = nn.Module.register_forward_hook
            self._end_hook = register(module, WeakHook(self._leave), always_call=True)

    @torch_private.without_dynamo
    def _leave(self, _: nn.Module) -> None:
        self.listen(True)
        self.after_forward()


def _set_waiting(key: int, listener: "weakref.ref[Listener] | None" = None) -> None:
    with _lock:
        if listener:
            _waiting[key] = listener
        else:
            _waiting.pop(key, None)
        # Code that was compiled with the hook would be compiled again without it.
        if (_waiting or compiled_modules) and not _exports:
            _hide_from_compile_warning()
            if torch_private.EXPORT in sys.modules:
                _hide_from_export()
            torch_private.forward_pre_hooks[_KEY] = _before_any_forward
        else:
            torch_private.forward_pre_hooks.pop(_KEY, None)


@cache
def _hide_from_compile_warning() -> None:
    """torch.compile warns that a global hook also sees its wrapper, which this one relies on."""

    def has_others() -> bool:
        return has_any() and [*has_any()] != [_KEY]

    has_any = torch_private.set_global_hook_test(has_others)


@cache
def _hide_from_export() -> None:
    """A strict `torch.export` fails if there is any global hook."""

    def without_hook(capture: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _lock:
            _exports.append(capture)  # a listener that is collected meanwhile must not add it again
            _set_waiting(0)
            try:
                return capture(*args, **kwargs)
            finally:
                _exports.pop()
                _set_waiting(0)

    torch_private.wrap_export_capture(without_hook)


def _listeners() -> list[Listener]:
    return [listener for reference in [*_waiting.values()] if (listener := reference())]


def _before_any_forward(module: nn.Module, _: object) -> None:
    if is_dynamo_compiling():
        torch_private.at_trace_time(_before_compiled_forward, module)
    elif _waiting:
        _before_eager_forward(module)


@torch_private.without_dynamo
def _before_eager_forward(module: nn.Module) -> None:
    # What ran inside a CUDA graph would run again in each replay, also between micro-batches.
    if not (is_traced() or is_capturing()):
        for listener in _listeners():
            listener.enter(module)


def _before_compiled_forward(module: nn.Module) -> None:
    compiled_modules.add(module)
    with torch_private.unset_fake_temporarily():
        for listener in _listeners():
            listener.before_forward(module, is_eager=False)
