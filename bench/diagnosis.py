"""What the history, the statistics and the page cost: `python -m bench.diagnosis`."""

import argparse
import copy
import gc
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import gradnorm
from gradnorm.diagnose import files, log
from gradnorm.diagnose.history import History
from gradnorm.diagnose.ledger import Ledger, findings
from gradnorm.stages.gather import gather
from gradnorm.stages.measure import measure
from gradnorm.stages.statistics import measure_with_statistics
from gradnorm.stepping.ring import Ring

from .timing import Call, plain, race
from .workloads import DTYPES, MODELS, Gradients, size_of


def _table(title: str, calls: dict[str, Call], size: int, options: argparse.Namespace) -> None:
    """The first call is the one that the others are compared with."""
    trials = {name: plain(call) for name, call in calls.items()}
    rows = race(trials, options.device, options.seconds, warm_up=2)
    print(f"\n| {title} | ms (quartiles) | GB/s | Time over the first |\n|---|---|---|---|")
    first = next(iter(rows.values()))["wall_us"]["median"]
    for name, row in rows.items():
        low, middle, high = (row["wall_us"][key] for key in ("q1", "median", "q3"))
        spread = f"{middle / 1e3:.2f} ({low / 1e3:.2f} to {high / 1e3:.2f})"
        print(f"| {name} | {spread} | {size / middle / 1e3:.1f} | {middle / first:.3f} |")


def _in_torch(tensors: list[Tensor]) -> list[Tensor]:
    """The same figures, with one of torch's reductions for each, and no sync."""
    norms = torch.stack(torch._foreach_norm(tensors))
    if norms.is_cpu:
        peaks = torch.stack([torch.stack(tensor.aminmax()) for tensor in tensors]).abs().amax(1)
    else:
        peaks = torch.stack(torch._foreach_norm(tensors, torch.inf))
    nonzeros = torch.stack([tensor.count_nonzero() for tensor in tensors])
    return [norms, peaks, nonzeros]  # a finite peak shows that there is no NaN or inf to count


def _kernels(dtype: str, options: argparse.Namespace, folder: str) -> None:
    shapes = MODELS[options.model]
    gradients, size = (
        Gradients(shapes, DTYPES[dtype], options.device),
        size_of(shapes, DTYPES[dtype]),
    )
    tensors = gradients.tensors
    calls: dict[str, Call] = {
        "norms": lambda: measure(gather(tensors, None), 2, per_tensor=True),
        "statistics": lambda: measure_with_statistics(gather(tensors, None), 2),
    }
    _table(f"One read of {options.model}, {dtype}", calls, size, options)
    calls = {"statistics": calls["statistics"], "in torch": lambda: _in_torch(tensors)}
    _table(f"Statistics of {options.model}, {dtype}", calls, size, options)
    # Nothing is written at this threshold, which makes the history's share as large as it gets.
    parameters, limit = gradients.parameters, 1e30
    calls = {
        "history=0": gradnorm.Clipper(parameters, limit, history=0).clip_,
        "history=256": gradnorm.Clipper(parameters, limit).clip_,
        "with history_dir": gradnorm.Clipper(parameters, limit, history_dir=folder).clip_,
        "with statistics": gradnorm.Clipper(parameters, limit, statistics=True).clip_,
    }
    _table(f"Clipper.clip_ on {options.model}, {dtype}", calls, size, options)


def _on_average(options: argparse.Namespace) -> None:
    """The weights are sampled in one step of 16, and a look comes in one of 32: so time 32."""

    def steps(**settings: Any) -> Call:
        clipper = gradnorm.Clipper(parameters, 1e30, **settings)
        return lambda: [clipper.step(optimizer) for _ in range(32)]

    small: list[tuple[int, ...]] = [(16,)] * 100
    for name, shapes in ((options.model, MODELS[options.model]), ("100 x 16", small)):
        parameters = Gradients(shapes, torch.float32, options.device).parameters
        for parameter in parameters:  # the weights need memory of their own to be read from
            parameter.data = torch.ones_like(parameter.grad)  # type: ignore[arg-type]
        optimizer = gradnorm.optim.AdamW(parameters)
        with tempfile.TemporaryDirectory() as folder:
            calls = {"history=0": steps(history=0), "default": steps()}
            calls["with history_dir"] = steps(history_dir=folder)
            size = 8 * 32 * size_of(shapes, torch.float32)
            _table(f"32 steps with AdamW on {name}", calls, size, options)
            del calls
            gc.collect()  # a log's last steps are written now, while its folder is there


