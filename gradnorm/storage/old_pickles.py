"""Converts a Clipper that an earlier release has pickled with all its parts.

gradnorm/unpickling.py supplies stand-ins for the classes that those pickles name.
"""

from dataclasses import fields
from typing import Any

from ..backends.structs import Counters
from ..model.settings import Settings
from .pickles import KEY

_OF_1F2D543 = "_named _policy _mode _grad_of _wants_norms _skips _survey _dtype _state".split()


def converted(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return a pickled Clipper's attributes in today's form. A subclass's own are kept."""
    if "_survey" in attributes:
        own = {k: v for k, v in attributes.items() if k not in _OF_1F2D543}
        return own | {KEY: _from_1f2d543(attributes)}
    if "_engine" in attributes:
        own = {key: value for key, value in attributes.items() if key != "_engine"}
        return own | {KEY: _from_da86728(attributes["_engine"])}
    return attributes


def _from_1f2d543(old: dict[str, Any]) -> dict[str, Any]:
    survey, skips = old["_survey"], old["_skips"]
    counters = Counters(int(skips.counts["total"]), int(skips.counts["run"]))
    return {
        "model": old["_named"],
        "settings": {
            "max_norm": old["_policy"],
            "norm_type": survey.p,
            "on_nonfinite": old["_mode"],
            "grad_of": old["_grad_of"],
            "per_parameter": old["_wants_norms"],
            "backend": survey._backend,
            "max_consecutive_skips": skips.limit,
        },
        "answers": survey._counted and dict(zip(old["_named"], survey._counted)),
        "old_state": (old["_state"], counters, list(old["_named"])),
    }


def _from_da86728(engine: Any) -> dict[str, Any]:
    parameters, settings = engine.parameters, engine.settings
    counters = Counters(*engine.watch.tensor.tolist())
    # The state is one block of bytes, with the tensors of the widest dtypes first.
    initial, block = vars(engine)["_state"].pickled
    widest_first = sorted(initial, key=lambda key: -initial[key].element_size())
    sizes = [initial[key].nbytes for key in widest_first]
    pieces = dict(zip(widest_first, block.split(sizes) if sizes else ()))
    state = {
        key: pieces[key].clone().view(like.dtype).view(like.shape) for key, like in initial.items()
    }
    history = None
    if engine.ring:
        history = vars(engine.ring.read(counters.steps, settings.norm_type))
        history |= {"backward_order": list(vars(vars(engine.diagnosis)["_order"])["_seen"])}
    return {
        "model": _model_of_da86728(engine.source),
        "settings": {
            each.name: vars(settings).get(each.name, each.default) for each in fields(Settings)
        },
        "answers": settings.counted and parameters.found[4],
        "old_state": (state, counters, parameters.names.all),
        "history": history,
    }


def _model_of_da86728(source: Any) -> Any:
    old = vars(source)
    if old["model"] is not None:
        return old["model"]
    items = list(old["_items"])
    for at, threshold in old["_thresholds"].items():
        items[at] = threshold.group
    for at, parameters in old["_read_once"].items():
        items[at] = {**items[at], "params": list(parameters)}
    is_same = all(new is before for new, before in zip(items, old["_items"]))
    return old["_items"] if is_same else items
