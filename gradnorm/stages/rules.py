"""Runs the built-in policies' rules in one launch. The kernel is csrc/rules.h.

A policy of the user's, or a subclass, runs its own `decide` in plain torch instead.
"""

import math
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..arguments import Number
from ..backends import structs
from ..policies.adagc import AdaGC
from ..policies.base import Fixed, PerTensor, Policy
from ..policies.grouped import Grouped, state_key
from ..policies.running import ClipMeter, ZClip
from ..policies.state import StateBlock
from ..policies.windowed import SPIKE_WINDOW, AutoClip, SkipSpikes
from ..tensors import is_capturing, upload_ints, upload_words
from .gather import Place

# In the order of RuleKind: the settings that each rule reads, and the keys of its state.
_RULES: dict[type, tuple[tuple[str, ...], tuple[str, ...]]] = {
    Fixed: ((), ()),
    PerTensor: ((), ()),
    ClipMeter: (("mom", "thresh", "min_max", "mean"), ("value",)),
    ZClip: (("alpha", "z_thresh", "warmup_steps"), ("steps", "mean", "variance")),
    AutoClip: (("percentile", "history"), ("norms",)),
    AdaGC: (("ratio", "beta", "warmup_steps"), ("steps", "gamma")),
}


def _without_spikes(policy: Any) -> tuple[Any, tuple[int, int, float] | None]:
    if type(policy) is not SkipSpikes:
        return policy, None
    return policy.inner, (policy.window, policy.warmup_steps, float(policy.sigmas))


class RuleKernel:
    """The kernel's rows and outputs for one Clipper on one device."""

    def __init__(self, place: Place, state: StateBlock, *, names: int, size: int) -> None:
        self._place, self._state, self._names = place, state, names
        self._read: Any = None  # the settings that `_rows` were made from
        self._in_graphs: list[object] = []  # kept alive, since replays read them
        self._outputs = state.bytes.new_empty(2, size, dtype=torch.float64)
        self._next_state = torch.empty_like(state.bytes)

    def prepare(self, policy: Policy) -> list[Number] | None:
        """Return the user's thresholds, each once, or None if the kernel lacks one of the rules."""
        part, outer = _without_spikes(policy)
        caps: dict[Number, int] = {}
        read: list[Any] = []
        for each in part.policies.values() if type(part) is Grouped else (part,):
            rule, spikes = _without_spikes(each)
            if (kind := type(rule)) not in _RULES:
                return None
            cap = caps.setdefault(getattr(rule, "max_norm", math.inf), len(caps))
            read.append((kind, cap, [getattr(rule, name) for name in _RULES[kind][0]], spikes))
        if (read, outer) != self._read:
            self._upload(part, read, outer)
            self._read = None if is_capturing() else (read, outer)  # only a replay fills them
        if is_capturing():
            self._in_graphs.append((self._rows, self._indices, self._skips))
        return list(caps)

    def _upload(self, part: Any, read: list[Any], outer: Any) -> None:
        is_grouped, device = type(part) is Grouped, self._place.device
        labels = part.labels if is_grouped else [None]
        outputs: list[Any] = [[group] for group in range(len(labels))]
        if part.per_parameter:
            outputs = part.members if is_grouped else [range(self._names)]
        self._indices = upload_ints([at for each in outputs for at in each], device)

        def place_of(label: str | None, key: str) -> int:
            held = self._state.tensors[key if label is None else state_key(label, key)]
            return int(held.storage_offset())

        def spikes_of(label: str | None, spikes: Any) -> tuple[Any, ...]:
            return (place_of(label, SPIKE_WINDOW), *spikes) if spikes else (0, 0, 0, 0.0)

        starts = list(accumulate(map(len, outputs), initial=0))
        rows = tuple(
            (
                list(_RULES).index(kind),
                1 + group if is_grouped else 0,
                cap,
                self._indices.data_ptr() + 4 * starts[group],
                len(outputs[group]),
                (*map(float, settings), 0.0, 0.0, 0.0, 0.0)[:4],
                (*(place_of(label, key) for key in _RULES[kind][1]), 0, 0, 0)[:3],
                spikes_of(label, spikes),
                spikes_of(None, outer),
            )
            for group, (label, (kind, cap, settings, spikes)) in enumerate(zip(labels, read))
        )
        self._rows = upload_words(structs.words(rows), device)
        self._skips = self._rows.new_empty(len(rows), dtype=torch.bool)

    def run(self, figures: int, first_name: int, caps: Tensor, thresholds: int) -> structs.Rule:
        """Launch it on the norms at `figures`, and say where the decide kernel finds the result."""
        (kernels, device), count, skips = self._place, self._skips.shape[0], self._skips.data_ptr()
        limits, next_state = self._outputs.data_ptr(), self._next_state.data_ptr()
        coefficients = limits + self._outputs.nbytes // 2
        read = figures, figures + 8 * first_name, caps.data_ptr(), self._state.bytes.data_ptr()
        arguments = self._rows.data_ptr(), count, read, next_state, limits, coefficients, skips
        kernels.launch("rules", arguments, device, count)
        return structs.Rule(
            thresholds, (limits, True, 0.0), 1, coefficients, skips, count, next_state
        )
