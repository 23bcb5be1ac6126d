"""Benchmarks of the installed gradnorm. Run `python -m bench --help` in the checkout."""

import sys
from pathlib import Path

# `python -m` puts the checkout first on the path, where its unbuilt sources hide the package.
ROOT = Path(__file__).resolve().parent.parent
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]
