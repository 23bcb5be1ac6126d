"""A Clipper pickles as its arguments, its state and its history."""

import copy
import io
import operator
import pickle
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from torch import Tensor

from ..diagnose.finding import Finding
from ..diagnose.history import History
from ..diagnose.ledger import Ledger
from ..model.followed import FollowedModel
from ..model.parameters import first_reading
from ..model.settings import Settings
from ..record.recorder import Recorder
from ..stepping.step import Stepper
from . import state_dicts

KEY = "_pickled"  # among a Clipper's attributes, until it is first used


class Answers(dict[str, bool]):
    """What `counted` said of each name, which holds even if that function cannot be pickled."""

    ask: Callable[[str, Any], bool] | None = None

    def __call__(self, name: str, parameter: Any) -> bool:
        if name in self:
            return bool(self[name])
        if self.ask is None:
            raise ValueError(
                f"{name!r} is new, and `counted` could not be pickled with this Clipper; construct "
                "a new one, and load this one's state with strict=False"
            )
        return self.ask(name, parameter)


class _Trial(pickle.Pickler):
    def persistent_id(self, item: Any) -> int | None:
        """Leave out tensors, which are large, and Clippers, which would each start a trial."""
        return 0 if isinstance(item, Tensor) or hasattr(type(item), "_parts") else None


class _IfPossible:
    """Pickles and copies as `value`, or as `otherwise` if that holds a lambda or the like."""

    def __init__(self, value: Any, otherwise: Any) -> None:
        self.value, self._otherwise = value, otherwise

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            _Trial(io.BytesIO()).dump(self.value)
        except Exception:  # each object refuses with an error of its own choice
            return operator.getitem, ([self._otherwise], 0)
        return operator.getitem, ([self.value], 0)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        before = dict(memo)
        try:
            return copy.deepcopy(self.value, memo)
        except Exception:
            memo.clear()  # of the objects that were left half copied
            memo.update(before)
            return copy.deepcopy(self._otherwise, memo)


def to_pickle(stepper: Stepper, recorder: Recorder) -> dict[str, Any]:
    model, diagnosis = stepper.model, recorder.diagnosis
    local = model.parameters.local
    settings = {
        each.name: getattr(model.parameters.settings, each.name) for each in fields(Settings)
    }
    return {
        "model": _IfPossible(model.source.argument(), local.named),
        "owners": _IfPossible(model.source.owners.modules, []),
        "settings": settings | {"counted": _IfPossible(settings["counted"], None)},
        "answers": settings["counted"] and local.answers,
        "state": state_dicts.as_state_dict(state_dicts.saved_of(stepper.state)),
        "history": diagnosis and vars(diagnosis.norms_history()),
        "journal": diagnosis and diagnosis.journal.to_pickle() | diagnosis.samples.to_pickle(),
        "findings": diagnosis and ([*map(vars, diagnosis.ledger.entries)], diagnosis.ledger.judged),
        "statistics": model.buffers.earlier_values(),
    }


def from_pickle(pickled: dict[str, Any]) -> tuple[Stepper, Recorder]:
    """Construct the Clipper's parts. The model is read here, so it must be whole by now."""

    def plain(value: Any) -> Any:
        return value.value if isinstance(value, _IfPossible) else value  # after copy.copy

    counted = Answers(pickled["answers"]) if pickled["answers"] else None
    if counted:
        counted.ask = plain(pickled["settings"].get("counted"))
    settings = pickled["settings"] | {"counted": counted}
    model = FollowedModel(*first_reading(plain(pickled["model"]), settings))
    model.adopt(plain(pickled.get("owners", [])))
    # This runs at the Clipper's first use, which may come after a forward pass.
    model.buffers.go_back_to(pickled.get("statistics", {}))
    recorder = Recorder(stepper := Stepper(model))
    if "old_state" in pickled:  # older pickles do not say whose state it is, and need not
        state, counters, names = pickled["old_state"]
        saved = state_dicts.saved_of(stepper.state)
        saved = saved._replace(state=state, counters=counters, names=names)
    else:
        saved = state_dicts.parse(pickled["state"])
    recorder.restart(state_dicts.load(stepper.state, saved, strict=False)[0])
    if (history := pickled.get("history")) and stepper.state.ring and recorder.diagnosis:
        stepper.state.ring.load(History(**history))
        recorder.diagnosis.order.learn(history["backward_order"])
    if (diagnosis := recorder.diagnosis) and pickled.get("journal"):
        diagnosis.journal.from_pickle(pickled["journal"])
        diagnosis.samples.from_pickle(pickled["journal"])
        entries, judged = pickled.get("findings") or ([], -1)
        diagnosis.ledger = Ledger([Finding(**each) for each in entries], judged)
        if diagnosis.journal.passes:
            diagnosis.journal.passes.may_have_missed = True
    return stepper, recorder
