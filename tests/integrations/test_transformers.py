"""The real transformers Trainer, and accelerate."""

import os
from functools import wraps

import oracle
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from cluster import assert_same_everywhere, leave, on
from spy import installed, kernel_calls
from transformers import Trainer, TrainerCallback
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import HPSearchBackend
from transformers_runs import STEPS, logged, network, trainer

from gradnorm.integrations.transformers import attach
from gradnorm.optim import AdamW
from gradnorm.policies import ClipMeter, PerGroup, ZClip

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")


def assert_all_train_alike(folder, **settings):
    stock = trainer(folder, **settings)
    stock.train()
    assert min(logged(stock, "grad_norm")) > 0.2  # so every step clips
    for adapter in (False, True):
        ours = trainer(folder, **settings)
        with kernel_calls() as calls:
            if adapter:
                attach(ours)
                ours.train()
            else:
                with installed():
                    ours.train()
        assert calls["measure"] == calls["apply"] == STEPS
        for key in ("loss", "grad_norm"):
            assert logged(ours, key) == pytest.approx(logged(stock, key), 1e-5)
    return ours


def test_same_losses(tmp_path):
    assert_all_train_alike(tmp_path, gradient_accumulation_steps=2)


@on(2, nccl=False)
def test_same_losses_under_ddp(ranks, tmp_path):
    place = {"RANK": ranks.rank, "LOCAL_RANK": ranks.rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    place |= {"MASTER_ADDR": "127.0.0.1"}
    os.environ.update({key: str(value) for key, value in place.items()})
    ours = assert_all_train_alike(tmp_path, ddp_backend="gloo")
    assert isinstance(ours.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert_same_everywhere(logged(ours, "grad/norm"))
    attach(grouped := trainer(tmp_path, ddp_backend="gloo", max_steps=1), group=dist.group.WORLD)
    grouped.train()
    assert logged(grouped, "grad_norm") == pytest.approx(logged(ours, "grad_norm")[:1])
    dist.barrier()
    leave()  # accelerate's global state should not meet other tests


def test_one_nan_batch_is_skipped_and_named(tmp_path):
    stock, ours = trainer(tmp_path, nan_at=3), trainer(tmp_path, nan_at=3)
    stock.train()
    assert all(parameter.isnan().all() for parameter in stock.model.parameters())
    attach(ours, per_parameter=True)
    with pytest.warns(UserWarning, match=r"skipped step 3: .* 'transformer\.h\.0\.ln_1\.bias'\n"):
        ours.train()
    assert all(parameter.isfinite().all() for parameter in ours.model.parameters())
    assert logged(ours, "grad/skipped_steps") == [0, 0] + [1] * (STEPS - 2)
    assert {state["step"].item() for state in ours.optimizer.state.values()} == {STEPS - 1}
    assert len(logged(ours, "grad/layer/transformer.h.1")) == STEPS


@pytest.mark.parametrize("restore", [False, True])
def test_resumes_with_the_same_policy_state(tmp_path, restore):
    whole = trainer(tmp_path, save_strategy="steps", save_steps=5)
    resumed = trainer(tmp_path, restore_callback_states_from_checkpoint=restore)
    for made, checkpoint in ((whole, None), (resumed, str(tmp_path / "checkpoint-5"))):
        attach(made, ClipMeter(thresh=0.1))
        made.train(checkpoint)
    assert logged(resumed, "grad/max_norm") == logged(whole, "grad/max_norm")
    assert len(set(logged(whole, "grad/max_norm"))) == STEPS


@pytest.mark.parametrize("event", ["on_step_begin", "on_pre_optimizer_step", "on_step_end"])
def test_a_checkpoint_that_a_signal_asks_for_holds_the_state_of_its_step(tmp_path, event):
    whole = trainer(tmp_path, max_steps=4)
    stopped, resumed = (trainer(tmp_path, max_steps=4, enable_jit_checkpoint=j) for j in (1, 0))
    jit = stopped.pop_callback(JITCheckpointCallback)

    def request(args, state, control, **kwargs):
        jit.jit_manager.is_checkpoint_requested = state.global_step == 2

    setattr(asking := TrainerCallback(), event, request)
    stopped.add_callback(asking), stopped.add_callback(jit)
    checkpoints = None, None, str(tmp_path / "checkpoint-2")
    for made, checkpoint in zip((whole, stopped, resumed), checkpoints):
        callback = attach(made, ZClip(warmup_steps=9, max_norm=0.2))
        made.train(checkpoint)
        assert callback.clipper.state_dict()["state"]["steps"] == made.state.global_step
    assert resumed.state.global_step == 4


@pytest.mark.filterwarnings("ignore:gradnorm skipped")
@pytest.mark.parametrize("nan_at", [2, 4])
def test_the_schedule_waits_on_a_skipped_step_and_then_goes_on(tmp_path, nan_at):
    attach(made := trainer(tmp_path, nan_at=nan_at, max_steps=4))
    made.train()
    done = [step - (step >= nan_at) for step in range(4)]  # updates before each step
    assert logged(made, "learning_rate") == pytest.approx([1e-2 * (1 - n / 4) for n in done])
    assert made.lr_scheduler.last_epoch == 3 and not made.accelerator.optimizer_step_was_skipped


@pytest.mark.parametrize("how", ["hook", "callback"])
def test_a_trainer_that_leaves_the_clipper_out_raises_before_it_steps(tmp_path, how):
    callback = attach(made := trainer(tmp_path))
    if how == "hook":
        made._get_grad_norm = lambda model, grad_norm: 0.0
    else:
        made.remove_callback(callback)
    before = flat(made.model)
    with pytest.raises(RuntimeError, match="without calling"):
        made.train()
    assert torch.equal(flat(made.model), before)


def test_our_adamw_takes_the_place_of_the_trainers(tmp_path):
    settings = {"weight_decay": 0.1, "adam_beta2": 0.9, "adam_epsilon": 1e-3}
    (stock := trainer(tmp_path, **settings)).train()
    ours = trainer(tmp_path, **settings)
    args = ours.args
    betas = args.adam_beta1, args.adam_beta2
    chosen = {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon}
    ours.optimizer_cls_and_kwargs = AdamW, chosen
    ours.train()
    assert type(ours.optimizer.optimizer) is AdamW
    torch.testing.assert_close(flat(ours.model), flat(stock.model))


def test_a_wrapper_of_accelerates_step_sees_clipped_gradients(tmp_path):
    made, seen = trainer(tmp_path, max_steps=1), []

    class Wrapping(TrainerCallback):
        def on_train_begin(self, *_, **__):
            step = made.optimizer.step

            @wraps(step)
            def looking():
                seen.append(oracle.norm(parameter.grad for parameter in made.model.parameters()))
                step()

            made.optimizer.step = looking

    made.optimizer = AdamW(made.model.parameters())
    made.add_callback(Wrapping()), attach(made)
    made.train()
    assert seen == [pytest.approx(0.2, 1e-5)]


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def test_a_group_that_a_callback_adds_is_clipped(tmp_path):
    made = trainer(tmp_path, max_steps=1, max_grad_norm=0.1, lr_scheduler_type="constant")
    first, *rest = made.model.parameters()
    made.optimizer = torch.optim.SGD(rest, 1)

    class Adding(TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, lr_scheduler, **kwargs):
            optimizer.add_param_group({"params": [first], "lr": 1})
            lr_scheduler.base_lrs.append(1)
            lr_scheduler.lr_lambdas.append(lambda step: 1)

    made.add_callback(Adding())
    callback, before = attach(made), flat(made.model)
    made.train()
    assert "transformer.wte.weight" in callback.report.names
    assert (flat(made.model) - before).norm().item() == pytest.approx(0.1, 1e-4)


def test_an_optimizer_whose_zero_grad_takes_no_argument_is_skipped(tmp_path):
    class Terse(torch.optim.SGD):
        def zero_grad(self):
            super().zero_grad(set_to_none=False)

    made = trainer(tmp_path, nan_at=1, max_steps=1)
    made.optimizer, before = Terse(made.model.parameters(), 1, weight_decay=1), flat(made.model)
    attach(made)
    with pytest.warns(UserWarning, match="skipped step 1"):
        made.train()
    assert torch.equal(flat(made.model), before)


def test_a_threshold_that_the_policy_ignores_warns(tmp_path):
    with pytest.warns(UserWarning, match=r"max_grad_norm=0\.01 has no effect.*ZClip"):
        attach(trainer(tmp_path, max_grad_norm=0.01), ZClip())


def test_resuming_under_another_policy_warns_and_keeps_the_skips(tmp_path):
    first = trainer(tmp_path, nan_at=1, max_grad_norm=0, max_steps=2, save_strategy="steps")
    second = trainer(tmp_path, max_grad_norm=0, max_steps=3)
    attach(first, ClipMeter()), attach(second, ZClip())
    with pytest.warns(UserWarning, match="skipped step 1"):
        first.train()
    with pytest.warns(UserWarning, match="resumes in part"):
        second.train(str(tmp_path / "checkpoint-2"))
    assert logged(second, "grad/skipped_steps")[-1] == 1


def test_groups_and_a_schedule(tmp_path):
    made = trainer(tmp_path, max_grad_norm=0, max_steps=3)
    attach(made, PerGroup({"*.wte.*": lambda step: 0.01 * (step + 1)}, default="inf"))
    made.train()
    assert logged(made, "grad/group/*.wte.*/max_norm") == pytest.approx([0.01, 0.02, 0.03])
    assert max(logged(made, "grad/group/*.wte.*/coefficient")) < 1
    assert logged(made, "grad/group/default/coefficient") == [1, 1, 1]


@pytest.mark.filterwarnings("ignore:gradnorm skipped")
def test_a_spike_between_two_logs_leaves_a_trace(tmp_path):
    made = trainer(tmp_path, nan_at=7, max_grad_norm=100, logging_steps=4)
    made.model.transformer.ln_f.bias.register_hook(
        lambda gradient: gradient + 1000 * (made.state.global_step + 1 == 2)
    )
    attach(made)
    made.train()
    assert max(logged(made, "grad/norm")) < 100 and logged(made, "grad/largest_norm_step")[0] == 2
    assert logged(made, "grad/largest_norm")[0] == pytest.approx(4000, 1e-3)
    assert logged(made, "grad/largest_norm")[1] < 100
    assert logged(made, "grad/clipped_share") == [0.25, 0]
    assert logged(made, "grad/skipped_share") == [0, 0.25]


def test_a_threshold_of_0_does_not_clip(tmp_path):
    (stock := trainer(tmp_path, max_grad_norm=0)).train()  # building one seeds the dropout
    attach(ours := trainer(tmp_path, max_grad_norm=0), 0)
    ours.train()
    assert logged(ours, "loss") == logged(stock, "loss")


def test_each_trial_of_a_search_has_its_own_threshold(tmp_path):
    made = trainer(tmp_path, max_steps=1)
    made.model_init, made.hp_search_backend = network, HPSearchBackend.WANDB
    attached, seen = attach(made), []
    for threshold in (0.25, 0.5, 0):
        made._hp_search_setup({"max_grad_norm": threshold})
        made.train()
        seen.append(attached.report.max_norm.item())
    assert seen == [0.25, 0.5, float("inf")]


@pytest.mark.parametrize("optim", ["lomo", "adalomo", "galore_adamw_layerwise"])
def test_an_optimizer_that_steps_inside_backward_is_refused(tmp_path, optim):
    with pytest.raises(ValueError, match="steps inside backward"):
        attach(trainer(tmp_path, optim=optim))


def test_tensor_parallelism_on_plain_tensors_is_refused(tmp_path):
    made = trainer(tmp_path)
    made.model._tp_size = 2  # all that transformers 5.3 leaves of a `tp_plan`
    with pytest.raises(ValueError, match="pass `group` and `counted`"):
        attach(made)


def test_refusals(tmp_path, monkeypatch):
    made = trainer(tmp_path)
    with pytest.raises(ValueError, match="on_nonfinite"):
        attach(made, on_nonfinite="never")
    attach(made)
    with pytest.raises(ValueError, match="already"):
        attach(made)
    monkeypatch.delattr(Trainer, "_get_grad_norm")
    with pytest.raises(RuntimeError, match=r"Trainer\._get_grad_norm.* does not exist"):
        attach(trainer(tmp_path))


def test_accelerate():
    def losses():
        AcceleratorState._reset_state(reset_partial_state=True)
        accelerator, model = Accelerator(cpu=True), network()
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1))
        for tokens in torch.randint(64, (STEPS, 4, 16)):
            optimizer.zero_grad()
            accelerator.backward(loss := model(tokens, labels=tokens).loss)
            assert accelerator.clip_grad_norm_(model.parameters(), 0.1) > 0.1
            optimizer.step()
            yield loss.item()

    with installed(), kernel_calls() as calls:
        ours = list(losses())
    assert calls["measure"] == calls["apply"] == STEPS
    assert ours == pytest.approx(list(losses()), 1e-5)
