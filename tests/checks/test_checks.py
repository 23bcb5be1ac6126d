"""Each planted fault is caught and named on every rank, and a healthy run raises nothing."""

import math
import pickle
import warnings
from itertools import product

import oracle
import pytest
import torch
import torch.distributed as dist
from cluster import assert_same_everywhere, collectives, grid, on
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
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
    loop = Loop(network(), without="have_grads")
    loop.model[0](torch.ones(4)).sum().backward()
    loop.checks.after_backward()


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


def partitioned():
    """As ZeRO-3 leaves a model between its steps."""
    model = network()
    for parameter in model.parameters():
        parameter.data = torch.empty(0)
    return model


def spent():
    list(generator := network().parameters())
    return generator


@pytest.mark.parametrize(
    ("check", "model"),
    [
        *product(["finite", "zeroed", "all_have_grads"], [spent, list, nn.ReLU]),
        ("finite", network),
        ("finite", partitioned),
        ("all_have_grads", lambda: network().requires_grad_(False)),
        *product(["synced"], [spent, dict, partitioned]),
    ],
)
def test_nothing_to_look_at_fails(check, model):
    with pytest.raises(CheckFailed, match=r"nothing to check|already used"):
        getattr(checks, f"assert_{check}")(model(), group=None)


@pytest.mark.parametrize("moment", ["before_backward", "after_backward", "before_step"])
def test_a_moment_with_nothing_to_look_at_warns(moment):
    with pytest.warns(UserWarning, match="nothing to check"):
        getattr(Loop(partitioned(), without="have_grads").checks, moment)()


@on(2, nccl=False)
def test_an_empty_rank_passes_only_beside_one_that_is_not(ranks):
    model, world = nn.ReLU() if ranks.rank else network(), dist.group.WORLD
    optimizer = torch.optim.SGD([{"params": list(model.parameters())}])
    with pytest.raises(CheckFailed, match="nothing to check"):
        checks.assert_finite(model, group=world)
    model(torch.ones(4, requires_grad=True)).sum().backward()
    checks.assert_finite(model.parameters(), group=world)
    checks.assert_all_have_grads(model, group=world)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        SanityChecks(model, optimizer, notify=world).after_backward()
    with pytest.raises(CheckFailed, match="on rank 1 is a generator that was already used"):
        checks.assert_finite(spent() if ranks.rank else model, group=world)


@on(2, nccl=False)
@pytest.mark.parametrize("sharded", [False, True])
def test_buffers_are_compared_on_request(ranks, sharded):
    model, world = nn.BatchNorm1d(2), dist.group.WORLD
    if sharded:
        fully_shard(model, mesh=grid(ranks, "dp"))
    model.running_mean += ranks.rank
    settings = {
        "optimizer": torch.optim.SGD(model.parameters()),
        "group": None if sharded else world,
    }
    checks.assert_synced(model, world)
    SanityChecks(model, **settings).before_backward()
    with pytest.raises(CheckFailed, match="'running_mean' on rank 1"):
        checks.assert_synced(model, world, buffers=True)
    with pytest.raises(CheckFailed, match="'running_mean' on rank 1"):
        SanityChecks(model, **settings, buffers=True).before_backward()
    with pytest.raises(TypeError, match="needs a module"):
        checks.assert_synced(model.parameters(), world, buffers=True)


class Quantized(torch.Tensor):
    """Like torchao's 8-bit state, it supports next to no operation."""

    def __new__(cls, codes, scale):
        made = cls._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        made.codes, made.scale = codes, scale
        return made

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError(function)


class Traceable(Quantized):
    def __tensor_flatten__(self):
        return ["codes", "scale"], None


@on(2, nccl=False)
@pytest.mark.parametrize("kind", [Quantized, Traceable])
def test_optimizer_state_of_a_tensor_subclass(ranks, kind):
    optimizer = torch.optim.SGD([weight := nn.Parameter(torch.ones(4))])
    moment = optimizer.state[weight]["moment"] = kind(torch.ones(4).byte(), torch.ones(1))
    checks.assert_optimizer_synced(optimizer, None)
    moment.codes[2] += ranks.rank
    with pytest.raises(CheckFailed, match=r"moment of .* \(codes\)' on rank 1 .* 1 of 4"):
        checks.assert_optimizer_synced(optimizer, None)


def test_replaced_parameters_are_followed():
    loop = Loop(network())
    loop.step()
    loop.model[2] = nn.Linear(8, 4)
    loop.model(torch.ones(4)).sum().backward()
    loop.checks.after_backward()
    loop.model[2].bias.grad[0] = math.nan
    with pytest.raises(CheckFailed, match=r"'2\.bias' has NaN"):
        loop.checks.after_backward()


@on(4, nccl=False)
@pytest.mark.parametrize("strategy", ["FULL_SHARD", "NO_SHARD", "HYBRID_SHARD"])
@pytest.mark.parametrize("original", [False, True])
@pytest.mark.parametrize("world", [False, True])
def test_fsdp1_replicas_are_compared_and_shards_are_not(ranks, strategy, original, world):
    mesh = grid(ranks, *["replicate", "shard"][strategy != "HYBRID_SHARD" :])
    model = FullyShardedDataParallel(
        network(),
        sharding_strategy=ShardingStrategy[strategy],
        device_id=torch.device("cpu"),
        device_mesh=mesh,
        use_orig_params=original,
    )
    loop = Loop(model, seed=ranks.rank, group=dist.group.WORLD if world else None)
    for _ in range(2):
        loop.step()
    checks.assert_synced(model, None)
    with pytest.raises(ValueError, match="use SanityChecks"):
        checks.assert_optimizer_synced(loop.optimizer, None)
    next(p for p in model.parameters() if p.numel()).data.view(-1)[0] += ranks.rank == 3
    for check in (loop.checks.before_backward, lambda: checks.assert_synced(model, None)):
        if strategy == "FULL_SHARD":
            check()
        else:
            with pytest.raises(CheckFailed, match="on rank 3"):
                check()


@on(2, nccl=False)
def test_collectives_use_the_parameters_device(ranks):
    class OnAnotherGpu(nn.Parameter):
        is_cpu, device = False, torch.device("cuda", 3)

    def on_the_cpu(group, near=None):
        asked.append(near)
        return torch.device("cpu")

    optimizer = torch.optim.SGD([weight := OnAnotherGpu(torch.ones(1))])
    scheduler, world = torch.optim.lr_scheduler.StepLR(optimizer, 1), dist.group.WORLD
    for check in (
        lambda: checks.assert_all_have_grads([weight], group=world),
        lambda: checks.assert_lr_synced(optimizer, scheduler, group=world),
        lambda: checks.assert_optimizer_synced(optimizer, world),
        SanityChecks([weight], optimizer, notify=world, without="finite").after_backward,
    ):
        asked, optimizer.param_groups[0]["lr"] = [], ranks.rank
        with pytest.MonkeyPatch.context() as patch, pytest.raises(CheckFailed):
            for module in ("checks.outcome", "checks.compare", "distributed.collectives"):
                patch.setattr(f"gradnorm.{module}.collective_device", on_the_cpu)
            check()
        assert weight.device in asked and set(asked) <= {weight.device, torch.device("cpu")}
        # Only all_reduce asks about the CPU, of a buffer that the stand-in has put there.
        assert asked.count(torch.device("cpu")) == 1
