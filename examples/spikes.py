"""Trains a small language model through gradient spikes and one NaN batch, and plots the loss.

The text is Python's own reference manual, read byte by byte. A spike is a batch of random bytes
whose loss is weighted up.
"""

import argparse
import math
import statistics
from pydoc_data.topics import topics

import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel

import gradnorm
from gradnorm.policies import AdaGC, AutoClip, ClipMeter, Policy, SkipSpikes, ZClip

TEXT = torch.tensor(list(" ".join("".join(topics.values()).split()).encode()))
TRAINING, HELD_OUT = TEXT[:-40_000].unfold(0, 32, 1), TEXT[-40_000:].view(-1, 32)[::8]
THRESHOLDS: dict[str, float | Policy | None] = {
    "torch's clip": None,
    "no clip, skip NaN": math.inf,
    "clip, skip NaN": 1.0,
    "ClipMeter": ClipMeter(),
    "ZClip": ZClip(),
    "AutoClip": AutoClip(),
    "AdaGC": AdaGC(),
    "SkipSpikes": SkipSpikes(),
}


def train(threshold: float | Policy | None, steps: int, seed: int) -> dict[int, float]:
    """The held-out loss by step."""
    torch.manual_seed(seed)
    sizes = {"vocab_size": 256, "n_positions": 32, "n_embd": 64, "n_layer": 2, "n_head": 4}
    rest = {"bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config.from_dict(sizes | rest)).eval()  # no dropout
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
    clipper = None if threshold is None else gradnorm.Clipper(model, threshold)

    def loss_of(batch: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(model(batch[:, :-1]).logits.mT, batch[:, 1:])

    curve = {}
    for step in range(1, steps + 1):
        batch, weight = TRAINING[torch.randint(len(TRAINING), (16,))], 1.0
        if step > steps // 4 and step % 50 in (20, 21):
            batch, weight = torch.randint_like(batch, 256), 30.0
        if step == steps * 3 // 4:
            weight = math.nan
        optimizer.zero_grad()
        (weight * loss_of(batch)).backward()
        if clipper:
            clipper.step(optimizer)
        else:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        if step % 10 == 0 or step == steps:
            with torch.no_grad():
                curve[step] = loss_of(HELD_OUT).item()
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", default="spikes.png")
    arguments = parser.parse_args()
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, threshold in THRESHOLDS.items():
        curves = [train(threshold, arguments.steps, seed) for seed in range(arguments.seeds)]
        mean = {step: statistics.fmean(curve[step] for curve in curves) for step in curves[0]}
        finals = " ".join(f"{curve[arguments.steps]:.3f}" for curve in curves)
        print(f"{name:18} final loss {mean[arguments.steps]:.3f}  (by seed: {finals})", flush=True)
        shown = {step: loss for step, loss in mean.items() if step >= arguments.steps // 6}
        axes.plot(list(shown), list(shown.values()), "kx" if threshold is None else "-", label=name)
    axes.axvline(arguments.steps * 3 // 4, color="grey", linestyle=":", label="NaN batch")
    axes.set(xlabel="Step", ylabel=f"Held-out loss, mean of {arguments.seeds} seeds")
    axes.set_title("Two spikes every 50 steps, and one NaN batch")
    axes.legend()
    figure.savefig(arguments.out, dpi=100)


if __name__ == "__main__":
    main()
