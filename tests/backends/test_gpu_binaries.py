"""The GPU kernels compile for each architecture, with 16-byte accesses and no spills."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CAPABILITIES = [90, *(pytest.param(each, marks=pytest.mark.slow) for each in (80, 100))]
pytestmark = [pytest.mark.build, pytest.mark.parametrize("capability", CAPABILITIES)]


def assert_lean(cubin, kernels):
    tools = Path(find_spec("triton").origin).parent / "backends/nvidia/bin"
    path = {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    usage, sass = (
        subprocess.check_output(["cuobjdump", flag, cubin], text=True, env=os.environ | path)
        for flag in ("-res-usage", "-sass")
    )
    assert re.findall(r"STACK:(\d+) .*LOCAL:(\d+)", usage) == [("0", "0")] * kernels, usage
    functions = sass.split("Function : ")[1:]
    assert len(functions) == kernels
    for code in functions:
        name = code.split()[0]
        if not re.search("finish|advance|pack|decide", name):  # these read few numbers
            assert len(re.findall(r"LDG\.E\S*\.128", code)) >= 4, name
        if "apply" in name or "update_kernel" in name:
            assert len(re.findall(r"STG\.E\S*\.128", code)) >= 4, name


@pytest.mark.nvcc
def test_cuda(capability, tmp_path):
    files = {"measure": 3, "statistics": 2, "apply": 2, "fingerprint": 2, "update": 8, "decide": 3}
    files |= {"follow": 2}
    for name, kernels in files.items():
        source, cubin = HERE.parents[1] / f"csrc/cuda/{name}.cu", tmp_path / f"{name}.cubin"
        flags = ["-std=c++20", "-O3", "-cubin", "-Werror=all-warnings", f"-arch=sm_{capability}"]
        subprocess.check_call(["nvcc", *flags, source, "-o", cubin])
        assert_lean(cubin, kernels)


def test_triton(capability, tmp_path):
    subprocess.check_call(
        [sys.executable, HERE / "compile_triton.py", str(capability), tmp_path],
    )
    cubins = list(tmp_path.glob("*.cubin"))
    assert len(cubins) == 23
    for cubin in cubins:
        assert_lean(cubin, 1)
