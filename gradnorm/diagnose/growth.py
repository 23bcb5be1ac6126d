"""Weights that blow up, which a normalisation can hide from the gradients."""

import torch

from .finding import Cause, layer_name, times
from .history import History

_GROWN = 10  # times a weight's earlier norm, over several measurements
_LEAP = 5  # the same, from one measurement to the next
FEWEST_ELEMENTS = 16  # fewer, as in a temperature or a last bias, may pass through 0 together


def grown_weights(history: History, row: int) -> tuple[str, dict[int, str]]:
    """Return a sentence and the suspects, if some weights have grown far more than the others."""
    end = int((history.weight_rows < row).sum()) + 1  # with the first measurement since that row
    norms = history.weight_norms[max(0, end - 8) : end]
    if len(norms) < 2:
        return "", {}
    # Weights that start near zero, such as biases, grow many times over in sound training.
    earlier = norms[0].nan_to_num(torch.inf).clamp(min=float(norms[0].nanmedian()))
    growth = (norms[-1] / earlier).nan_to_num(0)
    columns = [at for at in growth.argsort(descending=True).tolist() if growth[at] > _GROWN]
    since = int(history.steps[history.weight_rows[max(0, end - 8)]])
    evidence = {
        at: f"its weights grew {times(float(growth[at]))}-fold since step {since}" for at in columns
    }
    return (
        f" The weights of {layer_name(history, columns[0])} had grown." if columns else ""
    ), evidence


def growth_causes(history: History) -> list[Cause]:
    """The first interval is left out, since a weight that starts near zero leaps in it."""
    norms, rows = history.weight_norms[1:], history.weight_rows[1:].tolist()
    earlier = norms[:-1].maximum(norms[:-1].nanmedian(1, keepdim=True).values)
    is_few = (history.sizes > 0) & (history.sizes < FEWEST_ELEMENTS)
    leaps = (norms[1:] / earlier).nan_to_num(0) * ~is_few
    causes: list[Cause] = []
    for at in (leaps > _LEAP).any(1).nonzero()[:, 0].tolist():
        if causes and causes[-1].last == rows[at]:
            causes[-1] = causes[-1]._replace(last=rows[at + 1])
            continue
        order = leaps[at].argsort(descending=True).tolist()
        why = {c: f"grew {times(float(leaps[at, c]))}-fold" for c in order if leaps[at, c] > _LEAP}
        first, last = (int(history.steps[row]) for row in rows[at : at + 2])
        layer = layer_name(history, order[0])
        text = f"Between steps {first} and {last} the weights of {layer} blew up."
        causes.append(Cause("layer", rows[at], rows[at + 1], text, why))
    return causes
