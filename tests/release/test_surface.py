"""Programs written for a release keep working, and pickles of its functions and classes open."""

import json
import pickle

import pytest

import gradnorm
from release import FIRST, SECOND, THIRD
from release.surface import public_objects, signatures

pytest.importorskip("deepspeed")
REQUIRED = "<class 'inspect._empty'>"


@pytest.mark.parametrize("release", [FIRST, SECOND, THIRD], ids=lambda folder: folder.name)
def test_names_and_signatures(release):
    current = signatures()
    for path, released in json.loads((release / "signatures.json").read_text()).items():
        assert path in current
        if released is None:
            continue
        if path.endswith("AdamW"):  # None is "stochastic", unless a loaded state has another
            released = [
                [*each[:2], "None"] if each[0] == "precision" else each for each in released
            ]
        positional = [argument for argument in released if argument[1] == "POSITIONAL_OR_KEYWORD"]
        assert current[path][: len(positional)] == positional, path
        assert all(argument in current[path] for argument in released), path
        assert all(new[2] != REQUIRED for new in current[path] if new not in released), path


def unpickled(module, name):
    return pickle.loads(f"c{module}\n{name}\n.".encode())


def test_pickles_of_functions_and_classes():
    current = public_objects()
    for path, home in json.loads((SECOND / "homes.json").read_text()).items():
        assert unpickled(*home) is current[path], path
    assert unpickled("gradnorm.routing", "install") is gradnorm.install  # their home in 1f2d543
    assert unpickled("gradnorm.routing", "uninstall") is gradnorm.uninstall
