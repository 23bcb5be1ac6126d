"""Compiles the Triton kernels ahead of time: `python compile_triton.py CAPABILITY FOLDER`.

A program of its own, because a process that interprets Triton cannot compile it.
"""

import sys
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gradnorm import triton_kernels as kernels

TYPES = {"rows": "*i64", "count": "i32", "chunks": "i32", "p_bits": "i64", "out": "*i64"}
TYPES |= {"rounded": "*fp32", "limit": "i64"}
VARIANTS = [
    *((kernels.measure_kernel, {"ORDER": order}) for order in range(4)),
    (kernels.finish_kernel, {"ORDER": 2}),
    *((kernels.apply_kernel, {"ACTION": action}) for action in range(4)),
    (kernels.fingerprint_kernel, {}),
]

for kernel, constants in VARIANTS:
    signature = {
        name: "constexpr" if name in constants else TYPES.get(name, "*fp64")
        for name in kernel.arg_names
    }
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    compiled = triton.compile(ASTSource(kernel, signature, constants), target, kernels.OPTIONS)
    name = "-".join([kernel.__name__, *map(str, constants.values())])
    Path(sys.argv[2], f"{name}.cubin").write_bytes(compiled.asm["cubin"])
