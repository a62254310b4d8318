"""A save at any moment loses nothing, replaces nothing good, and a load calls nothing."""

import copy
import math
import pathlib
import pickle
import random
from fractions import Fraction

import numpy
import pytest
import recommender
import torch
import torch.distributed.checkpoint as dcp
from dense import assert_same, build, make_batches, make_model, ones, push, train, weights_of, wrap
from torch import nn
from torch.distributed.checkpoint import state_dict as helpers

import tzopt

ADAM = "adam_optimizer { lr: 0.1 }"
WINDOW = "gradient_accumulation_steps: 3"
BATCHES = make_batches(6)


def pair(inside=ADAM, rest="", model=None):
    return (model := model or make_model()), build(inside, model, rest)


def carry_over(how, folder, first, second):
    both = [{"model": model, "optimizer": optimizer} for model, optimizer in (first, second)]
    if how == "tzopt":
        tzopt.save_checkpoint(folder, *first)
        tzopt.load_checkpoint(folder, *second)
    elif how == "dcp":
        dcp.save(both[0], checkpoint_id=folder)
        dcp.load(both[1], checkpoint_id=folder)
    else:
        torch.save({name: part.state_dict() for name, part in both[0].items()}, folder / "saved")
        for name, state in torch.load(folder / "saved", weights_only=True).items():
            both[1][name].load_state_dict(state)


@pytest.mark.parametrize("how", ["tzopt", "dcp", "torch"])
class TestInMidWindow:
    def test_dense_sums_and_their_weights(self, tmp_path, how):
        ends = []
        for stop in (4, None):
            model, optimizer = pair(ADAM, f"{WINDOW} grad_scaler {{}}", ones(1))
            for step in range(6):
                if step == stop:
                    resumed = pair(ADAM, f"{WINDOW} grad_scaler {{ init_scale: 4 }}", ones(1))
                    carry_over(how, tmp_path, (model, optimizer), resumed)
                    model, optimizer = resumed
                optimizer.zero_grad()
                optimizer.scale(model.w.sum() * math.sin(step), weight=step + 1).backward()
                optimizer.step()
            ends.append((model.w, optimizer.updates))
        assert_same(*ends, 0)

    def test_the_rows_of_tables(self, tmp_path, how):
        text = recommender.config_text(recommender.SPARSE["adam"], WINDOW)
        config, batches = tzopt.loads(text), recommender.make_batches(6)
        models = [recommender.make_model(config, "plain") for _ in range(2)]
        first, second = ((model, tzopt.build(config, model)) for model in models)
        recommender.train(*first, batches[:5])
        carry_over(how, tmp_path, first, second)
        recommender.train(*second, batches[5:])
        assert_same(recommender.weights_of(second[0]), recommender.trained(text, "plain", batches))


def sharded_window_through_bare_dcp(folder):
    first, second = (pair(ADAM, WINDOW, wrap(make_model(), "fsdp")) for _ in range(2))
    train(*first, BATCHES[:1])
    with pytest.warns(tzopt.ConfigWarning, match=r"(?s)1 micro-batches.*load_checkpoint"):
        carry_over("dcp", folder, first, second)
    tzopt.load_checkpoint(folder, *second)
    assert_same(train(*second, BATCHES[1:]), train(*first, BATCHES[1:]), 0)


def test_a_sharded_window_that_bare_dcp_cannot_ask_for_is_in_its_folder(two_ranks, tmp_path):
    two_ranks(sharded_window_through_bare_dcp, tmp_path)


def test_inside_the_averages_it_stores_the_trained_weights_and_leaves_the_averages_in(tmp_path):
    first, second = (pair(f"{ADAM} ema {{ decay: 0.9 }}") for _ in range(2))
    trained = train(*first, BATCHES)
    with first[1].averaged_weights():
        shown = weights_of(first[0])
        tzopt.save_checkpoint(tmp_path, *first)
        assert_same(weights_of(first[0]), shown, 0)
    tzopt.load_checkpoint(tmp_path, *second)
    assert_same(weights_of(second[0]), trained, 0)


@tzopt.register_optimizer("Interrupted")
class Interrupted(torch.optim.SGD):
    is_due = False

    def step(self):
        super().step()
        if self.is_due:
            raise KeyboardInterrupt


