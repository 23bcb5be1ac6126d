"""Random training programs, against a float64 loop.

After every action the weights match the reference, or an expected error came first and nothing
changed. So do the gradients after a step and the buffers after a skip, with every optimizer and
every source of the Clipper. GRADNORM_EXAMPLES sets how many programs each machine runs.
"""

import copy
import io
import math
import os
import warnings
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from cluster import assert_same_everywhere, on
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from reference_loop import (
    BETAS,
    DECAY,
    EPS,
    GROUP_LIMIT,
    GROUP_PREFIX,
    LR,
    MOMENTUM,
    Entry,
    Reference,
)
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import gradnorm.optim
from gradnorm import Clipper, MasterGrads, policies

SIZE = 3
SGD = {"lr": LR, "momentum": MOMENTUM}
ADAMW = {"lr": LR, "betas": BETAS, "eps": EPS, "weight_decay": DECAY}
OPTIMIZERS = {
    "sgd": lambda groups: optim.SGD(groups, **SGD),
    "sgd foreach": lambda groups: optim.SGD(groups, **SGD, foreach=True),
    "adamw foreach": lambda groups: optim.AdamW(groups, **ADAMW, foreach=True),
    "adamw fused": lambda groups: optim.AdamW(groups, **ADAMW, fused=True),
    "adamw gradnorm": lambda groups: gradnorm.optim.AdamW(groups, **ADAMW),
}
POLICIES = {
    "fixed": lambda: 1.0,
    "ClipMeter": policies.ClipMeter,
    "PerGroup": lambda: policies.PerGroup({f"{GROUP_PREFIX}*": GROUP_LIMIT}),
}
SOURCES = {
    "module": lambda model, masters: model,
    "masters": lambda model, masters: masters or model,
    "generator": lambda model, masters: model.named_parameters(),
    "list": lambda model, masters: list(model.named_parameters()),
}
PADDING = 130, 4096  # parameters and their size: enough for the second measuring thread
ZEROINGS = ["model", "optimizer", "model in place", "optimizer in place", "each", "masters"]
choice, picks, seeds = st.sampled_from, st.integers(0, 11), st.integers(0, 999)


class Model(nn.Module):
    """Its gradients are its inputs, which every dtype holds exactly."""

    def __init__(self, device, padding):
        super().__init__()
        self.padding = [f"padding{at}" for at in range(padding)]
        for name in self.padding:
            setattr(self, name, nn.Parameter(torch.zeros(PADDING[1], device=device)))
        self.norm = nn.BatchNorm1d(SIZE, affine=False, device=device)

    def forward(self, gradients):
        gradients = {name: g.to(self.norm.running_mean) for name, g in gradients.items()}
        self.norm(torch.stack([*gradients.values()] * 2))
        loss = sum((getattr(self, name).float() * g).sum() for name, g in gradients.items())
        if self.padding:
            loss = loss + torch.cat([getattr(self, name) for name in self.padding])[:0].sum()
        return loss

    def statistics(self):
        return torch.cat([each.view(-1) for each in self.norm.buffers()])


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class WithScaler(Forwarding):
    """Steps and updates the scaler, as trainers' wrappers do."""

    def __init__(self, inner, scaler):
        self.inner, self.scaler = inner, scaler

    def step(self, closure=None):
        if closure:
            closure()
        self.scaler.step(self.inner)
        self.scaler.update()


def hiding(inner, scaler):
    """Steps the scaler, and has neither that nor the optimizer as an attribute."""

    class Hiding:
        param_groups = property(lambda self: inner.param_groups)

        def step(self, closure=None):
            if closure:
                closure()
            scaler.step(inner)

        def zero_grad(self):
            inner.zero_grad()

    return Hiding()


def accelerated(inner, scaler):
    from accelerate.optimizer import AcceleratedOptimizer

    return AcceleratedOptimizer(inner, scaler=scaler if scaler.is_enabled() else None)


def fabric(inner, scaler):
    from lightning.fabric import Fabric
    from lightning.fabric.plugins import MixedPrecision

    plugins = MixedPrecision("16-mixed", "cpu", scaler) if scaler.is_enabled() else None
    return Fabric(accelerator="cpu", devices=1, plugins=plugins).setup_optimizers(inner)


WRAPPERS = {
    "none": lambda inner, scaler: inner,
    "forwarding": lambda inner, scaler: Forwarding(inner),
    "with scaler": WithScaler,
    "hiding": hiding,
    "accelerate": accelerated,
    "fabric": fabric,
}
UPDATING = ("with scaler", "accelerate", "fabric")  # these call scaler.update()


