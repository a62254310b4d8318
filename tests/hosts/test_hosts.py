"""The real hosts: DDP, FSDP2, torch.compile, accelerate, Trainer and Lightning."""

import os
from pathlib import Path
from types import SimpleNamespace

import lightning
import pytest
import torch
import transformers
from dense import (
    adam,
    assert_same,
    by_hand,
    loss_of,
    make_batches,
    make_model,
    train,
    weights_of,
    wrap,
)
from ranks import rank_and_size
from torch import nn

import tzopt

BATCHES = make_batches(6)
HALVES = [half for batch in BATCHES for half in batch.chunk(2)]
ADAM = "adam_optimizer { lr: 0.1 }"
WARMUP = ADAM + "constant_learning_rate { warmup_size: 5 }"
WARMUP_RATES = [0, 0.02, 0.04, 0.06, 0.08, 0.1]
BY_EPOCH = (
    ADAM + "exponential_decay_learning_rate { decay_size: 1 decay_factor: 0.5 by_epoch: true }"
)
EPOCH_RATES = [0.1, 0.1, 0.05, 0.05, 0.025, 0.025]
CLIP = 'grad_clipping { clipping_type: "norm" max_gradient: 0.1 }'


def config(inside, rest=""):
    return tzopt.loads(f"dense_optimizer {{ {inside} }} {rest}")


def trained(host, inside, rest, batches):
    model = wrap(make_model(), host)
    optimizer = tzopt.build(config(inside, rest), model)
    weights = train(model, optimizer, batches)
    if "ema" not in inside:
        return weights
    with optimizer.averaged_weights(), torch.no_grad():
        loss = loss_of(model, BATCHES[0])
    return train(model, optimizer, batches), loss


@pytest.mark.parametrize("host", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("inside", "rest"),
    [
        (WARMUP + 'part_optimizers { module: "norm" frozen: true }', ""),
        ("sgd_optimizer { lr: 0.1 } ema { decay: 0.5 }", CLIP + "gradient_accumulation_steps: 2"),
        ("adafactor_optimizer { lr: 0.01 }", CLIP + "grad_scaler {}"),
        ('custom_optimizer { type: "Adamax" lr: 0.1 }', ""),
    ],
)
def test_two_ranks_end_as_one_does(two_ranks, host, inside, rest):
    for result in two_ranks(trained, host, inside, rest, BATCHES):
        assert_same(result, trained(None, inside, rest, BATCHES))


@pytest.mark.parametrize(
    "inside",
    [
        "adamw_optimizer { lr: 0.1 weight_decay: 1 } no_decay {}"
        "constant_learning_rate { warmup_size: 5 }"
        'part_optimizers { module: "encoder" lr_scale: 0.5 weight_decay: 0.1 }',
        "adabelief_optimizer { lr: 0.1 }"
        'part_optimizers { module: "decoder.bias" sgd_optimizer { lr: 0.1 } }',
        'custom_optimizer { type: "NAdam" lr: 0.1 }',
    ],
)
def test_sharded_state_gives_the_weights_of_one_rank(two_ranks, inside):
    for weights in two_ranks(trained, "ddp", f"{inside} enable_state_sharding: true", "", BATCHES):
        assert_same(weights, trained(None, inside, "", BATCHES))


def share_of_state():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6)))
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = tzopt.build(tzopt.load(Path(__file__).parents[2] / "configs/mmf.config"), model)
    model(torch.ones(64)).sum().backward()
    optimizer.step()
    held = sum(t.nbytes for entry in optimizer.state.values() for t in entry.values())
    return held / optimizer.plan.state_bytes


def test_each_of_two_ranks_holds_half_of_the_mmf_recipes_state(two_ranks):
    assert two_ranks(share_of_state) == pytest.approx([0.5, 0.5], abs=0.02)


def test_state_sharding_needs_a_process_group():
    with pytest.raises(tzopt.ConfigError, match="init_process_group"):
        tzopt.build(config(ADAM + "enable_state_sharding: true"), make_model())


def test_a_compiled_model_and_a_compiled_step():
    model = torch.compile(make_model(), backend="aot_eager")
    optimizer = tzopt.build(config(WARMUP + 'part_optimizers { module: "norm" lr: 0.1 }'), model)

    @torch.compile(backend="aot_eager")
    def step(batch):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()

    for batch in BATCHES:
        step(batch)
    assert_same(weights_of(model), by_hand(adam, BATCHES, WARMUP_RATES))


