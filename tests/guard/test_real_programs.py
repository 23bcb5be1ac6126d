"""Real programs under `gradnorm run --guard`, by their own commands: `make test-programs`."""

import json
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from programs import ROOT

from bench import trainer_runs

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(900)]
OFFLINE = {"HF_HUB_OFFLINE": "1", "YOLO_OFFLINE": "1", "USE_HF": "1", "WANDB_MODE": "disabled"}
_TRAINER = (
    "--max_steps 6 --per_device_train_batch_size 4 --gradient_accumulation_steps 1 --use_cpu true "
    "--bf16 false --learning_rate 1e-3 --output_dir out --report_to none --ddp_backend gloo "
)
_TRL = f"--model_name_or_path model {_TRAINER}"
_SWIFT = (
    f"swift sft --model model --model_type llama --template default --dataset chat.jsonl {_TRAINER}"
    "--torch_dtype float32 --fp16 false --dataloader_num_workers 0 --check_model false"
)
_TORCHRUN = "python -m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
ALONE = " --ddp_backend gloo"
# By name: the environment that has the program, its command, and its ranks.
PROGRAMS = {
    "TRL's SFT": ("trl", f"trl sft --dataset_name passages {_TRL}".replace(ALONE, ""), 1),
    "TRL's SFT on 2 ranks": (
        "trl",
        f"{_TORCHRUN} -m trl.scripts.sft --dataset_name passages {_TRL}",
        2,
    ),
    "TRL's GRPO": (
        "trl",
        f"trl grpo --dataset_name prompts {_TRL} --reward_funcs rewards.letters "
        "--num_generations 4 --max_completion_length 4".replace(ALONE, ""),
        1,
    ),
    "ultralytics": (
        "ultralytics",
        "yolo classify train model=yolo11n-cls.yaml data=images imgsz=32 epochs=2 batch=8 nbs=8 "
        "workers=0 device=cpu plots=False pretrained=False project=out",
        1,
    ),
    "ms-swift": ("ms-swift", _SWIFT.replace(ALONE, ""), 1),
    "ms-swift on 2 ranks": ("ms-swift", f"env NPROC_PER_NODE=2 {_SWIFT}", 2),
}


def write_inputs(folder):
    from PIL import Image

    model, tokenizer = trainer_runs.llama(), trainer_runs.tokenizer()
    model.save_pretrained(folder / "model"), tokenizer.save_pretrained(folder / "model")
    texts = trainer_runs.passages(64)
    turns = lambda text: [("user", text[:12]), ("assistant", text[12:])]  # noqa: E731
    rows = {
        "passages/train.jsonl": [{"text": each} for each in texts],
        "prompts/train.jsonl": [{"prompt": each} for each in texts],
        "chat.jsonl": [{"messages": [dict(role=r, content=c) for r, c in turns(x)]} for x in texts],
    }
    for name, own in rows.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("".join(f"{json.dumps(row)}\n" for row in own))
    (folder / "rewards.py").write_text(
        "def letters(completions, **_):\n    return [sum(map(ord, x)) / 99 for x in completions]\n"
    )
    for at in range(48):
        path = folder / "images" / ("val" if at < 16 else "train") / "ab"[at % 2] / f"{at}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(torch.randint(256, (32, 32, 3), dtype=torch.uint8).numpy()).save(path)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def start(folder, place, command, *flags, poison=""):
    """Return what the program has printed, and each rank's last weights."""
    for old in folder.glob("weights.*"):
        old.unlink()
    environment = {
        "PATH": f"{place}/bin:{os.environ['PATH']}",
        "PYTHONPATH": f"{Path(__file__).with_name('outside')}:{folder}",
        "WEIGHTS": str(folder / "weights"),
        "POISON": poison,
        "YOLO_CONFIG_DIR": str(folder),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }
    done = subprocess.run(
        [Path(sys.executable).with_name("gradnorm"), "run", *flags, *shlex.split(command)],
        cwd=folder,
        env=os.environ | OFFLINE | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:]
    return done.stdout, [json.loads(x.read_text()) for x in sorted(folder.glob("weights.*"))]


def check(folder, place, command, ranks):
    _, plain = start(folder, place, command)
    said, guarded = start(folder, place, command, "--guard")
    assert guarded == plain and len(plain) == ranks and plain[0]["is_finite"]
    assert " and skipped 0.\n" in said and "gradnorm: " not in said, said[-4000:]
    said, poisoned = start(folder, place, command, "--guard", poison="3")
    assert poisoned == poisoned[:1] * ranks and poisoned[0]["is_finite"]
    skips = int("swift" not in command)  # it drops such gradients by itself
    assert f" and skipped {skips}.\nAt step 3, " in said, said[-4000:]
    return said


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_sound_run_keeps_its_bits_and_a_poisoned_one_survives(name, tmp_path):
    place, command, ranks = PROGRAMS[name]
    if not (place := ROOT / "build/programs" / place).exists():
        pytest.skip("`make test-programs` installs it")
    write_inputs(tmp_path)
    check(tmp_path, place, command, ranks)


LOOP = """
import os, torch

def train(wrap=lambda model: model):
    torch.manual_seed(0)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(2, 2)))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(6):
        optimizer.zero_grad()
        model(torch.ones(2)).square().sum().backward()
        optimizer.step()
"""
UNDER_RAY = """
import ray
ray.init(num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1")
ray.get(ray.remote(train).remote())
"""
UNDER_DDP = """
torch.distributed.init_process_group("gloo")
train(torch.nn.parallel.DistributedDataParallel)
torch.distributed.destroy_process_group()
"""
_LOOPBACK = "RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0"


@pytest.mark.parametrize(
    ("place", "command", "ending", "world"),
    [
        ("build/programs/ray", f"env {_LOOPBACK} python job.py", UNDER_RAY, 1),
        (".venv", "accelerate launch --cpu --num_processes 1 job.py", "train()", 1),
        (".venv", "deepspeed --num_gpus 2 --master_addr 127.0.0.1 job.py", UNDER_DDP, 2),
    ],
    ids=["Ray", "accelerate", "deepspeed"],
)
def test_a_launchers_workers_are_reached(place, command, ending, world, tmp_path):
    if not (ROOT / place).exists():
        pytest.skip("`make test-programs` installs it")
    (tmp_path / "job.py").write_text(f"{LOOP}\n{ending}")
    check(tmp_path, ROOT / place, command, world)
