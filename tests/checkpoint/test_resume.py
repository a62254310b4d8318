"""A resumed run is the run that was never stopped."""

import copy
import json
import logging
import os
from pathlib import Path

import dense
import pytest
import recommender
import torch
import torch.distributed.checkpoint as dcp
from dense import assert_same
from recommender import SPARSE
from torch import nn
from torch.distributed.checkpoint import state_dict as helpers

import tzopt
from tzopt.catalog.sparse import SPARSE as SPARSE_SPECS

DENSE = {name: dense.optimizer_text(name, "lr: 0.05") for name in dense.BUILT_IN} | {
    "dampened": "sgd_optimizer { lr: 0.05 dampening: 0.5 }",
    "tensorflow": "adam_optimizer { lr: 0.05 eps: 0.01 eps_style: TENSORFLOW }",
    "varying": """rmsprop_optimizer { lr: 0.05 momentum: 0.9 centered: true }
        vary { setting: "momentum" start: 0 segments { to_factor: 1 size: 3 } }
        part_optimizers { module: "norm" frozen_updates: 2 clamp { max: 1 } }""",
    "custom": 'custom_optimizer { type: "NAdam" lr: 0.05 }',
}
ADAM = DENSE["adam"]
# Update 1 is inside the warmup, and update 2 on the boundary.
SCHEDULE = """joined_learning_rate {
    phases { size: 2 constant_learning_rate { warmup_size: 2 warmup_learning_rate: 0.001 } }
    phases { exponential_decay_learning_rate { decay_size: 1 decay_factor: 0.8 } } }"""
END = 5
BATCHES = dense.make_batches(END)


def dense_text(inside, rest=""):
    return f"dense_optimizer {{ {inside} }} {rest}"


def pair(inside=ADAM, rest="", model=None):
    model = model or dense.make_model()
    return model, tzopt.build(tzopt.loads(dense_text(inside, rest)), model)


def run(text, layout, start, stop, folder=None, how="tzopt"):
    """Load if `start` is not None, train up to `stop`, and save unless that is the end."""
    config = tzopt.loads(text)
    kind = recommender if config.HasField("sparse_optimizer") else dense
    model = (
        recommender.make_model(config, layout)
        if kind is recommender
        else dense.wrap(dense.make_model(), layout)
    )
    optimizer = tzopt.build(config, model)
    # DDP's own `state_dict` has a prefix that no other layout has.
    saved = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
    both = {"model": saved, "optimizer": optimizer}
    if start is not None and how == "torch":
        for name, state in torch.load(folder, weights_only=True).items():
            both[name].load_state_dict(state)
    elif start is not None and how == "dcp":
        dcp.load(both, checkpoint_id=folder)
    elif start is not None:
        assert tzopt.load_checkpoint(folder, model, optimizer) == {"step": start}
    kind.train(model, optimizer, kind.make_batches(END)[start:stop])
    if stop < END and how == "torch":
        torch.save({name: part.state_dict() for name, part in both.items()}, folder)
    elif stop < END and how == "dcp":
        dcp.save(both, checkpoint_id=folder)
    elif stop < END:
        tzopt.save_checkpoint(folder, model, optimizer, {"step": stop})
    return kind.weights_of(model)


@pytest.mark.parametrize(("stop", "how"), [(0, "dcp"), (1, "torch"), (2, "tzopt"), (3, "dcp")])
@pytest.mark.parametrize("name", DENSE)
def test_every_dense_optimizer_bit_for_bit(other_process, tmp_path, name, stop, how):
    text = dense_text(DENSE[name] + SCHEDULE)
    run(text, None, None, stop, tmp_path / "saved", how)
    resumed = other_process(run, text, None, stop, END, tmp_path / "saved", how)
    assert_same(resumed, run(text, None, None, END), 0)