def under_accelerate(inside):
    import accelerate

    os.environ["MASTER_ADDR"] = "127.0.0.1"  # it asks, although the ranks are joined already
    accelerator, model = accelerate.Accelerator(cpu=True), make_model()
    ours = tzopt.build(config(inside), model)
    model, optimizer, scheduler = accelerator.prepare(model, ours, ours.scheduler)
    rank, size = rank_and_size()
    for batch in BATCHES:
        optimizer.zero_grad()
        accelerator.backward(loss_of(model, batch[rank::size]))
        optimizer.step()
        scheduler.step()
    return accelerator.num_processes, weights_of(model)


@pytest.mark.parametrize("sharding", ["", "enable_state_sharding: true"])
def test_accelerate_on_two_processes_does_not_run_the_schedule_twice_as_fast(two_ranks, sharding):
    for processes, weights in two_ranks(under_accelerate, WARMUP + sharding):
        assert processes == 2
        assert_same(weights, by_hand(adam, BATCHES, WARMUP_RATES))


def test_accelerates_accumulation_would_hide_micro_batches_from_a_count_of_steps():
    import accelerate

    def train(unit):
        model = make_model()
        ours = tzopt.build(config(WARMUP, f"schedule_unit: {unit}"), model)
        model, optimizer = accelerator.prepare(model, ours)
        for batch in HALVES:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch))
                optimizer.step()
                optimizer.zero_grad()
        return weights_of(model)

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    try:
        assert_same(train("UPDATES"), by_hand(adam, BATCHES, WARMUP_RATES))
        with pytest.raises(tzopt.ConfigError, match=r"STEPS.*`gradient_accumulation_steps`"):
            train("STEPS")
    finally:
        accelerate.state.GradientState._reset_state()


class Scored(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = make_model()

    def forward(self, rows):
        return {"loss": loss_of(self.net, rows)}


def under_trainer(
    folder, config, batches, epochs=1, resume=None, data=None, passive=True, **arguments
):
    model = Scored()
    optimizer = tzopt.build(config, model)
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=len(batches[0]),
        num_train_epochs=epochs,
        train_sampling_strategy="sequential",
        use_cpu=True,
        disable_tqdm=True,
        **{"max_grad_norm": 0, "save_strategy": "no", **arguments},
    )
    transformers.Trainer(
        model,
        arguments,
        train_dataset=data or [{"rows": row} for row in torch.cat(batches)],
        optimizers=(optimizer, optimizer.scheduler if passive else None),
        callbacks=[tzopt.TrainerCallback()],
    ).train(resume)
    return weights_of(model)


class Module(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.net, self.config = make_model(), config

    def training_step(self, batch, index):
        return loss_of(self.net, batch)

    def configure_optimizers(self):
        optimizer = tzopt.build(self.config, self)
        return [optimizer], [optimizer.scheduler]  # which Lightning steps once an epoch


def under_lightning(folder, config, batches, epochs=1, resume=None, save_every=0, **arguments):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1 if save_every else 0, every_n_epochs=save_every
    )
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=[tzopt.LightningCallback(), saver],
        logger=False,
        enable_progress_bar=False,
        **arguments,
    ).fit(module := Module(config), torch.utils.data.DataLoader(batches, None), ckpt_path=resume)
    return weights_of(module)


@pytest.mark.parametrize("host", [under_trainer, under_lightning])
class TestFrameworks:
    def test_a_warmup_moves_with_each_update(self, host, tmp_path):
        assert_same(host(tmp_path, config(WARMUP), BATCHES), by_hand(adam, BATCHES, WARMUP_RATES))

    def test_the_configs_accumulation(self, host, tmp_path):
        actual = host(tmp_path, config(WARMUP, "gradient_accumulation_steps: 2"), HALVES)
        assert_same(actual, by_hand(adam, BATCHES, WARMUP_RATES))

    def test_flush_ends_each_epochs_last_window(self, host, tmp_path):
        rest = "gradient_accumulation_steps: 2 partial_window: FLUSH"
        actual = host(tmp_path, config(ADAM, rest), HALVES[:3], epochs=2)
        assert_same(actual, by_hand(adam, [torch.cat(HALVES[:2]), HALVES[2]] * 2))

    def test_the_callback_ends_epochs(self, host, tmp_path):
        actual = host(tmp_path, config(BY_EPOCH), BATCHES[:2], epochs=3)
        assert_same(actual, by_hand(adam, BATCHES[:2] * 3, EPOCH_RATES))

    def test_what_would_be_done_twice_is_refused(self, host, tmp_path):
        accumulate, clip = ("gradient_accumulation_steps", "max_grad_norm")
        if host is under_lightning:
            accumulate, clip = ("accumulate_grad_batches", "gradient_clip_val")
        for rest, arguments, words in [
            ("gradient_accumulation_steps: 2", {accumulate: 2}, accumulate),
            (CLIP, {clip: 1.0}, f"{clip}=0"),
            ("grad_scaler {}", {}, "fp16"),
        ]:
            with pytest.raises(tzopt.ConfigError, match=words):
                host(tmp_path, config(ADAM, rest), BATCHES, **arguments)

    def test_a_run_of_another_length_is_reported(self, host, tmp_path):
        with pytest.warns(tzopt.ConfigWarning, match="num_steps=6"):
            host(tmp_path, config(ADAM + "linear_decay_learning_rate {}", "num_steps: 99"), BATCHES)


