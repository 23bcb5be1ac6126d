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


def loop_length(code):
    """The instructions of the loop that reads 16 bytes at a time, its branches included."""
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4})\*/ +(.*?);", code)]
    jumps = [(at, re.search(r"BRA.*0x(\w+)", text)) for at, text in lines]
    loops = [[text for at, text in lines if int(to[1], 16) <= at <= end] for end, to in jumps if to]
    (length,) = (len(loop) for loop in loops if any("LDG.E.128" in text for text in loop))
    return length


def assert_lean(cubin, kernels):
    """Returns the SASS of each kernel by its name, and the most registers that one takes."""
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
        # Under precision="fp32" a thread takes 16 bytes of the two moments, and 8 of the others.
        widths = (
            ["128", "64"]
            if "PrecisionE3E" in name or cubin.stem == "update_kernel-1-3"
            else ["128"]
        )
        for width in widths:
            least = 4 // len(widths)
            if not re.search(
                "finish|advance|pack|decide|rules|restore", name
            ):  # these read few numbers
                assert len(re.findall(rf"LDG\.E\S*\.{width}", code)) >= least, name
            if "apply" in name or "update_kernel" in name:
                assert len(re.findall(rf"STG\.E\S*\.{width}", code)) >= least, name
    registers = max(map(int, re.findall(r"REG:(\d+)", usage)))
    return {code.split()[0]: code for code in functions}, registers


@pytest.mark.nvcc
def test_cuda(capability, tmp_path):
    files = {"measure": 3, "statistics": 2, "apply": 2, "fingerprint": 2, "update": 8, "decide": 4}
    files |= {"follow": 2, "restore": 1}
    sass = {}
    for name, kernels in files.items():
        source, cubin = HERE.parents[1] / f"csrc/cuda/{name}.cu", tmp_path / f"{name}.cubin"
        flags = ["-std=c++20", "-O3", "-cubin", "-Werror=all-warnings", f"-arch=sm_{capability}"]
        subprocess.check_call(["nvcc", *flags, source, "-o", cubin])
        sass |= assert_lean(cubin, kernels)[0]
    for precision, most in {1: 50, 2: 60}.items():  # stochastic and fp32_weights
        (code,) = (code for name, code in sass.items() if f"PrecisionE{precision}E" in name)
        assert loop_length(code) / 8 <= most


def test_triton(capability, tmp_path):
    subprocess.check_call(
        [sys.executable, HERE / "compile_triton.py", str(capability), tmp_path],
    )
    cubins = list(tmp_path.glob("*.cubin"))
    assert len(cubins) == 25
    for cubin in cubins:
        _, registers = assert_lean(cubin, 1)
        assert registers <= 64 or not cubin.name.startswith("update_kernel")