def reloaded(value, weights_only=False):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


class Training(RuleBasedStateMachine):
    """`layout` is "alone", "ddp", or "split", where each rank holds parameters of its own.

    Every rank draws the same program, and keeps the reference of the whole model.
    """

    def __init__(self, layout, wrappers, device, padding):
        super().__init__()
        self.padding = padding
        self.layout, self.wrappers, self.device = layout, wrappers, device
        self.rank, self.world = (0, 1) if layout == "alone" else (dist.get_rank(), 2)

    @initialize(
        optimizer=choice(list(OPTIMIZERS)),
        policy=choice(list(POLICIES)),
        dtype=choice([torch.float32, torch.bfloat16, torch.float16]),
        scaled=st.booleans(),
        source=choice(list(SOURCES)),
        wrapper=picks,
    )
    def start(self, optimizer, policy, dtype, scaled, source, wrapper):
        self.kind, self.dtype, self.scaled = optimizer, dtype, scaled
        self.source, self.wrapper = source, self.wrappers[wrapper % len(self.wrappers)]
        self.reference = Reference(optimizer.split()[0], policy)
        self.entries, self.added = self.reference.entries, 0
        for base in ("always", "b", "c", "frozen"):
            for name in self.names_of(base):
                trainable = base != "frozen"
                self.entries[name] = Entry(torch.ones(SIZE).double(), trainable, trainable)
        self.never_trained = set(self.names_of("frozen"))  # and so without a master
        self.groups = [[n for n in self.own() if self.entries[n].stepped]]
        self.groups[0] += Model("meta", self.padding).padding
        self.build()

    # The program under test.

    def names_of(self, base):
        return [f"{base}_{rank}" for rank in range(2 if self.layout == "split" else 1)]

    def own(self, names=None):
        suffix = f"_{self.rank if self.layout == 'split' else 0}"
        return [
            name for name in (self.entries if names is None else names) if name.endswith(suffix)
        ]

    def pick(self, at, wanted=lambda entry: True):
        """The names, on all ranks, of one parameter."""
        bases = [n[:-2] for n, e in self.entries.items() if n[-1] == "0" and wanted(e)]
        bases = [base for base in bases if base != "always"]  # DDP needs one that is trained
        return self.names_of(bases[at % len(bases)]) if bases else []

    def ones(self, dtype=torch.float32):
        return torch.ones(SIZE, dtype=dtype, device=self.device)

    def new_parameter(self, name):
        dtype = torch.float32 if name.startswith("c") else self.dtype
        setattr(self.model, name, nn.Parameter(self.ones(dtype)))

    def weights(self):
        """What an optimizer should hold, or else the frozen parameter."""
        named = dict(self.model.named_parameters())
        return named | dict(self.masters.named_parameters()) if self.masters else named

    def build(self):
        self.model = Model(self.device, self.padding)
        self.earlier = None  # the buffers before this step's first pass
        for name in self.own():
            self.new_parameter(name)
            getattr(self.model, name).requires_grad_(name not in self.never_trained)
        self.masters = None if self.dtype is torch.float32 else MasterGrads(self.model)
        for name in self.own():
            getattr(self.model, name).requires_grad_(self.entries[name].trainable)
        weights = self.weights()
        # A parameter that was replaced keeps its place in the optimizer, as None in `groups`.
        self.optimizer = OPTIMIZERS[self.kind](
            [
                {"params": [weights[n] if n else nn.Parameter(self.ones()) for n in group]}
                for group in self.groups
            ]
        )
        self.scaler = torch.amp.GradScaler(self.device, 256, enabled=self.scaled)
        shared = {"split": "group", "ddp": "replicas"}.get(self.layout)
        self.clipper = Clipper(
            SOURCES[self.source](self.model, self.masters),
            POLICIES[self.reference.policy](),
            **({shared: dist.group.WORLD} if shared else {}),
        )
        self.wrap()
        with torch.no_grad():  # a list's module is known once it has run
            self.model.eval()({self.own()[0]: self.ones()})
        self.model.train()

    def wrap(self):
        self.wrapped = WRAPPERS[self.wrapper](self.optimizer, self.scaler)
        self.scaler.scale(self.ones())  # a new scaler refuses to step before it has scaled
        self.wrap_model()

    def wrap_model(self):
        self.forward = self.model
        if self.layout == "ddp":
            # Within a step its broadcast would write the buffers, and such a write outlasts a skip.
            self.forward = DistributedDataParallel(
                self.model,
                init_sync=self.earlier is None,
                find_unused_parameters=True,
                bucket_cap_mb=1e-5,
            )

    def draw(self, seed, spoiled=None):
        """Adds a micro-batch to the reference, and returns the function that runs it."""
        generator, batches = torch.Generator().manual_seed(seed), [{} for _ in range(self.world)]
        for rank, batch in enumerate(batches):
            for name, entry in self.entries.items():
                held = self.layout != "split" or name.endswith(str(rank))
                used = torch.rand((), generator=generator) < 0.7 or name.startswith("always")
                if held and used and entry.trainable:
                    values = torch.randint(-8, 9, (SIZE,), generator=generator).double()
                    batch[name] = values / (64 if seed % 3 == 0 else 4)
        if spoiled is not None:
            batch = batches[seed % self.world]
            list(batch.values())[seed % len(batch)][0] = spoiled
        for batch in batches:
            for name, gradient in batch.items():
                self.entries[name].accumulate(gradient / (2 if self.layout == "ddp" else 1))

        def run():
            self.earlier = self.model.statistics() if self.earlier is None else self.earlier
            loss = self.forward(batches[self.rank])
            self.scaler.scale(loss).backward()
            return loss

        return run

    def share_a_gradient(self, seed):
        """Make two gradients that get one factor the same memory. Returns whether there are two."""
        held = [n for n, e in self.reference.with_gradients().items() if e.stepped and n[-1] == "0"]
        held = [n for n in held if n.startswith(GROUP_PREFIX) == (seed % 4 == 0)]
        if len(held) < 2:
            return False
        first, second = held[seed % len(held)], held[(seed + 1) % len(held)]
        self.entries[second].gradient = self.entries[first].gradient
        if self.own([first]):
            getattr(self.model, second).grad = getattr(self.model, first).grad.view(SIZE)
        return True

    def forget_gradients(self):
        for entry in self.entries.values():
            entry.gradient = None

    # Actions.

    @rule(seed=seeds, spoiled=choice([None] * 6 + [math.nan, math.inf]))
    def backward(self, seed, spoiled):
        self.draw(seed, spoiled)()

    @rule(way=choice(ZEROINGS))
    def zero(self, way):
        if way == "each":
            for parameter in self.weights().values():
                parameter.grad = None
        elif way == "masters":
            (self.masters or self.model).zero_grad()
        else:
            getattr(self, way.split()[0]).zero_grad(set_to_none="in place" not in way)
        for entry in self.reference.with_gradients().values():
            if entry.stepped or "optimizer" not in way:
                entry.gradient = torch.zeros(SIZE).double() if "in place" in way else None

    @rule(at=picks, factor=choice([0.5, -2, None, math.nan]), through_model=st.booleans())
    def reassign_gradient(self, at, factor, through_model):
        for name in self.pick(at):
            if (entry := self.entries[name]).gradient is None:
                continue
            entry.gradient = factor and entry.gradient * factor
            if self.own([name]):
                holder = getattr(self.model, name) if through_model else self.weights()[name]
                holder.grad = factor and holder.grad * factor

    @rule(at=picks)
    def freeze_or_unfreeze(self, at):
        for name in self.pick(at):
            entry = self.entries[name]
            entry.trainable = not entry.trainable
            self.never_trained.discard(name)
            if self.own([name]):
                getattr(self.model, name).requires_grad_(entry.trainable)
        self.show_the_clipper()
        if not self.masters:  # whose reducer follows by itself
            self.wrap_model()

    @rule(at=picks)
    def add_to_optimizer(self, at):
        for name in self.pick(at, lambda entry: entry.trainable and not entry.stepped):
            self.hold(name)

    def hold(self, name):
        self.entries[name].stepped = True
        if self.own([name]):
            self.groups.append([name])
            self.optimizer.add_param_group({"params": [self.weights()[name]]})

    @precondition(lambda self: self.added < 3)
    @rule(prefix=choice("bcd"), stepped=choice([True, True, False]))
    def add_parameter(self, prefix, stepped):
        self.added += 1
        for name in self.names_of(f"{prefix}{self.added}"):
            self.entries[name] = Entry(torch.ones(SIZE).double(), stepped=False)
            if self.own([name]):
                self.new_parameter(name)
            if stepped:
                self.hold(name)
        self.show_the_clipper()
        self.wrap_model()

    def show_the_clipper(self):
        """A step reads the model again once the optimizer has changed."""
        self.weights()
        self.groups.append([])
        self.optimizer.add_param_group({"params": []})

    @rule(at=picks)
    def replace_parameter(self, at):
        for name in self.pick(at, lambda entry: entry.trainable):
            self.entries[name] = Entry(torch.ones(SIZE).double())
            if self.own([name]):
                getattr(self.model, name).grad = None
                self.new_parameter(name)
                self.groups = [[None if n == name else n for n in group] for group in self.groups]
            self.hold(name)
        self.wrap_model()

    @rule(at=picks, through_model=st.booleans())
    def write_weight(self, at, through_model):
        value = torch.full((SIZE,), 64.0 + at)  # far from where training could round to it
        for name in self.pick(at, lambda entry: entry.weight.abs().max() < 32):
            self.entries[name].weight = value.double()
            if self.own([name]) and through_model:
                state = OrderedDict({name: value})
                # Without a version, batch norm would load its own count, which outlasts a skip.
                state._metadata = {"norm": {"version": 2}}
                self.model.load_state_dict(state, strict=False)
            elif self.own([name]):
                self.weights()[name].data.copy_(value)

    @rule()
    def save_and_resume(self):
        def parts():
            return [p for p in (self.model, self.masters, self.optimizer, self.scaler) if p]

        saved = reloaded([part.state_dict() for part in [*parts(), self.clipper]], True)
        self.build()
        for part, state in zip([*parts(), self.clipper], saved, strict=True):
            part.load_state_dict(state)
        self.forget_gradients()

    @precondition(lambda self: self.layout == "alone")  # a process group cannot be copied
    @rule(copier=choice([copy.deepcopy, reloaded]), backwards=st.booleans())
    def continue_with_a_copy(self, copier, backwards):
        names = ["model", "masters", "optimizer", "scaler", "clipper"][:: -1 if backwards else 1]
        vars(self).update(copier({name: getattr(self, name) for name in names}))
        self.wrap()
        self.forget_gradients()

    @rule(
        how=choice(["step", "step", "before_step", "closure", "unscale first", "no scaler given"]),
        seed=seeds,
        spoiled=choice([None] * 6 + [math.nan, math.inf]),
        then=choice([*ZEROINGS, "keep"]),
        share=st.booleans(),
        zero_grad=choice([False, False, True]),
    )
    def step(self, how, seed, spoiled, then, share, zero_grad):
        run = self.draw(seed, spoiled)
        ours = self.wrapper in ("none", "accelerate")
        if how == "closure" and self.scaled and not ours:
            how = "step"  # only there is the closure known to be called once
        unstepped = any(not e.stepped for e in self.reference.with_gradients().values())
        if how == "unscale first" and unstepped:
            how = "step"  # unscale_ would leave some of the Clipper's gradients scaled
        if how == "unscale first" and self.wrapper == "hiding":
            how = "step"  # a wrapper that hides the optimizer that was unscaled is refused
        if how != "closure":
            run()
        if self.scaled and unstepped:
            with pytest.raises((ValueError, RuntimeError), match=r"the same gradients|rank"):
                self.run_step(how, run)
            return
        if share and how in ("step", "before_step") and self.share_a_gradient(seed):
            then = "model"  # the next backward must not add to both at once
        zero_grad &= how != "before_step"
        moved = None if how == "closure" else self.model.statistics()
        report = self.run_step(how, run, zero_grad)
        if moved is not None and self.earlier is not None:  # a sound step undoes NaN alone
            moved = torch.where(moved.isfinite(), moved, self.earlier)
        expected, self.earlier = self.earlier if report.skipped else moved, None
        if expected is not None:
            torch.testing.assert_close(
                self.model.statistics(), expected, rtol=0, atol=0, equal_nan=True
            )
        norm = self.reference.step()
        assert report.skipped == (not math.isfinite(norm))
        assert report.skipped or report.total_norm.item() == pytest.approx(norm, 1e-5, 1e-6)
        if not report.skipped:  # at once, and not only when the model is next used
            self.assert_model_is_current(dict(self.model.named_parameters()))
        for entry in self.entries.values():
            entry.gradient = None if zero_grad and entry.stepped else entry.gradient
        if not report.skipped:
            self.assert_gradients_match()
        if then == "keep" and not (self.scaled or report.skipped):
            return
        self.zero("model" if then == "keep" or report.skipped or unstepped else then)

    def assert_gradients_match(self):
        for name in self.own():
            found, expected = getattr(self.model, name).grad, self.entries[name].gradient
            assert (found is None) == (expected is None), name
            assert found is None or found.tolist() == pytest.approx(
                expected.tolist(), 1e-5, 1e-6
            ), name

    def run_step(self, how, closure, zero_grad=False):
        updates = self.wrapper in UPDATING
        if how == "unscale first":
            self.scaler.unscale_(self.optimizer)
        if how == "before_step":
            report = self.clipper.before_step(self.wrapped, self.scaler)
            if updates or self.wrapper == "hiding":
                self.wrapped.step()
            else:
                self.scaler.step(self.wrapped)
        else:
            scaler = None if how == "no scaler given" and updates else self.scaler
            closure = closure if how == "closure" else None
            report = self.clipper.step(self.wrapped, scaler, closure=closure, zero_grad=zero_grad)
        if not updates:
            self.scaler.update()
        return report

    def assert_model_is_current(self, rounded):
        masters = (p for group in self.optimizer.param_groups for p in group["params"])
        for name, master in zip((name for group in self.groups for name in group), masters):
            assert name is None or torch.equal(rounded[name], master.to(rounded[name].dtype)), name

    @invariant()
    def matches_the_reference(self):
        saved = self.model.state_dict()
        self.assert_model_is_current(saved)
        held = (p for group in self.optimizer.param_groups for p in group["params"])
        weights = saved | dict(zip((name for group in self.groups for name in group), held))
        found = {name: weights[name].tolist() for name in self.own()}
        for name, values in found.items():
            assert values == pytest.approx(self.entries[name].weight.tolist(), 1e-5, 1e-5), name
        assert self.clipper.skipped_steps == self.reference.skips
        assert self.scaler.get_scale() == (256 / 2**self.reference.skips if self.scaled else 1)
        if self.layout == "ddp":
            assert_same_everywhere(found)


