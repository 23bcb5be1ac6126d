"""gradnorm's AdamW on shards: FSDP2, other placements, and distributed checkpoints."""

import copy
import math
from unittest import mock

import cluster
import oracle
import pytest
import torch
import torch.distributed.checkpoint as dcp
from adamw_oracle import KEYS, exact_weight, no_step, one_step, tensors_of, whole
from cluster import Ranks, grid, on
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import FullOptimStateDictConfig, StateDictType, fully_shard
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import gradnorm
from gradnorm.backends import torch_update
from gradnorm.optim import AdamW
from gradnorm.stages.update import PendingClip

pytestmark = pytest.mark.filterwarnings("ignore:gradnorm skipped")


def network(ranks=None):
    """The last layer has one row, so most ranks hold none of it."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 1)).double()
    return fully_shard(model.to(ranks.device), mesh=grid(ranks, "dp")) if ranks else model


def backward(model, step, device="cpu"):
    """Every rank takes the same batch, so their number does not change the gradient."""
    model.zero_grad()
    batch = torch.randn(5, 6, generator=torch.Generator().manual_seed(step)).double()
    model(batch.to(device)).square().sum().backward()


@on(2)
def test_fsdp2_with_a_clipper(ranks):
    model = network(ranks)
    optimizer, clipper = AdamW(model.parameters(), 0.01), gradnorm.Clipper(model, 0.1)
    with mock.patch.object(torch_update, "update", None):  # the kernels take every shard
        for step in range(4):
            backward(model, step, ranks.device)
            factor = oracle.coefficient(
                oracle.norm([whole(p.grad) for p in model.parameters()]), 0.1
            )
            assert factor < 0.9
            bad = step % 2 == 0
            if bad and ranks.rank == ranks.world - 1:
                model[0].weight.grad.to_local()[0, 0] = math.nan
            stepping = one_step(optimizer, factor, oracle.tolerance(2), written=True)
            with no_step(optimizer) if bad else stepping:
                clipper.step(optimizer)


@on(2)
def test_later_steps_check_no_shard_in_python(ranks):
    model = network(ranks)
    optimizer = AdamW(model.parameters(), 0.01)
    backward(model, 0, ranks.device)
    optimizer.step()
    with one_step(optimizer), mock.patch("gradnorm.optim.state.why_not", None):
        optimizer.step()


@on(2)
@pytest.mark.parametrize("clipped", [False, True])
def test_a_gradient_that_is_placed_unlike_its_parameter(ranks, clipped):
    mesh = grid(ranks, "tp")
    parameters = [
        nn.Parameter(distribute_tensor(torch.randn(4, 6), mesh, [placement]))
        for placement in (Replicate(), Shard(0))
    ]
    optimizer = AdamW(parameters, eps=0.1)
    for _ in range(2):  # the second step has a state, and local tensors that look alike
        addend = torch.full((4, 6), ranks.rank + 1.0, device=ranks.device)
        parameters[0].grad = DTensor.from_local(addend, mesh, [Partial()])
        parameters[1].grad = distribute_tensor(torch.randn(4, 6), mesh, [Shard(1)])
        factor = oracle.coefficient(oracle.norm([whole(p.grad) for p in parameters]), 0.1)
        with one_step(optimizer, factor if clipped else 1, oracle.tolerance(2), written=clipped):
            gradnorm.Clipper(parameters, 0.1).step(optimizer) if clipped else optimizer.step()


@on(2)
@pytest.mark.parametrize("placed", [Partial(), Replicate(), Shard(0), Shard(1)], ids=str)
def test_the_write_back_reaches_a_gradient_in_any_placement_once(ranks, placed):
    mesh = grid(ranks, "tp")
    parameter = nn.Parameter(distribute_tensor(torch.randn(4, 6), mesh, [Shard(0)]))
    parameter.grad = distribute_tensor(torch.randn(4, 6), mesh, [placed])
    optimizer, factor = AdamW([parameter], eps=0.1), torch.tensor(0.25, dtype=torch.float64)
    for _ in range(2):
        version = parameter.grad._version
        optimizer.pending_clip = PendingClip(factor, None, torch.tensor(False), writes_back=True)
        with one_step(optimizer, 0.25, written=True):
            optimizer.step()
        assert parameter.grad._version > version


@on(2)
@pytest.mark.parametrize("placement", [Shard(0), Replicate()], ids=str)
def test_equal_shards_round_independently_and_replicas_alike(ranks, placement):
    ones = torch.ones(4096, dtype=torch.bfloat16, device=ranks.device)
    parameter = nn.Parameter(DTensor.from_local(ones, grid(ranks, "tp"), [placement]))
    parameter.grad = torch.zeros_like(parameter)
    optimizer = AdamW([parameter], 2**-9, weight_decay=1.0)  # halfway to the next bf16
    for _ in range(2):  # Python numbers the shard in the first step, and C++ in the second
        parameter.detach().fill_(1)
        optimizer.step()
        own = parameter.detach().to_local().float()
        torch.distributed.broadcast(first := own.clone(), 0)
        expected = 1 if ranks.rank == 0 or placement.is_replicate() else 0.5
        assert (own == first).double().mean().item() == pytest.approx(expected, abs=4 * 0.5 / 64)


@on(2)
def test_masters_of_shards(ranks):
    weight = distribute_tensor(torch.randn(5, 3).bfloat16(), grid(ranks, "tp"), [Shard(0)])
    model = nn.ParameterList([weight])
    masters = gradnorm.MasterGrads(model)
    optimizer = AdamW(masters.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model[0].square().sum().backward()
        with mock.patch.object(torch_update, "update", None), one_step(optimizer):
            optimizer.step()
        assert torch.equal(whole(model[0]), whole(next(masters.parameters())).bfloat16().double())


@on(2)
def test_shards_that_share_memory_are_stepped_in_turn(ranks):
    """The second's gradient has to be redistributed, so the sharing is seen only after that."""
    mesh, memory = grid(ranks, "tp"), torch.ones(3, device=ranks.device).bfloat16()
    plain = [nn.Parameter(each) for each in [memory.clone()] * 2]
    shards = [nn.Parameter(DTensor.from_local(memory, mesh, [Shard(0)])) for _ in plain]
    for parameter in plain + shards:
        parameter.grad = torch.ones_like(parameter)
    shards[1].grad = shards[1].grad.redistribute(mesh, [Replicate()])
    with mock.patch.object(torch_update, "update", wraps=torch_update.update) as update:
        for parameters in plain, shards:
            optimizer = AdamW(parameters, 0.1, precision="fp32")
            optimizer.step(), optimizer.step()
    assert torch.equal(memory, plain[0]) and memory.max() < 0.65
    assert not any(isinstance(call.args[0], DTensor) for call in update.call_args_list)