@pytest.mark.parametrize(
    ("stop", "layout", "how"),
    [(0, "table_wise", "dcp"), (1, "plain", "torch"), (2, "table_wise", "tzopt")],
)
@pytest.mark.parametrize("name", SPARSE)
def test_every_sparse_optimizer_bit_for_bit(
    one_rank, other_process, tmp_path, name, stop, layout, how
):
    text = recommender.config_text(SPARSE[name] + SCHEDULE)
    run(text, layout, None, stop, tmp_path / "saved", how)
    resumed = other_process(run, text, layout, stop, END, tmp_path / "saved", how)
    assert_same(resumed, run(text, layout, None, END), 0)


@pytest.mark.parametrize("name", SPARSE)
def test_every_sparse_optimizer_from_two_ranks_to_one_and_back(one_rank, two_ranks, tmp_path, name):
    text = recommender.config_text(SPARSE[name] + SCHEDULE)
    two_ranks(run, text, "table_wise", None, 1, tmp_path)
    run(text, "data_parallel", 1, 2, tmp_path)
    last = "row_wise" if SPARSE_SPECS[name].is_row_wise else "column_wise"
    two_ranks(run, text, last, 2, 3, tmp_path)
    resumed = two_ranks(run, text, "table_wise", 3, END, tmp_path)[1]
    assert_same(resumed, run(text, "unsharded", None, END))


@pytest.mark.parametrize("name", ["rowwise_adagrad", "partial_rowwise_lamb"])
def test_column_shards_resume_bit_for_bit_and_only_as_many(one_rank, two_ranks, tmp_path, name):
    text = recommender.config_text(SPARSE[name] + SCHEDULE)
    two_ranks(run, text, "column_wise", None, 2, tmp_path, "dcp")
    resumed = two_ranks(run, text, "column_wise", 2, END, tmp_path, "dcp")
    assert_same(resumed, two_ranks(run, text, "column_wise", None, END), 0)
    assert_same(run(text, "column_wise", 2, END, tmp_path, "dcp"), resumed[0])
    with pytest.raises(tzopt.CheckpointError, match="2 column shards and now in 1, but row stat"):
        run(text, "table_wise", 2, END, tmp_path)


def test_a_rank_with_no_state_at_all(two_ranks, tmp_path):
    text = recommender.config_text(SPARSE["adagrad"])
    two_ranks(run, text, "table_wise", None, 2, tmp_path, "dcp")
    resumed = two_ranks(run, text, "table_wise", 2, END, tmp_path, "dcp")
    assert_same(resumed, two_ranks(run, text, "table_wise", None, END), 0)


def test_between_in_backward_and_at_step(one_rank, tmp_path):
    fused, ours = (
        recommender.config_text(f"{SPARSE['rowwise_adagrad']} update: {update}")
        for update in ("IN_BACKWARD", "AT_STEP")
    )
    run(fused, "table_wise", None, 1, tmp_path / "a", "dcp")
    run(ours, "table_wise", 1, 3, tmp_path / "a", "dcp")
    assert_same(
        run(fused, "table_wise", 3, END, tmp_path / "a", "dcp"), run(fused, "table_wise", None, END)
    )


@pytest.mark.parametrize("name", DENSE)
def test_every_dense_optimizer_through_state_sharding_and_fsdp(two_ranks, tmp_path, name):
    plain = dense_text(DENSE[name] + SCHEDULE + "ema {}")
    sharded = dense_text(DENSE[name] + SCHEDULE + "ema {} enable_state_sharding: true")
    two_ranks(run, sharded, "ddp", None, 1, tmp_path)
    run(plain, None, 1, 2, tmp_path)
    two_ranks(run, plain, "fsdp", 2, 3, tmp_path)
    assert_same(two_ranks(run, sharded, "ddp", 3, END, tmp_path)[1], run(plain, None, None, END))


def own_share(swap_with=None):
    _, optimizer = pair(ADAM + "enable_state_sharding: true")
    if swap_with is None:
        return optimizer.state_dict()
    with pytest.raises(tzopt.CheckpointError, match=r"only rank \d's share of 2"):
        optimizer.load_state_dict(swap_with[1 - torch.distributed.get_rank()])
    return None


def test_one_ranks_share_is_not_taken_for_the_whole(two_ranks):
    shares = two_ranks(own_share)
    two_ranks(own_share, shares)
    for share in (shares[0], dict(shares[0])):
        with pytest.raises(tzopt.CheckpointError, match="share"):
            pair()[1].load_state_dict(share)


