"""Measure, check and clip PyTorch gradients at the speed of memory."""

from importlib.util import find_spec

if find_spec("gradnorm._C") is None:
    raise ImportError(
        f"gradnorm was imported from {__path__[0]}, where its kernels are not built for this "
        "Python. If that is a source checkout, run `pip install .` and start Python in another "
        "folder, or build in place with `pip install -e .`."
    )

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
from .installation import install, uninstall
from .master import MasterGrads

reader.choose()

__version__ = "0.3.0"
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