@on(2)
@pytest.mark.parametrize("key", [None, "exp_avg", "exp_avg_sq"])
def test_a_partial_tensor_among_replicas_is_refused(ranks, key):
    """Its local tensor looks like theirs. Without a key, all of them are partial."""
    mesh, ones = grid(ranks, "tp"), torch.ones(3, device=ranks.device)

    def placed(name):
        placement = Partial() if key in (None, name) else Replicate()
        return DTensor.from_local(ones.clone(), mesh, [placement])

    parameter = nn.Parameter(placed("parameter"))
    parameter.grad, optimizer = placed("gradient"), AdamW([parameter])
    optimizer.state[parameter] = {"step": ones[0].clone()} | {name: placed(name) for name in KEYS}
    with pytest.raises(ValueError, match=f"not sharded as its {key} " if key else "is a partial"):
        optimizer.step()
    assert torch.equal(parameter.to_local(), ones)


@on(2)
def test_state_that_is_not_sharded_is_refused(ranks):
    model = network(ranks)
    optimizer = AdamW(model.named_parameters())
    backward(model, 0, ranks.device)
    optimizer.step()
    state = optimizer.state[model[0].bias]
    state["exp_avg"] = state["exp_avg"].full_tensor()
    with no_step(optimizer), pytest.raises(ValueError, match=r"'0\.bias' is not sharded as"):
        optimizer.step()


def train(model, optimizer, steps):
    for step in steps:
        backward(model, step)
        optimizer.step()
    optimizer.zero_grad()


def _save(ranks, kind, folder):
    model = network(ranks)
    optimizer = kind(model.parameters(), 0.05, (0.5, 0.9))
    train(model, optimizer, range(3))
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer))), checkpoint_id=folder)


