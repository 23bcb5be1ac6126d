"""A Clipper's history, finding, saved files and statistics, as a user meets them."""

import copy
import math
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
from cluster import assert_same_everywhere, collectives, grid, on
from oracle import holding, loss_of, net
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from gradnorm import Clipper, MasterGrads
from gradnorm.diagnose import files, log
from gradnorm.integrations.adapter import Adapter


class Backwards(nn.Module):
    """Its layers are registered against the order in which they run."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(5))

    def forward(self, x, factor=1.0):
        for at in reversed(range(5)):
            x = x + self.layers[at](x).tanh() / 4
            if at == 2 and factor != 1:
                x.register_hook(lambda gradient: gradient * factor)
        return x.float().square().mean()


class Run:
    def __init__(self, device="cpu", model=None, **settings):
        self.model = (model or Backwards()).to(device)
        self.clipper = Clipper(self.model, **settings)

    def steps(self, factors, scale=None):
        weight = next(self.model.parameters())
        for factor in factors:
            self.model.zero_grad()
            batch = torch.randn(32, 8, device=weight.device, dtype=weight.dtype)
            (self.model(batch, factor) * (scale or 1)).backward()
            report = self.clipper.clip_(scale)
        return report


def logged(folder):
    return [each.step for path in log.logs_in(folder) for each in log.read_run(path).ledger.entries]


@pytest.mark.parametrize("factor", [1e3, math.nan])
@pytest.mark.parametrize("masters", [False, True])
def test_the_order_of_backward_is_learnt(factor, masters):
    run = Run()
    if masters:
        run.clipper = Clipper(MasterGrads(run.model.bfloat16()))
    run.steps([1] * 20)
    assert run.clipper.explain() is None
    run.steps([factor, 1])
    (finding,) = run.clipper.findings()
    assert finding.certain == math.isnan(factor) == (run.clipper.explain() == finding)
    assert finding.step == 20 and finding.suspects[0].startswith("layers.2.")


def test_a_compiled_backward_does_not_mislead():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(8)))
    compiled, clipper = torch.compile(model, backend="aot_eager"), Clipper(model)
    compiled(torch.randn(2, 4)).sum().backward()
    for parameter in model[:4].parameters():
        parameter.grad.fill_(math.nan)
    clipper.clip_()
    assert clipper.explain().suspects[0].startswith("3.")


def test_the_hooks_are_gone_after_a_step_and_never_copied():
    run = Run()
    mine = run.model.layers[0].bias.register_hook(lambda gradient: gradient * 0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        copies = [copy.deepcopy(run), pickle.loads(pickle.dumps(run))]
    torch.compile(run.model, backend="eager", fullgraph=True)(torch.randn(2, 8)).backward()
    run.steps([1, 1])
    assert not run.model.layers[0].bias.grad.any()
    mine.remove()
    Clipper(dropped := Backwards())
    for model in (run.model, dropped, *(each.model for each in copies)):
        assert not any(parameter._backward_hooks for parameter in model.parameters())
    assert run.model.layers[1].bias._backward_hooks is None


def test_the_count_survives_a_resume_and_the_ring_wraps(device, tmp_path):
    parameters = holding(torch.ones(2, device=device))
    earlier, clipper = Clipper(parameters, "inf"), Clipper(parameters, "inf", history=3)
    earlier.clip_()
    clipper.load_state_dict(earlier.state_dict())
    with pytest.warns(UserWarning, match="no steps"):
        assert clipper.explain() is None
    for size in (1, 2, 3, math.nan):
        parameters[0].grad.copy_(torch.tensor([3.0, 4.0]) * size)
        clipper.clip_(2.0)
    clipper.save_history(tmp_path / "h.pt")
    history = files.load(tmp_path / "h.pt")
    assert history.steps.tolist() == [2, 3, 4] and history.norms[:2, 0].tolist() == [5, 7.5]
    assert history.skipped.tolist() == [False, False, True] and history.loss_scale.eq(2).all()


def test_bad_settings(tmp_path):
    with pytest.raises(RuntimeError, match="history=256"):
        Run(history=0).clipper.explain()
    with pytest.raises(ValueError, match="needs a history"):
        Run(history=None, history_dir=tmp_path)
    with pytest.raises(TypeError, match="history_dir"):
        Run(history_dir=True)
    with pytest.raises(RuntimeError, match="statistics=True"):
        Run().steps([1]).statistics()


def test_a_sound_run_and_routine_overflows_have_no_finding(tmp_path):
    run = Run(history_dir=tmp_path)
    for scale in (1024.0, 512.0, 256.0):
        run.steps([1] * 30 + [math.inf], scale)
    run.steps([1] * 70, 128.0)
    assert run.clipper.skipped_steps == 3 and run.clipper.explain() is None
    assert logged(tmp_path) == []


def test_a_folder_that_cannot_be_written_warns_once(tmp_path):
    (tmp_path / "taken").touch()
    run = Run(history=32, history_dir=tmp_path / "taken")
    with pytest.warns(UserWarning, match="cannot save its history") as caught:
        run.steps([1, math.nan] * 30)
    assert sum("cannot save" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize("settings", [{"max_consecutive_skips": 2}, {"on_nonfinite": "raise"}])
def test_an_error_leads_with_the_finding_and_leaves_a_file(settings, tmp_path):
    run = Run(history_dir=tmp_path, **settings)
    with pytest.raises(RuntimeError, match=r"^From step 20 .* starting in 'layers\.2'") as caught:
        run.steps([1] * 20 + [3.0**at for at in range(1, 9)] + [math.nan] * 3)
    assert f"gradnorm report {tmp_path}`" in str(caught.value)
    lines = log.read_run(next(tmp_path.iterdir())).lines
    assert lines.steps[-1] == 28 + 2 * ("on_nonfinite" not in settings)


def test_a_skip_warning_leads_with_the_finding_only_if_it_is_about_this_step():
    run = Run()
    run.steps([1] * 20)
    with pytest.warns(UserWarning, match="step 20: At step 20, NaN entered backward in 'layers.2'"):
        Adapter(run.clipper).note(run.steps([math.nan]), 20)
    run.steps([1] * 9)
    with pytest.warns(UserWarning, match="step 30: NaN or inf in"):
        Adapter(run.clipper).note(run.steps([math.nan], 1024.0), 30)


@pytest.mark.gpu
def test_trouble_is_noticed_without_a_sync(tmp_path):
    run = Run("cuda", history_dir=tmp_path, statistics=True)
    run.steps([1] * 3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        run.steps([1] * 17 + [1e3] + [1] * 140)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert logged(tmp_path) == [20]


def test_statistics_are_unscaled_and_from_before_the_clip(device):
    named = dict(zip("abc", holding(*(torch.zeros(4, device=device) for _ in range(3)))))
    named["a"].grad.copy_(torch.tensor([24, -32, 0, 0]))
    named["b"].grad = None
    clipper, scale = Clipper(named, statistics=True, history=0), torch.tensor(8.0, device=device)
    report = clipper.clip_(scale)
    scale.fill_(1)
    named["c"].grad[1:3] = math.inf
    assert clipper.clip_().statistics()["c"] == (math.inf, math.inf, 2, 2, 4)
    assert report.statistics() == {"a": (5, 4, 2, 0, 4), "c": (0, 0, 4, 0, 4)}


@on(2)
def test_statistics_count_each_element_once(ranks):
    mesh, whole = grid(ranks, "dp"), torch.tensor([3.0, 0, 0, -4, 0], device=ranks.device)
    share = whole if ranks.rank == 0 else torch.zeros_like(whole)
    share = share + (ranks.world - 1 if ranks.rank == 0 else -1)  # only the sum has zeros
    gradients = {
        "sharded": distribute_tensor(whole, mesh, [Shard(0)]),
        "one element": distribute_tensor(whole[1:2], mesh, [Shard(0)]),
        "replicated": distribute_tensor(whole.clone(), mesh, [Replicate()]),
        "partial": DTensor.from_local(share, mesh, [Partial()]),
        "plain": whole.clone(),
    }
    named = {name: nn.Parameter(torch.zeros_like(each)) for name, each in gradients.items()}
    for name, gradient in gradients.items():
        named[name].grad = gradient
    clipper = Clipper(named, "inf", statistics=True, history=0)
    expected = dict.fromkeys(named, (5, 4, 3, 0, 5)) | {"one element": (0, 0, 1, 0, 1)}
    found = clipper.clip_().statistics()
    assert found == {name: pytest.approx(figures, 1e-12) for name, figures in expected.items()}
    if ranks.rank == ranks.world - 1:  # a replica that does not count
        gradients["plain"][0] = math.inf
    assert clipper.clip_().statistics()["plain"] == (math.inf, math.inf, 3, 1, 5)


@on(2)
def test_statistics_of_pipeline_stages_and_shards_in_a_group(ranks):
    own = torch.tensor([0.0, ranks.rank + 1], device=ranks.device)
    named = dict(zip(["shared", f"stage {ranks.rank}"], holding(own, own.clone())))
    clipper = Clipper(named, norm_type=1, group=dist.group.WORLD, statistics=True)
    found, world = clipper.clip_().statistics(), ranks.world
    assert found["shared"][1:] == (world, world, 0, 2 * world)
    assert [found[f"stage {at}"][1:] for at in range(world)] == [
        (at + 1, 1, 0, 2) for at in range(world)
    ]


@on(2)
def test_all_ranks_find_the_same_and_one_saves(ranks, tmp_path):
    model = fully_shard(Backwards().to(ranks.device), mesh=grid(ranks, "dp"))
    run = Run(ranks.device, model, history_dir=tmp_path / str(ranks.rank))
    run.steps([1] * 20)
    model.layers[3].weight.grad.to_local().mul_(1e4 if ranks.rank == ranks.world - 1 else 1)
    with collectives() as seen:
        run.clipper.clip_()
        finding = run.clipper.explain()
    assert len(seen) == (ranks.world > 1) and (finding.step, finding.suspects[0]) == (
        20,
        "layers.3.weight",
    )
    assert_same_everywhere(str(finding))
    run.steps([1] * 24)
    assert (tmp_path / str(ranks.rank)).exists() == (ranks.rank == 0)


def test_the_history_follows_parameters_by_name(tmp_path):
    model = nn.ModuleDict({"first": nn.ModuleDict(), "gone": net(), "kept": net()})
    clipper = Clipper(model, 99)
    (loss_of(model["gone"]) + loss_of(model["kept"], (0.0, 12.0))).backward()
    clipper.clip_()
    model["first"]["new"] = net()
    del model["gone"]
    loss_of(model["first"]["new"], (0.0, 9.0)).backward()
    clipper.clip_()
    clipper.save_history(tmp_path / "run")
    history = files.load(tmp_path / "run")
    assert history.names == ["first.new.weight", "kept.weight"]
    assert history.norms.tolist() == [[0, 12], [9, 12]] and history.norms[0, 0].signbit()
    assert (history.total_norm.tolist(), history.max_norm.tolist()) == ([13, 15], [99, 99])


def test_trouble_is_saved_again_after_a_rollback(tmp_path):
    run = Run(history_dir=tmp_path)
    early = copy.deepcopy(run.clipper.state_dict())
    run.steps([1] * 90 + [1e3])
    run.clipper.load_state_dict(early)
    run.steps([1] * 40 + [1e3])
    run.clipper.explain()
    assert logged(tmp_path) == [40, 90]


def test_the_hooks_go_even_if_no_backward_pass_comes():
    run = Run()
    for parameter in run.model.parameters():
        parameter.grad = torch.ones_like(parameter)
    run.clipper.clip_(), run.clipper.clip_()
    assert not any(parameter._backward_hooks for parameter in run.model.parameters())
