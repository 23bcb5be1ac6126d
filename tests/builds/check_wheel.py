"""`make wheel` runs this in a new environment that has the wheel, and no compiler on its PATH."""

import importlib
import re
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch

import gradnorm


def test_the_wheel_runs_without_a_compiler():
    assert Path(gradnorm.__file__).is_relative_to(sys.prefix)
    assert not any(map(shutil.which, ["cc", "gcc", "clang", "c++", "g++", "nvcc"]))
    shown = subprocess.run(["gradnorm"], capture_output=True, text=True)
    assert (shown.returncode, shown.stderr) == (0, "")
    assert "cpu     works" in shown.stdout and " ok\n" in shown.stdout


def test_it_is_manylinux():
    tags = re.findall(r"Tag: \w+-\w+-(\w+)", distribution("gradnorm").read_text("WHEEL"))
    assert tags and all(tag.startswith("manylinux") for tag in tags)


def test_it_has_the_cuda_kernels():
    kernels = importlib.import_module("gradnorm._cuda")
    if torch.cuda.is_available():
        assert gradnorm.available_backends("cuda")[0] == "cuda"
    else:
        with pytest.raises(RuntimeError, match="CUDA error"):
            kernels.probe()


def test_the_only_openmp_runtime_is_torchs():
    program = "import gradnorm; print(open('/proc/self/maps').read())"
    mapped = subprocess.check_output([sys.executable, "-c", program], text=True)
    runtimes = set(re.findall(r"/\S*/lib[gi]?omp[^/\s]*", mapped))
    assert [Path(path).parent for path in runtimes] == [
        Path(torch.__file__).resolve().parent / "lib"
    ]