def test_the_state_has_the_average_the_scale_and_the_epoch():
    inside = (
        ADAM + "ema { decay: 0.5 } exponential_decay_learning_rate { decay_size: 1 by_epoch: true }"
    )
    first, second = (pair(inside, "grad_scaler { growth_interval: 3 }") for _ in range(2))
    dense.train(*first, BATCHES[:4])
    first[1].end_epoch()
    for part, twin in zip(first, second, strict=True):
        twin.load_state_dict(part.state_dict())
    results = []
    for model, optimizer in (first, second):
        dense.train(model, optimizer, BATCHES[:2])
        with optimizer.averaged_weights():
            results.append(dense.weights_of(model))
        assert (optimizer.scale(torch.ones(())), optimizer.epoch) == (4 * 65536, 1)
    assert_same(*results, 0)


def test_torchs_helpers_take_no_dummy_step_and_resume():
    text = "adamw_optimizer { lr: 0.1 weight_decay: 1 } no_decay {}" + SCHEDULE
    first, second = pair(text), pair(text)
    helpers.get_state_dict(*second)
    assert second[1].updates == 0
    assert_same(dense.weights_of(second[0]), dense.weights_of(dense.make_model()), 0)
    dense.train(*first, BATCHES[:1])
    weights, state = helpers.get_state_dict(*first)
    helpers.set_state_dict(*second, model_state_dict=weights, optim_state_dict=state)
    assert_same(dense.train(*second, BATCHES), dense.train(*first, BATCHES), 0)


def test_the_config_wins_and_each_change_is_logged(tmp_path, caplog):
    run(dense_text("adam_optimizer { lr: 0.1 }"), None, None, 2, tmp_path / "a", "dcp")
    edited = """adam_optimizer { lr: 0.01 } constant_learning_rate { warmup_size: 4 }
        part_optimizers { module: "norm" lr: 0.01 }"""
    with caplog.at_level(logging.WARNING, "tzopt"):
        resumed = run(dense_text(edited), None, 2, END, tmp_path / "a", "dcp")
    assert_same(resumed, dense.by_hand(dense.adam, BATCHES, [0.1, 0.1, 0.005, 0.0075, 0.01]))
    assert "`dense` lr: 0.1 -> 0.01" in caplog.text and "schedule: none -> warm up" in caplog.text
    assert "next rate: 0.1 -> 0.005" in caplog.text and "betas" not in caplog.text


def test_an_edited_lr_that_the_schedule_is_past_is_reported():
    schedule = "manual_step_learning_rate { schedule_sizes: 1 learning_rates: 0.2 }"
    dense.train(*(first := pair(ADAM + schedule)), BATCHES)
    with pytest.warns(tzopt.ConfigWarning, match=r"a rate of its own here, 0\.2"):
        pair("adam_optimizer { lr: 0.001 }" + schedule)[1].load_state_dict(first[1].state_dict())


def test_the_users_own_scheduler_resumes_unless_the_config_changes_the_rate():
    def with_scheduler(lr):
        model, optimizer = pair(f"adam_optimizer {{ lr: {lr} }}")
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def advance(model, optimizer, scheduler, batches):
        for batch in batches:
            dense.train(model, optimizer, [batch])
            scheduler.step()

    first, same, edited = with_scheduler(0.1), with_scheduler(0.1), with_scheduler(0.001)
    advance(*first, BATCHES[:2])
    for part, twin in zip(first, same, strict=True):
        twin.load_state_dict(part.state_dict())
    with pytest.warns(tzopt.ConfigWarning, match="would bring the old rate back"):
        edited[1].load_state_dict(first[1].state_dict())
    advance(*same, BATCHES[2:])
    wanted = dense.by_hand(dense.adam, BATCHES, [0.1 * 0.5**t for t in range(END)])
    assert_same(dense.weights_of(same[0]), wanted)
    assert edited[1].learning_rates() == {"dense": 0.001}


