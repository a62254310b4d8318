"""What `LightningCallback` does beyond ending epochs: averages, modes, logs and checkpoints."""

import copy
import os

import lightning
import pytest
import torch
from dense import adam, assert_same, by_hand, loss_of, make_batches, make_model, weights_of
from ranks import rank_and_size

import tzopt

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory .* is not empty")

BATCHES = make_batches(3)
ADAM = "adam_optimizer { lr: 0.1 }"


class Module(lightning.LightningModule):
    def __init__(self, optimizer):
        super().__init__()
        self.net, self.optimizer_or_text, self.evaluated = make_model(), optimizer, []

    def training_step(self, batch, index):
        rank, size = rank_and_size()
        return loss_of(self.net, batch[rank::size])

    def test_step(self, batch, index):
        self.evaluated.append(weights_of(self))

    def configure_optimizers(self):
        if callable(self.optimizer_or_text):
            return self.optimizer_or_text(self)
        return tzopt.build(tzopt.loads(f"dense_optimizer {{ {self.optimizer_or_text} }}"), self)


class Validating(Module):
    validation_step = Module.test_step


def loader(batches=BATCHES):
    return torch.utils.data.DataLoader(batches, None)


def make_trainer(folder, epochs=2, is_ours=True, **arguments):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    callbacks = [saver, tzopt.LightningCallback()] if is_ours else [saver]
    quiet = {"logger": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    return lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, callbacks=callbacks, **quiet | arguments
    )


@pytest.mark.filterwarnings("ignore:.*does not have many workers")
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


@pytest.mark.filterwarnings("ignore:.*does not have many workers")
def test_validation_feeds_a_plateau_its_metric(tmp_path):
    module = Stalling(ADAM + 'plateau_learning_rate { metric: "auc" patience: 0 factor: 0.5 }')
    make_trainer(tmp_path, 3, num_sanity_val_steps=1).fit(module, loader(), loader())
    assert_same(weights_of(module), by_hand(adam, BATCHES * 3, [0.1] * 6 + [0.05] * 3))
    with pytest.warns(tzopt.ConfigWarning, match="(?s)no `val_loss`.*`metric` to one of `auc`"):
        module = Stalling(ADAM + "plateau_learning_rate {}")
        make_trainer(tmp_path, 1).fit(module, loader(), loader())


def test_it_logs_the_metrics(tmp_path):
    logger = lightning.pytorch.loggers.CSVLogger(tmp_path, name="", version="")
    warmup = Module(ADAM + "constant_learning_rate { warmup_size: 4 }")
    make_trainer(tmp_path, 1, logger=logger, log_every_n_steps=1).fit(warmup, loader())
    header, *rows = (line.split(",") for line in (tmp_path / "metrics.csv").read_text().split())
    assert [float(row[header.index("lr/dense")]) for row in rows] == [0, 0.025, 0.05]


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
