"""Programs written for the release keep working, and pickles of its functions and classes open."""

import json
import pickle
from pkgutil import resolve_name

import pytest

from release import SECOND, THIRD
from release.surface import signatures

pytest.importorskip("deepspeed")
REQUIRED = "<class 'inspect._empty'>"
NEVER_IN_THE_MANUAL = "Fixed", "State", "as_policy", "zeros", "masters_of", "data_parallel_group"
NEW_DEFAULTS = "restart_after", "init", "precision"  # CHANGELOG.md has each


def is_in_the_manual(path):
    is_hook = ".ClipperCallback.on_" in path  # which only Lightning calls
    return set(path.split(".")).isdisjoint(NEVER_IN_THE_MANUAL) and not is_hook


def without_new_defaults(arguments):
    return [each[:2] if each[0] in NEW_DEFAULTS else each for each in arguments]


def test_names_and_signatures():
    current, released = signatures(), json.loads((THIRD / "signatures.json").read_text())
    for path in filter(is_in_the_manual, released):
        assert path in current
        old, new = (without_new_defaults(each[path] or []) for each in (released, current))
        positional = [argument for argument in old if argument[1] == "POSITIONAL_OR_KEYWORD"]
        assert new[: len(positional)] == positional, path
        assert all(argument in new for argument in old), path
        assert all(argument[2] != REQUIRED for argument in new if argument not in old), path


@pytest.mark.parametrize("release", [SECOND, THIRD], ids=lambda folder: folder.name)
def test_pickles_of_functions_and_classes(release):
    for path, (module, name) in json.loads((release / "homes.json").read_text()).items():
        if is_in_the_manual(path) or name == "Fixed":  # which every pickled Clipper names
            assert pickle.loads(f"c{module}\n{name}\n.".encode()) is resolve_name(path), path