@tzopt.register_optimizer("Lagged")
class Lagged(torch.optim.Optimizer):
    """Its state is a list that grows."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        closure and torch.enable_grad()(closure)()
        for group in self.param_groups:
            for parameter in group["params"]:
                past = self.state[parameter].setdefault("past", [])
                past.append(parameter.grad.clone())
                parameter -= group["lr"] * sum(past)


@tzopt.register_optimizer("Namesake")
class Namesake(torch.optim.Optimizer):
    """Its state has the names of tzopt's own entries."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                for gain, key in enumerate(["ema", "ema_", "keys", "started", "row_sum"], 1):
                    mean = self.state[parameter].setdefault(key, torch.zeros_like(parameter))
                    parameter -= group["lr"] * mean.lerp_(parameter.grad, gain / 10)


CLASSES = {name for name in torch.optim.__all__ if name[0].isupper()}
NEED_MORE = {"Optimizer", "LBFGS", "SparseAdam", "Muon"}  # a closure, sparse gradients, matrices


@pytest.mark.parametrize("how", ["tzopt", "dcp", "torch"])
@pytest.mark.parametrize("name", [*sorted(CLASSES - NEED_MORE), "Namesake"])
def test_any_class_resumes_whatever_it_calls_its_state(tmp_path, name, how):
    text = dense_text(f'custom_optimizer {{ type: "{name}" lr: 0.01 }} ema {{}}')
    run(text, None, None, 2, tmp_path / "saved", how)
    assert_same(run(text, None, 2, END, tmp_path / "saved", how), run(text, None, None, END), 0)


class TestStateThatGrows:
    @staticmethod
    def make(text, **options):
        model = dense.make_model()
        groups = [{"params": model.parameters(), **options}]
        return model, tzopt.build(tzopt.loads(dense_text(text)), model, params=groups)

    @staticmethod
    def train(model, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := dense.loss_of(model, BATCHES[0])).backward()
            return loss

        for _ in range(3):
            optimizer.step(closure)
        return dense.weights_of(model)

    @pytest.mark.parametrize(
        ("text", "options"),
        [
            ('custom_optimizer { type: "RMSprop" lr: 0.01 }', {"momentum": 0.9}),
            ('custom_optimizer { type: "LBFGS" lr: 0.1 params: "max_iter=2" }', {}),
            ('custom_optimizer { type: "Lagged" lr: 0.01 }', {}),
        ],
    )
    def test_a_plugin_resumes_exactly(self, tmp_path, text, options):
        first, second = self.make(text, **options), self.make(text, **options)
        self.train(*first)
        tzopt.save_checkpoint(tmp_path, *first)
        tzopt.load_checkpoint(tmp_path, *second)
        assert_same(self.train(*second), self.train(*first), 0)

    def test_a_momentum_that_a_scheduler_turns_on(self, tmp_path):
        first, second = (self.make("sgd_optimizer { lr: 0.1 momentum: 0 }") for _ in range(2))
        first[1].param_groups[0]["momentum"] = 0.9
        self.train(*first)
        tzopt.save_checkpoint(tmp_path, *first)
        with pytest.raises(tzopt.CheckpointError, match=r"momentum_buffer.*load_checkpoint"):
            dcp.load({"optimizer": second[1]}, checkpoint_id=tmp_path)
        tzopt.load_checkpoint(tmp_path, *second)
        assert_same(self.train(*second), self.train(*first), 0)

    def test_params_that_need_other_state_are_refused_beforehand(self, tmp_path):
        text = 'custom_optimizer { type: "Adam" lr: 0.1 }'
        first, second = self.make(text), self.make(text, amsgrad=True)
        self.train(*first)
        tzopt.save_checkpoint(tmp_path, *first)
        with pytest.raises(tzopt.CheckpointError, match="max_exp_avg_sq"):
            tzopt.load_checkpoint(tmp_path, *second)
        assert_same(dense.weights_of(second[0]), dense.weights_of(dense.make_model()), 0)


