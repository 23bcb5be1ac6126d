"""What the diagnosis tells a user: the kinds of trouble, and what to do about each."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .history import History
from .layers import layer_of

MOST_SUSPECTS = 5

ADVICE = {
    "batch": "Look at that batch's inputs and labels, and mend or drop it.",
    "rank": "Check that rank's shard of the data, and run the same shard on other hardware.",
    "rate": "Lower the learning rate, or warm it up, and check what sets it.",
    "layer": "Check that layer's initialisation, learning rate, weight decay and normalisation.",
    "spike": (
        "Run that batch again. With clipper.note(loss) and micro_batches=True, the next finding "
        "can tell the data from the model."
    ),
    "nan": "Look there for a division, a logarithm or a root of zero, or an overflow.",
    "overflow": (
        "If weights have grown, check their learning rate and weight decay. Otherwise use bf16, or "
        "keep the layer that overflows in fp32."
    ),
    "underflow": "Use a GradScaler or bf16, and check what divides the loss.",
    "no_gradient": "Check that the batches have labels that count, and what multiplies the loss.",
    "detached": "Unless you meant it, look for detach(), no_grad() or requires_grad=False.",
    "dead": (
        "Look there for a router that sends no tokens, or an activation that is always zero. A "
        "balancing loss or a lower learning rate prevents most of these."
    ),
    "zero_grad": "Call optimizer.zero_grad() after each step.",
    "not_updating": (
        "Check the learning rate and eps, and that the optimizer holds these weights. In bf16, use "
        "gradnorm's AdamW or MasterGrads."
    ),
    "update": "Lower the learning rate, and check the weight decay.",
}


@dataclass(frozen=True)
class Finding:
    """One trouble in a Clipper's history. `str()` describes it.

    Attributes:
        step: the step at which it began. Steps are the Clipper's calls, counted from 0, or under
            an adapter the trainer's own steps.
        last_step: the last step at which it showed.
        ongoing: whether no sound step has followed that one.
        suspects: names of parameters or of an expert's slice, likeliest first.
        summary: what happened, in a few sentences.
        evidence: what speaks against each suspect, in a few words.
        kind: "batch", "rank", "rate", "layer", "spike", "nan", "overflow", "underflow",
            "no_gradient", "detached", "dead", "zero_grad", "not_updating" or "update".
        advice: what to do about it.
        rank: the rank that stood out, or None.
        micro_batch: the backward pass that stood out, counted from 0 in its step, or None.
        label: the text that this rank noted for that batch, or None.
        certain: True for a fact, which no sound run has. False for a hint, which is inferred.
    """

    step: int
    last_step: int
    ongoing: bool
    suspects: list[str]
    summary: str = field(repr=False)
    evidence: list[str] = field(repr=False)
    kind: str = "spike"
    advice: str = field(default="", repr=False)
    rank: int | None = None
    micro_batch: int | None = None
    label: str | None = None
    certain: bool = False

    def __str__(self) -> str:
        lines = [f"  {name!r}: {why}" for name, why in zip(self.suspects, self.evidence)]
        return "\n".join(filter(None, [self.summary, *lines, self.advice]))


class Cause(NamedTuple):
    """A finding in the making, in rows and columns of the history."""

    kind: str
    start: int
    last: int
    text: str
    evidence: Mapping[Any, str] = {}  # by column or by name, likeliest first
    rank: int | None = None
    micro_batch: int | None = None
    certain: bool = False
    began_earlier: bool = False  # than the history, so that it may only prolong a finding


def layer_name(history: History, column: int) -> str:
    return repr(layer_of(history.names[column]))


def times(factor: float) -> str:
    return f"{factor:,.0f}" if 10 <= factor < 1e6 else f"{factor:.2g}"


def _label(history: History, cause: Cause) -> str | None:
    if cause.kind == "rank" or cause.rank not in (None, history.rank):
        return None
    if cause.micro_batch is not None:
        return history.labels.get((cause.start, cause.micro_batch))
    labels = [text for key, text in history.labels.items() if key[0] == cause.start]
    return "; ".join(labels) or None if cause.kind in ("batch", "spike", "nan") else None


def finding_of(history: History, cause: Cause) -> Finding:
    """Return what never changes of a finding, and how far it has gone."""
    step, text = int(history.steps[cause.start]), cause.text
    if cause.start == 0 and step > 1:
        text += " The history starts there, so it may have begun earlier."
    evidence = dict(list(cause.evidence.items())[:MOST_SUSPECTS])
    return Finding(
        step,
        int(history.steps[cause.last]),
        ongoing=False,
        suspects=[key if isinstance(key, str) else history.names[key] for key in evidence],
        summary=text,
        evidence=list(evidence.values()),
        kind=cause.kind,
        advice=ADVICE[cause.kind],
        rank=cause.rank,
        micro_batch=cause.micro_batch,
        label=_label(history, cause),
        certain=cause.certain,
    )


def told_in_full(finding: Finding, latest_step: float) -> Finding:
    """Add the batch's label, and how long it has lasted."""
    text, advice, ongoing = finding.summary, finding.advice, finding.last_step >= latest_step
    if finding.label is not None:
        text += f" That batch was noted as {finding.label!r}."
    if finding.last_step > finding.step:
        text += f" It {'still' if ongoing else 'last'} showed at step {finding.last_step}."
        if finding.kind in ("layer", "overflow", "rate", "update") and finding.step > 1:
            advice += (
                " Do so before you resume, since even an earlier checkpoint may hold the cause."
            )
    return replace(finding, summary=text, advice=advice, ongoing=ongoing)