def _resume(ranks, kind, folder):
    model, straight = network(ranks), network()
    optimizer = kind(model.parameters())
    state = dict(zip("mo", get_state_dict(model, optimizer)))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    train(model, optimizer, range(3, 5))
    reference = torch.optim.AdamW(straight.parameters(), 0.05, (0.5, 0.9))
    train(straight, reference, range(5))
    for ours, theirs in zip(model.parameters(), straight.parameters()):
        assert optimizer.state[ours]["step"] == 5
        torch.testing.assert_close(
            [whole(ours), *(whole(optimizer.state[ours][key]) for key in KEYS)],
            [whole(theirs), *(reference.state[theirs][key] for key in KEYS)],
            rtol=1e-10,
            atol=1e-12,
        )


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize(
    ("saver", "loader"), [(AdamW, AdamW), (AdamW, torch.optim.AdamW), (torch.optim.AdamW, AdamW)]
)
def test_a_checkpoint_loads_on_another_number_of_ranks(saver, loader, tmp_path):
    cluster.run(_save, Ranks("gloo", 2, "cpu"), kind=saver, folder=tmp_path)
    cluster.run(_resume, Ranks("gloo", 3, "cpu"), kind=loader, folder=tmp_path)


def _bf16_run(ranks, precision):
    model = network().bfloat16()
    model = fully_shard(model.to(ranks.device), mesh=grid(ranks, "dp")) if ranks else model
    if precision == "torch":
        return model, torch.optim.AdamW(model.parameters(), 1e-4)
    return model, AdamW(model.parameters(), 1e-4, precision=precision)


def _take_steps(model, optimizer, steps):
    """Return every tensor whole. The gradients are the same for any number of ranks."""
    for step in steps:
        torch.manual_seed(step)
        for p in model.parameters():
            gradient = torch.randn(p.shape).to(p.device, p.dtype)
            sharded = isinstance(p, DTensor)
            p.grad = (
                distribute_tensor(gradient, p.device_mesh, p.placements) if sharded else gradient
            )
        optimizer.step()
    optimizer.zero_grad()
    return [whole(tensor) for p in model.parameters() for tensor in tensors_of(optimizer, p)]


def _load(model, optimizer, folder, options=None, **planning):
    state = dict(zip("mo", get_state_dict(model, optimizer, options=options)))
    dcp.load(state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(**planning))
    set_state_dict(
        model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"], options=options
    )


def _save_bf16(ranks, precision, folder, options=None):
    model, optimizer = _bf16_run(ranks, precision)
    tensors = _take_steps(model, optimizer, range(3))
    if ranks.rank == 0:
        torch.save(tensors, folder / "whole.pt")
    dcp.save(
        dict(zip("mo", get_state_dict(model, optimizer, options=options))), checkpoint_id=folder
    )


def _resume_bf16(ranks, precision, folder, options):
    model, optimizer = _bf16_run(ranks, precision)
    _load(model, optimizer, folder, options)
    if ranks.world == 2:
        expected = _take_steps(*_bf16_run(ranks, precision), range(5))
        found = _take_steps(model, optimizer, range(3, 5))
    else:  # another split draws other bits from here on
        expected, found = torch.load(folder / "whole.pt"), _take_steps(model, optimizer, ())
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize(
    ("precision", "flat"), [("stochastic", True), ("fp32_weights", False), ("fp32", True)]
)
def test_bf16_resumes_to_the_same_bits_and_loads_whole_on_more_ranks(precision, flat, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    for job, world in (_save_bf16, 2), (_resume_bf16, 2), (_resume_bf16, 3):
        ranks = Ranks("gloo", world, "cpu")
        cluster.run(job, ranks, precision=precision, folder=tmp_path, options=options)


@on(2, nccl=False)
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("saver", ["nearest", "fp32_weights"])
def test_a_sharded_checkpoint_loses_nothing_where_no_precision_was_chosen(
    ranks, saver, flat, tmp_path
):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    _save_bf16(ranks, saver, tmp_path, options)
    model, optimizer = _bf16_run(ranks, None)
    if saver == "nearest":
        _load(model, optimizer, tmp_path, options)
        assert optimizer.param_groups[0]["precision"] == "nearest"
    else:
        with pytest.raises(ValueError, match="Construct it with precision='fp32_weights'"):
            _load(model, optimizer, tmp_path, options)


@on(2, nccl=False)
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("saver", ["torch", "stochastic", "fp32"])
def test_a_gathered_state_loads_whole(ranks, saver, flat):
    options = StateDictOptions(flatten_optimizer_state_dict=flat, full_state_dict=not flat)
    model, old = _bf16_run(ranks, saver)
    expected = _take_steps(model, old, range(2))
    new = AdamW(model.parameters(), precision="fp32" if flat and saver == "fp32" else None)
    saved = get_state_dict(model, old, options=options)[1]
    set_optimizer_state_dict(model, new, saved, options=options)
    torch.testing.assert_close(_take_steps(model, new, ()), expected, rtol=0, atol=0)
    _take_steps(model, new, [2])


@on(2)
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize("precision", ["fp32_weights", "fp32"])
def test_fsdp1_saves_and_resumes_to_the_same_bits(ranks, precision, use_orig_params):
    def build(precision):
        place = torch.empty(0, device=ranks.device).device
        model = FSDP(network().bfloat16(), device_id=place, use_orig_params=use_orig_params)
        return model, AdamW(model.parameters(), 1e-4, precision=precision)

    def run(model, optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.ones(6).to(ranks.device, torch.bfloat16)).sum().backward()
            optimizer.step()
        return [optimizer.fp32_weight(parameter) for parameter in model.parameters()]

    (model, old), (twin, new) = build(precision), build(None)
    run(model, old)
    twin.load_state_dict(model.state_dict())
    # Offloading from a CPU copies nothing, so any optimizer's tensors would share FSDP1's buffer.
    config = FullOptimStateDictConfig(offload_to_cpu=False)
    with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, None, config):
        saved = copy.deepcopy(FSDP.optim_state_dict(model, old))
    new.load_state_dict(FSDP.optim_state_dict_to_load(twin, new, saved))
    assert new.param_groups[0]["precision"] == precision
    torch.testing.assert_close(run(twin, new), run(model, old), rtol=0, atol=0)


