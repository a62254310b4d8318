"""What `LightningCallback` does beyond ending epochs: averages, modes, logs and checkpoints."""

import copy
import math
import os

import lightning
import pytest
import torch
from dense import adam, assert_same, build, by_hand, loss_of, make_batches, make_model, weights_of
from lightning.pytorch import callbacks as theirs
from ranks import rank_and_size

import tzopt

pytestmark = pytest.mark.filterwarnings(
    "ignore:Checkpoint directory .* is not empty",
    "ignore:.*does not have many workers",
    "ignore:The dirpath has changed",
    "ignore:You're resuming from a checkpoint that ended",
)

BATCHES = make_batches(3)
ADAM = "adam_optimizer { lr: 0.1 }"


class Module(lightning.LightningModule):
    def __init__(self, optimizer, rest=""):
        super().__init__()
        self.rest = rest
        self.net, self.optimizer_or_text, self.evaluated = make_model(), optimizer, []

    def training_step(self, batch, index):
        rank, size = rank_and_size()
        return loss_of(self.net, batch[rank::size])

    def test_step(self, batch, index):
        self.evaluated.append(weights_of(self))

    def configure_optimizers(self):
        if callable(self.optimizer_or_text):
            return self.optimizer_or_text(self)
        steps = self.trainer.estimated_stepping_batches
        return build(self.optimizer_or_text, self, self.rest, num_steps=steps)


class Validating(Module):
    validation_step = Module.test_step


def loader(batches=BATCHES):
    return torch.utils.data.DataLoader(batches, None)


def make_trainer(folder, epochs=2, is_ours=True, more=(), saving=None, **arguments):
    name = "{step}" if saving else "{epoch}"
    saver = theirs.ModelCheckpoint(folder, name, save_top_k=-1, every_n_train_steps=saving)
    callbacks = [saver, *([tzopt.LightningCallback()] if is_ours else []), *more]
    quiet = {"logger": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    quiet |= {"enable_model_summary": False, "default_root_dir": folder}
    return lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, callbacks=callbacks, **quiet | arguments
    )


def test_it_evaluates_with_the_averages_and_saves_them(tmp_path):
    steps = [by_hand(adam, (BATCHES * 2)[:count]) for count in range(1, 7)]
    averages = [copy.deepcopy(steps[0])]
    for weights in steps[1:]:
        averages.append([(a + w) / 2 for a, w in zip(averages[-1], weights, strict=True)])
    module, trainer = Validating(ADAM + "ema { decay: 0.5 }"), make_trainer(tmp_path)
    trainer.fit(module, loader(), loader(BATCHES[:1]))
    trainer.test(module, loader(BATCHES[:1]), verbose=False)
    assert_same(weights_of(module), steps[-1])
    trainer.test(module, loader(BATCHES[:1]), tmp_path / "epoch=0.ckpt", verbose=False)
    assert_same(module.evaluated, [averages[2], averages[5], averages[5], averages[2]])


def test_a_save_during_validation_has_the_trained_weights(tmp_path):
    class Saving(Validating):
        def on_validation_batch_end(self, *_):
            self.trainer.save_checkpoint(tmp_path / "during.ckpt")

    module = Saving(ADAM + "ema { decay: 0.5 }")
    make_trainer(tmp_path, 1).fit(module, loader(), loader(BATCHES[:2]))
    saved = torch.load(tmp_path / "during.ckpt")
    assert_same([*saved["state_dict"].values()], by_hand(adam, BATCHES))
    assert_same(module.evaluated, [[*saved["averaged_state_dict"].values()]] * 2)


def test_it_switches_a_schedule_free_optimizers_modes(tmp_path):
    schedulefree, model = pytest.importorskip("schedulefree"), make_model()
    (plain := schedulefree.AdamWScheduleFree(model.parameters(), 0.1)).train()
    for batch in BATCHES * 2:
        plain.zero_grad()
        loss_of(model, batch).backward()
        plain.step()
    plain.eval()
    text = 'custom_optimizer { library: "schedulefree" type: "AdamWScheduleFree" lr: 0.1 }'
    for resume in (None, tmp_path / "epoch=0.ckpt"):
        trainer = make_trainer(tmp_path)
        trainer.fit(module := Module(text), loader(), ckpt_path=resume)
        assert_same(weights_of(module), weights_of(model))


class Stalling(Module):
    def validation_step(self, batch, index):
        self.log("auc", 0.5)


