"""Measure, check and clip PyTorch gradients at the speed of memory."""

import os
import sys
from importlib.util import find_spec

if find_spec("gradnorm._C") is None:
    raise ImportError(
        f"gradnorm was imported from {__path__[0]}, where its kernels are not built for this "
        "Python. If that is a source checkout, run `pip install .` and start Python in another "
        "folder, or build in place with `pip install -e .`."
    )

__version__ = "0.3.0"

# The `gradnorm` command answers, and starts other programs, without importing torch.
_command = sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-m"] else "".join(sys.argv[:1])
if os.path.basename(_command) not in ("gradnorm", "-mgradnorm"):
    from .api import *  # noqa: F403
    from .api import __all__ as __all__
