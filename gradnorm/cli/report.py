"""`gradnorm report`: prints what a log or a saved history points to, and draws it."""

import os
import re
import sys
from pathlib import Path

from ..diagnose import files, log
from ..diagnose.ledger import Ledger
from ..diagnose.trouble import FEWEST_STEPS

_OWN_PAGE = re.compile(rb'\n<title>gradnorm: .*</title>\n<link rel="icon" href="data:,">\n')


def _newest(folder: Path) -> Path:
    """Return the run that was written last, and name the others."""
    logs = {path: start for path, start in log.logs_in(folder).items() if not start["rank"]}
    continued = {start["continues"] for start in logs.values()}
    found = [*(path for path in logs if path.name not in continued), *folder.glob("history-*.pt")]
    if not found:
        raise ValueError(f"{folder} holds no history; give it to a Clipper as its history_dir")
    *others, newest = sorted(found, key=lambda path: (path.stat().st_mtime_ns, path))
    if others:
        _say(f"This is the latest of {len(found)}. The others: {', '.join(x.name for x in others)}")
    return newest


def _read(path: Path) -> log.Run:
    if path.suffix == ".log":
        return log.read_run(path)
    (ledger := Ledger()).judge(history := files.load(path))
    return log.Run(history, history, ledger)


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
    lines, history, ledger = _read(path)
    if not len(history.steps) or not history.names:
        raise ValueError(f"{path} was saved before the first step, so it holds nothing")
    found, summary = ledger.findings(), "Nothing stands out."
    if len(lines.steps) <= FEWEST_STEPS:
        summary = "Nothing stands out, but these are too few steps to judge a norm by its past."
    text = "\n\n".join(map(str, found)) or summary
    _say(f"{path}: {lines.describe(len(history.names))}\n{text}")
    if not _is_replaceable(out):
        raise ValueError(
            f"the page would overwrite {out}, which gradnorm did not draw; give another name to -o"
        )
    try:
        from ..diagnose.page import page
    except ModuleNotFoundError as error:
        raise ValueError(f'the page needs {error.name}: pip install "gradnorm[report]"') from error
    html = page(history, lines, found, summary)
    files.write_atomically(out, html.encode(errors="backslashreplace"), source=path)
    _say(f"Wrote {out}")


def run(path: Path, out: Path | None) -> int:
    try:
        _report(path, out)
    except (OSError, ValueError) as error:
        print(f"gradnorm report: {error}", file=sys.stderr)
        return 1
    return 0