def test_validation_feeds_a_plateau_its_metric(tmp_path):
    module = Stalling(ADAM + 'plateau_learning_rate { metric: "auc" patience: 0 factor: 0.5 }')
    make_trainer(tmp_path, 3, num_sanity_val_steps=1).fit(module, loader(), loader())
    assert_same(weights_of(module), by_hand(adam, BATCHES * 3, [0.1] * 6 + [0.05] * 3))
    with pytest.warns(tzopt.ConfigWarning, match="(?s)no `val_loss`.*`metric` to one of `auc`"):
        module = Stalling(ADAM + "plateau_learning_rate {}")
        make_trainer(tmp_path, 1).fit(module, loader(BATCHES[:1]), loader())


def test_it_logs_the_metrics(tmp_path):
    logger = lightning.pytorch.loggers.CSVLogger(tmp_path, name="", version="")
    warmup = Module(ADAM + "constant_learning_rate { warmup_size: 2 }")
    make_trainer(tmp_path, 1, logger=logger, log_every_n_steps=1).fit(warmup, loader())
    header, *rows = (line.split(",") for line in (tmp_path / "metrics.csv").read_text().split())
    assert [float(row[header.index("lr/dense")]) for row in rows] == [0, 0.05, 0.1]


def test_it_resumes_a_plain_optimizers_checkpoint(tmp_path):
    make_trainer(tmp_path, 1, is_ours=False).fit(Module(adam), loader())
    make_trainer(tmp_path).fit(
        module := Module(ADAM), loader(), ckpt_path=tmp_path / "epoch=0.ckpt"
    )
    assert_same(weights_of(module), by_hand(adam, BATCHES * 2))


def with_sharded_state(folder, resume):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    trainer = make_trainer(folder, strategy="ddp", devices=2, use_distributed_sampler=False)
    trainer.fit(module := Module(ADAM + "enable_state_sharding: true"), loader(), ckpt_path=resume)
    return weights_of(module)


def test_it_saves_sharded_state_whole(two_ranks, tmp_path):
    for resume in (None, tmp_path / "epoch=0.ckpt"):
        for weights in two_ranks(with_sharded_state, tmp_path, resume):
            assert_same(weights, by_hand(adam, BATCHES * 2))


def test_it_logs_once_for_each_of_lightnings_windows(tmp_path):
    logger = lightning.pytorch.loggers.CSVLogger(tmp_path, name="", version="")
    options = {"logger": logger, "log_every_n_steps": 1, "accumulate_grad_batches": 3}
    make_trainer(tmp_path, 2, **options).fit(Module(ADAM), loader())
    header, *rows = (line.split(",") for line in (tmp_path / "metrics.csv").read_text().split())
    assert [float(row[header.index("updates")]) for row in rows] == [1, 2]


def test_a_checkpoint_of_the_weights_alone_has_the_averages(tmp_path):
    module, trainer = Module(ADAM + "ema { decay: 0.1 }"), make_trainer(tmp_path, 1)
    trainer.checkpoint_callback.save_weights_only = True
    trainer.fit(module, loader())
    saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)
    with trainer.optimizers[0].averaged_weights():
        assert_same(saved["averaged_state_dict"], module.state_dict(), 0)
    assert "optimizer_states" not in saved


def test_a_checkpoint_of_loaded_weights_has_no_averages_of_others(tmp_path):
    module, trainer = Module(ADAM + "ema { decay: 0.5 }"), make_trainer(tmp_path)
    trainer.fit(module, loader())
    trainer.test(module, loader(), tmp_path / "epoch=0.ckpt", verbose=False)
    trainer.save_checkpoint(tmp_path / "again.ckpt")
    again, first = (torch.load(tmp_path / name) for name in ("again.ckpt", "epoch=0.ckpt"))
    assert "averaged_state_dict" not in again
    assert_same(again["state_dict"], first["averaged_state_dict"])


class Recording(Module):
    """It notes the rate of each update, and its metrics never get better."""

    def setup(self, stage):
        self.rates, self.validations = [], 0

    def training_step(self, batch, index):
        if self.trainer.state.fn == "fit" and not self.trainer.enable_validation:
            # The epoch's mean is always 1, but its last value gets better.
            swing = self.current_epoch * (1 - index)
            self.log("train_loss", 1.0 + swing, on_epoch=True, batch_size=1)
        return super().training_step(batch, index)

    def on_before_optimizer_step(self, optimizer):
        self.rates.append(optimizer.param_groups[0]["lr"])


