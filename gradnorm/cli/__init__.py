"""Says which backends work, then clips a real backward pass with each and checks the result."""

import argparse

from .. import __version__
from . import selftest


def main() -> int:
    parser = argparse.ArgumentParser(prog="gradnorm", description=__doc__)
    parser.add_argument("--version", action="version", version=f"gradnorm {__version__}")
    parser.parse_args()
    return selftest.run()
