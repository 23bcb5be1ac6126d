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
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import utils

from .. import _C, functional
from ..dropin import eager
from ..dropin.partial import is_partial
from ..dropin.paths import installed_path
from ..tensors import dtensor_type, is_wrapper, unwrapped
from .patching import Swap, all_calls, logger

_REFUSALS = (TypeError, ValueError)  # each comes before the first write
_theirs: dict[str, Callable[..., Any]] = {}


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, Tensor) else list(given)


def _count_call(name: str, result: Any) -> Any:
    if not is_dynamo_compiling():
        if not (earlier := all_calls.get(name, 0)):
            logger.info("torch.nn.utils.%s runs on gradnorm", name)
        all_calls[name] = earlier + 1
    return result


def _note_refusal(name: str, refusal: Exception, written: Sequence[Any] = ()) -> None:
    """Log why torch gets the call. `written` are the parameters that it will write to."""
    for gradient in unwrapped(_C.gradients_of(tuple(written))):
        if isinstance(gradient, Tensor) and is_wrapper(gradient):
            raise refusal  # a subclass can fail anywhere, and torch would scale the others twice
    _log_once(f"torch.nn.utils.{name} runs on torch, since gradnorm refuses the call: {refusal}")


_log_once = cache(logger.warning)


def clip_grad_norm_(
    parameters: Any,
    max_norm: Any,
    norm_type: Any = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    **own: Any,
) -> Tensor:
    if own:
        norm = functional.clip_grad_norm_(
            parameters, max_norm, norm_type, error_if_nonfinite, **own
        )
        return _count_call("clip_grad_norm_", norm)
    items = parameters if type(parameters) is list else _listed(parameters)
    if not items and isinstance(parameters, GeneratorType):
        warnings.warn(
            "`parameters` is an empty generator, no gradient clipping will occur.", stacklevel=3
        )
    if path := installed_path(items, True, max_norm):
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
            )
            return _count_call("clip_grad_norm_", norm)
        except _REFUSALS as refusal:
            _note_refusal("clip_grad_norm_", refusal, items)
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
        norm = functional.get_total_norm(tensors, norm_type, error_if_nonfinite, dtype=dtype, **own)
        return _count_call("get_total_norm", norm)
    items = tensors if type(tensors) is list else _listed(tensors)
    path = installed_path(items, False)
    if path and norm_type != 2.0 and _is_rank_local(items, norm_type):
        if path is eager and float(norm_type) > 0 and not any(map(is_partial, items)):
            items, dtype = _count_call("get_total_norm", _peak_of_each_layout(items, dtype)), None
    elif path:
        try:
            norm = path.clip_norm(
                items,
                of_parameters=False,
                norm_type=norm_type,
                error_if_nonfinite=error_if_nonfinite,
                dtype=dtype,
            )
            return _count_call("get_total_norm", norm)
        except _REFUSALS as refusal:
            _note_refusal("get_total_norm", refusal)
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
    if path := installed_path(items, True, max_norm):
        try:
            path.clip_with_norm(items, max_norm=max_norm, total_norm=total_norm, backend=backend)
            return _count_call("clip_grads_with_norm_", None)
        except _REFUSALS as refusal:
            _note_refusal("clip_grads_with_norm_", refusal, items)
    return _theirs["clip_grads_with_norm_"](items, max_norm, total_norm, foreach)


def clip_grad_value_(
    parameters: Any, clip_value: Any, foreach: bool | None = None, *, backend: str | None = None
) -> None:
    items = parameters if type(parameters) is list else _listed(parameters)
    if path := installed_path(items, True, clip_value):
        try:
            path.clip_value(items, clip_value=clip_value, backend=backend)
            return _count_call("clip_grad_value_", None)
        except _REFUSALS as refusal:
            _note_refusal("clip_grad_value_", refusal, items)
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
