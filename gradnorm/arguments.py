"""Turns the arguments that users give into clean values, or says what is wrong with them."""

import inspect
import math
import warnings
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from ._C import MAX_TENSORS
from .tensors import dtensor_type, is_capturing, is_readable, plain

Tensors = Tensor | Iterable[Tensor]
Number = Tensor | float
Threshold = Number | str | Callable[[int], Number]  # the function is a schedule over the steps


def listed(items: Any, name: str, warn: bool = True) -> tuple[Any, ...]:
    """The items of an iterable, which is read once, or the one tensor given."""
    if type(items) not in (list, tuple):
        if isinstance(items, Tensor):
            return (items,)
        if isinstance(items, Mapping | str) or not (
            isinstance(items, Iterable) or hasattr(items, "__getitem__")
        ):
            raise TypeError(
                f"{name} must be a tensor or an iterable of tensors, not {type(items).__name__}"
                + remedy(items)
            )
    result = tuple(items)
    if warn and not result and isinstance(items, Generator):
        # In torch's words, which programs filter for.
        warnings.warn(
            f"`{name}` is an empty generator, no gradient clipping will occur.", stacklevel=4
        )
    if len(result) > MAX_TENSORS:
        raise ValueError(f"a call takes up to {MAX_TENSORS:,} tensors, not {len(result):,}")
    return result


def module_read_by(given: Any, method: Callable[..., Any]) -> nn.Module | None:
    """Return the module, if `given` is what its `method` has just returned, with no arguments."""
    if not (inspect.isgenerator(given) and given.gi_code is method.__code__):
        return None
    is_fresh = inspect.getgeneratorstate(given) == inspect.GEN_CREATED
    passed = inspect.getgeneratorlocals(given)
    return passed["self"] if is_fresh and passed["recurse"] and not passed.get("prefix") else None


def remedy(item: object) -> str:
    if isinstance(item, nn.Module):
        return "; pass model.parameters()"
    if isinstance(item, tuple) and item and isinstance(item[0], str):
        return f" ({item[0]!r}, ...); pass model.parameters(), not model.named_parameters()"
    if isinstance(item, Mapping) and "params" in item:
        return "; for parameter groups pass [p for group in groups for p in group['params']]"
    return "; pass its values()" if isinstance(item, Mapping) else ""


def real(value: Any, name: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must be a number, not {value!r}") from None


def order(norm_type: Any) -> float:
    p = real(norm_type, "norm_type")
    if math.isnan(p):
        raise ValueError("norm_type must not be NaN")
    return p


def scalar(value: Any, name: str) -> Number:
    """A float. A tensor that the host could read only with a sync stays a 0-d tensor."""
    if not isinstance(value, Tensor):
        return real(value, name)
    if value.numel() != 1 or value.is_complex():
        raise ValueError(f"{name} must be one real number, not {value.dtype} {list(value.shape)}")
    if is_capturing() and is_readable(value):
        raise ValueError(f"a CUDA graph cannot follow {name} on the CPU; put the tensor on the GPU")
    if type(value) is Tensor and value.ndim == 0 and is_readable(value):
        return float(cast(float, value.tolist()))  # unlike item(), this is no torch operation
    value = value.detach()
    if type(value) is dtensor_type():
        value = value.full_tensor()
    if is_readable(value):
        return float(value)
    value = plain(value.reshape(())).resolve_neg()
    return value if value.dtype is torch.float64 else value.float()


def _refuse_off(value: Any, name: str) -> None:
    """YAML reads `off` as False, which as a number would zero every gradient."""
    is_flag = isinstance(value, bool) or str(getattr(value, "dtype", "")).endswith("bool")
    spelled = value.strip().lower() if isinstance(value, str) else ""
    if value is None or (is_flag and not value) or spelled in ("off", "no", "false", "none"):
        kind = TypeError if value is None else ValueError
        raise kind(f'{name} must be a number, not {value!r}; for no clipping, pass "inf"')


def threshold(value: Any, name: str) -> Number:
    if type(value) is float:
        limit: Number = value
    else:
        _refuse_off(value, name)
        limit = scalar(value, name)
    if isinstance(limit, float) and not limit >= 0:
        raise ValueError(f"{name} must be zero or more, not {limit}")
    return limit


def policy_threshold(value: Any, name: str) -> Number:
    """A Clipper's threshold. Trainers take 0 for no clipping, but it would zero every gradient."""
    if isinstance(limit := threshold(value, name), float) and limit == 0:
        raise ValueError(f'{name} must be above 0, not {value!r}; for no clipping, pass "inf"')
    return limit


def live_threshold(value: Any, name: str) -> Threshold:
    """A checked number. A tensor or a schedule is kept as it is, to be read at every step."""
    if callable(value) and not isinstance(value, type):
        return value
    checked = policy_threshold(value, name)
    return value if isinstance(value, Tensor) else checked


def bounded(value: Any, name: str, low: float, high: float = math.inf) -> float:
    number = real(value, name)
    if not (low <= number <= high and math.isfinite(number)):
        allowed = f"{low} or more" if high == math.inf else f"between {low} and {high}"
        raise ValueError(f"{name} must be finite and {allowed}, not {value!r}")
    return number


def integer(value: Any, name: str, low: int) -> int:
    number = bounded(value, name, low)
    if not number.is_integer():
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    return int(number)


def choice(value: Any, name: str, options: tuple[str, ...]) -> str:
    chosen = value.strip().lower() if isinstance(value, str) else None
    if chosen not in options:
        raise ValueError(f"{name} must be one of {', '.join(options)}, not {value!r}")
    return chosen


def positive(value: Any, name: str) -> float:
    number = real(value, name)
    if not number > 0:
        raise ValueError(f"{name} must be above 0, not {value!r}")
    return number


def loss_scale(value: Any) -> Number | None:
    scale = None if value is None else scalar(value, "loss_scale")
    if isinstance(scale, float) and not 0 < scale < math.inf:
        raise ValueError(f"loss_scale must be finite and above 0, not {scale}")
    return scale


def flag(value: Any, name: str) -> bool:
    """A bool, also as a configuration file spells it."""
    spellings = {"true": True, "1": True, "false": False, "0": False}
    if (spelled := str(value).strip().lower()) not in spellings:
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return spellings[spelled]


def callback(value: Any, name: str) -> Any:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function of (name, parameter), not {value!r}")
    return value


def named_tensors(source: Any, name: str, repeats: bool = False) -> dict[str, Any]:
    """Tensors by name, from a module, a dict, pairs or parameter groups. Others get their position.

    A tensor that comes again keeps its first name, unless `repeats` are wanted.
    """
    if hasattr(source, "named_parameters"):
        source = source.named_parameters()
    items: list[Any] = []
    for item in listed(source.items() if isinstance(source, Mapping) else source, name, False):
        is_group = isinstance(item, Mapping) and "params" in item
        items += listed(item["params"], "params") if is_group else [item]
    named: dict[str, Any] = {}
    seen = set()
    for position, item in enumerate(items):
        key, tensor = (
            item if isinstance(item, tuple | list) and len(item) == 2 else (position, item)
        )
        if not isinstance(tensor, Tensor) or isinstance(key, Tensor):
            raise TypeError(
                f"item {position} of {name} is a {type(item).__name__}, "
                "not a tensor or a (name, tensor) pair"
            )
        if repeats or id(tensor) not in seen:
            if named.setdefault(str(key), tensor) is not tensor:
                raise ValueError(f"two tensors of {name} are named {key!r}")
            seen.add(id(tensor))
    return named
