"""Made-up histories whose trouble is known."""

import torch

from gradnorm.diagnose.history import History
from gradnorm.diagnose.ledger import findings, latest


def names_of(layers=6, each=4):
    inner = [f"blocks.{layer}.w{at}" for layer in range(layers) for at in range(each)]
    return ["embedding.weight", *inner, "head.weight"]


def sound_norms(steps=120, count=26):
    """Sizes over two decades with the embedding's the largest, falling, in noise."""
    sizes = 10 ** (-2 * torch.rand(count))
    sizes[0] = 2
    noise = 0.1 * torch.randn(steps, count) + 0.15 * torch.randn(steps, 1)
    return sizes * (noise - torch.linspace(0, 1, steps)[:, None]).exp()


def history_of(norms, first_step=0, **fields):
    total, ones = norms.double().norm(dim=1).float(), torch.ones(len(norms))
    usual = {
        "names": names_of(),
        "steps": torch.arange(len(norms)) + first_step,
        "total_norm": total,
        "max_norm": ones,
        "coefficient": (1 / total).clamp(max=1).where(total.isfinite(), 1),
        "loss_scale": ones,
        "skipped": ~total.isfinite(),
        "norm_type": 2.0,
    }
    return History(norms=norms, **usual | fields)


def latest_in(history):
    """The trouble that showed last, whether or not it is a fact or still going on."""
    return latest(findings(history))


def layer(index):
    return slice(1 + 4 * index, 5 + 4 * index)
