"""`gradnorm run` beside `python`, on the same programs."""

import json
import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from programs import TORCHRUN

from gradnorm.cli import run
from gradnorm.diagnose import log

COMMAND = Path(sys.executable).with_name("gradnorm")
GRADNORM = [sys.executable, "-m", "gradnorm", "run"]
DESCRIBE = """
import sys
imported = sorted({"torch", "gradnorm", "json", "argparse"} & sys.modules.keys())
import __main__, json, os, pickle, signal, sitecustomize, statistics

class Mine: ...

def describe():
    names = "__name__", "__file__", "__package__"
    found = [sys.argv, sys.path, imported, sys.flags[:]]
    found += [getattr(__main__, name) for name in names]
    found += [__spec__ and __spec__.name, pickle.loads(pickle.dumps(Mine)).__name__]
    found += [sitecustomize.MINE, hasattr(statistics, "MINE")]
    own = lambda name: name == "PYTHONPATH" or "GRADNORM" in name
    found += [{name: value for name, value in os.environ.items() if not own(name)}]
    print(json.dumps(found + [str(signal.getsignal(each)) for each in (2, 13, 15)]))

describe()
sys.exit(7)
"""
CLIP = """
import torch

def clip():
    # torch's own norm overflows here, and gradnorm's does not.
    print(torch.nn.utils.get_total_norm(torch.full((4,), 1e20)).isfinite().item(), flush=True)
"""
slow = pytest.mark.slow


TRAIN = """
import math, os, sys

def train(bad=2):
    os.environ["OMP_NUM_THREADS"] = "2"  # which torch reads as it is imported
    import torch

    is_early = "gradnorm" in sys.modules
    model = torch.nn.Linear(2, 1)
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(5):
        optimizer.zero_grad()
        is_bad = step == bad and os.environ.get("RANK", "1") == "1"
        model(torch.full((2,), math.nan if is_bad else 1.0)).sum().backward()
        optimizer.step()
    is_finite = all(p.isfinite().all() for p in model.parameters())
    print(f"{is_finite} {is_early} {torch.get_num_threads()}\\n", end="", flush=True)
    if "RANK" in os.environ:
        torch.distributed.destroy_process_group()
"""
SURVIVED = "True False 2"


def start(folder, *command, **more):
    environment = os.environ | more
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, env=environment)


def assert_summary(done, folder, name="gradnorm-runs"):
    *_, counts, fact, command = done.stderr.splitlines()
    assert counts == "gradnorm guarded 5 steps and skipped 1.", done.stderr
    assert fact.startswith("At step 2, NaN") and done.stderr.count("gradnorm guarded") == 1
    assert command == f"`gradnorm report {folder / name}` draws the run."
    (path,) = (folder / name).glob("*rank0.log")
    assert log.read_run(path).lines.skipped.tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("program", [["job/__main__.py"], ["-m", "job"], ["job"]], ids=" ".join)
def test_a_program_sees_what_it_would_under_python(tmp_path, program):
    for name, text in ("__main__", DESCRIBE), ("statistics", "MINE = 1"):
        (tmp_path / "job").mkdir(exist_ok=True)
        (tmp_path / f"job/{name}.py").write_text(text)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("print(end='once'); MINE = __name__")
    arguments = [*program, "--help", "--", "-m", "a b", "--guard"]
    ours, theirs = (
        start(tmp_path, sys.executable, "-O", *own, *arguments, PYTHONPATH=str(tmp_path / "site"))
        for own in (GRADNORM[1:], [])
    )
    assert json.loads(ours.stdout.split("once")[-1]) == json.loads(theirs.stdout[4:])
    assert ours.returncode == theirs.returncode == 7
    assert ours.stderr == "0 calls reached gradnorm in this process\n"


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("raise ValueError('mine')", 1),
        ("signal.raise_signal(signal.SIGINT)", -signal.SIGINT),
        ("signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM),
    ],
)
def test_how_a_program_ends_is_kept(tmp_path, ending, status):
    (tmp_path / "job.py").write_text(f"import signal\n{ending}")
    done = start(tmp_path, COMMAND, "run", "--guard", "job.py", TMPDIR=str(tmp_path))
    assert done.returncode == status and ("ValueError: mine" in done.stderr) == (status == 1)
    assert done.stderr.count("gradnorm guarded no optimizer step") == 1
    assert os.listdir(tmp_path) == ["job.py"]


