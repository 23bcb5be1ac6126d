"""Each planted fault is caught and named on every rank, and a healthy run raises nothing."""

import math
import pickle
import warnings

import oracle
import pytest
import torch
import torch.distributed as dist
from cluster import assert_same_everywhere, collectives, grid, on
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from gradnorm import MasterGrads, checks
from gradnorm.checks import CheckFailed, SanityChecks

MOMENTS = ["before_backward", "after_backward", "before_step", "after_step"]


def network(device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4), nn.LayerNorm(4)).to(
        device, dtype
    )


class Loop:
    def __init__(self, model, parameters=None, seed=0, **settings):
        first, *rest = parameters or model.parameters()
        self.model, self.data = model, torch.Generator().manual_seed(seed)
        self.optimizer = torch.optim.AdamW([{"params": [first]}, {"params": rest}], foreach=False)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.checks = SanityChecks(model, self.optimizer, self.scheduler, **settings)

    def step(self, moment=None, fault=None):
        def reach(now):
            if now == moment:
                with torch.no_grad():
                    fault(self)
            getattr(self.checks, now)()

        weight = next(self.model.parameters())
        reach("before_backward")
        x = torch.randn(3, 4, generator=self.data).to(weight.device, weight.dtype)
        self.model(x).float().pow(3).sum().backward()
        reach("after_backward")
        reach("before_step")
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()
        reach("after_step")


def weight(loop):
    return loop.model.module[2].weight


def flip_bit(loop):
    weight(loop).view(torch.int32)[1, 1] ^= 1


def swap(loop):
    weight(loop)[0, :2] = weight(loop)[0, :2].flip(0)


def flip_signs(loop):
    weight(loop).grad[1, 2:4] *= -1


def drift_moment(loop):
    loop.optimizer.state[weight(loop)]["exp_avg"][0, 0] += 0.25


def leave_gradient(loop):
    weight(loop).grad = torch.full_like(weight(loop), 0.5)


def drop_gradient(loop):
    weight(loop).grad = None


def spoil_gradient(loop):
    weight(loop).grad[3, 7] = math.nan


def wrong_rate(loop):
    loop.optimizer.param_groups[1]["lr"] = 0.125


FAULTS = [
    (flip_bit, "before_backward", "module.2.weight", "in 1 of 32 elements"),
    (swap, "before_step", "module.2.weight", "in 2 of 32 elements"),
    (flip_signs, "before_step", "gradient of module.2.weight", "in 2 of 32 elements"),
    (drift_moment, "before_step", "exp_avg of module.2.weight", "by up to 0.25"),
    (leave_gradient, "before_backward", "module.2.weight", "stale gradient, with values up to 0.5"),
    (leave_gradient, "after_step", "module.2.weight", "stale gradient"),
    (drop_gradient, "after_backward", "module.2.weight", "has no gradient"),
    (drop_gradient, "before_step", "gradient of module.2.weight", "is absent, but torch.float32"),
    (spoil_gradient, "after_backward", "module.2.weight", "has NaN in its gradient"),
    (wrong_rate, "before_backward", "parameter group 1", "learning rate 0.125"),
]


@on(2, 4, nccl=False, shared_gpu=True)
@pytest.mark.parametrize(("fault", "moment", "name", "text"), FAULTS)
def test_planted_fault(ranks, fault, moment, name, text):
    culprit = 1 if ranks.world == 2 else 0  # a majority outvotes the first rank too
    loop = Loop(DistributedDataParallel(network(ranks.device)), seed=ranks.rank)
    for _ in range(2):
        loop.step()
    with pytest.raises(CheckFailed) as caught:
        loop.step(moment, fault if ranks.rank == culprit else lambda _: None)
    failure = caught.value
    assert (failure.names, failure.ranks) == ([name], [culprit])
    assert str(failure).startswith(f"{moment} failed:\n  '{name}' on rank {culprit} ")
    assert text in str(failure), failure
    assert_same_everywhere(str(pickle.loads(pickle.dumps(failure))))


class HostReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("item", "tolist", "__bool__", "__float__", "__int__")
        return function(*args, **(kwargs or {}))


@on(2)
def test_a_passing_check_costs_one_sync_and_one_collective(ranks):
    loop = Loop(DistributedDataParallel(network(ranks.device)))
    loop.step()
    for parameter in loop.model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for moment in MOMENTS:
        with HostReads() as reads, collectives() as seen:
            getattr(loop.checks, moment)()
        assert (reads.count, seen) == (1, [("allreduce_.default", 24)])
        if ranks.device == "cuda":
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn")
                getattr(loop.checks, moment)()
                torch.cuda.set_sync_debug_mode("default")
            assert sum("called a synchronizing" in str(w.message) for w in caught) == 1


