"""Runs the policies of all groups as one policy, once the parameters' names are known."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.torch_ops import coefficient
from ..naming import Patterns
from ..tensors import remembered, upload_ints
from .base import Decision, Field, Policy, State, declared
from .groups import DEFAULT


class _Batch(NamedTuple):
    """Groups that are decided together. Only elementwise policies of one class share a batch."""

    groups: list[int]
    size: int  # of its thresholds: one for each group, or for each member of a per-parameter one
    keys: dict[str, str]  # from each key of the policy's own state to that of the whole state


def state_key(label: str, key: str) -> str:
    return f"{label}/{key.replace('/', '%2F')}"


def _settings_of(policy: Policy) -> list[Any]:
    """Tensors are told apart by identity, since comparing their values would wait for a GPU."""
    return [id(value) if isinstance(value, Tensor) else value for value in vars(policy).values()]


def _decide_together(policies: list[Policy], state: State, norms: Tensor) -> Decision:
    """Decide for a vector of groups: in one call, unless the policies' settings differ."""
    first, settings = policies[0], _settings_of(policies[0])
    if all(policy is first or _settings_of(policy) == settings for policy in policies):
        return first.decide(state, norms, None)
    each = [
        policy.decide({key: value[at] for key, value in state.items()}, norms[at], None)
        for at, policy in enumerate(policies)
    ]

    def stacked(values: list[Any]) -> Any:
        return None if values[0] is None else torch.stack(values)

    return Decision(
        stacked([one.max_norm for one in each]),
        {key: stacked([one.state[key] for one in each]) for key in state},
        coefficient=stacked([one.coefficient for one in each]),
        skip=stacked([one.skip for one in each]),
    )


class Grouped(Policy):
    """A PerGroup, or parameter groups, with each name sorted into its group.

    The `norms` that its `decide` gets are each group's, followed by each name's.
    """

    threshold_settings = ("policies",)

    def __init__(
        self,
        policies: dict[str, Policy],
        *,
        names: Sequence[str],
        parameter_group_of: Mapping[str, str],
        patterns: Patterns,
    ) -> None:
        self.policies, self.labels = policies, list(policies)  # the default comes last
        self._parameter_group_of, self._patterns = parameter_group_of, patterns
        index = {label: at for at, label in enumerate(policies)}
        self.group_of_name = [index[self.label_of(name)] for name in names]
        self.members: list[list[int]] = [[] for _ in policies]
        for name, group in enumerate(self.group_of_name):
            self.members[group].append(name)
        self.per_parameter = any(policy.per_parameter for policy in policies.values())
        self._batches = self._batched()
        self._order = self._order_of_thresholds()
        self._indices: dict[Any, Tensor] = {}

    def label_of(self, name: str) -> str:
        return self._parameter_group_of.get(name) or [*self._patterns.matching(name), DEFAULT][0]

    @property
    def name(self) -> str:
        parts = (f"{label}: {policy.name}" for label, policy in self.policies.items())
        return f"PerGroup({', '.join(parts)})"

    def _batched(self) -> list[_Batch]:
        alike: dict[Any, list[int]] = defaultdict(list)
        for group, policy in enumerate(self.policies.values()):
            together = declared(policy, "elementwise_rule") and not policy.per_parameter
            alike[type(policy) if together else group].append(group)
        batches = []
        for groups in alike.values():
            label, members = self.labels[groups[0]], self.members[groups[0]]
            policy = self.policies[label]
            keys = {key: state_key(label, key) for key in policy.initial_state(len(members))}
            size = len(members) if policy.per_parameter else len(groups)
            batches.append(_Batch(groups, size, keys))
        return batches

    def _order_of_thresholds(self) -> list[int]:
        """Return where each group's threshold, or each name's, is among those of all batches."""
        of_group: dict[int, int] = {}
        of_name: dict[int, int] = {}
        start = 0
        for batch in self._batches:
            if self.policies[self.labels[batch.groups[0]]].per_parameter:
                of_name |= {
                    name: start + at for at, name in enumerate(self.members[batch.groups[0]])
                }
            else:
                of_group |= {group: start + at for at, group in enumerate(batch.groups)}
            start += batch.size
        if not self.per_parameter:
            return [of_group[group] for group in range(len(self.labels))]
        pairs = enumerate(self.group_of_name)
        return [of_group[group] if group in of_group else of_name[name] for name, group in pairs]

    def _state_fields(self, names: Sequence[str]) -> dict[str, Field]:
        keys_of = {group: batch.keys for batch in self._batches for group in batch.groups}
        fields = {}
        for group, (label, policy) in enumerate(self.policies.items()):
            members = [names[at] for at in self.members[group]]
            for key, field in policy._state_fields(members).items():
                fields[state_key(label, key)] = field._replace(
                    owner=f"{field.owner} of {label!r}", group=label, stack=keys_of[group][key]
                )
        return fields

    def _select(self, values: Tensor, key: Any, positions: list[int]) -> Tensor:
        """Pick entries by a list that never changes for this `key`, and so is uploaded once."""
        device = values.device
        index = remembered(self._indices, (key, device), lambda: upload_ints(positions, device))
        return values.index_select(0, index)

    def _decide_batch(self, batch: _Batch, state: State, norms: Tensor) -> Decision:
        first = batch.groups[0]
        policies = [self.policies[self.labels[group]] for group in batch.groups]
        before, members = {own: state[key] for own, key in batch.keys.items()}, None
        if len(policies) > 1:
            norm = self._select(norms, first, batch.groups)
            decision = _decide_together(policies, before, norm)
        else:
            norm = norms[first]
            if policies[0].per_parameter:
                members = self._select(norms[len(self.labels) :], first, self.members[first])
            decision = policies[0].decide(before, norm, members)
        after = {}
        if before:  # as in a Clipper without groups, a policy learns nothing from a norm of 0
            learns = norm > 0
            for own, key in batch.keys.items():
                after[key] = torch.where(learns, decision.state[own], before[own])
        factor = decision.coefficient
        if factor is None and self.per_parameter:  # the kernel would divide by each name's norm
            judged = members if members is not None and decision.max_norm.ndim else norm
            factor = coefficient(judged, decision.max_norm)
        return decision._replace(state=after, coefficient=factor)

    def _in_order(self, values: list[Tensor]) -> Tensor:
        sizes = (batch.size for batch in self._batches)
        joined = torch.cat([value.expand(size) for value, size in zip(values, sizes)])
        return self._select(joined, "order", self._order)

    def decide(self, state: State, norm: Tensor, norms: Tensor | None) -> Decision:
        assert norms is not None
        decisions = [self._decide_batch(batch, state, norms) for batch in self._batches]
        factors, given = None, [each.coefficient for each in decisions]
        if any(factor is not None for factor in given):
            # In place of a negative coefficient, the kernel works out the usual one.
            usual = torch.full_like(norm, -1)
            factors = self._in_order([usual if factor is None else factor for factor in given])
        skips = [each.skip.reshape(-1) for each in decisions if each.skip is not None]
        return Decision(
            self._in_order([each.max_norm for each in decisions]),
            {key: value for each in decisions for key, value in each.state.items()},
            coefficient=factors,
            skip=torch.cat(skips).any() if skips else None,
        )