def run_machine(layout, wrappers, examples, device="cpu", padding=0):
    phases = [Phase.generate, *([Phase.shrink] if layout == "alone" else [])]  # or ranks diverge
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        run_state_machine_as_test(
            lambda: Training(layout, wrappers, device, padding),
            settings=settings(
                max_examples=int(os.environ.get("GRADNORM_EXAMPLES", examples)),
                stateful_step_count=25,
                phases=phases,
                derandomize=True,
                database=None,
                deadline=None,
                report_multiple_bugs=False,
                suppress_health_check=list(HealthCheck),
            ),
        )


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_one_process(wrapper):
    if wrapper == "accelerate":
        from accelerate import Accelerator
        from accelerate.state import AcceleratorState

        AcceleratorState._reset_state(reset_partial_state=True)
        Accelerator(cpu=True)
    run_machine("alone", [wrapper], examples=40 if wrapper == "none" else 12)


@pytest.mark.filterwarnings("ignore")
def test_a_sound_step_after_a_dropped_batch():
    run = Training("alone", ["none"], "cpu", 0)
    plain = {"optimizer": "sgd", "policy": "fixed", "source": "module", "wrapper": 0}
    run.start(**plain, dtype=torch.float32, scaled=False)
    run.backward(seed=0, spoiled=math.nan)
    run.zero(way="model")
    assert run.model.statistics().isnan().any()
    run.step(how="step", seed=0, share=False, spoiled=None, then="model", zero_grad=False)
    assert run.clipper.skipped_steps == 0 and run.model.statistics().isfinite().all()
    run.teardown()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("copier", [copy.deepcopy, reloaded])
