"""Module paths that pickles of release 0.1.0 name, and that have since moved."""

import sys
from types import ModuleType

from .clipper.report import Details, Report


class Fields:
    """Receives the attributes of a class that is gone, for Clipper.__setstate__ to read."""


_MOVED: dict[str, dict[str, type]] = {
    "gradnorm.report": {"Report": Report, "Details": Details},
    "gradnorm.skips": {"Skips": Fields},
    "gradnorm.survey": {"Survey": Fields},
}
for _name, _members in _MOVED.items():
    sys.modules[_name] = ModuleType(_name)
    vars(sys.modules[_name]).update(_members)
