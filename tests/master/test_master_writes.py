"""Writes that torch does not count, compiled models, and the model that remove() leaves."""

import pytest
import torch
from torch import nn, optim

import gradnorm
from gradnorm import MasterGrads

pytestmark = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
SMALL = 2**-12  # a step that bf16 would lose
# A constant gradient of 1 moves a weight by the rate, exactly, in each of these.
OPTIMIZERS = {
    "SGD": lambda masters: optim.SGD(masters, SMALL),
    "fused": lambda masters: optim.AdamW(masters, SMALL, (0.0, 0.0), 0, 0, fused=True),
    "ours": lambda masters: gradnorm.optim.AdamW(masters, SMALL, (0.0, 0.0), 0, 0),
}
WRITES = {
    "in place": lambda weight, alias: weight.data.clamp_(max=0.5),
    "new data": lambda weight, alias: setattr(weight, "data", weight.data.clamp(max=0.5)),
    "an earlier alias": lambda weight, alias: alias.clamp_(max=0.5),
}


class Run:
    def __init__(self, place, optimizer="SGD"):
        self.model = nn.Linear(2, 1, bias=False).to(place, torch.bfloat16)
        self.model.weight.data.copy_(torch.tensor([1, 0.25]))
        self.alias, self.x = self.model.weight.data, self.model.weight.new_ones(2)
        self.masters = MasterGrads(self.model)
        (self.master,) = self.masters.parameters()
        self.optimizer = OPTIMIZERS[optimizer]([self.master])

    def backward(self):
        self.optimizer.zero_grad()
        self.model(self.x).backward()

    def step(self):
        self.backward()
        self.optimizer.step()

    def assert_masters(self, *expected):
        assert self.master.tolist() == [list(expected)]
        assert torch.equal(self.model.weight, self.master.to(self.model.weight.dtype))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("when", ["after a step", "after backward", "in a closure"])
def test_a_write_through_data_stays(place, optimizer, write, when):
    def write_and_backward():
        WRITES[write](run.model.weight, run.alias)
        run.backward()

    (run := Run(place, optimizer)).step()
    if when == "after backward":
        run.backward()
        WRITES[write](run.model.weight, run.alias)
    elif when == "after a step":
        write_and_backward()
    run.optimizer.step(write_and_backward if when == "in a closure" else None)
    run.assert_masters(0.5 - SMALL, 0.25 - 2 * SMALL)


@pytest.mark.parametrize(
    "read", [lambda run: run.masters.state_dict(), lambda run: run.model.float()]
)
def test_saving_the_masters_or_converting_the_model_keeps_such_a_write(place, read):
    (run := Run(place)).step()
    run.alias.clamp_(max=0.5)
    read(run)
    run.assert_masters(0.5, 0.25 - SMALL)


def test_an_average_that_is_swapped_in_and_out_costs_no_digit(place):
    (run := Run(place)).step()
    own = run.alias.clone()
    run.model.weight.data.fill_(3)
    assert run.model.to(place)(run.x) == run.model.state_dict()["weight"].sum() == 6
    run.optimizer.state_dict(), list(run.masters.parameters())
    run.model.weight.data.copy_(own)
    run.step()
    run.assert_masters(1 - 2 * SMALL, 0.25 - 2 * SMALL)


@pytest.mark.parametrize("how", ["the module", "in place", "a function"])
def test_a_write_to_a_master_reaches_the_compiled_model(place, how):
    torch.compiler.reset()
    run, graphs = Run(place), []
    settings = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    compiled = model = nn.Sequential(run.model)
    if how == "in place":
        model.compile(**settings)
    else:
        compiled = torch.compile(model if how == "the module" else lambda x: model(x), **settings)
    for value in (1, 2, 3):
        run.master.data.fill_(value)
        assert compiled(run.x) == 2 * value
    assert len(graphs) <= 1


def test_code_that_was_compiled_without_masters_is_not_reused(place):
    torch.compiler.reset()
    model = nn.Linear(2, 1, bias=False).to(place, torch.bfloat16)
    (compiled := torch.compile(model, backend="eager"))(x := model.weight.new_ones(2))
    next(MasterGrads(model).parameters()).data.fill_(3)
    assert compiled(x) == 6


def test_compiled_autograd_is_refused_until_the_masters_are_removed(place):
    torch.compiler.reset()
    run = Run(place)
    with torch._dynamo.config.patch(compiled_autograd=True):
        backward = torch.compile(lambda: run.model(run.x).backward(), backend="eager")
        with pytest.raises(RuntimeError, match=r"compiled autograd .* MasterGrads"):
            backward()
        assert run.master.grad is None
        run.masters.remove()
        backward()
    assert run.model.weight.grad.tolist() == [[1, 1]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_after_remove_the_gradients_have_whatever_dtype_the_model_has(place, dtype):
    (run := Run(place)).masters.remove()
    weight = run.model.to(dtype).weight
    for _ in range(300):
        (weight * torch.ones(2, device=place)).sum().backward()  # a product in fp32
    assert weight.grad.dtype is dtype
    assert weight.grad.tolist() == [[256 if dtype is torch.bfloat16 else 300] * 2]
    MasterGrads(run.model.bfloat16())
    run.model(run.x).backward()
    assert weight.grad.dtype is torch.float32


def test_a_skipped_step_with_a_closure_keeps_a_write_through_data(place):
    run = Run(place)
    run.alias.clamp_(max=0.5)
    optimizer = torch.optim.LBFGS(run.masters.parameters())

    def closure():
        (loss := run.model(run.x).sum() * torch.nan).backward()
        return loss

    assert gradnorm.Clipper(run.masters).step(optimizer, closure=closure).skipped
    assert run.model.weight.max() == 0.5