@pytest.mark.parametrize("ruin", ["nan", "inf", "table", "interrupted"])
def test_a_ruined_run_replaces_no_checkpoint(tmp_path, monkeypatch, ruin):
    model = nn.ModuleDict({"dense": ones(2), "table": nn.Embedding(2, 2, sparse=True)})
    tables = "sparse_optimizer { sgd_optimizer { lr: 1 } }"
    optimizer = build('custom_optimizer { type: "Interrupted" lr: 1 }', model, tables)
    tzopt.save_checkpoint(tmp_path, model, optimizer)
    if ruin == "interrupted":
        monkeypatch.setattr(Interrupted, "is_due", True)
        with pytest.raises(KeyboardInterrupt):
            push(optimizer, model.dense.w, 1.0)
    else:
        weight = model.table.weight if ruin == "table" else model.dense.w
        weight.data[1] = math.inf if ruin == "inf" else math.nan
    with pytest.raises(tzopt.CheckpointError, match="the checkpoint that is there was kept"):
        tzopt.save_checkpoint(tmp_path, model, optimizer)
    tzopt.load_checkpoint(tmp_path, model, optimizer)
    assert (model.dense.w == 1).all() and model.table.weight.isfinite().all()


def test_files_that_only_look_like_a_checkpoints_stay(tmp_path):
    (notes := tmp_path / "notes").mkdir()
    (notes / ".metadata").write_text("mine")
    with pytest.raises(tzopt.CheckpointError, match="other than a checkpoint"):
        tzopt.save_checkpoint(notes, *pair())
    dcp.save({"model": make_model()}, checkpoint_id=(run := tmp_path / "run"))
    (run / "best.distcp").write_text("mine")
    tzopt.save_checkpoint(run, *pair())
    assert (notes / ".metadata").read_text() == (run / "best.distcp").read_text() == "mine"
    assert len(list(run.iterdir())) == 3


class Touches:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


@pytest.mark.parametrize("load", [tzopt.load_checkpoint, tzopt.import_checkpoint])
@pytest.mark.parametrize("place", ["index", "extra", "groups", "model"])
def test_a_load_calls_nothing_that_the_checkpoint_names(tmp_path, load, place):
    (model, optimizer), folder, trap = pair(), tmp_path / "saved", Touches(tmp_path / "mark")
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    state["extra"] = ({"note": trap if place == "extra" else 1},)
    if place == "groups":
        state["optimizer"]["param_groups"][0]["note"] = trap
    if place == "model":
        state["model"]["norm.bias"] = trap
    dcp.save(state, checkpoint_id=folder)
    if place == "index":
        (folder / ".metadata").write_bytes(pickle.dumps(trap))
    with pytest.raises(tzopt.CheckpointError, match=r"weights_only=False|no index needs"):
        load(folder, model, optimizer)
    assert not trap.path.exists()


def test_extra_holds_the_usual_states_and_other_objects_only_on_trust(tmp_path):
    usual = {"python": random.getstate(), "torch": torch.get_rng_state(), "seen": {1, 2}}
    usual |= {"numpy": numpy.random.get_state(), "best": numpy.float32(0.5), "ids": numpy.arange(3)}
    tzopt.save_checkpoint(tmp_path, *pair(), usual)
    assert repr(tzopt.load_checkpoint(tmp_path, *pair())) == repr(usual)
    with pytest.raises(tzopt.CheckpointError, match=r"`extra`.*Fraction.*weights_only=False"):
        tzopt.save_checkpoint(tmp_path, *pair(), {"share": Fraction(1, 2)})
    tzopt.save_checkpoint(tmp_path, *pair(), {"share": Fraction(1, 2)}, weights_only=False)
    assert tzopt.load_checkpoint(tmp_path, *pair(), weights_only=False) == {"share": Fraction(1, 2)}


RENAMED = {"decoder.weight": "head.weight", "decoder.bias": "head.bias"}


class TestNames:
    @staticmethod
    def renamed_pair(text):
        model = make_model()
        model.head = model._modules.pop("decoder")
        return pair(text, model=model)

    def test_they_rename_weights_with_their_state(self, tmp_path):
        text = f"{ADAM} ema {{ decay: 0.5 }}"
        train(*(first := pair(text)), BATCHES[:2])
        tzopt.save_checkpoint(tmp_path, *first)
        tzopt.load_checkpoint(tmp_path, *(second := self.renamed_pair(text)), names=RENAMED)
        assert_same(train(*second, BATCHES), train(*first, BATCHES), 0)
        with pytest.raises(tzopt.CheckpointError, match=r"`decodr\.bias`, which the checkpoint"):
            tzopt.load_checkpoint(tmp_path, *second, names={"decodr.bias": "head.bias"})

    def test_in_an_import_too(self, tmp_path):
        theirs = torch.optim.Adam((model := make_model()).parameters(), 0.1)
        theirs.scale = lambda loss: loss
        train(model, theirs, BATCHES[:2])
        weights, state = helpers.get_state_dict(model, theirs)
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=tmp_path)
        tzopt.import_checkpoint(tmp_path, *(ours := self.renamed_pair(ADAM)), names=RENAMED)
        assert_same(train(*ours, BATCHES), train(model, theirs, BATCHES))