class RecordingAndValidating(Recording):
    def validation_step(self, batch, index):
        self.log("val_loss", 1.0)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


SGD = "sgd_optimizer { lr: 0.01 momentum: 0 }"
HALVING = "exponential_decay_learning_rate { decay_size: 1 decay_factor: 0.5 by_epoch: true }"


class Swept(Module):
    def on_train_end(self):
        self.evaluated.append(weights_of(self))


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("linear_decay_learning_rate {}", [0.01 * (1 - t / 6) for t in range(6)]),
        ("", [0.01] * 6),
        (HALVING, [0.01] * 3 + [0.005] * 3),
    ],
)
def test_a_sweep_of_rates_overrules_a_schedule_for_its_length(tmp_path, schedule, rates):
    def finder():
        options = {"early_stop_threshold": None, "update_attr": False}
        return [theirs.LearningRateFinder(1e-4, 0.1, num_training_steps=8, **options)]

    make_trainer(tmp_path, is_ours=False, more=finder()).fit(plain := Swept(sgd), loader())
    trainer = make_trainer(tmp_path, more=finder())
    trainer.fit(module := Swept(SGD + schedule), loader())
    assert_same(module.evaluated, [plain.evaluated[0], by_hand(sgd, BATCHES * 2, rates)])
    assert "initial_lr" not in trainer.optimizers[0].param_groups[0]


def test_a_tuner_switches_a_schedule_free_optimizers_modes(tmp_path):
    pytest.importorskip("schedulefree")
    text = 'custom_optimizer { library: "schedulefree" type: "AdamWScheduleFree" lr: 0.1 }'
    finder = theirs.LearningRateFinder(num_training_steps=4, update_attr=False)
    make_trainer(tmp_path, 1, more=[finder]).fit(tuned := Module(text), loader())
    make_trainer(tmp_path, 1).fit(untuned := Module(text), loader())
    assert_same(weights_of(tuned), weights_of(untuned))


@pytest.mark.parametrize(
    ("kind", "options", "cuts", "stops"),
    [
        (RecordingAndValidating, {}, [0] * 6 + [1] * 3, [3, 6]),
        (RecordingAndValidating, {"val_check_interval": 2}, [0] * 5 + [1, 1, 1, 2], [5, 6]),
        (Recording, {}, [0] * 6 + [1] * 3, [3, 6]),
    ],
)
def test_a_save_just_before_a_report_does_not_lose_it(tmp_path, kind, options, cuts, stops):
    text = SGD + "plateau_learning_rate { patience: 0 factor: 0.5 }"
    data = [loader(), loader()] if kind is RecordingAndValidating else [loader()]
    for stop in (0, *stops):
        trainer = make_trainer(tmp_path / str(stop), 3, saving=1, **options)
        resume = tmp_path / f"0/step={stop}.ckpt" if stop else None
        trainer.fit(module := kind(text), *data, ckpt_path=resume)
        assert module.rates == [0.01 * 0.5**count for count in cuts[stop:]]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(BATCHES)


