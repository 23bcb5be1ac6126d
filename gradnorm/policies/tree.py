"""Walks a policy and those inside it: binds names, evaluates schedules and lists settings."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import arguments
from ..arguments import Number
from .adagc import AdaGC
from .base import Fixed, PerTensor, Policy
from .groups import DEFAULT, Grouped, PerGroup, matches
from .running import ZClip
from .windowed import SkipSpikes

_WITH_THRESHOLD = (Fixed, PerTensor, ZClip, AdaGC)


class Shape(NamedTuple):
    """How a policy's thresholds divide the names."""

    members: list[list[int]]  # by group, the names that enter its norm; empty without groups
    group_of_name: list[int]
    adaptive: list[bool]  # by group, whether its threshold follows a state
    by_name: bool  # whether there may be a threshold for each name


class GroupThreshold:
    """Reads a parameter group's "max_norm" at every step, as an optimizer reads its "lr"."""

    def __init__(self, group: Mapping[str, Any]) -> None:
        self.group = group

    def __call__(self, step: int) -> Any:
        return self.group["max_norm"]


def replaced(policy: Any, **attributes: Any) -> Any:
    """A copy, since the user's policy may serve other Clippers too."""
    copy = object.__new__(type(policy))
    vars(copy).update(vars(policy), **attributes)
    return copy


def clipping_part(policy: Policy) -> Policy:
    return policy.inner if isinstance(policy, SkipSpikes) else policy


def with_clipping_part(policy: Policy, part: Policy) -> Policy:
    if not isinstance(policy, SkipSpikes):
        return part
    return (
        policy
        if part is policy.inner
        else replaced(policy, inner=part, per_parameter=part.per_parameter)
    )


def bind_groups(
    policy: Policy,
    parameter_groups: dict[str, Policy],
    *,
    names: Sequence[str],
    other_names: Sequence[str],
    parameter_group_of: Mapping[str, str],
) -> Grouped | None:
    """What takes the place of the policy's clipping part, if there are groups."""
    part = clipping_part(policy)
    if not parameter_groups and not isinstance(part, PerGroup):
        return None
    patterns, default = (part.groups, part.default) if isinstance(part, PerGroup) else ({}, part)
    for pattern in patterns:
        if not any(matches(name, pattern) for name in [*names, *other_names]):
            raise ValueError(
                f"the pattern {pattern!r} matches no parameter. A pattern must match a whole name, "
                f"such as {names[0]!r} or {names[-1]!r}"
            )
    if repeated := parameter_groups.keys() & {*patterns, DEFAULT}:
        raise ValueError(f"two groups are called {repeated.pop()!r}")
    return Grouped(
        {**parameter_groups, **patterns, DEFAULT: default},
        names=names,
        parameter_group_of=parameter_group_of,
        patterns=list(patterns),
    )


def shape_of(policy: Policy, counted: Sequence[bool]) -> Shape:
    """`counted` says by name whether any rank counts it."""

    def adapts(each: Policy) -> bool:
        return bool(clipping_part(each).initial_state(1))

    part = clipping_part(policy)
    if not isinstance(part, Grouped):
        return Shape([], [0] * len(counted), [adapts(part)], by_name=policy.per_parameter)
    return Shape(
        [[name for name in members if counted[name]] for members in part.members],
        part.group_of_name,
        adaptive=list(map(adapts, part.policies.values())),
        by_name=part.per_parameter,
    )


def _value_at(threshold: Any, step: int) -> Number:
    if type(threshold) is GroupThreshold:
        threshold = threshold(step)
    if callable(threshold):
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a CUDA graph would repeat one value of this schedule; give max_norm as a tensor "
                "on the GPU, and fill that before each replay"
            )
        return arguments.threshold(threshold(step), f"max_norm at step {step}")
    return arguments.threshold(threshold, "max_norm")


def at_step(policy: Policy, step: int) -> Policy:
    """The policy with each threshold checked, and as a float unless it is on a device."""
    if isinstance(policy, _WITH_THRESHOLD):
        given = policy.max_norm
        if type(given) is float and given >= 0:
            return policy
        return replaced(policy, max_norm=_value_at(given, step))
    if isinstance(policy, SkipSpikes):
        return with_clipping_part(policy, at_step(policy.inner, step))
    if isinstance(policy, Grouped):
        return replaced(policy, policies={k: at_step(v, step) for k, v in policy.policies.items()})
    return policy


def constant_limits(policy: Any) -> list[Number] | None:
    """The thresholds, if the decide kernel needs nothing else of this result of `at_step`."""
    kind = type(policy)
    if kind is Fixed or kind is PerTensor:
        return [policy.max_norm]
    if kind is Grouped and all(type(each) is Fixed for each in policy.policies.values()):
        return [each.max_norm for each in policy.policies.values()]
    return None


def thresholds_in(policy: Policy) -> Iterator[Any]:
    part = clipping_part(policy)
    if isinstance(part, Grouped):
        for each in part.policies.values():
            yield from thresholds_in(each)
    elif isinstance(part, _WITH_THRESHOLD):
        yield part.max_norm


def describe(value: Any) -> str:
    """A policy with its settings, in words that are the same on ranks that agree."""
    if isinstance(value, Policy):
        known = [name for name in inspect.signature(type(value)).parameters if hasattr(value, name)]
        settings = ", ".join(f"{name}={describe(getattr(value, name))}" for name in known)
        return f"{type(value).__name__}({settings})"
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{key!r}: {describe(each)}' for key, each in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(describe, value))}]"
    if isinstance(value, GroupThreshold):
        return describe(value(0))
    if isinstance(value, Tensor):
        return "a tensor"  # its value is compared at every step
    if isinstance(value, int | float):
        return repr(float(value))
    return repr(value) if isinstance(value, str | None) else "an object"