@pytest.mark.parametrize("option", ["grow_rows", "reset_mismatched"])
def test_an_import_keeps_the_rows_of_an_embedding_that_grew(tmp_path, option):
    theirs = torch.optim.Adam((old := nn.Embedding(3, 2)).parameters(), 0.1)
    old.weight.sum().backward()
    theirs.step()
    weights, state = helpers.get_state_dict(old, theirs)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=tmp_path)
    model, optimizer = pair(model=nn.Embedding(5, 2))
    tzopt.import_checkpoint(tmp_path, model, optimizer, restart_schedules=True, **{option: True})
    assert torch.equal(model.weight[:3], old.weight) and optimizer.updates == 0
    assert_same(optimizer.state[model.weight]["exp_avg"][:, 0], torch.tensor([0.1] * 3 + [0] * 2))


def through_torchs_helpers(options, folder):
    text = "adamw_optimizer { lr: 0.1 weight_decay: 0.1 } no_decay {} ema { decay: 0.5 }"

    def fresh():
        model = make_model()
        model.norm = nn.BatchNorm1d(5)
        return pair(text, model=wrap(model, "fsdp"))

    first, second, options = fresh(), fresh(), helpers.StateDictOptions(**options)
    batches = [batch.repeat_interleave(2, dim=0) for batch in BATCHES]  # the same on both ranks
    train(*first, batches[:2])
    first[1].zero_grad()
    saved = copy.deepcopy(helpers.get_optimizer_state_dict(*first, options=options))
    if not options.full_state_dict:
        dcp.save({"optimizer": saved}, checkpoint_id=folder)
        saved = helpers.get_optimizer_state_dict(*second, options=options)
        dcp.load({"optimizer": saved}, checkpoint_id=folder)
    second[0].load_state_dict(first[0].state_dict())
    helpers.set_optimizer_state_dict(*second, saved, options=options)
    ends = []
    for model, optimizer in first, second:
        train(model, optimizer, batches[2:])
        with optimizer.averaged_weights():
            ends.append((weights_of(model), model.norm.running_mean.clone()))
    assert_same(*ends, 0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"flatten_optimizer_state_dict": True},
        {"full_state_dict": True, "cpu_offload": True, "broadcast_from_rank0": True},
    ],
    ids=["plain", "flattened", "broadcast"],
)
def test_fsdp2_resumes_through_torchs_helpers(two_ranks, tmp_path, options):
    two_ranks(through_torchs_helpers, options, tmp_path)


@tzopt.register_optimizer("Loose")
class Loose(torch.optim.Optimizer):
    """It keeps a tensor in an attribute, another under a name, and an option called `beta2`."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "betas": (0.9, 0.99), "beta2": 0.5})
        self.total = torch.zeros(())

    @torch.no_grad()
    def step(self):
        self.total = self.total + 1
        self.state["shared"]["count"] = self.state["shared"].get("count", torch.ones(())) * 2
        for group in self.param_groups:
            rate = group["lr"] * group["betas"][1] / self.total / self.state["shared"]["count"]
            for weight in group["params"]:
                weight -= rate * weight.grad


def test_what_a_plugin_keeps_for_no_parameter_survives_a_new_rule(tmp_path):
    text = 'custom_optimizer { type: "Loose" lr: 0.1 }'
    first, second = pair(text), pair(f'{text} part_optimizers {{ module: "encoder" lr_scale: 1 }}')
    train(*first, BATCHES[:3])
    carry_over("tzopt", tmp_path, first, second)
    assert_same(train(*second, BATCHES), train(*first, BATCHES), 0)


@pytest.mark.parametrize("setting", ["lr_scale", "weight_decay", "beta1"])
def test_a_curve_that_is_removed_gives_back_the_configs_value(setting):
    text = "adamw_optimizer { lr: 0.1 weight_decay: 0.2 beta1: 0.8 }"
    old = pair(f'{text} vary {{ setting: "{setting}" segments {{ to: 0.01 size: 2 }} }}')
    train(*old, BATCHES)
    (new := pair(text)[1]).load_state_dict(old[1].state_dict())
    (group,) = new.param_groups
    assert (group["lr"], group["weight_decay"], group["betas"][0]) == (0.1, 0.2, 0.8)


def test_a_folder_from_torchs_helpers_opens_under_any_key(tmp_path):
    train(*(first := pair()), BATCHES[:2])
    weights, state = helpers.get_state_dict(*first)
    dcp.save({"net": weights, "optim": state}, checkpoint_id=tmp_path)
    tzopt.load_checkpoint(tmp_path, *(second := pair()))
    assert_same(train(*second, BATCHES), train(*first, BATCHES), 0)