@on(2, nccl=False)
@pytest.mark.parametrize(
    ("saver", "loader"), [("torch", "nearest"), ("torch", "fp32"), ("fp32", "stochastic")]
)
def test_a_sharded_checkpoint_loads_under_another_precision(ranks, saver, loader, tmp_path):
    _save_bf16(ranks, saver, tmp_path)
    model, optimizer = _bf16_run(ranks, loader)
    _load(model, optimizer, tmp_path, allow_partial_load=loader == "fp32")
    straight, reference = _bf16_run(None, saver)
    _take_steps(straight, reference, range(3))
    assert optimizer.param_groups[0]["precision"] == loader
    for ours, theirs in zip(model.parameters(), straight.parameters()):
        assert torch.equal(whole(optimizer.fp32_weight(ours)), theirs)
        moment = reference.state[theirs]["exp_avg"].bfloat16()
        assert torch.equal(whole(optimizer.state[ours]["exp_avg"]), moment)


@on(2)
@pytest.mark.parametrize("precision", ["stochastic", "fp32_weights", "fp32"])
def test_bf16_shards_are_clipped_skipped_and_gathered(ranks, precision):
    model, optimizer = _bf16_run(ranks, precision)
    clipper = gradnorm.Clipper(model, 0.1)
    with mock.patch.object(torch_update, "update", None):  # the kernels take every shard
        for bad in False, True, False:
            model.zero_grad()
            model(torch.randn(5, 6).to(ranks.device, torch.bfloat16)).square().sum().backward()
            norm = oracle.norm([whole(p.grad) for p in model.parameters()])
            if bad and ranks.rank == 0:
                model[0].weight.grad.to_local()[0, 0] = math.nan
            factor = oracle.coefficient(norm, 0.1)
            stepping = one_step(optimizer, factor, oracle.tolerance(2), written=True)
            with no_step(optimizer) if bad else stepping:
                clipper.step(optimizer)
    weight, options = model[0].weight, StateDictOptions(full_state_dict=True)
    expected = exact_weight(weight, optimizer.state[weight])
    assert torch.equal(whole(optimizer.fp32_weight(weight)), expected)
    weights, state = get_state_dict(model, optimizer, options=options)
    assert torch.equal(exact_weight(weights["0.weight"], state["state"]["0.weight"]), expected)


@on(2)
def test_replicas_stay_equal_over_200_steps(ranks):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))).to(ranks.device, torch.bfloat16)
    precisions = "stochastic", "fp32_weights", "fp32"
    groups = [{"params": each.parameters(), "precision": p} for each, p in zip(model, precisions)]
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer, clipper = AdamW(groups, 1e-4), gradnorm.Clipper(wrapped, 0.1)
    before = oracle.copies(layer.weight for layer in model)
    torch.manual_seed(ranks.rank)
    for _ in range(200):
        optimizer.zero_grad()
        wrapped(torch.randn(4, 8).to(ranks.device, torch.bfloat16)).square().sum().backward()
        clipper.step(optimizer)
    own = torch.cat(
        [t.flatten().float() for p in model.parameters() for t in tensors_of(optimizer, p)]
    )
    torch.distributed.broadcast(first := own.clone(), 0)
    assert oracle.same_bits(own, first)
    assert all((layer.weight != old).float().mean() > 0.8 for layer, old in zip(model, before))
