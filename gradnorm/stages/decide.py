"""Stage 4, decide: from norms, thresholds and the loss scale to factors, on the device.

The kernel is csrc/decide.h. The drop-in functions need only one coefficient, which the apply
kernel works out for itself.
"""

import math
from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments import Number
from ..backends import structs
from ..backends.base import Action, Norms, Write
from ..backends.structs import DecideArguments, Input, Rule, Scalar, Wire, address, scalar
from ..policies.base import Decision, Fixed, Policy
from ..policies.state import StateBlock
from ..policies.tree import Shape, constant_limits, thresholds_in
from ..tensors import (
    is_capturing,
    move,
    on_device,
    template,
    upload_doubles,
    upload_ints,
    upload_words,
)
from .gather import Place
from .rules import RuleKernel

_BOTH = structs.PREPARE | structs.CONCLUDE


_WRITTEN = "figures", "values", "flags"
_DTYPES = {"d": torch.float64, "f": torch.float32, "b": torch.bool}  # by an array's type code


class Outcome:
    """What the kernel wrote for one step. A Report's fields are views of these.

    On the CPU it writes to plain arrays, which become tensors only if somebody looks. Three new
    tensors would take a tenth of a small step.
    """

    __slots__ = "figures", "flags", "one_threshold", "values", "written"
    figures: Tensor  # float64 norms: the total, each group's and each name's
    values: Tensor  # the total, then each threshold, then each coefficient
    flags: Tensor  # found_nonfinite and skipped

    def __init__(self, written: tuple[Any, Any, Any], one_threshold: bool) -> None:
        self.written, self.one_threshold = written, one_threshold

    def __getattr__(self, name: str) -> Tensor:
        if name not in _WRITTEN:
            raise AttributeError(name)
        found = self.written[_WRITTEN.index(name)]
        if type(found) is array:
            found = torch.frombuffer(found, dtype=_DTYPES[found.typecode])
        setattr(self, name, found)
        return found

    def is_known_sound(self) -> bool:
        """Whether the host can tell, without a tensor, that the step is not skipped."""
        return type(flags := self.written[2]) is array and not flags[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return Outcome, ((self.figures, self.values, self.flags), self.one_threshold)


class _Thresholds(NamedTuple):
    """One of the three ways in which thresholds divide the gradients."""

    size: int
    first_norm: int  # where in `figures` the norms start that the thresholds apply to
    address: int
    write: Write


# A decision that has been worked out, and has changed nothing yet: the kernel's last launch, what
# that will write, the factors that it will leave, and the tensors that it reads. It is a plain
# tuple, because naming the fields would take a fiftieth of a small step.
Proposal = tuple[tuple[object, ...], Outcome, Write, list[object]]


def _refuse_infinite(coefficients: list[float], figures: Tensor, first_norm: int) -> None:
    if math.inf in coefficients and math.isfinite(figures[0]):
        norms = figures[first_norm:].tolist()
        if any(each == math.inf and norm != 0 for each, norm in zip(coefficients, norms)):
            raise ValueError("the policy's coefficient is inf; it must be finite and 0 or more")


class Decider:
    """The kernel's tables for one Clipper on one device. They hold addresses: never pickle one."""

    def __init__(
        self,
        place: Place,
        *,
        counters: Tensor,
        state: StateBlock,
        history: Tensor | None,
        wire: Wire,
        shape: Shape,
        slot_of_name: Sequence[int],
        slots: int,
        on_nonfinite: str,
        restart_after: int | None,
    ) -> None:
        self.kernels, self.device = place
        self._state, self._shape = state, shape
        self._kept: list[object] = [counters, history]  # tensors whose addresses the tables hold
        self._double = template(self.device, torch.float64)
        self._single = template(self.device, torch.float32)
        self._bool = template(self.device, torch.bool)
        self._factors = self._double.new_empty(max(slots, 1))
        self.first_factor = self._factors[:1]
        groups, names = len(shape.members), wire.names
        self.first_name = 1 + groups  # where in `figures` the names' norms start
        self._figures_size = self.first_name + names
        tables = structs.DecideTables(
            wire,
            slots=slots,
            groups=groups,
            slot_of_name=self._ints(slot_of_name),
            group_starts=self._ints([0, *accumulate(map(len, shape.members))]),
            members=self._ints([name for members in shape.members for name in members]),
            on_nonfinite=structs.ON_NONFINITE.index(on_nonfinite),
            counters=counters.data_ptr(),
            factors=self._factors.data_ptr(),
            state=state.bytes.data_ptr(),
            initial_state=state.initial_bytes.data_ptr(),
            state_bytes=len(state.bytes),
            restart_after=restart_after or 0,
            history=address(history),
            history_length=0 if history is None else len(history),
        )
        self._tables = self._struct(tables)

        name_of_slot = [0] * slots  # slots beyond the names are checked, and never written
        for name, slot in enumerate(slot_of_name):
            if slot >= 0:
                name_of_slot[slot] = name
        self._one = self._thresholds(0, adaptive=shape.adaptive[:1], index_of_slot=None)
        self._each = self._one
        if shape.by_name:
            adaptive = [shape.adaptive[group] for group in shape.group_of_name]
            self._each = self._thresholds(
                self.first_name, adaptive=adaptive, index_of_slot=name_of_slot
            )
        elif groups:
            by_slot = [shape.group_of_name[name] for name in name_of_slot]
            self._each = self._thresholds(1, adaptive=shape.adaptive, index_of_slot=by_slot)
        self._rules = RuleKernel(place, state, names=names, size=self._each.size)
        self._uploaded_limits: tuple[list[float], Tensor] | None = None
        # The short path measures into these, and the kernel copies them to each step's figures.
        self.own_norms = Norms(self._double.new_empty(()), per_tensor=self._double.new_empty(slots))
        self.own_input = Input(
            total=self.own_norms.total.data_ptr(), norms=address(self.own_norms.per_tensor)
        )
        sizes = zip("dfdb", (self._figures_size, 3, 3, 2))  # an Outcome's, in fp32 or fp64
        self._arrays = [array(code, [0]) * size for code, size in sizes if self._bool.is_cpu]
        self._fixed: tuple[object, Rule] = None, Rule()  # the latest plain number, and its rule

    def _ints(self, values: Sequence[int]) -> int:
        self._kept.append(tensor := upload_ints(values, self.device))
        return tensor.data_ptr()

    def _struct(self, fields: tuple[object, ...]) -> int:
        self._kept.append(tensor := upload_words(structs.words(fields), self.device))
        return tensor.data_ptr()

    def _thresholds(
        self, first_norm: int, *, adaptive: Sequence[bool], index_of_slot: Sequence[int] | None
    ) -> _Thresholds:
        fields = structs.Thresholds(
            len(adaptive),
            first_norm,
            index_of_slot=0 if index_of_slot is None else self._ints(index_of_slot or [0]),
            adaptive=self._ints(adaptive),
        )
        if index_of_slot is None:
            write = Write(Action.SCALE, self._factors[0])
        else:
            write = Write(Action.SCALE_EACH, self._factors)
        return _Thresholds(len(adaptive), first_norm, self._struct(fields), write)

    def propose(
        self,
        policy: Policy,
        norms: Input,
        *,
        loss_scale: Number | None,
        unscale: bool,
        fp64: bool,
    ) -> Proposal:
        """Run the rule of a policy that has no schedule left in it. No state changes."""
        held: list[object] = []  # tensors whose addresses the kernel gets
        scale = structs.ONE if loss_scale is None else self._scalar(loss_scale, held)
        is_known = type(policy) is Fixed and policy.max_norm is self._fixed[0]
        if is_known and self._arrays:
            arrays = self._arrays[0][:], self._arrays[1 + fp64][:], self._arrays[3][:]
            report = arrays[1].buffer_info()[0], fp64, arrays[2].buffer_info()[0]
            start, rule = arrays[0].buffer_info()[0], self._fixed[1]
            arguments = self._tables, _BOTH, start, scale, norms, rule, unscale, report
            return arguments, Outcome(arrays, True), self._one.write, held

        figures = self._double.new_empty(self._figures_size)
        start = figures.data_ptr()
        if is_known:
            phases, thresholds, rule = _BOTH, self._one, self._fixed[1]
        elif (limits := constant_limits(policy)) is not None:
            phases, thresholds = _BOTH, self._each
            stride = len(limits) > 1
            limit = self._scalar(self._stacked(limits) if stride else limits[0], held)
            rule = Rule(thresholds.address, limit, limit_stride=stride)
            if type(policy) is Fixed and not limit[0]:
                self._fixed = policy.max_norm, rule
        else:
            prepare = DecideArguments(self._tables, structs.PREPARE, start, scale, norms)
            self.kernels.launch("decide", prepare, self.device)
            phases, (thresholds, rule) = structs.CONCLUDE, self._run_rule(policy, figures, held)
        values = (self._double if fp64 else self._single).new_empty(1 + 2 * thresholds.size)
        flags = self._bool.new_empty(2)
        report = values.data_ptr(), fp64, flags.data_ptr()
        # DecideArguments, as a plain tuple: naming its fields would take a twentieth of a step.
        arguments = self._tables, phases, start, scale, norms, rule, unscale, report
        outcome = Outcome((figures, values, flags), thresholds is self._one)
        return arguments, outcome, thresholds.write, held

    def _run_rule(
        self, policy: Policy, figures: Tensor, held: list[object]
    ) -> tuple[_Thresholds, Rule]:
        # A policy that clips to the user's own thresholds is not stuck, however hard it clips.
        built_in = self._rules.prepare(policy)
        caps = built_in or list(dict.fromkeys(thresholds_in(policy))) or [math.inf]
        held.append(stacked := self._stacked(caps))
        if built_in:
            thresholds = self._each
            rule = self._rules.run(figures.data_ptr(), self.first_name, stacked, thresholds.address)
        else:
            shown = figures[1:] if self._shape.members or self._shape.by_name else None
            decision = policy.decide(dict(self._state.stacked), figures[0], shown)
            thresholds, rule = self._rule_of(decision, figures, held)
        return thresholds, rule._replace(caps=stacked.data_ptr(), cap_count=len(caps))

    def conclude(self, proposal: Proposal) -> None:
        """Count the step, move the policy's state on, and fill the outcome and the factors."""
        self.kernels.launch("decide", proposal[0], self.device)

    def _scalar(self, number: Number, held: list[object]) -> Scalar:
        if type(number) is float:
            return 0, False, number
        held.append(number := on_device(number, self.device))
        return scalar(number)

    def _stacked(self, limits: list[Number]) -> Tensor:
        """Return thresholds as one float64 tensor. Numbers are sent only when they change."""
        numbers = [0.0 if isinstance(limit, Tensor) else limit for limit in limits]
        if is_capturing():  # a graph keeps the numbers that it captured, so it gets its own copy
            uploaded = upload_doubles(numbers, self.device)
        else:
            if self._uploaded_limits is None or numbers != self._uploaded_limits[0]:
                self._uploaded_limits = numbers, upload_doubles(numbers, self.device)
            uploaded = self._uploaded_limits[1]
        if not any(isinstance(limit, Tensor) for limit in limits):
            return uploaded
        pairs = zip(limits, uploaded)
        parts = [move(a, self.device) if isinstance(a, Tensor) else b for a, b in pairs]
        return torch.stack(parts, out=torch.empty_like(uploaded))

    def _rule_of(
        self, decision: Decision, figures: Tensor, held: list[object]
    ) -> tuple[_Thresholds, Rule]:
        limit, coefficients, skip = decision.max_norm, decision.coefficient, decision.skip
        several = limit.ndim or (coefficients is not None and coefficients.ndim)
        thresholds = self._each if several else self._one

        def checked(tensor: Tensor, field: str, dtype: torch.dtype, size: int) -> Tensor:
            if tensor.ndim > 1 or tensor.numel() not in (1, size):
                raise ValueError(
                    f"the policy's {field} has the shape {list(tensor.shape)}, not [] or [{size}]. "
                    "For an entry for each parameter, set per_parameter = True on the policy"
                )
            held.append(tensor := move(tensor, self.device).to(dtype).resolve_neg().contiguous())
            return tensor

        limit = checked(limit, "max_norm", torch.float64, thresholds.size)
        if coefficients is not None:
            coefficients = checked(coefficients, "coefficient", torch.float64, thresholds.size)
            held.append(coefficients := coefficients.expand(thresholds.size).contiguous())
            if coefficients.is_cpu:  # on a GPU, looking would be a sync, so the kernel skips
                _refuse_infinite(coefficients.tolist(), figures, thresholds.first_norm)
        held.append(next_state := self._state.flattened(decision.state))
        return thresholds, Rule(
            thresholds.address,
            scalar(limit),
            limit_stride=limit.numel() > 1,
            coefficients=address(coefficients),
            skips=0 if skip is None else checked(skip, "skip", torch.bool, 1).data_ptr(),
            skip_count=skip is not None,
            next_state=address(next_state),
        )
