"""Both readers give the same tables and the same refusals, and the linked one is optional."""

import gc
import os
import shutil
import warnings
import weakref

import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from readers import needs_linked, using
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import gradnorm
from gradnorm import _C, reader
from gradnorm.reader import build


class Subclass(torch.Tensor):
    pass


class PlainParameter(nn.Parameter):
    pass


class Redirected(nn.Parameter):
    grad = property(lambda self: self.elsewhere)


def in_inference_mode(x):
    with torch.inference_mode():
        return x.clone()


FORMS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.T,
    "strided": lambda x: x[:, ::2],
    "expanded": lambda x: x[:1].expand(2, 4),
    "empty": lambda x: x[:0],
    "offset": lambda x: x[1:],
    "bf16": lambda x: x.bfloat16(),
    "fp16": lambda x: x.half(),
    "fp64": lambda x: x.double(),
    "negated": lambda x: x._neg_view(),
    "complex": lambda x: x * 1j,
    "conjugate": lambda x: (x * 1j).conj(),
    "sparse": lambda x: x.to_sparse(),
    "inference": in_inference_mode,
    "meta": lambda x: x.to("meta"),
    "zero": lambda x: torch._efficientzerotensor(x.shape),
    "subclass": lambda x: x.as_subclass(Subclass),
    "wrapper": lambda x: TwoTensor(x, x.clone()),
    "fake": lambda x: FakeTensorMode().from_tensor(x),
}
HOLDERS = ["parameter", "tensor", "subclass", "plain subclass", "redirected", "no leaf", "text"]
cases = st.lists(
    st.tuples(st.sampled_from([*FORMS, None, "again"]), st.sampled_from(HOLDERS + HOLDERS[:2] * 4)),
    max_size=20,
)


def holder_of(gradient, kind):
    like = torch.zeros(2, 4) if gradient is None else gradient
    blank = torch.empty(like.shape, dtype=like.dtype, device=like.device)
    if kind == "text":
        return "weight"
    if kind == "redirected":
        (holder := Redirected(blank)).elsewhere = gradient
        return holder
    holder = {
        "parameter": nn.Parameter,
        "tensor": lambda x: x,
        "subclass": lambda x: x.as_subclass(Subclass),
        "plain subclass": PlainParameter,
        "no leaf": lambda x: x.requires_grad_().clone(),
    }[kind](blank)
    holder.grad = gradient
    return holder


def attempt(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = call()
        except Exception as error:
            result = type(error), str(error)
    return result, sorted(str(warning.message)[:40] for warning in caught)


def tables_of(items):
    found = []
    for as_bytes in (False, True):
        tables, fallback, missing = _C.tabulate(_C.gradients_of(items), None, as_bytes)
        found += [[table.rows() for table in tables], fallback, missing]
    one = _C.gather_one(items, True, False, 2.0, 1)
    found.append(one and (one.rows(), one.missing, one.lacks_subclass, one.tensors.present()))
    return found, _C.types_of(_C.gradients_of(items))


@needs_linked
@settings(max_examples=150)
@given(cases, st.booleans())
def test_the_same_tables_and_refusals(listed, fresh):
    items = []
    for form, kind in listed:
        if form == "again":
            items += items[:1]
            continue
        items.append(holder_of(form and FORMS[form](torch.randn(2, 4)), kind))
        if (
            fresh
            and kind == "parameter"
            and form in ("plain", "bf16", "empty", "complex", "sparse")
        ):
            values, items[-1].grad = items[-1].grad, None
            torch.autograd.backward(items[-1], values)  # its copy has no Python object
    found = []
    for name in reader.READERS:  # the linked one first, since the other makes the objects
        with using(name):
            norm = attempt(lambda: repr(gradnorm.clip_grad_norm_(items, "inf")))
            found.append((attempt(lambda: tables_of(tuple(items))), norm))
    assert found[0] == found[1]


def fresh_gradients(count, device="cpu"):
    parameters = [nn.Parameter(torch.zeros(2, device=device)) for _ in range(count)]
    torch.autograd.backward(parameters, [torch.tensor([3.0, 4.0], device=device)] * count)
    return parameters


def tensor_objects():
    gc.collect()
    return sum(type(item) is torch.Tensor for item in gc.get_objects())


@needs_linked
def test_no_object_is_made_for_a_gradient():
    parameters = fresh_gradients(200)
    optimizer, clipper = gradnorm.optim.AdamW(parameters[1:]), gradnorm.Clipper(parameters)
    optimizer.step()
    parameters[0].grad = None
    optimizer.zero_grad()
    torch.autograd.backward(parameters[1:], [torch.ones(2)] * 199)
    before = tensor_objects()
    gradnorm.clip_grad_norm_(parameters, 9), gradnorm.clip_grad_value_(parameters, 1)
    clipper.clip_(), clipper.step(optimizer)
    gradnorm.checks.assert_finite(parameters)
    gradnorm.checks.assert_all_have_grads(parameters[1:])
    assert tensor_objects() - before < 50
    with using(reader.DLPACK):
        clipper.clip_()
    assert tensor_objects() - before > 150


@pytest.mark.parametrize("name", [pytest.param(reader.LINKED, marks=needs_linked), reader.DLPACK])
def test_fresh_gradients_are_clipped_and_their_versions_raised(device, name):
    parameters = fresh_gradients(4, device)
    with using(name):
        oracle.assert_norm(gradnorm.clip_grad_norm_(parameters, 5), 10)
    oracle.assert_scaled([p.grad for p in parameters], [torch.tensor([3.0, 4.0])] * 4, 0.5)
    untouched = fresh_gradients(1, device)[0].grad._version
    assert all(parameter.grad._version > untouched for parameter in parameters)


@needs_linked
def test_a_list_holds_its_gradients_and_lets_them_go():
    parameters = fresh_gradients(2)
    held = _C.gradients_of(tuple(parameters))
    assert held[0] is held[-2] is parameters[0].grad
    for parameter in parameters:
        parameter.grad = None
    with using(reader.DLPACK):  # the list keeps the reader that filled it
        assert [gradient.tolist() for gradient in held] == [[3, 4]] * 2
    storages = [weakref.ref(gradient.untyped_storage()) for gradient in held]
    del held
    assert [storage() for storage in storages] == [None, None]


def test_the_install_built_it():
    assert os.environ.get("GRADNORM_READER") or (build.HERE / build.file_name()).exists()


@pytest.mark.parametrize("field", ["git_version", "cuda"])
def test_another_build_of_torch_does_not_load_it(monkeypatch, field):
    monkeypatch.delenv("GRADNORM_READER", raising=False)
    with using(reader.DLPACK), monkeypatch.context() as patch:
        patch.setattr(torch.version, field, "other")
        reader.choose()
        assert reader.in_use() == reader.DLPACK and "gradnorm build-reader" in reader.describe()
        patch.setenv("GRADNORM_READER", " Linked ")
        with pytest.raises(ImportError, match="does not load"):
            reader.choose()


def test_a_failed_build_says_so_and_leaves_nothing(monkeypatch, tmp_path, capsys):
    from gradnorm.cli import build_reader

    for name in build.SOURCES:
        shutil.copy(build.HERE / name, tmp_path)
    monkeypatch.setattr(build, "HERE", tmp_path)
    monkeypatch.setenv("CXX", "false")
    assert build_reader.run() == 1 and "works without it" in capsys.readouterr().err
    assert sorted(each.name for each in tmp_path.iterdir()) == sorted(build.SOURCES)
