"""Times gradnorm beside its peers. Under torchrun it runs the suites that need ranks."""

import argparse
import os
import platform
import re
import subprocess
import sys
import time
from importlib import metadata
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import gradnorm

from . import ROOT, bf16, clipping, host, optimizer, plots, ranks, report, training
from .bandwidth import bandwidth
from .timing import Row
from .workloads import DTYPES, MODELS

SUITES = {
    "models": clipping.models,
    "small": clipping.small,
    "step": training.step,
    "host": host.host,
    "adamw": optimizer.adamw,
    "groups": optimizer.groups,
    "bf16": bf16.bf16,
    "options": clipping.options,
    "sizes": clipping.sizes,
    "counts": clipping.counts,
}
QUICK = {"cpu": "ResNet-50", "cuda": "Llama-3 8B"}
RANK_SUITES = {"dtensor": ranks.dtensor, "checks": ranks.checks}


def _names(parser: argparse.ArgumentParser, flag: str, options: Any, text: str) -> None:
    spelled = {option.lower(): option for option in options}
    parser.add_argument(
        flag, nargs="*", type=lambda v: spelled.get(v.lower(), v), choices=list(options), help=text
    )


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a subset, in under a minute")
    parser.add_argument("--out", type=Path, help="folder for results.json, results.md and plots")
    parser.add_argument(
        "--device", type=str.lower, choices=["cpu", "cuda"], help="default: the GPU if there is one"
    )
    parser.add_argument("--seconds", type=float, help="time for each race")
    _names(parser, "--suites", SUITES | RANK_SUITES, "the last two are the default under torchrun")
    _names(parser, "--workloads", MODELS, "for the models suite")
    _names(parser, "--dtypes", DTYPES, "for the models suite")
    _names(parser, "--compile", MODELS, "workloads on which torch.compile races too")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    launched = dist.is_torchelastic_launched()
    arguments.suites = arguments.suites or list(RANK_SUITES if launched else SUITES)
    if not launched and (wanted := RANK_SUITES.keys() & set(arguments.suites)):
        parser.error(f"run {' and '.join(sorted(wanted))} under torchrun")
    return arguments


def environment(settings: clipping.Settings) -> dict[str, Any]:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    commit = subprocess.run(
        "git describe --always --dirty", shell=True, cwd=ROOT, capture_output=True, text=True
    )
    versions = {
        d.name: d.version for name in ("torch", "triton") for d in metadata.distributions(name=name)
    }
    return {
        "gpu": torch.cuda.get_device_name() if settings.device.type == "cuda" else None,
        "cpu": processor[1] if processor else platform.machine(),
        "threads": torch.get_num_threads(),
        "ranks": int(os.environ.get("WORLD_SIZE", 1)),
        "bandwidth_gb_s": round(settings.bandwidth, 1),
        "python": platform.python_version(),
        "cuda": torch.version.cuda,
        **versions,
        "gradnorm": gradnorm.__version__,
        "reader": gradnorm.reader.in_use(),
        "commit": commit.stdout.strip() or os.environ.get("GRADNORM_COMMIT"),
    }


def main() -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would log every start and stop
    arguments = parse()
    quick = arguments.quick
    device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    speaks = os.environ.get("RANK", "0") == "0"
    torch.manual_seed(0)
    settings = clipping.Settings(
        device,
        quick,
        arguments.seconds or (0.2 if quick or device.type == "cuda" else 3),
        arguments.workloads or ([QUICK[device.type]] if quick else list(MODELS)),
        arguments.dtypes or list(DTYPES)[: 2 if quick else None],
        ["GPT-2"] if arguments.compile is None and not quick else arguments.compile or [],
        bandwidth(device),
    )
    rows: list[Row] = []
    results, start = {"environment": environment(settings), "rows": rows}, time.monotonic()
    for suite in arguments.suites:
        for key, raced in groupby((SUITES | RANK_SUITES)[suite](settings), report.race_of):
            rows += [{"suite": suite} | row for row in raced]
            if speaks:
                print(f"[{time.monotonic() - start:4.0f} s] {suite}:", *key, file=sys.stderr)
            if speaks and arguments.out:  # as it goes, so that an interrupted run leaves its part
                report.save(results, arguments.out)
    if dist.is_initialized():
        dist.destroy_process_group()
    if speaks:
        print(report.summary(results))
    if speaks and arguments.out:
        plots.save(results, arguments.out)


if __name__ == "__main__":
    main()
