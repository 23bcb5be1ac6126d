"""The public names. Importing this imports torch, which the `gradnorm` command puts off."""

from . import (
    checks,
    integrations,
    optim,
    policies,
    reader,
    unpickling,  # noqa: F401
)
from .backends import available_backends
from .clipper import Clipper, Report
from .diagnose.locate import locate
from .functional import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
from .installation import install, install_if_run, uninstall
from .master import MasterGrads

__all__ = [
    "Clipper",
    "MasterGrads",
    "Report",
    "available_backends",
    "checks",
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "get_total_norm",
    "install",
    "integrations",
    "locate",
    "optim",
    "policies",
    "uninstall",
]

reader.choose()
install_if_run()
