"""A policy's state: what each tensor of it is, how it carries over, and where a kernel finds it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..naming import positions_in
from ..tensors import move
from .base import Policy, State, is_built_in
from .groups import Grouped, state_key
from .windowed import SPIKE_WINDOW, SkipSpikes, empty_window


class Field(NamedTuple):
    """One tensor of a state."""

    initial: Tensor
    owner: str  # the policy that keeps it, with its group if it has one
    signed: bool  # whether it may be negative
    name_dim: int | None  # the dimension that has an entry for each parameter
    select: Callable[[Sequence[str]], Sequence[str]]  # of some names, those that have entries


def fields_of(policy: Policy, names: Sequence[str]) -> dict[str, Field]:
    if isinstance(policy, Grouped):
        found = {}
        for (label, each), members in zip(policy.policies.items(), policy.members):

            def select(some: Sequence[str], label: str = label) -> Sequence[str]:
                return [name for name in some if policy.label_of(name) == label]

            for key, field in fields_of(each, [names[at] for at in members]).items():
                owner = f"{field.owner} of {label!r}"
                found[state_key(label, key)] = field._replace(owner=owner, select=select)
        return found
    if isinstance(policy, SkipSpikes) and type(policy).initial_state is SkipSpikes.initial_state:
        window = Field(empty_window(policy), "SkipSpikes", signed=False, name_dim=None, select=list)
        return fields_of(policy.inner, names) | {SPIKE_WINDOW: window}
    initial, larger = (policy.initial_state(len(names) + more) for more in (0, 1))
    return {
        key: Field(
            tensor.detach().cpu(),
            policy.name,
            signed=not is_built_in(policy),
            name_dim=next(
                (
                    dim
                    for dim, sizes in enumerate(zip(tensor.shape, larger[key].shape))
                    if sizes == (len(names), len(names) + 1)
                ),
                None,
            ),
            select=list,
        )
        for key, tensor in initial.items()
    }


class Carried(NamedTuple):
    state: State
    afresh: list[str]  # in words, what did not fit


def carry_over(
    old: Mapping[str, Tensor],
    fields: dict[str, Field],
    *,
    old_owners: Mapping[str, str],
    old_names: Sequence[str],
    names: Sequence[str],
) -> Carried:
    """The initial state, overwritten by whatever of the old one fits, by name.

    Each policy's tensors carry over together or not at all.
    """
    state: State = {}
    misfits: dict[str, None] = {}  # ordered sets
    new_names: dict[str, None] = {}
    for key, field in fields.items():
        tensor, dim = old.get(key), field.name_dim
        shape, before = list(field.initial.shape), field.select(old_names)
        if dim is not None:
            shape[dim] = len(before)
        form = None if tensor is None else (old_owners.get(key), tensor.dtype, list(tensor.shape))
        if tensor is None or form != (field.owner, field.initial.dtype, shape):
            misfits[field.owner] = None
        elif dim is None:
            state[key] = tensor.cpu()
        else:
            now = field.select(names)
            positions = positions_in(before, now)
            new_names |= {name: None for name, at in zip(now, positions) if at is None}
            # The initial entries come after the old ones.
            index = [len(before) + i if at is None else at for i, at in enumerate(positions)]
            both = torch.cat([tensor.cpu(), field.initial], dim)
            state[key] = both.index_select(
                dim, torch.tensor(index, dtype=torch.int64, device="cpu")
            )
    afresh = [f"the state of {owner}" for owner in misfits]
    if new_names:
        more = f" and {len(new_names) - 3} more" if len(new_names) > 3 else ""
        afresh.append(f"the state for {', '.join(map(repr, list(new_names)[:3]))}{more}")
    return Carried(
        {
            key: each.initial if each.owner in misfits else state[key]
            for key, each in fields.items()
        },
        afresh,
    )


class FlatState:
    """All tensors of a state in one block of bytes, which the decide kernel overwrites.

    It is written in place, so that a captured graph carries it from one replay to the next.
    """

    def __init__(self, initial: State, device: torch.device) -> None:
        # Wide elements come first, so that every tensor is aligned.
        self._initial = dict(sorted(initial.items(), key=lambda item: -item[1].element_size()))
        self._keys = list(initial)
        self._lay_out(device)

    def _lay_out(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            parts = [t.contiguous().view(-1).view(torch.uint8) for t in self._initial.values()]
            self.initial_bytes = torch.cat(
                [*parts, torch.empty(0, dtype=torch.uint8, device="cpu")]
            ).to(device)
            self.bytes = self.initial_bytes.clone()
            pieces = self.bytes.split([len(part) for part in parts]) if parts else ()
            views = {
                key: piece.view(like.dtype).view(like.shape)
                for (key, like), piece in zip(self._initial.items(), pieces)
            }
        self.tensors = {key: views[key] for key in self._keys}

    def move_to(self, device: torch.device) -> None:
        current = self.bytes
        self._lay_out(device)
        self.bytes.copy_(move(current, device))

    def load(self, state: Mapping[str, Tensor]) -> None:
        for key, tensor in self.tensors.items():
            tensor.copy_(state[key])

    def flattened(self, state: Mapping[str, Tensor]) -> Tensor | None:
        """A copy of a next state, laid out as `bytes` is."""
        if not self._initial:
            return None
        parts = []
        for key, like in self._initial.items():
            if key not in state:
                raise ValueError(f"the policy's next state lacks {key!r}")
            tensor = torch.as_tensor(state[key], dtype=like.dtype, device=self.bytes.device)
            parts.append(tensor.expand(like.shape).contiguous().view(-1).view(torch.uint8))
        return torch.cat(parts)

    # torch.save refuses views of one storage in several dtypes.
    def __getstate__(self) -> tuple[State, Tensor]:
        return {key: self._initial[key] for key in self._keys}, self.bytes

    def __setstate__(self, saved: tuple[State, Tensor]) -> None:
        initial, current = saved
        FlatState.__init__(self, {key: t.cpu() for key, t in initial.items()}, current.device)
        self.bytes.copy_(current)
