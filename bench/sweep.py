"""Builds the CUDA kernels with other launch parameters and times each: `python -m bench.sweep`."""

import argparse
import importlib.util
import os
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import methodcaller
from pathlib import Path
from types import ModuleType

import pybind11
import torch

from gradnorm import _C
from gradnorm.backends.base import Action, Norms, Write
from gradnorm.backends.native import CudaKernels

from . import ROOT
from .bandwidth import bandwidth
from .timing import plain, race
from .workloads import DTYPES, MODELS, Gradients, size_of, uniform

VARIANTS = [
    "",
    *(f"BLOCKS_PER_SM={blocks}" for blocks in (4, 8, 16, 32, 128, 1024)),
    *(f"UNROLL={unroll}" for unroll in (2, 8)),
    *(f"THREADS={threads}" for threads in (128, 512)),
    "THREADS=512 UNROLL=2",
    "THREADS=512 UNROLL=8",
    "THREADS=1024",
]


def build(variant: str, folder: str, architecture: str) -> ModuleType:
    library = Path(folder, f"{VARIANTS.index(variant)}.so")
    sources = ROOT / "csrc" / "cuda"
    subprocess.check_call(
        [
            *"nvcc -std=c++20 -O3 -shared -Xcompiler -fPIC,-fvisibility=hidden".split(),
            *[f"-arch={architecture}", f"-o={library}"],
            *map(str, [*sources.glob("*.cu"), sources / "bindings.cpp"]),
            *(f"-I{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))),
            *(f"-DGRADNORM_{setting}" for setting in variant.split()),
        ]
    )
    spec = importlib.util.spec_from_file_location(f"v{library.stem}._cuda", library)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def time_variants(modules: dict[str, ModuleType]) -> None:
    device = torch.device("cuda", torch.cuda.current_device())
    print(f"{torch.cuda.get_device_name()}, copy at {bandwidth(device):.0f} GB/s\n")
    lists = [
        ("1 GB", uniform(64, 1 << 22)[1], "fp32"),
        ("GPT-2", MODELS["GPT-2"], "bf16"),
        ("MoE", MODELS["MoE"], "bf16"),
        ("8 GB", uniform(256, 1 << 24)[1], "bf16"),
    ]
    columns: dict[str, dict[str, float]] = {}
    for name, shapes, dtype in lists:
        gradients = Gradients(shapes, DTYPES[dtype], device)
        (table,), _, _ = _C.tabulate(gradients.tensors, None, False)
        total = torch.zeros((), dtype=torch.float64, device=device)
        operations = {
            "norm": methodcaller("measure", table, 2.0, Norms(total)),
            "scale": methodcaller("apply", table, Write(Action.SCALE, -1.0)),
            "idle": methodcaller("apply", table, Write(Action.SCALE, 1.0)),
        }
        for operation, call in operations.items():
            trials = {}
            for variant, module in modules.items():
                kernels = CudaKernels()
                kernels.module = module
                trials[variant] = plain(partial(call, kernels))
            rows = race(trials, device, 0.3)
            size = size_of(shapes, DTYPES[dtype]) >> 20
            columns[f"{name} {dtype} ({size} MiB) {operation}"] = {
                variant: row["device_us"]["median"] for variant, row in rows.items()
            }
    print("| Device µs |", " | ".join(columns), "|\n|---|" + "--:|" * len(columns))
    for variant in modules:
        cells = " | ".join(f"{column[variant]:.1f}" for column in columns.values())
        print(f"| {variant or 'as shipped'} | {cells} |")


def main() -> None:
    argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__).parse_args()
    on_gpu = torch.cuda.is_available()
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability() if on_gpu else (9, 0))
    variants = VARIANTS if on_gpu else VARIANTS[-1:]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        modules = list(pool.map(partial(build, folder=folder, architecture=architecture), variants))
    if on_gpu:
        time_variants(dict(zip(variants, modules)))
    else:
        print("No GPU: built one variant and timed nothing.")


if __name__ == "__main__":
    main()