@pytest.mark.parametrize(
    "arguments",
    [
        {"learning_rate": 0.5},
        {"weight_decay": 0.2},
        {"adam_beta2": 0.9999},
        {"weight_decay": 0.1},  # the config has this value, but as its `lr`
        {"adam_beta2": 0.9},  # and this as its `beta1`
        {"warmup_steps": 3},
        {"lr_scheduler_type": "cosine"},
    ],
)
def test_a_trainer_argument_that_goes_unused_is_reported(tmp_path, arguments):
    with pytest.warns(tzopt.ConfigWarning, match=f"does not use `{next(iter(arguments))}`"):
        under_trainer(tmp_path, config(WARMUP), BATCHES, **arguments)


def test_trainer_arguments_that_the_config_repeats_are_not(tmp_path):
    actual = under_trainer(tmp_path, config(WARMUP), BATCHES, learning_rate=0.1, warmup_steps=5)
    assert_same(actual, by_hand(adam, BATCHES, WARMUP_RATES))


def test_trainers_own_scheduler_is_refused_unless_it_was_asked_for(tmp_path):
    with pytest.raises(tzopt.ConfigError, match="decays the rate of `dense` to 0"):
        under_trainer(tmp_path, config(ADAM), BATCHES, passive=False)
    asked = {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 5}
    actual = under_trainer(tmp_path, config(ADAM), BATCHES, passive=False, **asked)
    assert_same(actual, by_hand(adam, BATCHES, WARMUP_RATES))


def refuses_sharded_state():
    model = nn.parallel.DistributedDataParallel(make_model())
    optimizer = tzopt.build(config(ADAM + "enable_state_sharding: true"), model)
    args = SimpleNamespace(gradient_accumulation_steps=1, max_grad_norm=0)
    with pytest.raises(tzopt.ConfigError, match="saves only rank 0's share"):
        state = transformers.TrainerState()
        tzopt.TrainerCallback().on_train_begin(args, state, None, optimizer=optimizer)


def test_a_plain_trainer_is_refused_sharded_state(two_ranks):
    two_ranks(refuses_sharded_state)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"rows": row} for row in torch.cat(BATCHES[:2]))


def test_trainer_ends_epochs_of_unknown_length(tmp_path):
    actual = under_trainer(tmp_path, config(BY_EPOCH), BATCHES, data=Stream(), max_steps=6)
    assert_same(actual, by_hand(adam, BATCHES[:2] * 3, EPOCH_RATES))


@pytest.mark.parametrize("inside", [WARMUP, BY_EPOCH])
@pytest.mark.parametrize("stop", [2, 3])
def test_trainer_resumes_exactly(tmp_path, inside, stop):
    whole = under_trainer(
        tmp_path, config(inside), BATCHES[:2], 3, save_strategy="steps", save_steps=1
    )
    resumed = under_trainer(
        tmp_path, config(inside), BATCHES[:2], 3, str(tmp_path / f"checkpoint-{stop}")
    )
    assert_same(resumed, whole, 0)


def test_trainers_step_places_the_schedule_if_no_optimizer_was_saved(tmp_path):
    stateless = config("sgd_optimizer { lr: 0.01 momentum: 0 } " + WARMUP.removeprefix(ADAM))
    saving = {"save_strategy": "steps", "save_steps": 3, "save_only_model": True}
    whole = under_trainer(tmp_path, stateless, BATCHES, **saving)
    with pytest.warns(tzopt.ConfigWarning, match="has no optimizer"):
        resumed = under_trainer(tmp_path, stateless, BATCHES, 1, str(tmp_path / "checkpoint-3"))
    assert_same(resumed, whole, 0)


@pytest.mark.parametrize("inside", [WARMUP, BY_EPOCH])
def test_lightning_resumes_exactly(tmp_path, inside):
    whole = under_lightning(tmp_path, config(inside), BATCHES[:2], 3, save_every=1)
    assert_same(
        under_lightning(tmp_path, config(inside), BATCHES[:2], 3, tmp_path / "step=2.ckpt"),
        whole,
        0,
    )
