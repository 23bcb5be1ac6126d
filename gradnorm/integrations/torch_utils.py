"""torch.nn.utils' four clipping functions on gradnorm, wherever that is no worse than torch.

Every other call goes to torch's own function, unchanged: see "After install()" in docs/torch.md.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import GeneratorType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import utils

from .. import _C, functional, tracing
from ..backends import available_backends
from ..dropin import compiled, eager, observed
from ..dropin.paths import PLAIN
from ..tensors import dtensor_type, is_wrapper, unwrapped
from ..tracing import is_watched
from .patching import Swap, all_calls, logger

_REFUSALS = (TypeError, ValueError)  # each comes before the first write
_theirs: dict[str, Callable[..., Any]] = {}


def _listed(given: Any) -> Sequence[Any]:
    return [given] if isinstance(given, Tensor) else list(given)


@cache
def _has_kernels(gpu: int) -> bool:
    return available_backends(torch.device("cuda", gpu)) != ["torch"]


def _path_for(items: Sequence[Any], of_parameters: bool, limit: Any = 0.0) -> Any:
    """The module that runs the call, or None for torch. The common call is told by one item."""
    if not (watched := is_watched()) and items:
        kind = type(first := items[0])
        if kind not in PLAIN and kind is dtensor_type():
            kind = type(first := first._local_tensor)
        if (kind in PLAIN or (of_parameters and issubclass(kind, nn.Parameter))) and (
            first.is_cpu or (first.is_cuda and _has_kernels(first.get_device()))
        ):
            return eager
    if watched and (tracing.is_exporting() or tracing.is_transformed()):
        return None
    if not all(isinstance(item, Tensor) for item in items):
        return None
    tensors = [p.grad for p in items if p.grad is not None] if of_parameters else items
    if not all(map(_is_ordinary, tensors)):
        return None
    if isinstance(limit, (int, float)) and not limit >= 0:
        return None
    if is_compiling():
        return compiled
    if not all(t.is_cpu or _has_kernels(t.get_device()) for t in tensors) or tracing.is_traced():
        return None  # a trace may be saved, and run where there is no gradnorm
    return observed if watched else eager


def _is_partial(dtensor: Any) -> bool:
    return any(placement.is_partial() for placement in dtensor.placements)


def _is_ordinary(tensor: Any) -> bool:
    if type(tensor) is dtensor_type():
        if _is_partial(tensor):
            return False
    elif type(tensor) not in PLAIN:
        return False
    return tensor.device.type in ("cpu", "cuda") and not tensor.is_nested


def _count(name: str) -> None:
    if not is_dynamo_compiling():
        if name not in all_calls:
            logger.info("torch.nn.utils.%s runs on gradnorm", name)
        all_calls[name] += 1


def _note_refusal(name: str, refusal: Exception, written: Sequence[Any] = ()) -> None:
    """Logs why torch gets the call. `written` are the parameters that it will write to."""
    for gradient in _C.gradients_of(tuple(written)):
        if isinstance(gradient, Tensor) and is_wrapper(unwrapped([gradient])[0]):
            raise refusal  # a subclass can fail anywhere, and torch would scale the others twice
    _log_once(f"torch.nn.utils.{name} runs on torch, since gradnorm refuses the call: {refusal}")


@cache
def _log_once(message: str) -> None:
    logger.warning(message)


def clip_grad_norm_(
    parameters: Any,
    max_norm: Any,
    norm_type: Any = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    **own: Any,
) -> Tensor:
    if own:
        _count("clip_grad_norm_")
        return functional.clip_grad_norm_(
            parameters, max_norm, norm_type, error_if_nonfinite, **own
        )
    items = parameters if type(parameters) is list else _listed(parameters)
    if not items and isinstance(parameters, GeneratorType):
        warnings.warn(
            "`parameters` is an empty generator, no gradient clipping will occur.", stacklevel=3
        )
    if path := _path_for(items, True, max_norm):
        # Given parameters, gradnorm refuses a shard that only some ranks have. torch's inf-norm
        # takes that, and its other norms hang.
        by_gradients = norm_type != 2.0 and path is eager and _is_rank_local(items, norm_type)
        try:
            norm = path.clip_norm(
                _C.gradients_of(tuple(items)) if by_gradients else items,
                of_parameters=not by_gradients,
                max_norm=max_norm,
                norm_type=norm_type,
                error_if_nonfinite=error_if_nonfinite,
                group=None,
                backend=None,
            )
        except _REFUSALS as refusal:
            _note_refusal("clip_grad_norm_", refusal, items)
        else:
            _count("clip_grad_norm_")
            return norm
    return _theirs["clip_grad_norm_"](items, max_norm, norm_type, error_if_nonfinite, foreach)


def get_total_norm(
    tensors: Any,
    norm_type: Any = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    dtype: torch.dtype | None = None,
    **own: Any,
) -> Tensor:
    if own:
        _count("get_total_norm")
        return functional.get_total_norm(tensors, norm_type, error_if_nonfinite, dtype=dtype, **own)
    items = tensors if type(tensors) is list else _listed(tensors)
    path = _path_for(items, False)
    if path and norm_type != 2.0 and _is_rank_local(items, norm_type):
        if path is eager and float(norm_type) > 0 and not any(map(_is_partial, items)):
            items = _peak_of_each_layout(items, dtype)
            _count("get_total_norm")
            dtype = None
    elif path:
        try:
            norm = path.clip_norm(
                items,
                of_parameters=False,
                norm_type=norm_type,
                error_if_nonfinite=error_if_nonfinite,
                group=None,
                backend=None,
                dtype=dtype,
            )
        except _REFUSALS as refusal:
            _note_refusal("get_total_norm", refusal)
        else:
            _count("get_total_norm")
            return norm
    newer = () if dtype is None else (dtype,)  # older versions of torch do not take it
    return _theirs["get_total_norm"](items, norm_type, error_if_nonfinite, foreach, *newer)


def _is_rank_local(tensors: Sequence[Any], norm_type: Any) -> bool:
    """Whether torch may leave this norm Partial, so that no rank waits until it is used."""
    DTensor = dtensor_type()
    if not tensors or type(tensors[0]) is not DTensor or 0 < float(norm_type) < math.inf:
        return False
    return all(type(t) is DTensor and t.device_mesh == tensors[0].device_mesh for t in tensors)


def _peak_of_each_layout(dtensors: Sequence[Any], dtype: torch.dtype | None) -> list[Tensor]:
    """A few small DTensors with the same inf-norm as these. Each rank holds its own share of it."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    by_layout = defaultdict(list)
    for dtensor, local in zip(dtensors, unwrapped(dtensors)):
        by_layout[dtensor.placements].append(local)
    shares: list[Tensor] = []
    for placements, tensors in by_layout.items():
        norm = eager.clip_norm(tensors, of_parameters=False, norm_type=math.inf, dtype=dtype)
        spread = [Replicate() if each.is_replicate() else Shard(0) for each in placements]
        shares.append(DTensor.from_local(norm.view(1), dtensors[0].device_mesh, spread))
    return shares