class Stopping(lightning.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop = trainer.current_epoch == 1


def test_a_run_whose_length_lightning_does_not_know(tmp_path):
    decay, rates = SGD + "linear_decay_learning_rate {}", [0.01 * (1 - t / 6) for t in range(6)]
    for epochs, batches, estimate in [(2, Stream(), -1), (-1, BATCHES, math.inf)]:
        trainer = make_trainer(tmp_path, epochs, more=[Stopping()])
        trainer.fit(module := Module(decay, "num_steps: 6"), loader(batches))
        assert trainer.estimated_stepping_batches == estimate
        assert_same(weights_of(module), by_hand(sgd, BATCHES * 2, rates))
        with pytest.raises(tzopt.ConfigError, match="num_steps"):
            make_trainer(tmp_path, epochs).fit(Module(decay), loader(batches))


class Thawing(theirs.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze([module.net.encoder, module.net.norm], train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if layer := {1: module.net.norm, 2: module.net.encoder}.get(epoch):
            self.unfreeze_and_add_param_group(layer, optimizer)


@pytest.mark.parametrize(("saving", "file"), [(None, "epoch=1.ckpt"), (3, "step=6.ckpt")])
def test_a_resume_keeps_what_finetuning_has_thawed(tmp_path, saving, file):
    def plain_adam(module):
        return torch.optim.Adam(module.net.decoder.parameters(), lr=0.1)

    def end_of(optimizer, resume=None):
        module = Module(optimizer)
        module.net.norm = torch.nn.BatchNorm1d(5)
        trainer = make_trainer(tmp_path / str(resume), 3, optimizer is ADAM, [Thawing()], saving)
        trainer.fit(module, loader(), ckpt_path=resume and tmp_path / "None" / resume)
        return module.state_dict()

    whole = end_of(ADAM)
    assert_same(end_of(ADAM, file), whole, 0)
    assert_same(whole["net.decoder.weight"], end_of(plain_adam)["net.decoder.weight"], 1e-4)


def test_a_resume_keeps_the_averages_and_master_weights_of_what_was_thawed(tmp_path):
    def end_of(resume):
        module = Module(ADAM + "ema { decay: 0.5 }")
        trainer = make_trainer(tmp_path, 3, more=[Thawing()])
        trainer.fit(module.bfloat16(), loader(), ckpt_path=resume)
        with trainer.optimizers[0].averaged_weights():
            averages = weights_of(module)
        return weights_of(module), averages

    assert_same(end_of(None), end_of(tmp_path / "epoch=1.ckpt"), 0)


class Weighing(Module):
    def training_step(self, batch, index):
        return self.optimizers().scale(loss_of(self.net, batch), weight=len(batch))


@pytest.mark.parametrize(
    ("rest", "options"),
    [("gradient_accumulation_steps: 2", {}), ("", {"accumulate_grad_batches": 2})],
)
def test_weights_count_the_tokens_whoever_accumulates(tmp_path, rest, options):
    uneven = loader([part for batch in BATCHES for part in batch.split([3, 5])])
    text, rest = (
        SGD + "linear_decay_learning_rate {}",
        f"schedule_unit: TOKENS num_tokens: 64 {rest}",
    )
    expected = by_hand(sgd, BATCHES * 2, [0.01 * (1 - 8 * t / 64) for t in range(6)])
    for resume in (None, tmp_path / "epoch=0.ckpt"):
        trainer = make_trainer(tmp_path, **options)
        trainer.fit(module := Weighing(text, rest), uneven, ckpt_path=resume)
        assert_same(weights_of(module), expected)


def test_what_lightnings_accumulation_would_falsify_is_refused(tmp_path):
    in_steps = Module(SGD + "linear_decay_learning_rate {}", "schedule_unit: STEPS")
    with pytest.raises(tzopt.ConfigError, match=r"STEPS.*`accumulate_grad_batches`"):
        make_trainer(tmp_path, accumulate_grad_batches=2).fit(in_steps, loader())
    growing = make_trainer(tmp_path, more=[theirs.GradientAccumulationScheduler({1: 2})])
    with pytest.raises(tzopt.ConfigError, match=r"STEPS.*`accumulate_grad_batches`"):
        growing.fit(in_steps, loader())
    clipping = make_trainer(tmp_path, accumulate_grad_batches=2, gradient_clip_val=1)
    with pytest.raises(tzopt.ConfigError, match="`gradient_clip_val`"):
        clipping.fit(Weighing(SGD), loader())


def test_an_old_lightning_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(lightning, "__version__", "2.4.0")
    with pytest.raises(tzopt.ConfigError, match=r"lightning is 2.4.0, and tzopt needs 2"):
        make_trainer(tmp_path).fit(Module(ADAM), loader())


def test_weights_on_one_memory_stay_one_under_true_half_precision(tmp_path):
    module = Module(ADAM)
    module.net.encoder.bias.data = module.net.norm.bias.data
    make_trainer(tmp_path, precision="bf16-true").fit(module, loader())
    assert module.net.norm.bias.any() and module.net.norm.bias.equal(module.net.encoder.bias)


def test_the_averages_of_a_pruned_module_are_pruned(tmp_path):
    pruning = theirs.ModelPruning(
        "l1_unstructured", amount=0.5, use_lottery_ticket_hypothesis=False
    )
    module = Module(ADAM + "ema { decay: 0.5 }")
    trainer = make_trainer(tmp_path, more=[pruning])
    trainer.fit(module, loader())
    last = weights_of(module)
    trainer.test(module, loader(BATCHES[:1]), verbose=False)
    make_trainer(tmp_path).test(
        module, loader(BATCHES[:1]), tmp_path / "epoch=1.ckpt", verbose=False
    )
    live, loaded = module.evaluated
    assert_same(loaded, live)
    assert_same([average == 0 for average in live], [weight == 0 for weight in last])
    assert not live[0].equal(last[0])