def _micro_batches(options: argparse.Namespace) -> None:
    """One pass of 128 tokens a step, so the share is far larger than with a real batch."""
    from transformers import GPT2Config, GPT2LMHeadModel

    tokens = torch.randint(50257, (1, 128), device=options.device)

    def step(model: Any, loss: Callable[[Any], Tensor], train: bool, measured: bool) -> Call:
        clipper = gradnorm.Clipper(model, micro_batches=measured)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

        def call() -> None:
            model.zero_grad()
            loss(model).backward()
            clipper.step(optimizer) if train else clipper.clip_()

        return call

    model = GPT2LMHeadModel(GPT2Config()).to(options.device)
    small = torch.nn.ParameterList(torch.ones(1000, 16, device=options.device).unbind())
    for title, each, loss in (
        ("A training step of GPT-2", model, lambda m: m(tokens, labels=tokens).loss),
        ("A pass of 1,000 x 16 (1 ms is 1 µs each)", small, lambda m: torch.cat(list(m)).norm()),
    ):
        calls = {
            f"micro_batches={on}": step(copy.deepcopy(each), loss, each is model, on)
            for on in (False, True)
        }
        _table(title, calls, sum(parameter.nbytes for parameter in each.parameters()), options)


def _broken_run(steps: int, count: int) -> History:
    norms = (0.2 * torch.randn(steps, count)).exp()
    norms[-20:, count // 2] *= 2.0 ** torch.arange(20)
    norms[-3:] = torch.nan
    total, ones = norms.norm(dim=1), torch.ones(steps)
    return History(
        names=[f"layers.{at // 10}.weight{at % 10}" for at in range(count)],
        steps=torch.arange(steps),
        norms=norms,
        total_norm=total,
        max_norm=ones,
        coefficient=ones,
        loss_scale=ones,
        skipped=total.isnan(),
        norm_type=2.0,
    )


def _page(folder: Path, steps: int, count: int) -> None:
    files.save(_broken_run(steps, count), folder / "history.pt")
    start = time.perf_counter()
    subprocess.check_output([sys.executable, "-m", "gradnorm", "report", "history.pt"], cwd=folder)
    seconds, size = time.perf_counter() - start, (folder / "history.html").stat().st_size
    print(
        f"`gradnorm report` on {count:,} parameters and {steps:,} steps took {seconds:.1f} s, with "
        f"Python's start, and wrote {size / 1e6:.1f} MB."
    )


def _long_run(options: argparse.Namespace) -> None:
    """Log a million made-up steps of 1,000 parameters, with ten blow-ups, and draw them."""
    block = _broken_run(512, 1000)
    quiet, broken = block.part(0, 128), block.part(384, 512)
    with tempfile.TemporaryDirectory() as folder:
        writer, ledger = log.Writer(Path(folder), None), Ledger()
        for first in range(0, 1_000_000, 128):
            is_broken = first % 100_000 >= 100_000 - 128
            history = replace(
                broken if is_broken else quiet, steps=torch.arange(first, first + 128)
            )
            writer.append(history, ledger, ledger.judge(history) if is_broken else [])
        size, start = sum(x.stat().st_size for x in Path(folder).iterdir()), time.perf_counter()
        subprocess.check_output([sys.executable, "-m", "gradnorm", "report", folder])
        seconds = time.perf_counter() - start
    memory = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3
    print(
        f"The log of a million steps of 1,000 parameters takes {size / 1e6:.0f} MB. `gradnorm "
        f"report` drew it in {seconds:.1f} s and {memory:.0f} MB, with Python's start."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=default)
    parser.add_argument("--model", choices=MODELS, default="GPT-2")
    parser.add_argument("--seconds", type=float, default=4, help="for each table")
    parser.add_argument(
        "--only", choices=["history", "micro-batches", "log"], help="in place of the rest"
    )
    options = parser.parse_args()
    torch.manual_seed(0)
    if options.only:
        {"history": _on_average, "micro-batches": _micro_batches, "log": _long_run}[options.only](
            options
        )
        return
    with tempfile.TemporaryDirectory() as folder:
        for dtype in ("fp32", "bf16"):
            _kernels(dtype, options, folder)
        names = [str(at) for at in range(len(MODELS[options.model]))]
        size = Ring(256, names, options.device).rows.nbytes / 256 / len(names)
        print(f"\nThe ring takes {size:.2f} bytes a parameter and step.")
        history, start = _broken_run(256, len(names)), time.perf_counter()
        findings(history)
        print(
            f"A look at a history of 256 steps took {1e3 * (time.perf_counter() - start):.0f} ms."
        )
        _page(Path(folder), steps=1000, count=10_000)


if __name__ == "__main__":
    main()
