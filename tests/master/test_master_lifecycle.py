"""MasterGrads when gradients are reassigned, weights written, and models copied or changed."""

import copy
import gc
import io
import pickle
import subprocess
import sys

import pytest
import torch
from release import FIRST as FILES
from torch import nn, optim
from torch.optim.optimizer import _default_to_fused_or_foreach

from gradnorm import Clipper, MasterGrads
from gradnorm.master.grads import masters_of, model_weights

CLIPPED = pytest.approx([-0.6, -0.8], 1e-6)


def network():
    net = nn.Linear(2, 1, bias=False).bfloat16()
    nn.init.zeros_(net.weight)
    return net


def run(net, x=(3, 4)):
    return net(torch.tensor(x).to(next(net.parameters()).dtype)).sum()


def values(parameter):
    return parameter.flatten().tolist()


def setup(optimizer=optim.SGD, **settings):
    masters = MasterGrads(net := network())
    (master,) = masters.parameters()
    return net, masters, master, optimizer([master], 1, **settings)


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIERS = [copy.deepcopy, reloaded, lambda value: pickle.loads(pickle.dumps(value))]


@pytest.mark.parametrize("through", ["model", "master", "both"])
@pytest.mark.parametrize("clip", ["Clipper", "torch"])
@pytest.mark.parametrize("scale", [1, 65536])
def test_a_reassigned_gradient_is_the_one_that_is_clipped_and_stepped(through, clip, scale):
    net, masters, master, optimizer = setup()
    clipper, scaler = Clipper(masters), torch.amp.GradScaler("cpu", scale, enabled=scale > 1)
    scaler.scale(run(net, (300, 400))).backward()
    if through == "both":
        master.grad = master.grad * 2
        net.weight.grad = net.weight.grad / 4
    else:
        owner = master if through == "master" else net.weight
        owner.grad = owner.grad / 2
    if clip == "Clipper":
        norm = clipper.step(optimizer, scaler).total_norm
    else:
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_([master], 1)
        scaler.step(optimizer)
    assert norm == 250 and values(master) == CLIPPED


def test_a_reassigned_nan_is_skipped():
    net, masters, master, optimizer = setup()
    clipper = Clipper(masters)
    run(net).backward()
    net.weight.grad = net.weight.grad * torch.nan
    assert clipper.step(optimizer).skipped and values(master) == [0, 0]


@pytest.mark.parametrize("masters_term_first", [False, True])
def test_a_loss_on_the_masters_adds_to_the_same_gradient(masters_term_first):
    net, _, master, _ = setup()
    terms = [lambda: run(net), lambda: (master / 1024).sum()]
    sum(term() for term in terms[:: -1 if masters_term_first else 1]).backward()
    assert values(master.grad) == [3 + 2**-10, 4 + 2**-10]


@pytest.mark.parametrize("settings", [{}, {"foreach": True}, {"fused": True}])
def test_torchs_fast_optimizers_take_masters(settings, monkeypatch):
    net, _, master, optimizer = setup(optim.AdamW, **settings)
    plain = nn.Parameter(torch.zeros(1, 2))
    plain.grad = torch.tensor([[3.0, 4.0]])
    run(net).backward()
    optimizer.step(), optim.AdamW([plain], 1, **settings).step()
    assert torch.equal(master, plain) and torch.equal(net.weight, plain.bfloat16())
    devices = _default_to_fused_or_foreach.__globals__
    monkeypatch.setitem(devices, "_get_foreach_kernels_supported_devices", lambda: ["cpu"])
    assert _default_to_fused_or_foreach([master], False) == (False, True)


