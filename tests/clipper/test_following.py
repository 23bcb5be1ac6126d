"""However a Clipper was given its parameters, it gives what a new one would."""

import copy
import gc
import multiprocessing

import oracle
import pytest
import torch
import torch.distributed as dist
from cluster import on
from torch import nn, optim
from torch.distributed.fsdp import FullyShardedDataParallel

import gradnorm
from gradnorm import _C, Clipper
from gradnorm.policies import ClipMeter

pytestmark = pytest.mark.filterwarnings("error::UserWarning:gradnorm")
LISTS = {
    "generator": nn.Module.parameters,
    "named generator": nn.Module.named_parameters,
    "list": lambda model: [*model.parameters()],
    "filter": lambda model: (p for p in model.parameters() if p.requires_grad),
    "dict": lambda model: dict(model.named_parameters()),
}


class Terms(nn.ModuleDict):
    """Each parameter has the gradient 1, so the norm's square counts those that are clipped."""

    def forward(self):
        return sum(p.sum() for p in self.parameters())


def term():
    return nn.Linear(1, 1, bias=False)


def count(model, clipper):
    model.zero_grad()
    model().backward()
    return round(clipper.clip_().total_norm.item() ** 2)


def unfreeze(model):
    model["frozen"].requires_grad_(True)
    model["unused"] = nn.Identity()


CHANGES = {
    "new head": (lambda model: model.update({"head": term()}), 3),
    "replaced head": (lambda model: model.update({"b": term()}), 2),
    "assigned": (
        lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
        2,
    ),
    "wrapped": (lambda model: model.update({"a": nn.Sequential(model["a"], term())}), 3),
    "removed": (lambda model: model.pop("a"), 1),
    "unfrozen": (unfreeze, 3),
}


@pytest.mark.parametrize("source", LISTS.values(), ids=LISTS)
@pytest.mark.parametrize(("change", "expected"), CHANGES.values(), ids=CHANGES)
def test_a_list_follows_its_modules(source, change, expected):
    model = Terms({"a": term(), "b": term(), "frozen": term().requires_grad_(False)})
    clipper = Clipper(source(model), "inf")
    assert count(model, clipper) == 2
    change(model)
    assert count(model, clipper) == count(model, clipper) == expected


def test_a_list_of_one_part_takes_nothing_of_the_others():
    model = Terms({"ours": nn.Sequential(term()), "theirs": nn.Sequential(term())})
    clipper = Clipper([*model["ours"].parameters()], "inf")
    assert count(model, clipper) == 1
    model["theirs"].append(term()), model.update({"head": term()})
    assert count(model, clipper) == 1
    model["ours"].append(term())
    assert count(model, clipper) == 2


def test_groups_take_a_new_parameter_once_an_optimizer_steps_it():
    model = Terms({"a": term()})
    clipper = Clipper(optim.SGD(model.parameters()).param_groups, "inf")
    assert count(model, clipper) == 1
    model["head"] = term()
    assert count(model, clipper) == 1
    assert clipper.step(optim.SGD(model.parameters())).total_norm.item() == pytest.approx(2**0.5)


def test_the_search_for_modules_ends():
    model, loose = Terms({"a": term()}), nn.Parameter(torch.ones(1))
    clipper = Clipper([*model.parameters(), loose])
    for _ in range(2):
        (model() + loose.sum()).backward()
        clipper.clip_()
    assert not clipper._stepper.model.is_watched


@pytest.mark.parametrize("use", [list, next])
@pytest.mark.parametrize("in_group", [False, True])
def test_a_generator_that_was_used_is_refused(use, in_group):
    use(generator := nn.Linear(2, 1).parameters())
    with pytest.raises(ValueError, match="already used"):
        Clipper([{"params": generator}, {"params": term().weight}] if in_group else generator)


