"""The names under which older pickles know classes and functions that have moved or are gone.

storage/old_pickles.py converts what the stand-ins receive.
"""

import sys
from types import ModuleType

from .clipper.report import Report
from .diagnose.finding import Finding
from .model.sources import Stepped
from .record.passes import Passes
from .stepping.ring import Ring
from .storage.pickles import Answers


class Fields:
    """Receives the attributes of a class that is gone."""


class Pickled:
    """Receives the state of a class that is gone, and that had a `__setstate__` of its own."""

    def __setstate__(self, state: object) -> None:
        self.pickled = state


class Values(tuple[object, ...]):
    """Receives the fields of a named tuple that is gone."""

    def __new__(cls, *values: object) -> "Values":
        return super().__new__(cls, values)


_OLD_NAMES: dict[str, dict[str, object]] = {
    # Release 1f2d543.
    "gradnorm.report": {"Report": Report, "Details": Values},
    "gradnorm.skips": {"Skips": Fields},
    "gradnorm.survey": {"Survey": Fields},
    # Release da86728.
    "gradnorm.clipper.clipper": {"_Answers": Answers},
    "gradnorm.clipper.counters": {"Watch": Fields},
    "gradnorm.clipper.diagnosis": {"Diagnosis": Fields},
    "gradnorm.clipper.engine": {"Engine": Fields},
    "gradnorm.clipper.parameters": {"Found": Values, "Parameters": Fields},
    "gradnorm.clipper.ring": {"Ring": Ring},
    "gradnorm.clipper.settings": {"Settings": Fields},
    "gradnorm.diagnose.explain": {"Finding": Finding},
    "gradnorm.policies.groups": {"Grouped": Fields},
    "gradnorm.policies.state": {"FlatState": Pickled},
    # Release 7e7bfa5.
    "gradnorm.clipper.passes": {"Passes": Passes},
    "gradnorm.clipper.pickles": {"Answers": Answers},
    "gradnorm.clipper.sources": {"Source": Fields, "Stepped": Stepped},
}
for _name, _members in _OLD_NAMES.items():
    vars(sys.modules.setdefault(_name, ModuleType(_name))).update(_members)
