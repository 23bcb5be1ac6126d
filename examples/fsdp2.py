"""One norm and one decision across ranks: `torchrun --standalone --nproc-per-node 2 fsdp2.py`."""

import math
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gradnorm

ranks = int(os.environ["WORLD_SIZE"])
device = "cuda" if torch.cuda.device_count() >= ranks else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (ranks,))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1)).to(device)
fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
clipper = gradnorm.Clipper(model, max_norm=1.0)
checks = gradnorm.checks.SanityChecks(model, optimizer, without=["finite"])

torch.manual_seed(dist.get_rank())
for step in range(6):
    checks.before_backward()
    x = torch.randn(32, 16, device=device)
    (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
    checks.after_backward()
    if step == 3 and dist.get_rank() == ranks - 1:  # one rank's shard goes bad
        model.get_parameter("0.bias").grad.to_local()[0] = math.nan  # type: ignore[union-attr]
    report = clipper.step(optimizer)
    optimizer.zero_grad()
    checks.after_step()
    if dist.get_rank() == 0:
        outcome = f"skipped, {report.nonfinite(ranks=True)}" if report.skipped else "stepped"
        print(f"step {step}  norm {report.total_norm.item():.3f}  {outcome}")
dist.destroy_process_group()