def test_a_command_keeps_its_signals_and_status(tmp_path):
    command = "sh", "-c", "grep SigIgn /proc/self/status; exit 3"
    ours, theirs = start(tmp_path, COMMAND, "run", "--guard", *command), start(tmp_path, *command)
    assert (ours.stdout, ours.returncode) == (theirs.stdout, 3)
    assert ours.stderr == "gradnorm guarded no optimizer step on this machine.\n"


@pytest.mark.parametrize(
    ("name", "text", "mode"),
    [
        ("tool", "#!/usr/bin/env -S python -O\nprint(__debug__)", 0o700),
        ("script", "#!/no/python\nprint(False)", 0o600),
        ("job.sh", "echo False", 0o600),
    ],
)
def test_a_file_is_started_by_what_it_is_written_for(tmp_path, name, text, mode):
    (tmp_path / name).write_text(text), (tmp_path / name).chmod(mode)
    assert start(tmp_path, COMMAND, "run", name, PATH=f"{COMMAND.parent}:/bin").stdout == "False\n"


@slow
def test_a_fork_tells_of_its_own_steps(tmp_path):
    (tmp_path / "job.py").write_text(f"""{TRAIN}
import multiprocessing
train()
(worker := multiprocessing.get_context("fork").Process(target=train, args=[None])).start()
worker.join()
""")
    said = start(tmp_path, COMMAND, "run", "--guard", "job.py").stderr
    assert [said.count(f"guarded 5 steps and skipped {count}.") for count in (0, 1)] == [1, 1]


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["run", "--help"]], ids=" ".join)
@pytest.mark.parametrize("command", [[COMMAND], GRADNORM[:3]], ids=["command", "module"])
def test_the_command_answers_without_torch(tmp_path, command, arguments):
    done = start(tmp_path, *command, *arguments, PYTHONPROFILEIMPORTTIME="1")
    assert "gradnorm" in done.stdout and "argparse" in done.stderr and "torch" not in done.stderr


def test_ranks_under_a_shell_script_and_torchrun_survive_and_rank_0_speaks(tmp_path):
    (tmp_path / "job.py").write_text(f"{TRAIN}\ntrain()")
    (tmp_path / "job.sh").write_text(f"#!/bin/sh\n{sys.executable} {' '.join(TORCHRUN)} job.py")
    (tmp_path / "job.sh").chmod(0o700)
    done = start(tmp_path, COMMAND, "run", "--guard", "--dir", "records", "./job.sh")
    assert done.stdout.splitlines() == [SURVIVED] * 2, done.stderr
    assert_summary(done, tmp_path, "records")


@pytest.mark.parametrize(
    "method", ["forkserver", *(pytest.param(x, marks=slow) for x in ("spawn", "fork"))]
)
@pytest.mark.parametrize("how", ["run", pytest.param("install", marks=slow)])
def test_workers_are_reached(tmp_path, method, how):
    first = "import gradnorm; gradnorm.install(guard=True)" if how == "install" else "pass"
    (tmp_path / "job.py").write_text(f"""{TRAIN}
if __name__ == "__main__":
    {first}
    import multiprocessing
    (worker := multiprocessing.get_context("{method}").Process(target=train)).start()
    worker.join()
""")
    done = start(
        tmp_path, *([*GRADNORM, "--guard"] if how == "run" else [sys.executable]), "job.py"
    )
    assert done.stdout.startswith("True"), done.stderr
    assert_summary(done, tmp_path)


@slow
def test_a_program_that_is_killed_still_has_its_summary_and_log(tmp_path):
    (tmp_path / "job.py").write_text(f"{TRAIN}\ntrain()\nos.kill(os.getpid(), 9)")
    done = start(tmp_path, COMMAND, "run", "--guard", "job.py")
    assert done.returncode == -9 and "job.py:18: UserWarning: gradnorm: At step 2" in done.stderr
    assert "guarded at least 3 steps and skipped 1.\nAt step 2, NaN" in done.stderr
    assert log.read_run(*tmp_path.glob("*/*.log")).ledger.entries[0].step == 2


@slow
def test_another_node_needs_only_the_variables(tmp_path):
    (tmp_path / "job.py").write_text(f"{TRAIN}\ntrain()")
    folder = start(tmp_path, COMMAND, "run", "printenv", "PYTHONPATH").stdout.split(":")[0].strip()
    done = start(tmp_path, sys.executable, "job.py", PYTHONPATH=folder, GRADNORM_RUN="Guard")
    assert_summary(done, tmp_path)