@on(2, nccl=False)
def test_names_shapes_and_dtypes_that_differ(ranks):
    tensors = [
        {"a": torch.ones(2, 3), "b": torch.ones(2), "c": torch.ones(1), "same": torch.ones(1)},
        {
            "same": torch.ones(1),
            "a": torch.ones(3, 2),
            "b": torch.ones(2).half(),
            "d": torch.ones(1),
        },
    ][ranks.rank]
    with pytest.raises(
        CheckFailed, match=r"'a' on rank 1 is torch.float32 \[3, 2\], but"
    ) as caught:
        checks.assert_synced(tensors, dist.group.WORLD)
    assert caught.value.names == ["a", "b", "c", "d"]
    with pytest.raises(TypeError if ranks.rank else CheckFailed, match="item 0"):
        checks.assert_synced([3] if ranks.rank else tensors, dist.group.WORLD)
    with pytest.raises(TypeError if ranks.rank else CheckFailed, match="item 0"):
        checks.assert_finite([3] if ranks.rank else tensors, group=dist.group.WORLD)


@on(2, nccl=False, shared_gpu=True)
def test_tolerance_sends_only_what_differs(ranks):
    big = torch.randn(300, 300).to(ranks.device)
    tensors = {"big": big.t().contiguous().t() if ranks.rank else big, "flag": torch.tensor(True)}
    tensors["near"] = torch.tensor([100 + ranks.rank / 100, math.nan], device=ranks.device)
    with collectives() as seen:
        checks.assert_synced(iter(tensors.items()), None, rtol=2e-4)
    assert [size for name, size in seen if "broadcast" in name] == [8]
    checks.assert_synced(tensors, None, atol="0.02")
    with pytest.raises(CheckFailed, match=r"'near' on rank 1 .* by up to 0\.01"):
        checks.assert_synced(tensors, None, rtol=5e-5)


@on(2, nccl=False)
def test_optimizer_alone(ranks):
    loop = Loop(network())
    loop.step()
    checks.assert_optimizer_synced(loop.optimizer, dist.group.WORLD)
    loop.optimizer.state[loop.model[0].bias]["step"] += ranks.rank
    with pytest.raises(CheckFailed, match="'step of parameter 0 of group 1' on rank 1"):
        checks.assert_optimizer_synced(loop.optimizer, dist.group.WORLD)


@on(4, nccl=False)
def test_tied_weights_under_two_names(ranks):
    mesh = grid(ranks, "pp", "dp")
    name = ["embedding", "head"][mesh["pp"].get_local_rank()]
    model = dict(
        zip([name, "own"], oracle.holding(torch.ones(3), torch.full((2,), float(len(name)))))
    )
    for parameter in model.values():
        parameter.data = parameter.grad.clone()
    tied = {name: (mesh["pp"], "embedding")}
    sanity = SanityChecks(
        model, torch.optim.SGD(model.values()), group=mesh["dp"], tied=tied, notify=dist.group.WORLD
    )
    with collectives() as seen:
        sanity.before_step()
    assert len(seen) == 3
    model[name].grad[0] += name == "head"
    with pytest.raises(CheckFailed) as caught:
        sanity.before_step()
    assert (caught.value.names, caught.value.ranks) == (["tied gradient of embedding"], [2, 3])
    model[name].grad[0] = 1
    model["own"].data[0] += ranks.rank == 3
    with pytest.raises(CheckFailed, match="'own' on rank 3"):
        sanity.before_step()


@on(4)
@pytest.mark.parametrize("layout", ["hsdp", "fsdp2", "tp"])
@pytest.mark.parametrize("world", [False, True])
def test_dtensor_replicas_are_compared_and_shards_are_not(ranks, layout, world):
    model = network(ranks.device)
    if layout == "tp":
        parallelize_module(
            model, grid(ranks, "tp"), {"0": ColwiseParallel(), "2": RowwiseParallel()}
        )
    else:
        fully_shard(model, mesh=grid(ranks, *["replicate", "shard"][layout == "fsdp2" :]))
    loop = Loop(
        model, seed=0 if layout == "tp" else ranks.rank, group=dist.group.WORLD if world else None
    )
    for _ in range(2):
        loop.step()
    if ranks.rank == 3:
        model[2].bias._local_tensor.data[0] += 1
    if layout == "fsdp2" or ranks.world == 1:
        return checks.assert_synced(model, dist.group.WORLD)
    for check in (loop.checks.before_step, lambda: checks.assert_synced(model, dist.group.WORLD)):
        with pytest.raises(CheckFailed, match=r"'2\.bias' on rank 3"):
            check()