def test_a_container_that_is_not_kept():
    net = network()
    optimizer = optim.SGD(MasterGrads(nn.ModuleList([net])).parameters(), 1)
    gc.collect()
    run(net).backward()
    optimizer.step()
    assert values(net.weight) == [-3, -4] and masters_of(net) is not None


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("first", ["model", "masters", "optimizer", "inside", "no masters"])
def test_a_copy_of_everything_trains_by_itself(copier, first):
    net, masters, master, optimizer = setup()
    with torch.no_grad():
        master.fill_(1 + 2**-12)  # which the model has not seen yet
    parts = {"model": net, "masters": masters, "optimizer": optimizer}
    if first == "inside":
        net.parts = parts
        parts = copier(net).parts
    elif first == "no masters":
        parts = copier({"model": net, "optimizer": optimizer})
    else:
        parts = copier({first: None} | parts)
    loss = run(parts["model"])
    loss.backward()
    parts["optimizer"].step()
    (twin,) = parts["optimizer"].param_groups[0]["params"]
    assert loss == 7 and values(twin) == [-2 + 2**-12, -3 + 2**-12]
    assert values(parts["model"].weight) == [-2, -3]
    assert values(net.weight) == [1, 1] and master.grad is None
    if "masters" in parts:
        assert masters_of(parts["model"]) is parts["masters"]
        twin.data.fill_(2)
        assert run(parts["model"]) == 14


def test_saved_masters_load_as_weights_only():
    *_, master, _ = setup()
    torch.save({"weight": master}, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True)["weight"], master)


