"""The arguments of the join and decide kernels. csrc/join.h and csrc/decide.h explain each field.

An int is a count, a flag or an address, with 0 for none.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

Scalar = tuple[int, bool, float]  # an address and whether it holds fp64, or else a value
ONE: Scalar = (0, False, 1.0)
PREPARE, CONCLUDE = 1, 2
ON_NONFINITE = ("skip", "raise", "poison")


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def scalar(number: Tensor | float) -> Scalar:
    if isinstance(number, float):
        return 0, False, number
    return number.data_ptr(), number.dtype is torch.float64, 0.0


def words(fields: tuple[Any, ...]) -> Iterator[int]:
    """Each field of a struct as an int64, and a float as its bits."""
    for field in fields:
        if isinstance(field, tuple):
            yield from words(field)
        elif isinstance(field, float):
            yield struct.unpack("q", struct.pack("d", field))[0]
        else:
            yield int(field)


class Wire(NamedTuple):
    p: float
    units: int
    first_exponent: float
    exponent_step: float
    names: int
    per_name: bool


class PackArguments(NamedTuple):
    wire: Wire
    buffer: int
    size: int
    total: int = 0
    norms: int = 0
    sources: int = 0
    rank_code: float = 0.0
    failed: bool = False
    has_fp64: bool = False
    has_any: bool = False
    absent: float = 0.0
    signature: int = 0
    limit: Scalar = ONE
    loss_scale: Scalar = ONE


class UnpackArguments(NamedTuple):
    wire: Wire
    buffer: int
    total: int = 0
    rounded: int = 0


class Counters(NamedTuple):
    skips: int = 0
    skips_in_a_row: int = 0
    steps: int = 0
    heavy_in_a_row: int = 0


class DecideTables(NamedTuple):
    wire: Wire
    slots: int
    groups: int
    slot_of_name: int
    group_starts: int
    members: int
    on_nonfinite: int
    counters: int
    factors: int
    state: int
    initial_state: int
    state_bytes: int
    restart_after: int
    history: int
    history_length: int


class Thresholds(NamedTuple):
    size: int
    first_norm: int
    index_of_slot: int
    adaptive: int


class Input(NamedTuple):
    """The fields of DecideArguments that say where the norms are."""

    buffer: int = 0
    total: int = 0
    norms: int = 0


class Rule(NamedTuple):
    """The fields of DecideArguments that come from the policy."""

    thresholds: int = 0
    limit: Scalar = ONE
    limit_stride: int = 0
    coefficients: int = 0
    skips: int = 0
    skip_count: int = 0
    next_state: int = 0
    caps: int = 0
    cap_count: int = 0


class DecideArguments(NamedTuple):
    tables: int
    phases: int
    figures: int
    loss_scale: Scalar
    input: Input = Input()
    rule: Rule = Rule()
    unscale: bool = False
    report: int = 0
    report_fp64: bool = False
    flags: int = 0
