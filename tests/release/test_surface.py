"""Programs written for a release keep working, and pickles of its functions and classes open."""

import json
import pickle

import pytest

import gradnorm
from release import FIRST, SECOND, THIRD
from release.surface import public_objects, signatures

pytest.importorskip("deepspeed")
UNEXPORTED = {"gradnorm.master.masters_of", "gradnorm.master.data_parallel_group"}
REQUIRED = "<class 'inspect._empty'>"


@pytest.mark.parametrize("release", [FIRST, SECOND, THIRD], ids=lambda folder: folder.name)
def test_names_and_signatures(release):
    current = signatures()
    for path, released in json.loads((release / "signatures.json").read_text()).items():
        if path in UNEXPORTED:
            continue
        assert path in current
        if released is None:
            continue
        positional = [argument for argument in released if argument[1] == "POSITIONAL_OR_KEYWORD"]
        assert current[path][: len(positional)] == positional, path
        assert all(argument in current[path] for argument in released), path
        assert all(new[2] != REQUIRED for new in current[path] if new not in released), path


def unpickled(module, name):
    return pickle.loads(f"c{module}\n{name}\n.".encode())


def test_pickles_of_functions_and_classes():
    current = public_objects()
    for path, home in json.loads((SECOND / "homes.json").read_text()).items():
        found = unpickled(*home)
        assert path in UNEXPORTED or found is current[path], path
    assert unpickled("gradnorm.routing", "install") is gradnorm.install  # their home in 1f2d543
    assert unpickled("gradnorm.routing", "uninstall") is gradnorm.uninstall