@pytest.mark.parametrize("source", ["module", "list"])
def test_a_copy_of_a_copy_within_a_step(source, copier):
    run = Training("alone", ["none"], "cpu", 0)
    run.start("sgd", "fixed", torch.float32, scaled=False, source=source, wrapper=0)
    run.backward(seed=0, spoiled=None)
    run.continue_with_a_copy(copier, backwards=False)
    run.matches_the_reference()  # a copy is put together at its first use
    run.continue_with_a_copy(copier, backwards=False)
    run.step(how="step", seed=0, share=False, spoiled=math.nan, then="model", zero_grad=False)
    assert run.model.statistics().tolist() == [0] * SIZE + [1] * SIZE + [0]
    run.teardown()


def test_with_a_second_measuring_thread(two_threads):
    run_machine("alone", ["none", "none", "with scaler", "hiding"], examples=12, padding=PADDING[0])


@pytest.mark.gpu
def test_on_a_gpu(gpu):
    run_machine("alone", ["none", "none", "with scaler", "hiding"], examples=6, device="cuda")


@on(2, nccl=False)
@pytest.mark.parametrize("layout", ["ddp", "split"])
def test_two_ranks(ranks, layout):
    run_machine(layout, ["none", "forwarding", "with scaler", "hiding"], examples=12)
