"""Shows that gradnorm's kernels ran."""

import sys
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import gradnorm
from gradnorm import _C
from gradnorm.backends import native


def _is_for_weights():
    """A history measures the weights every few steps, which is no read of the gradients."""
    frame = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "gradnorm.record.weights":
        frame = frame.f_back
    return frame is not None


@contextmanager
def kernel_calls():
    calls = Counter()

    def counted(name, function=None):
        kernel = getattr(_C, function or name)

        def call(*args):
            if not _is_for_weights():
                calls[name] += 1
            return kernel(*args)

        return mock.patch.object(_C, function or name, call)

    def clip(table, p, norm, limit, threads):
        """The drop-in's short path runs both kernels in one call."""
        calls.update(["measure"] if limit is None else ["measure", "apply"])
        _C.clip_on_cpu(table, p, norm, limit, threads)

    with (
        counted("measure"),
        counted("apply"),
        counted("apply", "scale"),
        mock.patch.object(native, "clip_on_cpu", clip),
    ):
        yield calls


@contextmanager
def installed():
    try:
        yield gradnorm.install()
    finally:
        gradnorm.uninstall()
