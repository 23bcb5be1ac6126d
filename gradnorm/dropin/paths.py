"""Chooses how a drop-in call runs. Each path has the functions of eager.py."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from .. import arguments, tracing
from ..backends import available_backends, chosen_backend
from ..distributed.topology import Group
from ..tensors import device_of, dtensor_type
from ..torch_private import FakeTensor, is_fake, local_tensor_of
from ..tracing import is_watched
from . import compiled, eager, partial, stock

PLAIN = frozenset({Tensor, nn.Parameter})


def choose_path(given: Any, name: str, group: Group, backend: str | None) -> tuple[Any, Any]:
    """Return the path, and what to pass to it: a generator has been read by then.

    The common call is told by its first item alone, since the host's time counts.
    """
    if is_watched():
        if is_compiling():
            return stock if group is None and tracing.is_transformed() else compiled, given
        return _watched_path(given := arguments.listed(given, name), group), given
    if type(given) is not list:
        if group is not None and type(given) is not tuple:
            return eager, given  # a failure to read it must reach the other ranks
        given = arguments.listed(given, name)
    first: Any = given[0] if given else None
    kind = type(first)
    if (kind in PLAIN or issubclass(kind, nn.Parameter)) and (first.is_cuda or first.is_cpu):
        return eager, given
    if issubclass(kind, dtensor_type() or ()):
        return partial, given
    is_free = group is None and chosen_backend(backend) == "auto"
    return stock if is_free and (kind is FakeTensor or _lacks_kernels(given)) else eager, given


def _lacks_kernels(items: Sequence[Any]) -> bool:
    """Beside real tensors, meta ones have nothing to add."""
    kinds = {item.device.type for item in items if isinstance(item, Tensor)}
    return kinds == {"meta"} or bool(kinds - {"cpu", "cuda", "meta"})


def _watched_path(items: Sequence[Any], group: Group) -> Any:
    if not all(item is None or isinstance(item, Tensor) for item in items):
        return eager  # which refuses them by name
    if group is None and (tracing.is_transformed() or _lacks_kernels(items)):
        return stock
    if tracing.is_only_faked() and not all(item is None or is_fake(item) for item in items):
        raise RuntimeError("real tensors cannot be clipped or measured under a FakeTensorMode")
    return compiled if tracing.is_traced() else compiled.Observed


def installed_path(items: list[Any], of_parameters: bool, limit: Any = 0.0) -> Any:
    """Return the path for a call of torch's own function, or None if that should run it."""
    if not (watched := is_watched()) and items:
        kind = type(first := items[0])
        if kind not in PLAIN and kind is dtensor_type():
            kind = type(first := local_tensor_of(first))
        if (kind in PLAIN or (of_parameters and issubclass(kind, nn.Parameter))) and (
            first.is_cpu or (first.is_cuda and _has_kernels(first.get_device()))
        ):
            return eager
    if watched and (tracing.is_exporting() or tracing.is_transformed()):
        return None
    if not is_compiling() and tracing.is_traced():
        return None  # a trace may be saved, and run where there is no gradnorm
    is_bad_limit = isinstance(limit, (int, float)) and not limit >= 0
    if is_bad_limit or not all(isinstance(item, Tensor) for item in items):
        return None
    tensors = [p.grad for p in items if p.grad is not None] if of_parameters else items
    return choose_path(items, "", None, None)[0] if all(map(_is_ordinary, tensors)) else None


@cache
def _has_kernels(gpu: int) -> bool:
    return available_backends(device_of(gpu)) != ["torch"]


def _is_ordinary(tensor: Any) -> bool:
    if type(tensor) not in (*PLAIN, dtensor_type()) or partial.is_partial(tensor):
        return False
    has_kernels = tensor.is_cuda and (is_compiling() or _has_kernels(tensor.get_device()))
    return (tensor.is_cpu or has_kernels) and not tensor.is_nested
