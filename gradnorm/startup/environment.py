"""Sets the variables that sitecustomize.py reads in each new process."""

import os
import tempfile

from .sitecustomize import HERE

DEFAULT_FOLDER = "gradnorm-runs"
NAMES = "PYTHONPATH", "GRADNORM_RUN", "GRADNORM_DIR", "GRADNORM_SUMMARY"


def reach_new_processes(options: set[str], folder: str | os.PathLike[str] | None) -> None:
    if HERE not in (path := os.environ.get("PYTHONPATH", "")).split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [HERE, path]))
    os.environ["GRADNORM_RUN"] = ",".join(sorted(options | {"clip"}))
    if folder is not None:
        os.environ["GRADNORM_DIR"] = os.path.abspath(os.path.expanduser(folder))


def collect_summaries() -> str:
    """Make this the outermost process, and return the folder for the others' summaries."""
    folder = tempfile.mkdtemp(prefix="gradnorm-")
    os.environ["GRADNORM_SUMMARY"] = f"{os.getpid()}:{folder}"
    return folder


def why_not_folder(folder: str | os.PathLike[str]) -> str | None:
    """Return why this can be no folder. It is made only with the first log."""
    nearest = os.path.abspath(os.path.expanduser(folder))
    while not os.path.lexists(nearest):
        nearest = os.path.dirname(nearest)
    return None if os.path.isdir(nearest) else f"{nearest} is not a folder"
