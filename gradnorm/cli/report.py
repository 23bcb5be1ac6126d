"""`gradnorm report`: prints what a saved history points to, and draws it."""

import os
import re
import sys
from pathlib import Path

from ..diagnose import files
from ..diagnose.explain import findings, latest
from ..diagnose.trouble import FEWEST_STEPS

_OWN_PAGE = re.compile(rb'\n<title>gradnorm: .*</title>\n<link rel="icon" href="data:,">\n')


def _newest(folder: Path) -> Path:
    found = list(folder.glob(files.name_for("*")))
    if not found:
        raise ValueError(f"{folder} holds no history; a Clipper saves one when it notices trouble")
    return max(found, key=lambda path: (path.stat().st_mtime_ns, path))


def _say(text: str) -> None:
    """Print. A reader that has had enough, such as `head`, must not cost the page."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


def _is_replaceable(out: Path) -> bool:
    """Whether nothing is lost there: it is no file, an empty one, or a page of any release."""
    if not out.is_file():
        return True
    with open(out, "rb") as file:
        start = file.read(1024)
    return not start or _OWN_PAGE.search(start) is not None


def _report(path: Path, out: Path | None) -> None:
    path = _newest(path) if path.is_dir() else path
    out = out or path.with_suffix(".html")
    history = files.load(path)
    if not len(history.steps) or not history.names:
        raise ValueError(f"{path} was saved before the first step, so it holds nothing")
    found, summary = findings(history), "Nothing stands out."
    if len(history.steps) <= FEWEST_STEPS:
        summary = "Nothing stands out, but these are too few steps to judge a norm by its past."
    text = "\n\n".join(map(str, found)) or summary
    _say(f"{path}: {history.describe()}\n{text}")
    if not _is_replaceable(out):
        raise ValueError(
            f"the page would overwrite {out}, which gradnorm did not draw; give another name to -o"
        )
    try:
        from ..diagnose.page import page
    except ModuleNotFoundError as error:
        raise ValueError(f'the page needs {error.name}: pip install "gradnorm[report]"') from error
    html = page(history, found, latest(found), summary)
    files.write_atomically(out, html.encode(errors="backslashreplace"), source=path)
    _say(f"Wrote {out}")


def run(path: Path, out: Path | None) -> int:
    try:
        _report(path, out)
    except (OSError, ValueError) as error:
        print(f"gradnorm report: {error}", file=sys.stderr)
        return 1
    return 0
