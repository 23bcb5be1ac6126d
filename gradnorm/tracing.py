"""Whether torch is recording or transforming this call. A kernel's work would be lost on it."""

from torch import _C, compiler, jit
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._ops import _len_torch_dispatch_stack_pre_dispatch
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

_TRACING_MODES = tuple(_C._TorchDispatchModeKey.__members__.values())  # fake, proxy, functional


def is_watched() -> bool:
    """Whether a tracer or any mode is active. Every eager call asks, so this has to be quick."""
    return (
        is_dynamo_compiling()  # the other tracers of torch.compile and torch.export are modes
        or _len_torch_dispatch_stack() > 0
        or _is_tracing()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or (_is_torch_function_mode_enabled() and _has_function_mode())
    )


def _has_function_mode() -> bool:
    """Other than the one behind `torch.set_default_device`, which records nothing."""
    return any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())


def is_traced() -> bool:
    """Whether one of torch's tracers, transforms or fake modes is active.

    A mode of the user's own does not count. Nor does torch.compile where it runs a function
    eagerly, after a graph break.
    """
    return (
        is_compiling()
        or _is_tracing()
        or _are_functorch_transforms_active()
        or (
            _len_torch_dispatch_stack() > 0
            and any(_C._get_dispatch_mode(key) is not None for key in _TRACING_MODES)
        )
        or (_is_torch_function_mode_enabled() and _len_torch_dispatch_stack_pre_dispatch() > 0)
    )


def is_exporting() -> bool:
    return compiler.is_exporting()


# Dynamo must call it, since in torch 2.11 it answers True by itself under torch.compile too. This
# is `compiler.assume_constant_result`, without the second that it takes to import Dynamo.
vars(is_exporting)["_dynamo_marked_constant"] = True


def is_transformed() -> bool:
    """Whether the tracer is one that takes torch's own operations only, and no custom op."""
    return _are_functorch_transforms_active() or jit.is_tracing() or forward_ad._current_level >= 0


def is_only_faked() -> bool:
    """Whether a fake mode is active that no tracer has entered."""
    keys = _C._TorchDispatchModeKey
    return (
        _C._get_dispatch_mode(keys.FAKE) is not None
        and _C._get_dispatch_mode(keys.PROXY) is None
        and not _len_torch_dispatch_stack_pre_dispatch()
    )
