"""Compiles the Triton kernels ahead of time: `python compile_triton.py ARCHITECTURE FOLDER`.

The architecture is NVIDIA's, such as 90, or AMD's, such as gfx942.
"""

import sys
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gradnorm import triton_kernels as kernels

TYPES = {"rows": "*i64", "count": "i32", "chunks": "i32", "p_bits": "i64", "out": "*i64"}
TYPES |= {"rounded": "*fp32", "limit": "i64", "tallies": "*i64", "masters": "*i64"}
TYPES |= {"skipped": "*u8", "writes_back": "i32", "end_chunk": "i32"}
OF_WORDS = [kernels.pack_kernel, kernels.unpack_kernel, kernels.decide_kernel]
OF_WORDS += [kernels.rules_kernel, kernels.restore_kernel]
VARIANTS = [
    *((kernels.measure_kernel, {"ORDER": order}) for order in range(4)),
    (kernels.statistics_kernel, {"ORDER": 2}),
    (kernels.finish_kernel, {"ORDER": 2}),
    *((kernels.apply_kernel, {"ACTION": action}) for action in range(4)),
    (kernels.follow_kernel, {}),
    (kernels.fingerprint_kernel, {}),
    (kernels.advance_kernel, {}),
    (kernels.advance_kernel, {"factors": None, "skipped": None}),
    *((kernels.update_kernel, {"DTYPE": dtype, "PRECISION": 0}) for dtype in (2, 3)),
    *((kernels.update_kernel, {"DTYPE": 1, "PRECISION": precision}) for precision in range(4)),
    *((kernel, {}) for kernel in OF_WORDS),
]

architecture, folder = sys.argv[1:]
if architecture.startswith("gfx"):
    target, binary = GPUTarget("hip", architecture, 64), "hsaco"
else:
    target, binary = GPUTarget("cuda", int(architecture), 32), "cubin"

for kernel, constants in VARIANTS:
    signature = {
        name: "constexpr" if name in constants else TYPES.get(name, "*fp64")
        for name in kernel.arg_names
    }
    options = kernels.OPTIONS
    if any(kernel is each for each in OF_WORDS):
        signature, options = dict.fromkeys(signature, "i64"), kernels.JOIN_OPTIONS
    compiled = triton.compile(ASTSource(kernel, signature, constants), target, options)
    name = "-".join([kernel.__name__, *map(str, constants.values())])
    Path(folder, f"{name}.{binary}").write_bytes(compiled.asm[binary])
