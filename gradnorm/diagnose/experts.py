"""Experts that have died inside a weight that stacks them."""

from .finding import Cause
from .history import History
from .stalls import spells_of

_DEAD_SAMPLES = 4  # in a row, and more than twice as many as any expert has been idle for before


def dead_experts(history: History) -> list[Cause]:
    norms, rows = history.slice_norms, history.slice_rows.tolist()
    weights = [name.rpartition("[")[0] for name in history.slice_names]
    is_idle = norms == 0
    for weight in dict.fromkeys(weights):  # a weight without any gradient is another trouble
        own = [at for at, each in enumerate(weights) if each == weight]
        is_idle[:, own] &= (norms[:, own] > 0).any(1, keepdim=True)
    spells = spells_of(is_idle)
    longest = max((end - start for _, start, end in spells if end < len(rows)), default=0)
    dead = {
        history.slice_names[column]: rows[start]
        for column, start, end in sorted(spells, key=lambda spell: spell[1])
        if end == len(rows) and end - start >= max(_DEAD_SAMPLES, 2 * longest + 1)
    }
    if not dead:
        return []
    start = min(dead.values())
    used = {weight for weight, has_any in zip(weights, (norms > 0).any(0)) if has_any}
    text = (
        f"From step {int(history.steps[start])}, {len(dead)} of "
        f"{sum(each in used for each in weights)} slices of stacked experts got no gradient."
    )
    evidence = {name: f"all zeros since step {int(history.steps[at])}" for name, at in dead.items()}
    return [Cause("dead", start, len(history.steps) - 1, text, evidence)]
