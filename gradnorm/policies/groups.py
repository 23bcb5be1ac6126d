"""A threshold for each group of parameters."""

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from ..arguments import Threshold
from ..backends.torch_ops import coefficient
from ..naming import spellings
from ..tensors import upload_ints
from .base import BuiltIn, Decision, Policy, State, as_policy
from .windowed import SkipSpikes

DEFAULT = "default"


class PerGroup(BuiltIn):
    """Clips groups of parameters apart, each by its own norm.

    All groups share one read, one all-reduce and one decision to skip. `Report.groups()` gives
    each group's figures.

    Args:
        groups: for each `fnmatch` pattern, the threshold of the names that it matches: a number, a
            0-d tensor, a function of the step, a policy, or "inf" for no clipping. Names are
            matched without the prefixes of wrappers such as DDP, and the first match wins.
        default: the threshold of all other parameters, as one group.

    Example:
        >>> model = torch.nn.Linear(2, 1)
        >>> model(torch.tensor([3.0, 4.0])).backward()
        >>> policy = gradnorm.policies.PerGroup({"b*": "inf"}, default=2.5)
        >>> gradnorm.Clipper(model, policy).clip_().coefficient
        tensor([1.0000, 0.5000])
    """

    _read_once = ("default",)

    def __init__(
        self, groups: Mapping[str, Threshold | Policy], default: Threshold | Policy = 1.0
    ) -> None:
        try:
            given = dict(groups)
        except (TypeError, ValueError):
            raise TypeError(f"groups must map patterns to thresholds, not be {groups!r}") from None
        for pattern in given:
            if not isinstance(pattern, str) or pattern == DEFAULT:
                raise ValueError(
                    f"{pattern!r} is not a pattern of names; the threshold of the rest is default="
                )
        self._groups = {pattern: group_policy(given[pattern], pattern) for pattern in given}
        self.default = group_policy(default, DEFAULT)

    @property
    def groups(self) -> Mapping[str, Policy]:
        """Each pattern's policy."""
        return MappingProxyType(self._groups)

    def decide(self, state: State, norm: Tensor, norms: Tensor | None) -> Decision:
        raise TypeError("PerGroup needs names; give it to a Clipper, alone or inside SkipSpikes")


def group_policy(threshold: Any, label: str) -> Policy:
    try:
        policy = as_policy(threshold)
    except (TypeError, ValueError) as error:
        raise type(error)(f"for the group {label!r}: {error}") from None
    if isinstance(policy.inner if isinstance(policy, SkipSpikes) else policy, PerGroup):
        raise ValueError(f"the group {label!r} cannot have groups of its own")
    return policy


def matches(name: str, pattern: str) -> bool:
    return any(fnmatchcase(spelling, pattern) for spelling in spellings(name))


class Grouped(Policy):
    """A PerGroup, or parameter groups, once the names are known.

    The `norms` that its `decide` gets are each group's, followed by each name's.
    """

    def __init__(
        self,
        policies: dict[str, Policy],
        *,
        names: Sequence[str],
        parameter_group_of: Mapping[str, str],
        patterns: Sequence[str],
    ) -> None:
        self.policies = policies  # by label, the default last
        self._parameter_group_of, self._patterns = parameter_group_of, patterns
        index = {label: at for at, label in enumerate(policies)}
        self.group_of_name = [index[self.label_of(name)] for name in names]
        self.members: list[list[int]] = [[] for _ in policies]
        for name, group in enumerate(self.group_of_name):
            self.members[group].append(name)
        self.per_parameter = any(policy.per_parameter for policy in policies.values())
        self._constants: dict[tuple[Any, torch.device], Tensor] = {}

    def label_of(self, name: str) -> str:
        found = (pattern for pattern in self._patterns if matches(name, pattern))
        return self._parameter_group_of.get(name) or next(found, DEFAULT)

    @property
    def name(self) -> str:
        parts = (f"{label}: {policy.name}" for label, policy in self.policies.items())
        return f"PerGroup({', '.join(parts)})"

    def _constant(self, key: Any, device: torch.device, make: Callable[[], Tensor]) -> Tensor:
        if (key, device) not in self._constants:
            self._constants[key, device] = make()
        return self._constants[key, device]

    def _decisions(self, state: State, norms: Tensor) -> list[tuple[Decision, Tensor]]:
        """Each group's decision, and the norms that its thresholds apply to."""
        found = []
        for group, (label, policy) in enumerate(self.policies.items()):
            norm, own = norms[group], None
            if policy.per_parameter:
                members = self._constant(
                    group,
                    norms.device,
                    lambda at=group: upload_ints(self.members[at], norms.device),  # type: ignore[misc]
                )
                own = norms[len(self.policies) :].index_select(0, members)
            before = {
                key.rpartition("/")[2].replace("%2F", "/"): value
                for key, value in state.items()
                if key.rpartition("/")[0] == label
            }
            decision = policy.decide(before, norm, own)
            moved = (
                norm > 0 if before else None
            )  # as for a whole Clipper, a zero norm is not learnt
            after = {
                state_key(label, key): torch.where(moved, decision.state[key], old)
                for key, old in before.items()
                if moved is not None
            }
            judged = own if own is not None and decision.max_norm.ndim else norm
            found.append((decision._replace(state=after), judged))
        return found

    def decide(self, state: State, norm: Tensor, norms: Tensor | None) -> Decision:
        assert norms is not None
        found = self._decisions(state, norms)
        decisions = [decision for decision, _ in found]
        limits = [decision.max_norm for decision in decisions]
        if self.per_parameter:
            factors = [
                coefficient(judged, each.max_norm) if each.coefficient is None else each.coefficient
                for each, judged in found
            ]
            limit, factor = self._by_name(limits), self._by_name(factors)
        else:
            limit, factor = torch.stack(limits), None
            if any(each.coefficient is not None for each in decisions):
                # The kernel works out the coefficient in place of a negative one.
                usual = self._constant("usual", norm.device, lambda: torch.full_like(norm, -1))
                factor = torch.stack(
                    [usual if each.coefficient is None else each.coefficient for each in decisions]
                )
        skips = [decision.skip for decision in decisions if decision.skip is not None]
        return Decision(
            limit,
            {key: value for decision in decisions for key, value in decision.state.items()},
            coefficient=factor,
            skip=torch.stack(skips).any() if len(skips) > 1 else next(iter(skips), None),
        )

    def _by_name(self, values: list[Tensor]) -> Tensor:
        """From one value for each group, or for each of its members, to the order of the names."""

        def positions() -> Tensor:
            listed = [name for members in self.members for name in members]
            return upload_ints(sorted(range(len(listed)), key=listed.__getitem__), values[0].device)

        joined = torch.cat([value.expand(len(each)) for value, each in zip(values, self.members)])
        return joined.index_select(0, self._constant("positions", joined.device, positions))


def state_key(label: str, key: str) -> str:
    return f"{label}/{key.replace('/', '%2F')}"