def clip_grads_with_norm_(
    parameters: Any,
    max_norm: Any,
    total_norm: Any,
    foreach: bool | None = None,
    *,
    backend: str | None = None,
) -> None:
    items = parameters if type(parameters) is list else _listed(parameters)
    if path := _path_for(items, True, max_norm):
        try:
            path.clip_with_norm(items, max_norm=max_norm, total_norm=total_norm, backend=backend)
        except _REFUSALS as refusal:
            _note_refusal("clip_grads_with_norm_", refusal, items)
        else:
            return _count("clip_grads_with_norm_")
    return _theirs["clip_grads_with_norm_"](items, max_norm, total_norm, foreach)


def clip_grad_value_(
    parameters: Any, clip_value: Any, foreach: bool | None = None, *, backend: str | None = None
) -> None:
    items = parameters if type(parameters) is list else _listed(parameters)
    if path := _path_for(items, True, clip_value):
        try:
            path.clip_value(items, clip_value=clip_value, backend=backend)
        except _REFUSALS as refusal:
            _note_refusal("clip_grad_value_", refusal, items)
        else:
            return _count("clip_grad_value_")
    return _theirs["clip_grad_value_"](items, clip_value, foreach)


def _swap_of(ours: Callable[..., Any]) -> Swap:
    """Each of torch's functions is a wrapper, and all who imported it call through one cell."""
    name = ours.__name__
    wrapper = getattr(utils, name)
    for cell in getattr(wrapper, "__closure__", None) or ():
        if cell.cell_contents is getattr(wrapper, "__wrapped__", cell):
            theirs = _theirs[name] = cell.cell_contents
            return Swap(*(partial(setattr, cell, "cell_contents", f) for f in (ours, theirs)))
    raise RuntimeError(
        f"cannot route torch.nn.utils.{name}: this torch, or another package, has changed it. "
        f"Nothing was installed; call gradnorm.{name} directly"
    )


def plan() -> list[Swap]:
    functions = clip_grad_norm_, get_total_norm, clip_grads_with_norm_, clip_grad_value_
    return [_swap_of(ours) for ours in functions]
