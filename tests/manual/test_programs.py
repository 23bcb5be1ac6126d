"""The examples and the benchmarks run. Nothing here asserts a speed."""

import json
import math
import re

import pytest
from programs import TORCHRUN, run


@pytest.mark.slow
def test_finetuning_lowers_the_loss():
    losses = list(map(float, re.findall(r"loss (\S+)", run("examples/finetune_distilgpt2.py"))))
    assert len(losses) == 5 and losses[-1] < losses[0] - 0.3


@pytest.mark.slow
def test_only_torchs_clip_dies_of_the_nan_batch(tmp_path):
    output = run("examples/spikes.py", "--steps=24", "--seeds=1", f"--out={tmp_path}/plot.png")
    finite = [math.isfinite(float(loss)) for loss in re.findall(r"final loss (\S+)", output)]
    assert finite == [False] + [True] * 7
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_plain_script_breaks_and_survives_under_the_guard(tmp_path):
    guard = "-m", "gradnorm", "run", "--guard", "--dir", tmp_path
    plain, guarded = (run(*own, "examples/plain_script.py").split()[-1] for own in ((), guard))
    assert plain == "nan" and float(guarded) < 0.1


def test_the_torchrun_example_names_the_rank():
    output = run(*TORCHRUN, "examples/fsdp2.py")
    assert output.count("stepped") == 5 and "skipped, {'0.bias': [1]}" in output


def test_quick_benchmark(tmp_path):
    run(
        "-m",
        "bench",
        "--quick",
        "--seconds=0.001",
        "--device=CPU",
        "--dtypes",
        "FP32",
        "--out",
        tmp_path,
    )
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert {"norm", "no clip", "clip", "loss scale", "training step"} <= {
        row["case"] for row in rows
    }
    ours = [row for row in rows if row["peer"] == "gradnorm" and "error" in row]
    assert len(ours) == 6
    assert len({(r["workload"], r["dtype"], r["case"], r["peer"]) for r in rows}) == len(rows)
    for row in ours:
        assert row["error"] <= 1e-6
        assert 0 < row["extra_bytes"] <= row["bytes"] / 1000 + 128 * row["tensors"] + 2**20
    assert "- apex: needs a GPU" in (tmp_path / "results.md").read_text()
    assert len(list(tmp_path.glob("*.png"))) == 3


@pytest.mark.slow
def test_benchmark_under_torchrun():
    output = run(*TORCHRUN, "-m", "bench", "--quick", "--seconds=0.001", "--device=cpu")
    assert "300 DTensors" in output and "sync check" in output
