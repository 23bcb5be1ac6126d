"""A Clipper's state_dict, in format versions 1 and 2.

Both have the same keys and tensors, because torch.distributed.checkpoint refuses a checkpoint that
lacks a key of the running program. What version 2 adds is JSON in the string under "policy".
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import checkpoint
from ..backends.structs import Counters
from ..naming import flat_holders, joint_holders, positions_in
from ..policies.base import Field, State
from ..policies.state import carry_over
from ..policies.windowed import SPIKE_WINDOW
from ..stepping.state import RunState

VERSION = 2


class Saved(NamedTuple):
    """What a state_dict holds, in either version."""

    policy: str
    norm_type: float | None  # version 1 does not say
    names: Sequence[str]  # empty unless the policy has state for each
    owners: Mapping[str, str]  # by key of the state
    state: State
    counters: Counters


def saved_of(run: RunState) -> Saved:
    """Describe the present state, without copying it. This waits for the device."""
    parameters, fields = run.parameters, run.policy_state.fields
    by_name = any(field.name_dim is not None for field in fields.values())
    return Saved(
        parameters.policy().name,
        parameters.settings.norm_type,
        names=parameters.names.all if by_name else [],
        owners={key: field.owner for key, field in fields.items()},
        state=run.policy_state.tensors,
        counters=run.read_counters(),
    )


def as_state_dict(saved: Saved) -> dict[str, Any]:
    counters = saved.counters
    about = {"name": saved.policy, "norm_type": saved.norm_type, "owners": saved.owners}
    about |= {"steps": counters.steps, "heavy_in_a_row": counters.heavy_in_a_row}
    skips = {"total": counters.skips, "run": counters.skips_in_a_row}
    return checkpoint.stamped(
        "Clipper",
        version=VERSION,
        policy=json.dumps(about),
        names=list(saved.names),
        state={key: value.to("cpu", copy=True) for key, value in saved.state.items()},
        skips={key: torch.tensor(count, device="cpu") for key, count in skips.items()},
    )


def _refusal(problem: str) -> ValueError:
    return ValueError(f"cannot load this gradnorm.Clipper state: {problem}")


def parse(state_dict: Any) -> Saved:
    """Read a state_dict, and raise unless it is a Clipper's whole state, of whichever policy."""
    checkpoint.require_format(state_dict, "gradnorm.Clipper", versions=(1, VERSION))
    state, names, policy = (state_dict.get(key) for key in ("state", "names", "policy"))
    tensors = isinstance(state, Mapping) and all(isinstance(t, Tensor) for t in state.values())
    if not (tensors and isinstance(names, list) and isinstance(policy, str)):
        raise _refusal("it lacks 'policy', 'names' or 'state', or they are of another type")
    count = torch.zeros((), dtype=torch.int64, device="cpu")
    checkpoint.require_like(state_dict, {**state_dict, "skips": {"total": count, "run": count}})
    if unknown := state_dict.keys() - {"format", "version", "policy", "names", "state", "skips"}:
        raise _refusal(f"it has an unknown {unknown.pop()!r}")
    counters = Counters(int(state_dict["skips"]["total"]), int(state_dict["skips"]["run"]))
    if state_dict["version"] == 1:
        inner = policy[len("SkipSpikes(") : -1] if SPIKE_WINDOW in state else policy
        owners = {key: "SkipSpikes" if key == SPIKE_WINDOW else inner for key in state}
        saved = Saved(policy, None, names, owners=owners, state=dict(state), counters=counters)
    else:
        try:
            about = json.loads(policy)
            saved = Saved(
                str(about["name"]),
                float(about["norm_type"]),
                names,
                owners=dict(about["owners"]),
                state=dict(state),
                counters=counters._replace(
                    steps=int(about["steps"]), heavy_in_a_row=int(about["heavy_in_a_row"])
                ),
            )
        except (ValueError, TypeError, KeyError):
            raise _refusal(f"its 'policy' is {policy!r}, which this version never writes") from None
        if lost := saved.owners.keys() - state.keys():
            raise _refusal(f"'state' lacks {lost.pop()!r}")
    if min(saved.counters) < 0:
        raise _refusal("it has a negative count")
    return saved


def _require_possible(key: str, tensor: Tensor, field: Field) -> None:
    """Refuse values that no run leaves. NaN and inf may mean "empty", as in the initial state."""
    if not tensor.is_floating_point():
        return
    if tensor.isnan().any() and not field.initial.isnan().any():
        raise _refusal(f"{key!r} holds NaN")
    if field.nonnegative and (tensor < 0).any():
        raise _refusal(f"{key!r} holds a negative value")
    if field.nonnegative and tensor.isinf().any() and not field.initial.isinf().any():
        raise _refusal(f"{key!r} holds inf")


def _require_same(saved: Saved, own: Saved) -> None:
    if saved.policy != own.policy:
        raise _refusal(f"'policy' is {saved.policy!r}, not {own.policy!r}")
    if saved.norm_type not in (None, own.norm_type):
        raise _refusal(f"its norm_type is {saved.norm_type}, not {own.norm_type}")
    positions = positions_in(saved.names, own.names)
    if None in positions or len(saved.names) != len(own.names):
        matched = set(positions)
        found = next((name for at, name in enumerate(saved.names) if at not in matched), None)
        wanted = next((name for name, at in zip(own.names, positions) if at is None), None)
        raise _refusal(f"'names' has {found!r} in place of {wanted!r}")
    if problem := checkpoint.difference(saved.state, own.state, "'state'"):
        raise _refusal(problem)


def _unflattened(saved: Saved, names: Sequence[str], fields: dict[str, Field]) -> Saved:
    """Give each parameter a copy of the entry that an earlier release had for several together.

    Those were a flat parameter of FSDP1, or pipeline stages' tensors of one name. Their norm is at
    least that of any part, so a learnt threshold starts too high, and clips no sound gradient.
    """
    holders = flat_holders(saved.names, names) or joint_holders(saved.names, names)
    if holders is None:
        return saved
    state = dict(saved.state)
    for key, field in fields.items():
        dim = field.name_dim
        if dim is not None and key in state and state[key].shape[dim:][:1] == (len(saved.names),):
            state[key] = state[key].index_select(
                dim, torch.tensor(holders, device=state[key].device)
            )
    return saved._replace(names=names, state=state)


def load(run: RunState, saved: Saved, *, strict: bool) -> tuple[Counters, list[str]]:
    """Load whatever fits. Returns the counters as loaded, and in words what was left out."""
    own, fields = saved_of(run), run.policy_state.fields
    if not own.names:  # version 1 lists the names for any per-parameter policy
        saved = saved._replace(names=[])
    saved = _unflattened(saved, own.names, fields)
    if strict:
        _require_same(saved, own)
    same_order = saved.norm_type in (None, own.norm_type)
    state, notes = carry_over(
        saved.state if same_order else {},
        fields,
        old_owners=own.owners if strict else saved.owners,
        old_names=saved.names,
        names=own.names,
        grouped=run.parameters.grouped,
    )
    for key, tensor in state.items():
        if tensor is not fields[key].initial:
            _require_possible(key, tensor, fields[key])
    notes = [f"{note} starts afresh" for note in notes]
    kept = set(own.owners.values())
    dropped = dict.fromkeys(owner for owner in saved.owners.values() if owner not in kept)
    notes += [f"the saved state of {owner} is dropped" for owner in dropped]
    if not same_order:
        notes.append(f"it was saved with norm_type={saved.norm_type}")
    counters = saved.counters._replace(heavy_in_a_row=0) if notes else saved.counters
    run.load(state, counters)
    return counters, notes
