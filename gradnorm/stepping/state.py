"""All that a Clipper carries from one step to the next, and the kernel tables that point to it."""

import ctypes
import hashlib

import torch
from torch import Tensor

from ..backends.base import Kernels
from ..backends.structs import Counters
from ..model.parameters import Parameters
from ..policies.base import State, fields_of
from ..policies.state import StateBlock, carry_over
from ..policies.tree import shape_of
from ..stages.decide import Decider
from ..stages.gather import Place, place_on
from ..tensors import is_capturing, move
from .details import Labels
from .ring import Ring

_HostCounters = ctypes.c_int64 * len(Counters._fields)
_Place = tuple[Kernels, torch.device]


def _require_eager() -> None:
    if is_capturing():
        raise RuntimeError(
            "a Clipper cannot set up its state inside a CUDA graph, since each replay would reset "
            "it. Construct it, and take one step with the gradients in place, before the capture"
        )


def _labels_of(parameters: Parameters) -> Labels:
    grouped, settings = parameters.grouped, parameters.settings
    return Labels(
        parameters.names.all,
        p=settings.norm_type,
        has_norms=settings.per_parameter,
        has_history=bool(settings.history),
        groups=grouped.labels if grouped else [],
        members=grouped.members if grouped and grouped.per_parameter else None,
    )


class RunState:
    """The policy's state, the counters and the history, which are all on one device.

    Each change builds the new tensors first and then swaps them in, so that an interrupt leaves
    either the old ones or the new.

    Attributes:
        steps: the count on the host, for schedules. A graph's replays count on the device alone.
        unfinished: the steps that this rank has begun, and not ended as all other ranks did.
    """

    def __init__(self, parameters: Parameters) -> None:
        self.parameters, self.steps, self.unfinished = parameters, 0, 0
        self.labels = _labels_of(parameters)
        self.must_recount = False  # whether an interrupt may have come between the two counts
        self.has_disagreed = False  # whether the ranks have raised over their signatures
        self._origin = 0  # a hash of the state that was last loaded
        self.in_graphs: set[Decider] = set()  # kept alive, since replays use their tables
        self.deciders: dict[tuple[_Place, int], Decider] = {}  # by place and number of slots

        _require_eager()
        place, names = place_on(parameters.device, parameters.settings.backend), parameters.names
        length = parameters.settings.history
        with torch.inference_mode(False):
            counters = torch.zeros(len(Counters._fields), dtype=torch.int64, device=place.device)
        self._swap_in(
            counters,
            StateBlock(fields_of(parameters.policy(), names.all), place.device),
            Ring(length, names.all, place.device) if length else None,
        )
        self.new_decider(place, len(names.own))  # now, since the first step may be captured

    def _swap_in(self, counters: Tensor, state: StateBlock, ring: Ring | None) -> None:
        # Reading the counters through their address takes no torch operation.
        on_host = _HostCounters.from_address(counters.data_ptr()) if counters.is_cpu else None
        self.counters, self.counters_on_host, self.policy_state, self.ring = (
            counters,
            on_host,
            state,
            ring,
        )
        self.deciders = {}

    def read_counters(self) -> Counters:
        """Return the counters. This waits for the device."""
        return Counters(*self.counters.tolist())

    def signature(self) -> tuple[int, ...]:
        """Return numbers that are equal on ranks whose states and weights have moved alike.

        Equal states stay equal, so the state itself is hashed only when it is loaded.
        """
        return (
            (self.unfinished, self.steps, self._origin)
            if self.policy_state.fields
            else (self.unfinished,)
        )

    def follow(self, parameters: Parameters) -> None:
        """Carry the state and the history over, by name, to the model as it is now."""
        if self.must_recount:
            self.steps, self.must_recount = self.read_counters().steps, False
        if parameters.agreed is not self.parameters.agreed:
            _require_eager()
            names = parameters.names.all
            state = StateBlock(fields_of(parameters.policy(), names), self.counters.device)
            carried = carry_over(
                self.policy_state.tensors,
                state.fields,
                old_owners={key: field.owner for key, field in self.policy_state.fields.items()},
                old_names=self.parameters.names.all,
                names=names,
                grouped=parameters.grouped,
            )
            state.load(carried.state)
            self._swap_in(self.counters, state, self.ring and self.ring.renamed(names))
        self.parameters, self.labels = parameters, _labels_of(parameters)

    def new_decider(self, place: _Place, slots: int) -> Decider:
        """Make the decide kernel's tables, and move everything to its device if need be."""
        device, parameters = place[1], self.parameters
        with torch.inference_mode(False):
            if device != self.counters.device:
                _require_eager()
                state = StateBlock(self.policy_state.fields, device)
                state.bytes.copy_(move(self.policy_state.bytes, device))
                self._swap_in(
                    move(self.counters, device), state, self.ring and self.ring.to(device)
                )
            decider = Decider(
                Place(*place),
                counters=self.counters,
                state=self.policy_state,
                history=self.ring.rows if self.ring else None,
                wire=parameters.pipeline.terms().wire,
                shape=shape_of(parameters.policy(), list(parameters.agreed.counted.values())),
                slot_of_name=parameters.names.slot_of_name,
                slots=slots,
                on_nonfinite=parameters.settings.on_nonfinite,
                restart_after=parameters.settings.restart_after,
            )
        if not is_capturing():  # tables that a capture uploads are empty until a replay
            self.deciders[place, slots] = decider
        return decider

    def decider_for_graph(self, place: _Place, slots: int) -> Decider:
        decider = self.deciders.get((place, slots)) or self.new_decider(place, slots)
        self.in_graphs.add(decider)
        return decider

    def load(self, state: State, counters: Counters) -> None:
        """Overwrite the state and the counters in place, so that a graph sees the new ones."""
        # Ranks on different hardware may differ in a state's last bits, and still be in step.
        is_same = counters.steps == self.steps and all(
            torch.allclose(own.cpu(), state[key].cpu(), rtol=1e-9, atol=0, equal_nan=True)
            for key, own in self.policy_state.tensors.items()
        )
        self.policy_state.load(state)
        self.counters.copy_(torch.tensor(counters, device="cpu"))
        if self.has_disagreed or not is_same:
            digest = hashlib.blake2b(bytes(self.policy_state.bytes.tolist()), digest_size=7)
            self._origin = int.from_bytes(digest.digest(), "big")
        self.steps, self.unfinished = counters.steps, 0
        self.must_recount = self.has_disagreed = False
        if self.ring:
            self.ring.first_step = self.steps

    def count_from(self, steps: int) -> None:
        """Take up the count of a run that was resumed without the Clipper's own state."""
        self.counters.copy_(torch.tensor(Counters(steps=steps), device="cpu"), non_blocking=True)
        self.steps = steps
        if self.ring:
            self.ring.first_step = steps

    def snapshot(self) -> tuple[int, Tensor, Tensor]:
        return self.steps, self.counters.clone(), self.policy_state.bytes.clone()

    def restore(self, snapshot: tuple[int, Tensor, Tensor]) -> None:
        self.steps, counters, state = snapshot
        self.counters.copy_(counters)
        if state.shape == self.policy_state.bytes.shape:
            self.policy_state.bytes.copy_(state)
