"""FSDP1's own clip_grad_norm_ after install(), against the unsplit model in float64."""

import copy
import math
import warnings

import oracle
import pytest
import torch
import torch.distributed as dist
from cluster import collectives, grid, on
from engines import batch, network
from spy import installed, kernel_calls
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import gradnorm

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def wrapped(ranks, model, strategy, **settings):
    place = torch.empty(0, device=ranks.device).device
    if strategy == "mixed":  # one layer is whole on every rank
        model.layers[0] = FullyShardedDataParallel(
            model.layers[0],
            sharding_strategy=ShardingStrategy.NO_SHARD,
            device_id=place,
            **settings,
        )
        return FullyShardedDataParallel(model, device_id=place, **settings)
    if "HYBRID" in strategy:
        settings["device_mesh"] = grid(ranks, "replicate", "shard")
    return FullyShardedDataParallel(
        model,
        sharding_strategy=ShardingStrategy[strategy],
        auto_wrap_policy=ModuleWrapPolicy([torch.nn.TransformerEncoderLayer]),
        device_id=place,
        **settings,
    )


@on(2, 4)
@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize("strategy", [*ShardingStrategy.__members__, "mixed"])
def test_trains_as_the_unsplit_model(ranks, strategy, use_orig_params):
    single = network().to(ranks.device, torch.float64)
    model = wrapped(ranks, copy.deepcopy(single), strategy, use_orig_params=use_orig_params)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, (p, max_norm) in enumerate([(2, 0.5), (2, 100), (math.inf, 0.01), (1, 2)]):
        batches = [batch(step, 0, rank).to(ranks.device) for rank in range(ranks.world)]
        single.zero_grad()
        losses = [single(tokens) for tokens in batches]
        (sum(losses) / ranks.world).backward()
        total = oracle.norm([q.grad for q in single.parameters()], p)
        with torch.no_grad():
            for parameter in single.parameters():
                parameter -= 0.1 * oracle.coefficient(total, max_norm) * parameter.grad

        optimizer.zero_grad()
        loss = model(batches[ranks.rank])
        loss.backward()
        with installed() as calls, kernel_calls() as kernels, collectives() as seen:
            norm = model.clip_grad_norm_(max_norm, p)
        optimizer.step()
        assert loss.item() == pytest.approx(losses[ranks.rank].item(), 1e-6)
        assert norm.item() == pytest.approx(total, 1e-6)
        assert calls.total() == 1 and len(seen) <= 1
        parts = 1 + (strategy == "mixed" and p < math.inf)  # the whole ones stay out of the sum
        assert kernels["measure"] == parts or ranks.device == "cuda"
    with FullyShardedDataParallel.summon_full_params(model):
        torch.testing.assert_close(dict(model.named_parameters()), dict(single.named_parameters()))


@on(2, nccl=False)
def test_an_overflow_on_one_rank_and_what_stays_with_fsdp(ranks):
    model = wrapped(ranks, network(), "FULL_SHARD")
    model(batch(0, 0, ranks.rank)).backward()
    with installed() as calls:
        with pytest.raises(RuntimeError, match="root FSDP instance"):
            model.layers[0].clip_grad_norm_(1)
        assert model.clip_grad_norm_(-1) > 0 and not calls
        if dist.get_rank() == 1:
            next(model.parameters()).grad[0] = math.inf
        assert model.clip_grad_norm_(1) == math.inf and calls == {"fsdp.clip_grad_norm_": 1}


@on(2)
@pytest.mark.parametrize("strategy", ["FULL_SHARD", "NO_SHARD", "mixed"])
def test_a_clipper_names_the_parameters_inside_flat_ones(ranks, strategy):
    single = network().to(ranks.device, torch.float64)
    model = wrapped(ranks, copy.deepcopy(single), strategy)
    optimizer, scaler = (
        gradnorm.optim.AdamW(model.parameters(), 0),
        torch.amp.GradScaler(ranks.device),
    )
    clipper = gradnorm.Clipper(model, gradnorm.policies.PerTensor(0.1), per_parameter=True)
    batches = [batch(0, 0, rank).to(ranks.device) for rank in range(ranks.world)]
    (sum(map(single, batches)) / ranks.world).backward()
    norms = {name: oracle.norm([p.grad]) for name, p in single.named_parameters()}

    scaler.scale(model(batches[ranks.rank])).backward()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert clipper.step(optimizer, scaler).norms() == pytest.approx(norms, 1e-6)
    clipped = {name: norm * oracle.coefficient(norm, 0.1) for name, norm in norms.items()}
    assert clipper.clip_().norms() == pytest.approx(clipped, 1e-6)
    optimizer.zero_grad()
    (math.nan * model(batches[ranks.rank])).backward()
    assert clipper.step(optimizer).nonfinite()[0] == "embedding.weight"