def test_an_optimizer_can_read_the_groups_after_the_clipper():
    Clipper(groups := [{"params": nn.Linear(2, 1).parameters()}])
    assert len(optim.SGD(groups).param_groups[0]["params"]) == 2


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_changes_to_parameter_groups_are_followed(is_reloaded):
    def clipped():
        for parameter, value in zip((a, b, c), (30.0, 40.0, 0.0)):
            parameter.grad = torch.tensor([value])
        clipper.step(optimizer)
        return [a.grad.item(), b.grad.item()]

    a, b, c = (nn.Parameter(torch.zeros(1)) for _ in range(3))
    optimizer = optim.SGD([{"params": [a, b], "max_norm": 5}, {"params": [c]}])
    clipper = Clipper(optimizer.param_groups, 99)
    assert clipped() == pytest.approx([3, 4])
    if is_reloaded:
        optimizer.load_state_dict(optimizer.state_dict())
    first, second = optimizer.param_groups
    second["params"].insert(0, first["params"].pop())
    assert clipped() == pytest.approx([5, 40])
    second["max_norm"] = 2
    assert clipped() == pytest.approx([5, 2])
    second["max_norm"], first["max_norm"] = ClipMeter(init=False), None
    assert clipped() == pytest.approx([30, 1.575])


def test_a_module_that_replaces_its_dict_of_children_is_followed():
    model = Terms({"layers": nn.Sequential(term(), term(), term())})
    clipper = Clipper(model, "inf")
    assert count(model, clipper) == 3
    del model["layers"][0]
    model["layers"].extend([term(), term()])
    assert count(model, clipper) == 4
    assert clipper.clip_().names == [f"layers.{at}.weight" for at in range(4)]


@on(2, nccl=False)
@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize("group", [False, True])
def test_fsdp1s_wrapper_is_found_without_the_heap(ranks, use_orig_params, group):
    inner, cpu = nn.Linear(2, 1, bias=False), torch.device("cpu")
    model = FullyShardedDataParallel(inner, device_id=cpu, use_orig_params=use_orig_params)
    optimizer, settings = (
        optim.SGD(model.parameters()),
        {"group": dist.group.WORLD if group else None},
    )
    gc.freeze()
    clippers = [Clipper(each, 99, **settings) for each in (optimizer.param_groups, inner)]
    model(torch.tensor([3.0, 4.0])).backward()
    assert [each.step(optimizer).total_norm for each in clippers] == [5, 5]
    late = Clipper(optimizer.param_groups, 99, **settings)
    if group:
        assert late.step(optimizer).total_norm == 5
    else:
        with pytest.raises(ValueError, match="construct it from the FSDP module"):
            late.step(optimizer)


@pytest.mark.parametrize("offset", [0, 4])
def test_a_weight_whose_storage_was_freed_is_not_read(offset):
    weight = nn.Parameter(torch.zeros(6)[offset:][:2])
    weight.grad = torch.tensor([3.0, 4.0])
    weight.untyped_storage().resize_(0)
    assert Clipper([weight]).clip_().total_norm == 5
    if not offset or _C.has_linked_reader():
        with pytest.raises(ValueError, match="was freed"):
            gradnorm.get_total_norm([weight])


def clip_in_child(gradients, results):
    results.put(gradnorm.get_total_norm(gradients).item())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_no_threads(two_threads):
    gradients, context = list(torch.ones(256, 4096)), multiprocessing.get_context("fork")
    assert gradnorm.get_total_norm(gradients) == 1024
    results = context.Queue()
    context.Process(target=clip_in_child, args=(gradients, results), daemon=True).start()
    assert results.get(timeout=60) == 1024


def test_a_list_takes_a_layer_that_is_inserted_before_the_others():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    clipper = Clipper([*model.parameters()], "inf")
    for _ in range(2):
        model(torch.ones(2)).backward()
        oracle.assert_norm(
            clipper.clip_().total_norm, oracle.norm(p.grad for p in model.parameters())
        )
        model.insert(0, nn.Linear(2, 2))


def test_a_list_refuses_a_head_that_was_replaced_before_the_first_pass():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3))
    clipper, model[1] = Clipper([*model.parameters()]), nn.Linear(2, 1)
    model(torch.ones(2)).backward()
    with pytest.raises(ValueError, match=r"'1\.weight' has taken the place"):
        clipper.clip_()
