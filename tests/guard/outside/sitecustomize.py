"""Spoils one batch of a program that is not edited, and notes the weights after each step.

POISON is the number of backward passes before the batch whose input turns to NaN, on the last rank.
"""

import hashlib
import json
import math
import os
import weakref

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

passes, with_statistics = 0, weakref.WeakSet()


def rank_and_world():
    is_joined = torch.distributed.is_initialized()
    return (
        (torch.distributed.get_rank(), torch.distributed.get_world_size()) if is_joined else (0, 1)
    )


def backward(*arguments, own=torch.autograd.backward, **keywords):
    global passes
    own(*arguments, **keywords)
    passes += torch._C._current_graph_task_id() < 0  # a reentrant checkpoint's is part of one


def spoiling(forward):
    def spoiled(module, *arguments, **keywords):
        out, (rank, world) = forward(module, *arguments, **keywords), rank_and_world()
        is_due = os.environ.get("POISON") == str(passes) and rank == world - 1
        return out * math.nan if is_due and module.training and torch.is_grad_enabled() else out

    return spoiled


def batch_norm(module, x, own=nn.BatchNorm2d.forward):
    with_statistics.add(module)
    return own(module, x)


def note(optimizer, *_):
    weights = [p.detach() for group in optimizer.param_groups for p in group["params"]]
    digest = hashlib.sha256()
    for each in weights:
        digest.update(each.contiguous().flatten().view(torch.uint8).numpy().tobytes())
    statistics = [each for module in with_statistics for each in module.buffers()]
    is_finite = all(bool(each.isfinite().all()) for each in weights + statistics)
    with open(f"{os.environ['WEIGHTS']}.{rank_and_world()[0]}", "w") as file:
        json.dump({"bits": digest.hexdigest(), "is_finite": is_finite}, file)


torch.autograd.backward, nn.BatchNorm2d.forward = backward, batch_norm
for kind in nn.Embedding, nn.Conv2d, nn.Linear:
    kind.forward = spoiling(kind.forward)
register_optimizer_step_post_hook(note)
torch.manual_seed(0)  # for programs that set no seed
