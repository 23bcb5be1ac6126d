"""`gradnorm run`: this process becomes the program, so its signals and exit status are its own."""

import argparse
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from ..startup import environment, sitecustomize

ABOUT = "start a script, a module or any command, with gradnorm in each Python process under it"
_USAGE = "gradnorm run [--guard] [--dir DIR] [--adamw] (SCRIPT | -m MODULE | COMMAND) ..."


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("gradnorm run", _USAGE, ABOUT, allow_abbrev=False)
    about = "skip steps with NaN or inf on all ranks, restore the buffers, and record the run"
    parser.add_argument("--guard", action="store_true", help=about)
    about = f"the folder for the guard's record; by default {environment.DEFAULT_FOLDER}"
    parser.add_argument("--dir", help=about)
    about = "run torch.optim.AdamW on gradnorm's kernel"
    parser.add_argument("--adamw", action="store_true", help=about)
    return parser


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return our options and the program's words, which no parser may touch."""
    at = 0
    while at < len(arguments) and arguments[at].startswith("-") and arguments[at][:2] != "-m":
        if arguments[at] == "--":
            return arguments[:at], arguments[at + 1 :]
        at += 1 + (arguments[at] == "--dir")
    return arguments[:at], arguments[at:]


def _python() -> list[str]:
    """Return this interpreter with its options, as in `python -u -m gradnorm run`."""
    before = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    return [sys.executable, *(before[:-1] if before[-1:] == ["-m"] else before)]


def _command(program: list[str]) -> tuple[str, list[str]] | None:
    """Return the file to start and its arguments, unless the program is for Python itself."""
    target = program[0]
    is_package = os.path.isdir(target) and os.path.exists(os.path.join(target, "__main__.py"))
    if target.startswith("-m") or target.endswith((".py", ".pyc", ".pyz", ".zip")) or is_package:
        return None
    if not os.path.isfile(target):
        # The commands of this environment are found also if it was not activated.
        path = shutil.which(target) or shutil.which(target, path=os.path.dirname(sys.executable))
        return (path, program) if path else None
    with open(target, "rb") as file:
        start = file.readline(256)
    is_for_python = b"python" in start and not os.access(target, os.X_OK)
    if start.startswith((b"\x7fELF", b"#!")) and not is_for_python:
        return os.path.abspath(target), program
    return ("/bin/sh", ["sh", *program]) if target.endswith(".sh") else None


def _has_ended(process: int) -> bool:
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def _print_summaries_after(process: int, folder: str) -> None:
    """A shell script, or a program that is killed, prints none. So a stray process waits for it."""
    if child := os.fork():
        with suppress(ChildProcessError):  # if SIGCHLD is ignored
            os.waitpid(child, 0)
        return
    try:
        if not os.fork():
            os.setsid()
            os.closerange(0, 2)
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))
            while os.path.isdir(folder) and not _has_ended(process):
                time.sleep(0.05)
            sitecustomize.print_summaries()
    finally:
        os._exit(0)


def run(arguments: list[str]) -> int:
    """Returns only if the program cannot be started."""
    parser, (own, program) = _parser(), _split(arguments)
    options, unknown = parser.parse_known_args(own)
    if unknown:
        parser.error(f"{unknown[0]} is not an option of ours. One for Python goes after `python`")
    if not program or program == ["-m"]:
        parser.error("name a script, a module or a command")
    if options.dir is not None and not options.guard:
        parser.error("--dir needs --guard")
    folder = (options.dir or environment.DEFAULT_FOLDER) if options.guard else None
    if folder and (reason := environment.why_not_folder(folder)):
        parser.error(f"cannot record the run: {reason}")
    command, target = _command(program), program[0]
    if not (command or target.startswith("-m") or os.path.exists(target)):
        parser.error(f"there is no file or command {target!r}")
    if not command and (sys.flags.ignore_environment or sys.flags.no_site):
        parser.error("Python's -I, -E and -S keep gradnorm out of the program; leave them out")

    chosen = {name for name in ("guard", "adamw") if getattr(options, name)}
    environment.reach_new_processes(chosen, folder)
    summaries = environment.collect_summaries()
    _print_summaries_after(os.getpid(), summaries)
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # which Python ignores, and a program inherits
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(*command or (sys.executable, [*_python(), *program]))
    except OSError as error:
        os.rmdir(summaries)
        print(f"gradnorm run: cannot start {target!r}: {error.strerror}", file=sys.stderr)
    return 126  # as a shell does