@on(2, nccl=False)
@pytest.mark.parametrize("give_masters", [False, True])
def test_master_weights_are_compared_too(ranks, give_masters):
    ddp = DistributedDataParallel(network(dtype=torch.bfloat16))
    masters = MasterGrads(ddp)
    loop = Loop(ddp, list(masters.parameters()), ranks.rank)
    if give_masters:
        loop.checks = SanityChecks(masters, loop.optimizer)
    for _ in range(2):
        loop.step()
    next(masters.parameters()).data[0, 0] += 1e-7 * ranks.rank
    with pytest.raises(CheckFailed, match=r"module\.0\.weight' on rank 1"):
        loop.step()


@on(2, nccl=False)
def test_added_checks_fail_on_every_rank(ranks):
    def positive():
        assert ranks.rank == 0, "not {here}"

    for check in (
        positive,
        lambda: ranks.rank == 0,
        lambda: torch.tensor([True, ranks.rank == 0]),
        lambda: "odd" * ranks.rank,
    ):
        loop = Loop(network(), group=dist.group.WORLD)
        loop.checks.add("After_Step", check)
        with pytest.raises(
            CheckFailed, match=f"after_step failed:\n  '{check.__name__}' on rank 1"
        ):
            loop.step()


def test_local_checks_on_every_backend(device):
    model = network(device)
    model[0].bias.requires_grad_(False)
    checks.assert_zeroed(model)
    with pytest.raises(CheckFailed) as caught:
        checks.assert_all_have_grads(model)
    assert len(caught.value.names) == 5
    model(torch.ones(4, device=device)).sum().backward()
    checks.assert_all_have_grads(model)
    model[0].weight.grad.fill_(3e38)
    checks.assert_finite(model)
    model[2].bias.grad[-1] = -math.inf
    with pytest.raises(CheckFailed, match=r"'2\.bias' has inf"):
        checks.assert_finite(model)
    with pytest.raises(CheckFailed, match="'0' has inf"):
        checks.assert_finite([model[2].bias.grad])
    model.zero_grad(set_to_none=False)
    checks.assert_zeroed(model)
    buffers = {"3.bias": torch.tensor([0, 1e-45], device=device)}
    with pytest.raises(CheckFailed, match=r"'3\.bias' has a stale accumulator"):
        checks.assert_zeroed(model, grad_of=lambda name, _: buffers.get(name))


@pytest.mark.parametrize("rate", [0.1, torch.tensor(0.1)])
def test_learning_rate_alone(rate):
    optimizer = torch.optim.SGD(network().parameters(), rate)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    checks.assert_lr_synced(optimizer, scheduler)
    optimizer.param_groups[0]["lr"] = rate * 2
    with pytest.raises(CheckFailed, match="parameter group 0"):
        checks.assert_lr_synced(optimizer, scheduler)


def test_every_nth_step_warning_and_off():
    loop = Loop(network(), every=3, on_failure="WARN")
    loop.checks.add("before_step", lambda: False)
    with pytest.warns(UserWarning, match="returned False") as caught:
        for _ in range(7):
            loop.step()
    assert len(caught) == 3
    loop = Loop(network(), enabled=False)
    with torch.profiler.profile() as profile:
        for moment in MOMENTS:
            getattr(loop.checks, moment)()
    assert not profile.events()
    Loop(network(), without="have_grads").checks.after_backward()


@pytest.mark.parametrize(
    "setting",
    [
        {"every": 0},
        {"on_failure": "log"},
        {"without": ["nan"]},
        {"tied": {"x": None}},
        {"rtol": -1},
    ],
)
def test_wrong_settings(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        Loop(network(), **setting)


@on(4, nccl=False)
def test_a_tied_group_can_be_notified_too(ranks):
    mesh, model = grid(ranks, "pp", "dp"), nn.Linear(2, 2)
    groups = {"group": mesh["dp"], "tied": {"weight": mesh["pp"]}, "notify": mesh["pp"]}
    model.bias.data[0] += ranks.rank == 1
    with pytest.raises(CheckFailed, match="'bias' on rank 1"):
        SanityChecks(model, torch.optim.SGD(model.parameters()), **groups).before_step()
