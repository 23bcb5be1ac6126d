"""Says which backends work, then clips a real backward pass with each and checks the result."""

import argparse
import sys
from importlib import import_module
from pathlib import Path

from .. import __version__
from . import run


def main() -> int:
    parser = argparse.ArgumentParser(prog="gradnorm", description=__doc__)
    parser.add_argument("--version", action="version", version=f"gradnorm {__version__}")
    commands = parser.add_subparsers(dest="command", title="other commands")
    about = "say what a saved history points to, and draw it on a page that works offline"
    command = commands.add_parser("report", help=about, description=about)
    command.add_argument("path", type=Path, help="a history, a log, or a history_dir")
    command.add_argument("-o", "--out", type=Path, help="the page; by default beside the history")
    about = (
        "compile the faster reader of tensors for the installed torch; it needs a C++20 compiler"
    )
    commands.add_parser("build-reader", help=about, description=about)
    commands.add_parser("run", help=run.ABOUT)
    if sys.argv[1:2] == ["run"]:  # what follows is the program's, and no parser may touch it
        return run.run(sys.argv[2:])
    options = parser.parse_args()
    api = import_module("gradnorm.api")  # which the package has put off for this command
    vars(sys.modules["gradnorm"]).update({name: getattr(api, name) for name in api.__all__})
    from . import build_reader, report, selftest

    if options.command == "build-reader":
        return build_reader.run()
    return report.run(options.path, options.out) if options.command else selftest.run()