@pytest.mark.parametrize("keeps_state", [True, False])
def test_a_second_build_on_fused_tables_starts_afresh_or_loads_the_first(one_rank, keeps_state):
    def rebuilt(update):
        config = tzopt.loads(recommender.config_text(f"{SPARSE['adagrad']} update: {update}"))
        model, batches = recommender.make_model(config, "table_wise"), recommender.make_batches(2)
        recommender.train(model, old := tzopt.build(config, model), batches)
        new = tzopt.build(config, model)
        if keeps_state:
            new.load_state_dict(old.state_dict())
        recommender.train(model, new, batches)
        return recommender.weights_of(model)

    assert_same(rebuilt("IN_BACKWARD"), rebuilt("AT_STEP"))


def updates_after_torchs_helper():
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2, bias=False))
    _, optimizer = pair(ADAM + "enable_state_sharding: true", model=model)
    helpers.get_optimizer_state_dict(model, optimizer)
    return optimizer.updates


def test_a_rank_that_holds_no_state_takes_no_dummy_step(two_ranks):
    assert two_ranks(updates_after_torchs_helper) == [0, 0]


def wider():
    model = dense.make_model()
    model.decoder = nn.Linear(5, 2)
    return model


def shorter():
    model = dense.make_model()
    del model.decoder
    return model


def longer():
    return dense.make_model().append(nn.PReLU())


class TestMismatches:
    @pytest.fixture
    def saved(self, tmp_path):
        model, optimizer = pair()
        dense.train(model, optimizer, BATCHES[:2])
        tzopt.save_checkpoint(tmp_path, model, optimizer)
        return optimizer.state_dict()

    @pytest.mark.parametrize(
        ("rule", "make_model", "words"),
        [
            (
                'module: "norm" adamw_optimizer { lr: 1 }',
                None,
                "`norm.bias`.*adam, now dense adamw",
            ),
            ('module: "norm" adam_optimizer { lr: 1 amsgrad: true }', None, "max_exp_avg_sq"),
            (None, shorter, "`decoder.weight`: in the checkpoint, but not"),
            (None, wider, r"`decoder.weight`: saved with shape \[1, 5\], now \[2, 5\]"),
            (None, longer, "`3.weight`.*not in the checkpoint"),
        ],
    )
    def test_a_load_is_all_or_nothing(self, saved, tmp_path, rule, make_model, words):
        text = ADAM + (f"part_optimizers {{ {rule} }}" if rule else "")
        model, optimizer = pair(text, model=make_model and make_model())
        before = dense.weights_of(model)
        with pytest.raises(tzopt.CheckpointError, match=words):
            optimizer.load_state_dict(saved)
        with pytest.raises(tzopt.CheckpointError, match=words):
            tzopt.load_checkpoint(tmp_path, model, optimizer)
        assert_same(dense.weights_of(model), before, 0)
        assert optimizer.updates == 0
        assert not any(t.any() for entry in optimizer.state.values() for t in entry.values())

    def test_bare_dcp_raises_afterwards_over_names_that_it_dropped(self, saved, tmp_path):
        _, optimizer = pair(model=shorter())
        with pytest.raises(tzopt.CheckpointError, match=r"decoder\.weight"):
            dcp.load({"optimizer": optimizer}, checkpoint_id=tmp_path)

    def test_only_what_differs_starts_afresh_when_asked(self, saved, tmp_path):
        model, optimizer = pair(ADAM + "ema {}", model=wider())
        tzopt.load_checkpoint(tmp_path, model, optimizer, reset_mismatched=True)
        kept, fresh = optimizer.state[model.encoder.weight], optimizer.state[model.decoder.weight]
        assert torch.equal(kept["exp_avg"], saved["state"]["encoder.weight"]["exp_avg"])
        assert (optimizer.updates, kept["step"], fresh["step"]) == (2, 2, 0)

    def test_a_newer_format_a_foreign_state_and_a_damaged_one(self, saved):
        _, optimizer = pair()
        with pytest.raises(tzopt.CheckpointError, match="no manifest"):
            optimizer.load_state_dict(dense.adam(dense.make_model()).state_dict())
        del saved["state"]["norm.bias"]["exp_avg"]
        with pytest.raises(tzopt.CheckpointError, match=r"norm\.bias\.exp_avg"):
            optimizer.load_state_dict(saved)
        group = saved["param_groups"][0]
        group["manifest"] = json.dumps(json.loads(group["manifest"]) | {"format": 4})
        with pytest.raises(tzopt.CheckpointError, match="format 4"):
            optimizer.load_state_dict(saved)
        assert not optimizer.state[optimizer.param_groups[0]["params"][0]]["exp_avg"].any()

    def test_a_truncated_file(self, saved, tmp_path):
        os.truncate(next(tmp_path.glob("*.distcp")), 100)
        with pytest.raises(tzopt.CheckpointError, match="cut short"):
            tzopt.load_checkpoint(tmp_path, *pair())


