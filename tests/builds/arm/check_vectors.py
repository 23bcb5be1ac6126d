"""On Arm, the main loops of the CPU kernels are short and made of vector instructions."""

import re
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PACK_LOAD = re.compile(r"\bq\d+(?=.*\[x)")  # from the tensor, not from the stack
VECTOR = re.compile(r"\bv\d+\.(8h|4s|2d)")
SCALAR_OR_LANE = re.compile(r"\b[hsd]\d+\b|\.[bhsd]\[")
MOST_INSTRUCTIONS_PER_PACK = 36  # fp16 takes more than that if it is converted in software


@pytest.fixture(scope="module")
def assembly():
    flags = ["-std=c++20", "-O3", "-fno-math-errno", f"-I{HERE.parents[2] / 'csrc'}"]
    command = ["aarch64-linux-gnu-g++", *flags, "-S", HERE / "loops.cpp", "-o", "-"]
    return subprocess.check_output(command, text=True)


def packs_loaded(block):
    return sum(len(PACK_LOAD.findall(line)) for line in block if line.startswith("ld"))


@pytest.mark.parametrize("dtype", ["F16", "BF16", "F32", "F64"])
@pytest.mark.parametrize("loop", ["squares", "peak", "scale", "clamp"])
def test_main_loop(assembly, loop, dtype):
    function = assembly.split(f"\n{loop}_{dtype}:")[1].split(".size")[0]
    blocks = [
        re.findall(r"^\t([a-z].*)", block, re.MULTILINE)
        for block in re.split(r"\n\.L\d+:|\n\tb\.?(?:eq|ne|g[te]|l[tes]|hi|mi)?\t.*", function)
    ]
    main = max(blocks, key=packs_loaded)  # it reads several streams, and the tail only one
    listing = "\n".join(main)
    assert packs_loaded(main) >= 3, listing
    assert len(VECTOR.findall(listing)) >= 4 and not SCALAR_OR_LANE.search(listing), listing
    assert len(main) <= 4 * MOST_INSTRUCTIONS_PER_PACK, listing
