"""Walks a policy and those inside it: binds names, evaluates schedules and lists settings."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .. import arguments
from ..arguments import Number
from ..naming import Patterns
from ..tensors import is_capturing
from .base import Fixed, PerTensor, Policy
from .grouped import Grouped
from .groups import DEFAULT, PerGroup
from .windowed import SkipSpikes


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
    """Return a changed copy. The user's own policy may serve other Clippers too."""
    copy = object.__new__(type(policy))
    vars(copy).update(vars(policy), **attributes)
    return copy


def clipping_part(policy: Policy) -> Policy:
    """Return the policy that chooses the thresholds, which SkipSpikes leaves to another."""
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
    """Return the policy that takes the place of the clipping part, or None without groups."""
    part = clipping_part(policy)
    if not parameter_groups and not isinstance(part, PerGroup):
        return None
    patterns, default = (part.groups, part.default) if isinstance(part, PerGroup) else ({}, part)
    matcher = Patterns(patterns)
    used = {pattern for name in [*names, *other_names] for pattern in matcher.matching(name)}
    for pattern in patterns:
        if pattern not in used:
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
        patterns=matcher,
    )


def shape_of(policy: Policy, counted: Sequence[bool]) -> Shape:
    """Describe the policy for the decide kernel. `counted` says which names enter a norm."""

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


def at_step(value: Any, step: int) -> Any:
    """Return a policy, or a threshold, with each threshold checked and no schedule left.

    A threshold is then a float, unless it is a tensor on an accelerator.
    """
    if type(value) is float and value > 0:
        return value
    if isinstance(value, Policy):
        for name in value.threshold_settings:
            if (now := at_step(given := getattr(value, name), step)) is not given:
                value = replaced(value, **{name: now})
        return value
    if type(value) is dict:  # the policies of groups
        return {label: at_step(each, step) for label, each in value.items()}
    if type(value) is GroupThreshold:
        value = value(step)
    if not callable(value):
        return arguments.policy_threshold(value, "max_norm")
    if is_capturing():
        raise RuntimeError(
            "a CUDA graph would repeat one value of this schedule; give max_norm as a tensor "
            "on the GPU, and fill that before each replay"
        )
    return arguments.policy_threshold(value(step), f"max_norm at step {step}")


def constant_limits(policy: Any) -> list[Number] | None:
    """Return the thresholds of a result of `at_step`, if the decide kernel needs no rule beside."""
    kind = type(policy)
    if kind is Fixed or kind is PerTensor:
        return [policy.max_norm]
    if kind is Grouped and all(type(each) is Fixed for each in policy.policies.values()):
        return [each.max_norm for each in policy.policies.values()]
    return None


def thresholds_in(value: Any) -> Iterator[Any]:
    """Yield every threshold of a policy and of the policies inside it."""
    if isinstance(value, Policy):
        for name in value.threshold_settings:
            yield from thresholds_in(getattr(value, name))
    elif type(value) is dict:
        for each in value.values():
            yield from thresholds_in(each)
    else:
        yield value


def has_schedule(policy: Policy) -> bool:
    """Whether any of its thresholds is a function of the step."""
    limits = (x(0) if type(x) is GroupThreshold else x for x in thresholds_in(policy))
    return any(map(callable, limits))


def have_one_factor(policy: Policy, first: int, second: int, *, identical: bool) -> bool:
    """Whether the gradients of two names are sure to get the same factor.

    `identical` says that they are the same elements, and so have the same norm.
    """
    part = clipping_part(policy)
    if isinstance(part, Grouped):
        if (group := part.group_of_name[first]) != part.group_of_name[second]:
            return False
        part = clipping_part(part.policies[part.labels[group]])
    return not part.per_parameter or (identical and type(part) is PerTensor)


def describe(value: Any) -> str:
    """Put a policy and its settings in words that are the same on ranks that agree."""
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
