import json
import tempfile
from pathlib import Path

import lightning_runs
import torch
import torch.distributed as dist
import transformers_runs
from torch import nn

import gradnorm
from gradnorm.integrations.lightning import ClipperCallback
from gradnorm.integrations.transformers import attach

from . import FIRST as FILES
from . import POLICIES, coefficients, flattened_network, network, train

FILES.mkdir()

saved = {}
for name, policy in POLICIES.items():
    clipper = gradnorm.Clipper(model := network(), policy)
    coefficients(clipper, model, range(6))
    saved[name] = {"state": clipper.state_dict(), "next": coefficients(clipper, model, range(6, 9))}
torch.save(saved, FILES / "policies.pt")

wrapper = nn.ModuleDict({"module": (model := network())})  # DDP gives the same names
clipper = gradnorm.Clipper(wrapper, POLICIES["AdaGC"])
coefficients(clipper, model, range(6))
torch.save(clipper.state_dict(), FILES / "wrapped.pt")

with tempfile.TemporaryDirectory() as folder:
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=1, rank=0)
    clipper = gradnorm.Clipper(model := flattened_network(), POLICIES["AdaGC"])
    coefficients(clipper, model, range(6))
    torch.save(clipper.state_dict(), FILES / "flat.pt")
    dist.destroy_process_group()

model = network()
model.clipper = gradnorm.Clipper(model, POLICIES["SkipSpikes"], per_parameter=True)
coefficients(model.clipper, model, range(6))
other = network()
other(torch.tensor([3.0, 4.0], dtype=torch.float64)).sum().backward()
model.report = gradnorm.Clipper(other, per_parameter=True).clip_()
model.policies, model.fixed = POLICIES, gradnorm.Clipper(model, 0.5, "inf")
torch.save(model, FILES / "model_with_clipper.pt")

masters = gradnorm.MasterGrads(model := network(torch.bfloat16))
train(model, torch.optim.SGD(masters.parameters(), 2**-12), 3)
torch.save(masters.state_dict(), FILES / "masters.pt")
torch.save(model, FILES / "model_under_masters.pt")

with tempfile.TemporaryDirectory() as folder:
    trainer = transformers_runs.trainer(folder, nan_at=2, save_strategy="steps", save_steps=5)
    attach(trainer, gradnorm.policies.ClipMeter(thresh=0.1))
    trainer.train()
    state = json.loads(Path(folder, "checkpoint-5/trainer_state.json").read_text())
    ours = {key: value for key, value in state["stateful_callbacks"].items() if "gradnorm" in key}
    part = {
        "stateful_callbacks": ours,
        "next": transformers_runs.logged(trainer, "grad/max_norm")[5:],
    }
    (FILES / "transformers.json").write_text(json.dumps(part, indent=1) + "\n")

    callback = ClipperCallback(POLICIES["AdaGC"])
    lightning_runs.fit(lightning_runs.Module(nan_at=2), callback).save_checkpoint(f"{folder}/c")
    torch.save(torch.load(f"{folder}/c")["callbacks"], FILES / "lightning.pt")