@slow
def test_a_sitecustomize_that_hooks_the_import_of_torch_works_beside_ours(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("""
import sys
from importlib.machinery import PathFinder

class Tracer:
    def find_spec(name, path=None, target=None):
        if name == "torch":
            execute = (spec := PathFinder.find_spec(name)).loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), print("traced"))
            return spec

sys.meta_path.insert(0, Tracer)
""")
    (tmp_path / "job.py").write_text(f"{TRAIN}\ntrain()")
    done = start(tmp_path, COMMAND, "run", "--guard", "job.py", PYTHONPATH=str(tmp_path))
    assert done.stdout == f"traced\n{SURVIVED}\n"


@slow
def test_a_program_with_a_gradnorm_of_its_own_is_told(tmp_path):
    (tmp_path / "job.py").write_text(f"{TRAIN}\ntrain()"), (tmp_path / "gradnorm.py").touch()
    done = start(tmp_path, COMMAND, "run", "--guard", "job.py")
    assert done.returncode == 0 and f"`import gradnorm` finds {tmp_path}" in done.stderr


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    on_gpu = TRAIN.replace("    is_early", "    torch.set_default_device('cuda')\n    is_early", 1)
    (tmp_path / "job.py").write_text(f"{on_gpu}\ntrain()")
    done = start(tmp_path, *GRADNORM, "--guard", "--adamw", "job.py")
    assert done.stdout.startswith("True"), done.stderr
    assert "guarded 5 steps and skipped 1.\nAt step 2, " in done.stderr
    assert done.stderr.endswith("5 steps of AdamW ran on gradnorm's kernel.\n")


@slow
def test_under_torchrun_rank_0_counts_the_calls(tmp_path):
    (tmp_path / "job.py").write_text(f"{CLIP}\nclip(), clip()")
    done = start(tmp_path, sys.executable, *TORCHRUN, *GRADNORM[1:], "job.py")
    assert done.stdout.count("True") == 4 and done.stderr.count("reached gradnorm") == 1
    assert "2 calls reached gradnorm in this process (get_total_norm 2)\n" in done.stderr


@slow
@pytest.mark.parametrize("program", [["job.py"], ["-m", "job"]], ids=["script", "module"])
def test_processes_that_clip_have_gradnorm_and_others_do_not(tmp_path, program):
    (tmp_path / "other.py").write_text("import sys, torch; print('gradnorm' in sys.modules)")
    (tmp_path / "job.py").write_text(f"""{CLIP}
import multiprocessing, subprocess, sys

if __name__ == "__main__":
    clip()
    if not sys.argv[1:]:
        subprocess.run([sys.executable, *{program}, "again"])  # as Lightning does
        (worker := multiprocessing.get_context("spawn").Process(target=clip)).start()
        worker.join()
        subprocess.run([sys.executable, "other.py"])
""")
    done = start(tmp_path, *GRADNORM, *program)
    assert done.stdout.split() == ["True"] * 3 + ["False"], done.stderr
    assert done.stderr == "1 call reached gradnorm in this process (get_total_norm 1)\n"


@slow
@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
@pytest.mark.parametrize("first", ["deepspeed", "gradnorm.integrations.deepspeed"])
def test_trainers_that_the_program_imports_are_reached(tmp_path, first):
    (tmp_path / "job.py").write_text(f"""
import {first}, torch
torch.optim.SGD([torch.zeros(1)])
from deepspeed.runtime.engine import clip_grad_norm_
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
print(clip_grad_norm_.__module__, FSDP.clip_grad_norm_.__module__)
""")
    done = start(tmp_path, *GRADNORM, "job.py")
    assert [name.split(".")[0] for name in done.stdout.split()[-2:]] == ["gradnorm"] * 2, (
        done.stderr
    )


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ([], "name a script"),
        (["--guard", "-m"], "name a script"),
        (["-u", "job.py"], "-u is not an option of ours"),
        (["missing.py"], "no file or command 'missing.py'"),
        (["--dir", "x", "true"], "--dir needs --guard"),
        (["--guard", f"--dir={__file__}/x", "true"], "is not a folder"),
    ],
    ids=str,
)
def test_bad_arguments(arguments, text, capsys):
    with pytest.raises(SystemExit, match="2"):
        run.run(arguments)
    assert text in capsys.readouterr().err