WRITES = {
    "in place": lambda master: master.fill_(2),
    "foreach": lambda master: torch._foreach_add_([master], 2),
    "through data": lambda master: master.data.fill_(2),
    "new data": lambda master: setattr(master, "data", torch.full_like(master, 2)),
}
READS = {
    "forward": lambda model: run(model, (1, 0)),
    "submodule": lambda model: run(model[0], (1, 0)),
    "state_dict": lambda model: model.state_dict()["0.weight"],
    "submodule's state_dict": lambda model: model[0].state_dict()["weight"],
    "deepcopy": lambda model: copy.deepcopy(model[0]).weight,
    "pickle": lambda model: pickle.loads(pickle.dumps(model[0])).weight,
    "float": lambda model: model.float()[0].weight,
    "refresh": lambda model: masters_of(model).refresh() or model[0].weight,
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("used", [False, True])
def test_a_write_to_the_masters_reaches_the_model(write, read, used):
    (master,) = MasterGrads(model := nn.Sequential(network())).parameters()
    if used:
        run(model)
    with torch.no_grad():
        WRITES[write](master)
    assert set(values(READS[read](model))) == set(values(master)) == {2}


def test_writes_to_both_are_taken_in_order_or_refused():
    net, masters, master, _ = setup()
    with torch.no_grad():
        net.load_state_dict({"weight": torch.ones(1, 2)})
        master.mul_(2)
        assert run(net) == 14
        master.mul_(2)
        net.load_state_dict({"weight": torch.ones(1, 2)})
        assert run(net) == 7
        net.weight.fill_(3), master.fill_(3 + 2**-12)
        assert run(net) == 21 and values(master) == [3 + 2**-12] * 2
        net.weight.fill_(4), master.fill_(5)
        with pytest.raises(RuntimeError, match="both written"):
            masters.refresh()
    assert (values(net.weight), values(master)) == ([4, 4], [5, 5])


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("closure", [False, True])
def test_the_model_catches_up_after_an_interrupted_step(read, closure):
    def interrupt(*_):
        raise KeyboardInterrupt

    def backward():
        run(model, (-2, -2)).backward()

    optimizer = optim.SGD(
        MasterGrads(model := nn.Sequential(network())).parameters(), 1, fused=True
    )
    optimizer.register_step_post_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        optimizer.step(backward if closure else backward())
    assert set(values(READS[read](model))) == {2}


def test_lbfgs_sees_its_trial_points():
    net, _, _, optimizer = setup(optim.LBFGS)

    def closure():
        optimizer.zero_grad()
        loss = (run(net, (1, 0)).float() - 2) ** 2 + (run(net, (0, 1)).float() + 1) ** 2
        loss.backward()
        return loss

    optimizer.step(closure)
    assert values(net.weight) == [2, -1]


@pytest.mark.parametrize("convert", [nn.Module.bfloat16, nn.Module.half, nn.Module.float])
@pytest.mark.parametrize("swap", [False, True])
def test_converting_the_model_leaves_the_gradient_in_fp32(convert, swap):
    net, _, master, optimizer = setup()
    run(net, (4096, 4096)).backward(), run(net, (1, 2)).backward()
    torch.__future__.set_swap_module_params_on_conversion(swap)
    try:
        convert(nn.Sequential(net))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert values(master.grad) == [4097, 4098]
    optimizer.zero_grad(set_to_none=False)
    for _ in range(1000):
        run(net, (1, 2)).backward()
    optimizer.step()
    assert values(master) == values(net.weight) == [-1000, -2000]


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_masters_follow_the_models_device_and_layout(place):
    model = nn.Conv2d(2, 2, 2, bias=False).bfloat16()
    (master,) = MasterGrads(model).parameters()
    model(torch.randn(1, 2, 2, 2).bfloat16()).sum().backward()
    expected = values(master - master.grad)
    model.to(place, memory_format=torch.channels_last)
    optim.SGD([master], 1, fused=True).step()
    assert master.stride() == model.weight.stride() and master.device == model.weight.device
    assert values(master) == expected


def partly_frozen():
    model = nn.Sequential(network(), nn.Linear(1, 1, bias=False).bfloat16().requires_grad_(False))
    nn.init.ones_(model[0].weight), nn.init.ones_(model[1].weight)
    masters = MasterGrads(model)
    return model, masters, optim.SGD(masters.parameters(), 2**-12)


@pytest.mark.parametrize("how", ["unfrozen", "replaced"])
def test_a_later_parameter_gets_a_master(how):
    model, masters, optimizer = partly_frozen()
    earlier = copy.deepcopy(masters.state_dict())
    if how == "unfrozen":
        model[1].requires_grad_()
    else:
        model[1].weight = nn.Parameter(torch.ones(1, 1).bfloat16())
    run(model).backward()
    late = dict(masters.named_parameters())["1.weight"]
    optimizer.add_param_group({"params": late})
    optimizer.step()
    assert values(late) == values(masters.state_dict()["weights"]["1.weight"]) == [1 - 7 * 2**-12]
    late.data.fill_(3)
    masters.load_state_dict(earlier)
    assert run(model) == 21


def test_an_optimizer_is_refused_a_parameter_that_has_a_master():
    model, masters, optimizer = partly_frozen()
    optimizer.add_param_group({"params": model[1].requires_grad_().weight})
    masters.refresh()
    run(model).backward()
    with pytest.raises(ValueError, match="give it the master"):
        optimizer.step()
    assert all((p == 1).all() for p in masters.parameters())


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_model_is_ordinary_after_remove():
    net, masters, master, optimizer = setup()
    run(net).backward()
    master.data.fill_(2)
    masters.remove()
    x = torch.ones(2).bfloat16()
    assert torch.export.export(net, (x,)).module()(x) == 4
    if hasattr(torch.jit, "script"):  # torch 2.16 has none
        assert torch.jit.script(net)(x) == 4
    assert b"gradnorm" not in pickle.dumps(net) and masters_of(net) is None
    run(net).backward()
    assert net.weight.grad.dtype is torch.bfloat16 and values(net.weight.grad) == [6, 8]
    for use in (optimizer.step, masters.state_dict):
        with pytest.raises(RuntimeError, match="removed"):
            use()
    optim.SGD(MasterGrads(net).parameters(), 1).step()
    assert values(net.weight) == [-4, -6]


def test_steps_are_watched_only_while_a_master_lives():
    program = """
import gc, pytest, torch, gradnorm
masters = gradnorm.MasterGrads(torch.nn.Linear(2, 1).bfloat16())
optimizer = torch.optim.SGD(masters.parameters())
masters.remove()
with pytest.raises(RuntimeError, match="removed"):
    optimizer.step()
del masters, optimizer
gc.collect()
gradnorm.master.steps.stepped_parameters = gradnorm.master.weight.stepped_parameters = None
torch.optim.SGD([torch.ones(1)]).step()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_optimizer_that_writes_the_models_weights_is_not_copied_after():
    class Both(optim.SGD):
        writes_model_weights = True

        @torch.no_grad()
        def step(self):
            (master,) = self.param_groups[0]["params"]
            master.fill_(1), model_weights([master])[0].fill_(2)

    net, _, master, optimizer = setup(Both)
    optimizer.step()
    assert run(net) == 14 and model_weights([net.weight]) == [None]
    optimizer.register_step_post_hook(lambda *_: master.data.fill_(3))
    optimizer.step()
    assert values(net.weight) == [3, 3]


def test_a_compiled_model_and_a_compiled_step():
    torch.compiler.reset()
    model = torch.compile(net := network(), backend="eager", fullgraph=True)
    (master,) = MasterGrads(model).parameters()
    optimizer = optim.SGD([master], 1)

    @torch.compile(backend="eager")
    def step():
        master.grad.mul_(2)
        optimizer.step()

    master.data.fill_(1)
    for expected in (7, -43, -93):
        optimizer.zero_grad()
        (loss := run(model)).backward()
        step()
        assert loss == expected
    assert values(net.weight) == [-17, -23]


def test_a_compiled_function_sees_a_masters_gradient_come_and_go():
    torch.compiler.reset()
    net, _, master, _ = setup()
    total = torch.compile(
        lambda: master.sum() + (0 if master.grad is None else master.grad.sum()), backend="eager"
    )
    for _ in range(2):
        assert total() == 0
        run(net).backward()
        assert total() == 7
        net.zero_grad()


def test_layers_that_are_compiled_one_by_one_share_a_graph():
    torch.compiler.reset()
    model, graphs = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2)) for _ in range(3))), []
    MasterGrads(model.bfloat16())

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for at in range(3):
        model[at] = torch.compile(model[at], backend=backend, fullgraph=True)
    model(torch.ones(2).bfloat16().requires_grad_())
    assert len(graphs) == 1


def test_a_tensor_subclass():
    class Marked(torch.Tensor):
        pass

    net = network()
    net.weight = nn.Parameter(net.weight.detach().as_subclass(Marked))
    optimizer = optim.AdamW(MasterGrads(net).parameters(), 1)
    run(net).backward()
    optimizer.step()
    assert values(net.weight) == [-1, -1]


def test_everything_that_the_first_release_pickled_together():
    net, masters, optimizer = torch.load(FILES / "masters_pickled.pt", weights_only=False)
    run(net).backward()
    optimizer.step()
    assert values(masters.state_dict()["weights"]["weight"]) == [-3 + 2**-12, -4 + 2**-12]
    assert values(net.weight) == [-3, -4]


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("with_hooks", [False, True])  # as the manual of 7e7bfa5 had it
def test_the_transformers_trainer_resumes_to_the_same_bits(tmp_path, with_hooks):
    def trained(checkpoint=None):
        trainer = pytest.importorskip("transformers_runs").trainer(
            tmp_path, save_strategy="steps", save_steps=5
        )
        masters = MasterGrads(trainer.model.bfloat16())
        trainer.optimizer = optimizer = optim.AdamW(masters.parameters(), 1e-2)
        if with_hooks:
            optimizer.register_state_dict_post_hook(
                lambda _, state: state.update(masters=masters.state_dict())
            )
            optimizer.register_load_state_dict_pre_hook(
                lambda _, state: masters.load_state_dict(state.pop("masters"))
            )
        trainer.train(checkpoint)
        return [*masters.parameters(), *trainer.model.parameters()]

    whole = trained()
    assert not torch.equal(whole[0], whole[0].bfloat16())
    assert all(map(torch.equal, whole, trained(str(tmp_path / "checkpoint-5"))))


def test_state_is_loaded_into_a_parameter_that_was_unfrozen_just_before():
    (trained, saved, _), (model, masters, _) = partly_frozen(), partly_frozen()
    trained[1].requires_grad_(), model[1].requires_grad_()
    dict(saved.named_parameters())["1.weight"].data.fill_(3 + 2**-12)
    masters.load_state_dict(saved.state_dict())
    assert values(masters.state_dict()["weights"]["1.weight"]) == [3 + 2**-12]


def test_no_hook_is_left_after_the_model_grew_and_the_masters_were_removed():
    model, masters, _ = partly_frozen()
    model[1].requires_grad_()
    masters.refresh(), masters.remove()
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_a_closure_reads_the_weights_of_its_trial_point():
    net, _, master, optimizer = setup(optim.LBFGS, max_iter=3)
    seen = []

    def closure():
        seen.append((values(net.weight), values(master.bfloat16())))
        optimizer.zero_grad()
        (loss := (net.weight.float() - 2).square().sum()).backward()
        return loss

    optimizer.step(closure)
    assert seen[0] != seen[1] and all(model == expected for model, expected in seen)


def test_the_model_has_the_weights_right_after_a_fused_step():
    net, _, _, optimizer = setup(fused=True)
    run(net).backward()
    optimizer.step()
    assert values(net.weight) == [-3, -4]
