"""install(): what stays with torch, the trainers that it finds, and the warning about silence."""

import math
import sys
import warnings
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from cluster import grid, on
from oracle import holding, worked_example
from spy import installed, kernel_calls
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn import utils
from torch.testing._internal.two_tensor import TwoTensor

import gradnorm


def pair():
    return holding(*worked_example())


def overlapping_dtypes():
    memory = torch.tensor([3.0, 4.0])
    return holding(memory, memory.view(torch.bfloat16))


def doubled():
    parameters = [torch.nn.Parameter(TwoTensor(t, t.clone())) for t in worked_example()]
    for parameter in parameters:
        parameter.grad = parameter.detach().clone()
    return parameters


TAKEN_BY_TORCH = {
    "negative": (pair, lambda p: utils.clip_grad_norm_(p, -1)),
    "nan": (pair, lambda p: utils.clip_grad_norm_(iter(p), math.nan)),
    "false": (pair, lambda p: utils.clip_grad_norm_(p, False)),
    "nan-order": (pair, lambda p: utils.get_total_norm([q.grad for q in p], math.nan)),
    "negative-value": (pair, lambda p: utils.clip_grad_value_(parameters=p, clip_value=-1)),
    "negative-norm": (pair, lambda p: utils.clip_grads_with_norm_(p, 1, torch.tensor(-2.0))),
    "keys": (pair, lambda p: utils.clip_grad_norm_(dict.fromkeys(p), 1)),
    "ducks": (
        lambda: [*pair(), SimpleNamespace(grad=torch.ones(2))],
        lambda p: utils.clip_grad_norm_(p, 1),
    ),
    "overlap": (overlapping_dtypes, lambda p: utils.clip_grad_norm_(p, 1e9)),
    "subclass": (doubled, lambda p: utils.clip_grad_norm_(p, 1)),
    "compiled": (
        pair,
        lambda p: torch.compile(
            lambda: utils.clip_grad_norm_(p, -1.0), fullgraph=True, backend="aot_eager"
        )(),
    ),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("case", TAKEN_BY_TORCH)
def test_what_gradnorm_refuses_stays_with_torch(case):
    make, call = TAKEN_BY_TORCH[case]
    theirs, ours = make(), make()
    expected = call(theirs)
    with installed():
        result = call(ours)
    assert type(result) is type(expected)
    torch.testing.assert_close(
        [result, *(p.grad for p in ours)], [expected, *(p.grad for p in theirs)], equal_nan=True
    )


def test_only_clip_grad_norm_warns_of_an_empty_generator():
    with installed():
        with pytest.warns(UserWarning, match="empty generator, no gradient clipping") as caught:
            assert utils.clip_grad_norm_((p for p in ()), 1) == 0
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert utils.get_total_norm(t for t in ()) == 0
            utils.clip_grad_value_((p for p in ()), 1)
    assert [warning.filename for warning in caught] == [__file__]


def with_gradients(gradients):
    parameters = [torch.nn.Parameter(torch.zeros_like(gradient)) for gradient in gradients]
    for parameter, gradient in zip(parameters, gradients):
        parameter.grad = gradient
    return parameters


@on(2, 4, nccl=False)
@pytest.mark.parametrize("p", [2, math.inf, -math.inf])
def test_the_norm_of_dtensors_is_as_local_as_torchs(ranks, p):
    mesh, whole = grid(ranks, "a", "b"), [torch.randn(5, 4) for _ in range(3)]
    layouts = [[Shard(0), Shard(1)], [Replicate(), Shard(0)], [Replicate(), Replicate()]]
    same = [distribute_tensor(t, mesh, layouts[1]) for t in whole]
    mixed = [distribute_tensor(t, mesh, layout) for t, layout in zip(whole, layouts)]
    expected = [utils.get_total_norm(tensors, p) for tensors in (same, mixed)]
    with installed(), kernel_calls() as calls:
        if ranks.rank == 1 or not any(each.is_partial() for each in expected[0].placements):
            alone = utils.get_total_norm(same, p)
            assert alone.placements == expected[0].placements
            torch.testing.assert_close(alone.to_local(), expected[0].to_local())
        dist.barrier()
        norm = utils.get_total_norm(mixed, p)
    torch.testing.assert_close(norm.full_tensor(), expected[1].full_tensor())
    assert bool(calls) == (p > 0)


@on(2, nccl=False)
def test_dtensors_that_gradnorm_refuses_stay_with_torch(ranks):
    def outcome():
        mesh = grid(ranks, "dp")
        shards = with_gradients([distribute_tensor(t, mesh, [Shard(0)]) for t in worked_example()])
        if utils.get_total_norm(shards, "inf").placements[0].is_partial() and ranks.rank == 1:
            shards[0].grad = None
        part = torch.tensor([3.0, 4.0 * ranks.rank])
        peaks = DTensor.from_local(part, mesh, [Partial("max")])  # which torch cannot scale
        norms = [utils.clip_grad_norm_(shards, 1, "inf"), utils.get_total_norm(peaks, "inf")]
        return [each.full_tensor() for each in (*norms, shards[1].grad)]

    expected = outcome()
    with installed():
        torch.testing.assert_close(outcome(), expected)


@pytest.fixture
def apex(monkeypatch):
    """A stand-in with apex's modules, and one that imports its function."""

    def clip_grad_norm_(parameters, max_norm, norm_type=2.0, error_if_nonfinite=False):
        return "apex"

    for name in ("apex", "apex.contrib", "apex.contrib.clip_grad", "script"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    sys.modules["apex.contrib.clip_grad"].clip_grad_norm_ = clip_grad_norm_
    yield sys.modules["apex.contrib.clip_grad"]
    gradnorm.uninstall()


def test_one_line_installs_an_imported_trainer_and_one_undoes_it(apex):
    calls = gradnorm.install()
    late = sys.modules["script"]
    late.clip_grad_norm_ = apex.clip_grad_norm_
    assert late.clip_grad_norm_(pair(), 1) == 13
    assert calls == {"apex.clip_grad_norm_": 1}
    assert gradnorm.integrations.apex.install() == {"clip_grad_norm_": 1}
    gradnorm.uninstall()
    assert apex.clip_grad_norm_(pair(), 1) == late.clip_grad_norm_(pair(), 1) == "apex"
    assert gradnorm.integrations.apex.install() == {} and apex.clip_grad_norm_(pair(), 1) == 13


def test_a_version_that_does_not_fit_is_left_alone(apex):
    apex.clip_grad_norm_ = changed = lambda parameters, limit: "apex"
    with pytest.warns(UserWarning, match=r"leaves apex as it is.*takes \(parameters, limit\)"):
        calls = gradnorm.install()
    assert utils.clip_grad_norm_(pair(), 1) == 13 and calls == {"clip_grad_norm_": 1}
    with pytest.raises(RuntimeError, match="Nothing was changed"):
        gradnorm.integrations.apex.install()
    assert apex.clip_grad_norm_ is changed


@pytest.fixture
def apex_on_disk(tmp_path, monkeypatch):
    """Writes a stand-in that has not been imported, whose function takes these arguments."""

    def write(arguments):
        (folder := tmp_path / "apex/contrib").mkdir(parents=True)
        (folder / "clip_grad.py").write_text(f"def clip_grad_norm_({arguments}): return 'apex'")
        (folder / "__init__.py").touch()
        (folder.parent / "__init__.py").write_text("from .contrib.clip_grad import clip_grad_norm_")
        monkeypatch.syspath_prepend(tmp_path)

    def forget():
        for name in [name for name in sys.modules if "apex" in name.split(".")]:
            del sys.modules[name]
        vars(gradnorm.integrations).pop("apex", None)

    forget()
    yield write
    gradnorm.uninstall()
    forget()


FITTING = "parameters, max_norm, norm_type=2, error_if_nonfinite=False"


def test_a_trainer_that_is_imported_later_is_reached(apex_on_disk):
    apex_on_disk(FITTING)
    finders, calls = list(sys.meta_path), gradnorm.install()
    assert find_spec("apex.contrib.clip_grad").origin.endswith("clip_grad.py")
    import apex

    assert apex.clip_grad_norm_(pair(), 1) == 13 and calls == {"apex.clip_grad_norm_": 1}
    assert type(apex.contrib.clip_grad.__loader__) is SourceFileLoader
    gradnorm.uninstall()
    assert apex.clip_grad_norm_(pair(), 1) == "apex" and sys.meta_path == finders


def test_after_uninstall_a_later_import_is_left_alone(apex_on_disk):
    apex_on_disk(FITTING)
    gradnorm.install(), gradnorm.uninstall()
    assert import_module("apex").clip_grad_norm_(pair(), 1) == "apex"


def test_a_later_import_that_does_not_fit_succeeds_with_a_warning(apex_on_disk):
    apex_on_disk("parameters, limit")
    gradnorm.install()
    with pytest.warns(UserWarning, match="leaves apex as it is"):
        assert import_module("apex").clip_grad_norm_(pair(), 1) == "apex"


def warnings_while_training(clip):
    parameters = pair()
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(20):
            clip(parameters)
            optimizer.step()
    return [str(warning.message) for warning in caught if "gradnorm" in str(warning.message)]


@pytest.mark.parametrize(
    "clip",
    [
        lambda p: utils.clip_grad_norm_(p, 1),
        lambda p: gradnorm.Clipper(p).clip_(),
        torch.compile(lambda p: utils.clip_grad_norm_(p, 1), backend="aot_eager"),
    ],
    ids=["torch", "Clipper", "compiled"],
)
def test_no_warning_if_gradients_arrive(clip):
    with installed():
        assert not warnings_while_training(clip)


def test_silence_is_reported_once_with_its_cause(monkeypatch):
    with installed():
        (message,) = warnings_while_training(len)
    assert "nothing has reached it. Clipping may be off" in message
    with installed():
        monkeypatch.setitem(sys.modules, "nanotron", ModuleType("nanotron"))
        monkeypatch.delitem(gradnorm.integrations.patching.installed, "nanotron", raising=False)
        (message,) = warnings_while_training(len)
    assert "nanotron clips with code of its own" in message
    assert not warnings_while_training(len)


def test_an_object_that_only_claims_to_be_a_module_is_passed_over(monkeypatch):
    class Library:  # as those of cffi, which `cryptography` puts into sys.modules
        __slots__, __class__ = (), type(sys)

    monkeypatch.setitem(sys.modules, "some.lib", Library())
    monkeypatch.setitem(sys.modules, "some.user", user := type(sys)("some.user"))
    user.clip = old = object()
    gradnorm.integrations.patching._rebind("clip", old, len)
    assert user.clip is len