@on(2)
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_statistics_leave_out_the_padding(ranks, use_orig_params):
    sizes = {name: p.numel() for name, p in network().named_parameters()}
    model = wrapped(ranks, network(), "FULL_SHARD", use_orig_params=use_orig_params)
    model(batch(0, 0, ranks.rank).to(ranks.device)).backward()
    found = gradnorm.Clipper(model, statistics=True).clip_().statistics()
    elements = {name.replace("_fsdp_wrapped_module.", ""): found[name].elements for name in found}
    assert elements == sizes


class WithIgnored(torch.nn.Module):
    """The gradients are [3, 4] for the shards, [12] for `common`, and `spike` for the expert."""

    def __init__(self):
        super().__init__()
        self.sharded, self.common, self.expert = (torch.nn.Linear(n, 1, False) for n in (2, 1, 1))

    def forward(self, spike):
        inputs = torch.tensor([3.0, 4.0, 12.0, spike], device=self.common.weight.device)
        return sum(m(x) for m, x in zip(self.children(), inputs.split([2, 1, 1]))).sum()


def with_experts(ranks, how):
    """Every rank starts with the same expert, so that only its gradient shows it to be its own."""
    model, place = WithIgnored().to(ranks.device), torch.empty(0, device=ranks.device).device
    ignored = [model.common, model.expert]
    if how == "wrapped":
        alone = [dist.new_group([rank]) for rank in range(ranks.world)][ranks.rank]
        model.expert = FullyShardedDataParallel(
            ignored.pop(), alone, ShardingStrategy.NO_SHARD, device_id=place, use_orig_params=True
        )
    return FullyShardedDataParallel(
        model, ignored_states=ignored, device_id=place, use_orig_params=True
    )


@on(2)
@pytest.mark.parametrize("how", ["ignored", "wrapped"])
def test_an_expert_that_one_rank_holds_is_clipped_as_by_fsdp(ranks, how):
    model, spike = with_experts(ranks, how), 84.0 * (ranks.rank == ranks.world - 1)
    model(spike).backward()
    with installed():
        norm = model.clip_grad_norm_(1)
    assert norm.item() == pytest.approx(math.hypot(13, spike), 1e-6)
    assert model.expert.weight.grad.item() == pytest.approx(spike / 85, 1e-6)


@on(2)
@pytest.mark.parametrize("how", ["ignored", "wrapped"])
def test_a_clipper_counts_every_expert_and_refuses_to_guess_at_a_copy(ranks, how):
    model, is_last = with_experts(ranks, how), ranks.rank == ranks.world - 1
    model(84.0 * is_last).backward()
    if ranks.world > 1:
        with pytest.raises(RuntimeError, match=r"common.weight.*Pass `counted`"):
            gradnorm.Clipper(model).clip_()
    clipper = gradnorm.Clipper(
        model, per_parameter=True, counted=lambda name, _: "common" not in name or not ranks.rank
    )
    for spikes in ([0, 84], [84 * 0.6, 84 * 0.8]):
        model.zero_grad()
        model(spike := spikes[is_last] if ranks.world > 1 else 84).backward()
        report = clipper.clip_()
        assert report.total_norm.item() == pytest.approx(85, 1e-6)
        assert list(report.norms().values()) == pytest.approx([5, 12, 84], 1e-6)
        assert model.expert.weight.grad.item() == pytest.approx(spike / 85, 1e-6)
    model(math.nan if is_last else 1).backward()
    assert clipper.clip_().skipped


@on(2)
def test_experts_whose_gradients_have_one_norm_both_count(ranks):
    model = with_experts(ranks, "ignored")
    model.common.requires_grad_(False)
    clipper = gradnorm.Clipper(model, per_parameter=True)
    for step in range(3):
        model.zero_grad()
        model(3.0 - 6 * ranks.rank).backward()
        with collectives() as seen:
            *_, experts = clipper.clip_().norms().values()
        assert experts == pytest.approx(3 * ranks.world**0.5) and (len(seen) == 1 or not step)


@on(2, nccl=False)
def test_a_clipper_counts_an_expert_whose_name_only_one_rank_has(ranks):
    model = WithIgnored()
    if not ranks.rank:
        model.expert.requires_grad_(False)
        model.common.requires_grad_(False)
    ignored, cpu = [model.common, model.expert], torch.device("cpu")
    model = FullyShardedDataParallel(model, ignored_states=ignored, device_id=cpu)
    clipper = gradnorm.Clipper([(n, p) for n, p in model.named_parameters() if p.requires_grad])
    model(84.0).backward()
    assert clipper.clip_().total_norm.item() == pytest.approx(85, 1e-6)
