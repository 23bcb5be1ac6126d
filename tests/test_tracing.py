"""The drop-ins under every tracer, transform and mode, called directly and through install()."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from gradnorm.tracing import is_traced, is_watched

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def functionalized(function):
    return dispatch_functionalize(function, FunctionalTensorMode())


# Each turns a function and an example into a function.
TRACERS = {
    "make_fx": lambda f, x: make_fx(f)(x),
    "make_fx-fake": lambda f, x: make_fx(f, tracing_mode="fake")(x),
    "make_fx-symbolic": lambda f, x: make_fx(f, tracing_mode="symbolic")(x),
    "make_fx-pre_dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "jit.trace": lambda f, x: torch.jit.trace(f, x, check_trace=False),
    "export": lambda f, x: torch.export.export(Calling(f), (x,), strict=False).module(),
    "functionalize": lambda f, x: torch.func.functionalize(f),
    "FunctionalTensor": lambda f, x: functionalized(f),
    "vmap": lambda f, x: lambda y: torch.vmap(f)(torch.stack([x, y]))[1],
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_is_noticed(tracer):
    seen = []

    def function(x):
        seen.append((is_traced(), is_watched()))
        return x + 1

    TRACERS[tracer](function, torch.ones(2))(torch.ones(2))
    assert seen == [(True, True)]


def test_a_mode_that_only_observes_is_no_tracer():
    assert not is_traced() and not is_watched()
    with torch.device("cpu"):
        assert not is_traced() and not is_watched()
    with FlopCounterMode(display=False):
        assert not is_traced() and is_watched()
    with FakeTensorMode():
        assert is_traced()
