"""Warnings that point to the user's line, however deep in a step they arise."""

import sys
import warnings

# Under the guard, torch's own frames lie between the user's line and ours.
_BETWEEN = "gradnorm.", "torch."


def warn_user(message: str) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_BETWEEN):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


class OnceEach:
    """Gives each kind of warning once."""

    def __init__(self) -> None:
        self.given: set[str] = set()

    def warn(self, kind: str, message: str) -> None:
        if kind not in self.given:
            self.given.add(kind)
            warn_user(message)