def test_a_table_that_starts_afresh_counts_its_own_steps_beside_an_old_one(one_rank):
    def resumed(placement):
        rule = 'table_optimizers { table: "user" frozen: true }'
        saved = None
        for text in (SPARSE["adam"] + rule, SPARSE["adam"]):
            config = tzopt.loads(recommender.config_text(text))
            optimizer = tzopt.build(config, model := recommender.make_model(config, placement))
            if saved:
                optimizer.load_state_dict(saved, reset_mismatched=True)
            recommender.train(model, optimizer, recommender.make_batches(2))
            saved = optimizer.state_dict()
        return recommender.weights_of(model)

    assert_same(resumed("table_wise"), resumed("plain"))  # one block of rows, against three


@pytest.mark.parametrize("how", ["state_dict", "folder"])
def test_a_load_spares_a_state_dict_that_is_still_held(tmp_path, how):
    model, optimizer = pair(ADAM + "ema {}")
    tzopt.save_checkpoint(tmp_path, model, optimizer)
    start = copy.deepcopy(optimizer.state_dict())
    dense.train(model, optimizer, BATCHES[:3])
    held = optimizer.state_dict()
    expected = copy.deepcopy(held["state"])
    if how == "folder":
        tzopt.load_checkpoint(tmp_path, model, optimizer)
    else:
        optimizer.load_state_dict(start)
    optimizer.load_state_dict(held)
    assert_same(optimizer.state_dict()["state"], expected, 0)


def test_a_held_state_dict_whose_tables_were_overwritten_is_refused():
    config = tzopt.loads(recommender.config_text(SPARSE["adagrad"]))
    optimizer = tzopt.build(config, recommender.make_model(config, "plain"))
    held = optimizer.state_dict()
    optimizer.load_state_dict(held)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.load_state_dict(held)
    optimizer.load_state_dict(copy.deepcopy(held))
    with pytest.raises(tzopt.CheckpointError, match="deepcopy"):
        optimizer.load_state_dict(held)


FORMAT_1 = Path(__file__).parents[1] / "released/format_1/recommender"
FORMAT_1_CONFIG = f"""
    sparse_optimizer {{ {SPARSE["adam"]} {SCHEDULE}
        table_optimizers {{ table: "tag" {SPARSE["rowwise_adagrad"]} }} }}
    dense_optimizer {{ {ADAM} {SCHEDULE} ema {{}} }}
    grad_scaler {{}}"""


@pytest.mark.parametrize(("name", "how"), [("state.pt", "torch"), ("checkpoint", "tzopt")])
def test_format_1_loads_for_good(name, how):
    """Written after two updates by the first release. Never write these files again."""
    resumed = run(FORMAT_1_CONFIG, "plain", 2, END, FORMAT_1 / name, how)
    assert_same(resumed, run(FORMAT_1_CONFIG, "plain", None, END))


def test_names_that_are_digits_are_not_taken_for_places_in_the_groups():
    rule = 'part_optimizers { module: "0" lr_scale: 2 }'
    models = [nn.ParameterList(torch.ones(2) for _ in range(3)) for _ in range(2)]
    first, second = (pair(f"{ADAM} {rule}", model=model)[1] for model in models)
    for index, weight in enumerate(models[0]):
        weight.grad = torch.full((2,), 10.0 * index)
    first.step()
    second.load_state_dict(first.state_dict())
    found = [second.state[weight]["exp_avg"][0].item() for weight in models[1]]
    assert found == pytest.approx([0, 1, 2])
