"""Long, sound runs of many kinds, on which the diagnosis should stay quiet.

Each kind builds a model and returns its optimizers, each with a function of the step that gives a
loss. The models are tiny, and their recipes ordinary.
"""

import copy
import math
import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim
from torch.nn import functional

import gradnorm

from . import trainer_runs
from .recipes import RECIPES, Gated, Transformer, digits, next_bytes, schedule
from .training import LoRA

STEPS = 1500


class Player(NamedTuple):
    """One optimizer of a run, which gets a Clipper of its own."""

    model: nn.Module
    optimizer: Any
    loss: Callable[[int], Tensor]
    rate: Callable[[int], float] = lambda step: schedule(step, 50, STEPS)  # a share of the first
    passes: int = 1
    scaled: bool = False


def _adamw(model: nn.Module, rate: float = 2e-3, **more: Any) -> optim.Optimizer:
    return optim.AdamW([p for p in model.parameters() if p.requires_grad], rate, fused=True, **more)


def _mlp(*widths: int) -> nn.Sequential:
    pairs = pairwise(widths)
    return nn.Sequential(*(x for a, b in pairs for x in (nn.Linear(a, b), nn.ReLU())))[:-1]


def _cross_entropy(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(model(inputs).float().flatten(0, -2), labels.flatten())


def _images(batches: int = 4) -> tuple[Tensor, Tensor]:
    images, labels = zip(*(digits() for _ in range(batches)))
    return torch.cat(images).flatten(1), torch.cat(labels)


def _constant(step: int) -> float:
    return 1.0


def _supervised(recipe: str, **changes: Any) -> list[Player]:
    model, batch, rates, optimizer = RECIPES[recipe]
    made = model()
    stepping = optimizer(made.parameters(), lr=sum(rates) / 2)
    return [Player(made, stepping, lambda _: _cross_entropy(made, *batch()))._replace(**changes)]


def _pretrained() -> nn.Module:
    model = Transformer(32, 2, Gated, nn.RMSNorm)
    optimizer = _adamw(model, 5e-3)
    for _ in range(200):
        _cross_entropy(model, *next_bytes()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def lora() -> list[Player]:
    model = _pretrained().requires_grad_(False)
    for module in list(model.modules()):
        for name, child in module.named_children():
            if name in ("q", "v", "down"):
                setattr(module, name, adapter := LoRA(child, 4))  # type: ignore[arg-type]
                nn.init.zeros_(adapter.up.weight)
    return [Player(model, _adamw(model, 1e-3), lambda _: _cross_entropy(model, *next_bytes()))]


def dpo() -> list[Player]:
    """Real text is preferred to text with a few bytes swapped."""
    model = _pretrained()
    reference = copy.deepcopy(model).requires_grad_(False)

    def loss(_: int) -> Tensor:
        inputs, labels = next_bytes()
        chosen = torch.cat([inputs[:, :1], labels], 1)
        rejected = torch.where(torch.rand(chosen.shape) < 0.15, chosen.roll(1, 1), chosen)
        both = torch.cat([chosen, rejected])
        own, old = (
            -functional.cross_entropy(each(both[:, :-1]).mT, both[:, 1:], reduction="none").sum(1)
            for each in (model, reference)
        )
        first, second = (own - old).chunk(2)
        return -functional.logsigmoid(0.1 * (first - second)).mean()

    return [Player(model, _adamw(model, 2e-4), loss)]


def grpo() -> list[Player]:
    """The reward is 1 for the right digit, so many groups have equal rewards and no gradient."""
    model = _mlp(64, 64, 10)

    def loss(_: int) -> Tensor:
        images, labels = (each[:2] for each in _images(1))
        policy = torch.distributions.Categorical(logits=model(images))
        rewards = ((answers := policy.sample((8,))) == labels).float()
        advantages = (rewards - rewards.mean(0)) / (rewards.std(0) + 1e-4)
        return -(advantages * policy.log_prob(answers)).mean()

    return [Player(model, _adamw(model, 3e-3), loss, _constant)]


def ppo() -> list[Player]:
    """Digits as a contextual bandit, with eight steps on each rollout."""
    model = _mlp(64, 64, 64, 11)
    rollout: list[Tensor] = []

    def loss(step: int) -> Tensor:
        if step % 8 == 0:
            images, labels = _images(8)
            out = model(images).detach()
            policy = torch.distributions.Categorical(logits=out[:, :10])
            rewards = ((actions := policy.sample()) == labels).float()
            rollout[:] = images, actions, policy.log_prob(actions), rewards, rewards - out[:, 10]
        images, actions, old, rewards, advantages = (each[step % 2 :: 2] for each in rollout)
        policy = torch.distributions.Categorical(logits=(out := model(images))[:, :10])
        ratio = (policy.log_prob(actions) - old).exp()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        return (0.5 * (out[:, 10] - rewards).square() - gain - 0.01 * policy.entropy()).mean()

    return [Player(model, _adamw(model, 1e-3, eps=1e-5), loss, lambda step: 1 - step / STEPS)]


def diffusion() -> list[Player]:
    model = _mlp(65, 128, 128, 64)

    def loss(_: int) -> Tensor:
        images = _images(1)[0]
        time, noise = torch.rand(len(images), 1), torch.randn_like(images)
        noisy = (1 - time).sqrt() * images + time.sqrt() * noise
        return functional.mse_loss(model(torch.cat([noisy, time], 1)), noise)

    return [Player(model, _adamw(model), loss)]


def gan(penalty_every: int) -> list[Player]:
    """Each half's backward pass leaves gradients in the other."""
    generator, critic = _mlp(16, 64, 64), _mlp(64, 64, 64, 1)

    def critics(step: int) -> Tensor:
        real = _images()[0].requires_grad_()
        scores, fake = critic(real), critic(generator(torch.randn(32, 16)))
        loss = (functional.softplus(-scores) + functional.softplus(fake)).mean()
        if step % penalty_every:
            return loss
        (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
        return loss + 0.5 * penalty_every * slope.square().sum(1).mean()

    def generators(_: int) -> Tensor:
        return functional.softplus(-critic(generator(torch.randn(32, 16)))).mean()

    pairs = (critic, critics), (generator, generators)
    return [Player(m, _adamw(m, 5e-4, betas=(0.5, 0.99)), loss, _constant) for m, loss in pairs]


def contrastive() -> list[Player]:
    model = _mlp(64, 128, 32)

    def loss(_: int) -> Tensor:
        images = _images()[0]
        a, b = (functional.normalize(model(images + 0.4 * torch.randn_like(images))) for _ in "ab")
        return functional.cross_entropy(a @ b.T / 0.1, torch.arange(len(a)))

    return [Player(model, _adamw(model), loss)]


def tasks_in_turn(turn: int) -> list[Player]:
    """Three heads share a trunk, and each has no gradient in the others' turns."""
    trunk, heads = _mlp(64, 64, 64), [nn.Linear(64, size) for size in (10, 64, 1)]

    def loss(step: int) -> Tensor:
        (images, labels), task = _images(2), step // turn % 3
        out = heads[task](trunk(images).relu())
        if task == 0:
            return functional.cross_entropy(out, labels)
        return functional.mse_loss(out, images if task == 1 else labels[:, None].float())

    model = nn.ModuleList([trunk, *heads])
    return [Player(model, _adamw(model), loss)]


def fitting(optimizer: Callable[..., Any], widths: tuple[int, ...]) -> list[Player]:
    """A regression without noise, whose loss goes to zero."""
    model, inputs = _mlp(*widths), torch.randn(64, widths[0])
    targets = inputs @ torch.randn(widths[0], widths[-1]) / 3
    return [
        Player(
            model,
            optimizer(model.parameters()),
            lambda _: functional.mse_loss(model(inputs), targets),
            _constant,
        )
    ]


def hinge() -> list[Player]:
    """Once the margins are met, most batches have no gradient."""
    model, (images, labels) = _mlp(64, 64, 10), _images(32)

    def loss(_: int) -> Tensor:
        chosen = torch.randint(len(images), (16,))
        return functional.multi_margin_loss(model(images[chosen]), labels[chosen])

    return [Player(model, _adamw(model), loss, _constant)]


def triplets() -> list[Player]:
    """A noisy copy of a digit is to lie nearer to it than another digit does."""
    model = _mlp(64, 64, 16)

    def loss(_: int) -> Tensor:
        images = _images(2)[0]
        near, far = images + 0.2 * torch.randn_like(images), images.roll(1, 0)
        return functional.triplet_margin_loss(model(images), model(near), model(far), margin=0.5)

    return [Player(model, _adamw(model), loss)]


def curriculum(by: str) -> list[Player]:
    """Every 300 steps the passages get longer, or the digits get more classes and more noise."""
    model = Transformer(32, 2) if by == "length" else _mlp(64, 64, 64, 10)

    def loss(step: int) -> Tensor:
        stage = step // 300 + 1
        if by == "length":
            inputs, labels = next_bytes()
            return _cross_entropy(model, inputs, labels.where(torch.arange(24) < 5 * stage, -100))
        images, labels = _images(8)
        chosen = labels < 2 * stage
        images = images + 0.1 * stage * torch.randn_like(images)
        return _cross_entropy(model, images[chosen], labels[chosen])

    return [Player(model, _adamw(model), loss)]


def autoencoder() -> list[Player]:
    """A variational one, whose KL term is annealed."""
    model = nn.ModuleList([_mlp(64, 64, 16), _mlp(8, 64, 64)])

    def loss(step: int) -> Tensor:
        mean, log_variance = model[0](images := _images(2)[0]).chunk(2, 1)
        drawn = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2
        return ((model[1](drawn) - images).square().sum(1) + min(1, step / 500) * divergence).mean()

    return [Player(model, _adamw(model), loss, _constant)]


def recommender() -> list[Player]:
    """Most rows of its embeddings are unused in any step, and plain SGD leaves them alone."""
    model = nn.ModuleList(nn.Embedding(4000, 8) for _ in "ab")
    truth = torch.randn(2, 4000, 8) / 3

    def loss(_: int) -> Tensor:
        users, items = (4000 * torch.rand(2, 64) ** 4).long()
        ratings = (truth[0, users] * truth[1, items]).sum(1)
        return functional.mse_loss((model[0](users) * model[1](items)).sum(1) / 8, ratings)

    return [Player(model, optim.SGD(model.parameters(), 2), loss, _constant)]


def unfreezing() -> list[Player]:
    """The head trains first, and then one more layer every 200 steps."""
    model = _pretrained()
    optimizer = _adamw(model, 5e-4)
    stages = [model.head, *reversed(model.layers), model]  # type: ignore[arg-type]
    model.requires_grad_(False)

    def loss(step: int) -> Tensor:
        stages[min(step // 200, len(stages) - 1)].requires_grad_(True)
        return _cross_entropy(model, *next_bytes())

    return [Player(model, optimizer, loss, _constant)]


def _step_decay(step: int) -> float:
    return 0.1 ** (step // 500)


def _restarts(period: int, step: int) -> float:
    return min(1, (step + 1) / 20) * (1 + math.cos(math.pi * (step % period) / period)) / 2


def _long_warm_up(step: int) -> float:
    return step / STEPS / 100


Kinds = dict[str, Callable[[], list[Player]]]
# The rules were set on these.
TUNING: Kinds = {
    "Llama": partial(_supervised, "llama"),
    "ResNet, SGD with step decay": partial(_supervised, "resnet", rate=_step_decay),
    "MLP, restarts of the rate": partial(_supervised, "perceptron", rate=partial(_restarts, 300)),
    "experts, four micro-batches": partial(_supervised, "mixture", passes=4),
    "MLP, a warm-up from 0": partial(_supervised, "perceptron", rate=_long_warm_up),
    "GRPO": grpo,
    "DPO": dpo,
    "GAN with a lazy penalty": partial(gan, 16),
    "tasks in turns of one step": partial(tasks_in_turn, 1),
    "regression that fits, SGD": partial(fitting, partial(optim.SGD, lr=0.1), (8, 32, 4)),
    "curriculum of classes": partial(curriculum, "classes"),
    "autoencoder": autoencoder,
    "VGG, SGD with step decay": partial(_supervised, "vgg", rate=_step_decay, passes=2),
    "tasks in turns of 50 steps": partial(tasks_in_turn, 50),
    "TRL's GRPOTrainer": list,
    "BERT, restarts of the rate": partial(_supervised, "bert", rate=partial(_restarts, 500)),
    "hinge loss": hinge,
    "MLP that fits, four micro-batches": partial(_supervised, "perceptron", passes=4),
}
# These are only for measuring. Never change a rule to fit them.
HELD_OUT: Kinds = {
    "GPT, restarts of the rate": partial(_supervised, "gpt", rate=partial(_restarts, 500)),
    "ResNet, four micro-batches": partial(_supervised, "resnet", passes=4),
    "switch transformer, two micro-batches": partial(_supervised, "switch", passes=2),
    "ViT with a loss scale": partial(_supervised, "vit", scaled=True),
    "LoRA": lora,
    "PPO": ppo,
    "diffusion": diffusion,
    "GAN": partial(gan, 1),
    "contrastive": contrastive,
    "tasks in turns of 200 steps": partial(tasks_in_turn, 200),
    "regression that fits, AdamW": partial(fitting, optim.AdamW, (8, 64, 64, 4)),
    "triplet loss": triplets,
    "curriculum of lengths": partial(curriculum, "length"),
    "recommender": recommender,
    "gradual unfreezing": unfreezing,
    **{name: list for name in trainer_runs.TRAINERS if name not in TUNING},
}


def record(name: str, seed: int, folder: Path) -> list[Path]:
    """Save each player's whole history, unless it is there."""
    if paths := sorted(folder.glob(f"{name}.{seed}.*.pt")):
        return paths
    torch.manual_seed(seed)
    if name in trainer_runs.TRAINERS:
        trainer_runs.record(name, STEPS, folder / f"{name}.{seed}.0.pt")
    players = (TUNING | HELD_OUT)[name]()
    make = partial(gradnorm.Clipper, history=STEPS)
    clippers = [make(each.model, micro_batches=each.passes > 1) for each in players]
    scalers = [
        torch.amp.GradScaler("cpu", 2.0**30, growth_interval=50, enabled=x.scaled) for x in players
    ]
    peaks = [each.optimizer.param_groups[0]["lr"] for each in players]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "gradnorm: ")
        for step in range(STEPS):
            for player, clipper, scaler, peak in zip(players, clippers, scalers, peaks):
                player.optimizer.param_groups[0]["lr"] = peak * player.rate(step)
                player.optimizer.zero_grad()
                for _ in range(player.passes):
                    with torch.autocast("cpu", torch.float16, enabled=player.scaled):
                        clipper.note(loss := player.loss(step))
                    scaler.scale(loss / player.passes).backward()
                clipper.step(player.optimizer, scaler)
                scaler.update()
    for at, clipper in enumerate(clippers):
        clipper.save_history(folder / f"{name}.{seed}.{at}.pt")
    return record(name, seed, folder)
