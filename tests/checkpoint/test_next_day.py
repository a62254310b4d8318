"""Training goes on the next day: with the schedule begun again, more rows, or the weights alone."""

import dense
import pytest
import recommender
import torch
from dense import assert_same
from recommender import SPARSE
from torch import nn

import tzopt

BATCHES = dense.make_batches(8)
ADAMW = "adamw_optimizer { lr: 0.05 weight_decay: 0.1 }"


def pair(inside, rest=""):
    model = dense.make_model()
    return model, dense.build(inside, model, rest)


@pytest.mark.parametrize("how", ["folder", "state_dict"])
def test_a_restart_keeps_moments_and_averages_and_begins_the_schedule_again(tmp_path, how):
    theirs = dense.make_model()
    plain = torch.optim.AdamW(theirs.parameters(), 0.05, weight_decay=0.1)
    ema = torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)
    averaged = torch.optim.swa_utils.AveragedModel(theirs, multi_avg_fn=ema)
    for day in (BATCHES[:4], BATCHES[4:]):
        plain.param_groups[0]["lr"] = 0.05
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(plain, 4)
        for batch in day:
            plain.zero_grad()
            dense.loss_of(theirs, batch).backward()
            plain.step()
            scheduler.step()
            averaged.update_parameters(theirs)

    text = f"{ADAMW} cosine_annealing_learning_rate {{}} ema {{ decay: 0.5 }}"
    (first, yesterday), (model, today) = (pair(text, "num_steps: 4") for _ in range(2))
    dense.train(first, yesterday, BATCHES[:4])
    yesterday.end_epoch()
    if how == "folder":
        tzopt.save_checkpoint(tmp_path, first, yesterday)
        tzopt.load_checkpoint(tmp_path, model, today, restart_schedules=True)
    else:
        model.load_state_dict(first.state_dict())
        today.load_state_dict(yesterday.state_dict(), restart_schedules=True)
    assert (today.updates, today.epoch) == (0, 0)
    assert_same(dense.train(model, today, BATCHES[4:]), dense.weights_of(theirs))
    with today.averaged_weights():
        assert_same(dense.weights_of(model), dense.weights_of(averaged))


@pytest.mark.parametrize(
    ("fields", "rest"),
    [("T_max: 4", ""), ("", "num_steps: 4"), ("min_learning_rate: 1e-3", "num_steps: 4")],
)
def test_going_on_with_a_schedule_that_is_over_names_the_remedy(fields, rest):
    text = f"{ADAMW} cosine_annealing_learning_rate {{ {fields} }}"
    (first, yesterday), (model, today) = pair(text, rest), pair(text, rest)
    dense.train(first, yesterday, BATCHES[:4])
    today.load_state_dict(yesterday.state_dict())
    with pytest.warns(tzopt.ConfigWarning, match="restart_schedules=True"):
        dense.train(model, today, BATCHES[4:5])


def grown_and_always_large(text, placement, folder):
    """Rows that nothing looks up are as new, so a table that was large all along must agree."""
    config, batches = tzopt.loads(text), recommender.make_batches(4)
    for sample in batches[3]:
        sample["u"].append((recommender.ROWS + 3, 1.0))
    ends = []
    for first_rows in (recommender.ROWS, recommender.ROWS + 5):
        with pytest.MonkeyPatch.context() as patch:
            start = {n: torch.cat([w, w[:5] / 2]) for n, w in recommender.start_weights().items()}
            start["head"] = start["head"][:1]
            for rows, day in ((first_rows, batches[:2]), (len(start["user"]), batches[2:])):
                patch.setattr(recommender, "ROWS", rows)
                patch.setattr(recommender, "start_weights", lambda start=start: start)
                model = recommender.make_model(config, placement)
                optimizer = tzopt.build(config, model)
                if day[0] is batches[2]:
                    tzopt.load_checkpoint(folder, model, optimizer, grow_rows=True)
                recommender.train(model, optimizer, day)
                tzopt.save_checkpoint(folder, model, optimizer)
            ends.append(recommender.weights_of(model))
    return ends


@pytest.mark.parametrize("name", ["adagrad", "rowwise_adagrad", "partial_rowwise_adam"])
@pytest.mark.parametrize("placement", ["plain", "row_wise", "column_wise", "data_parallel"])
def test_grown_tables_keep_their_rows_and_start_the_new_ones(two_ranks, tmp_path, name, placement):
    text = recommender.config_text(SPARSE[name])
    for grown, always_large in two_ranks(grown_and_always_large, text, placement, tmp_path):
        assert_same(grown, always_large)


def tied(rows, dtype=torch.float32):
    model = nn.Sequential(nn.Embedding(rows, 4), nn.Linear(4, rows, bias=False)).to(dtype)
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("name", dense.BUILT_IN)
def test_a_dense_embedding_grows_with_its_state_average_and_master(tmp_path, name):
    text = f"{name}_optimizer {{ lr: 0.1 }} ema {{}} half_precision: MASTER_WEIGHTS"
    small, large = tied(3, torch.bfloat16), tied(5, torch.bfloat16)
    old, new = dense.build(text, small), dense.build(text, large)
    dense.push(old, small[0].weight, 0.5, times=2)
    tzopt.save_checkpoint(tmp_path, small, old)
    start = {key: t.clone() for key, t in new.state_dict()["state"]["0.weight"].items()}
    tzopt.load_checkpoint(tmp_path, large, new, grow_rows=True)
    assert_same(large[0].weight[:3], small[0].weight, 0)
    assert_same(large[0].weight[3:].float(), start["ema"][3:], 0)
    for key, saved in old.state_dict()["state"]["0.weight"].items():
        has_rows = saved.shape != start[key].shape
        expected = torch.cat([saved, start[key][3:]]) if has_rows else saved
        assert_same(new.state_dict()["state"]["0.weight"][key], expected, 0)


def test_what_cannot_grow_is_refused_and_what_can_is_told_how(tmp_path):
    def load(text, model, **arguments):
        tzopt.load_checkpoint(tmp_path, model, dense.build(text, model), **arguments)

    plugin, small, large = 'custom_optimizer { type: "NAdam" lr: 0.1 }', tied(3), tied(5)
    tzopt.save_checkpoint(tmp_path, small, dense.build(plugin, small))
    with pytest.raises(tzopt.CheckpointError, match="grow_rows=True"):
        tzopt.load_checkpoint(tmp_path, large, None)
    with pytest.raises(tzopt.CheckpointError, match=r"\[3, 4\], now \[2, 4\]\n"):
        load(plugin, tied(2), grow_rows=True)
    with pytest.raises(tzopt.CheckpointError, match="custom_optimizer"):
        load(plugin, large, grow_rows=True)
    load(plugin, large, grow_rows=True, reset_mismatched=True)
    assert torch.equal(large[0].weight[:3], small[0].weight)


def test_the_weights_alone_load_whatever_the_optimizer_was(tmp_path):
    first, optimizer = pair(ADAMW)
    weights, model = dense.train(first, optimizer, BATCHES), torch.compile(dense.make_model())
    tzopt.save_checkpoint(tmp_path, first, optimizer, extra={"day": 1})
    assert tzopt.load_checkpoint(tmp_path, model, None) == {"day": 1}
    assert_same(dense.weights_of(model), weights, 0)


def test_yesterdays_unfinished_window_joins_the_first_update_and_shifts_no_other():
    text = "sgd_optimizer { lr: 1 momentum: 0 } linear_decay_learning_rate {}"
    model = dense.ones(1)
    yesterday, today, resumed = (
        dense.build(text, model, "num_steps: 8 gradient_accumulation_steps: 4") for _ in range(3)
    )
    dense.push(yesterday, model.w, 7.0, 3)
    today.load_state_dict(yesterday.state_dict(), restart_schedules=True)
    dense.push(today, model.w, 14.0, 2)
    resumed.load_state_dict(today.state_dict())
    dense.push(resumed, model.w, 14.0, 6)
    assert resumed.updates == 2
    assert model.w.item() == pytest.approx(1 - (3 * 7 + 4 * 14) / 7 - 0.5 * 14)


@pytest.mark.parametrize("order", [("old", "new"), ("new", "old")])
def test_a_renamed_weight_displaces_the_one_that_was_saved_under_its_new_name(tmp_path, order):
    text = "adagrad_optimizer { lr: 0.1 } ema {}"
    first = nn.ModuleDict({name: dense.ones(1) for name in order})
    optimizer = dense.build(text, first)
    (2 * first.old.w - 3 * first.new.w).sum().backward()
    optimizer.step()
    tzopt.save_checkpoint(tmp_path, first, optimizer)
    optimizer = dense.build(text, model := nn.ModuleDict({"new": dense.ones(1)}))
    with pytest.raises(tzopt.CheckpointError, match="keep one"):
        tzopt.load_checkpoint(
            tmp_path, model, optimizer, names=dict.fromkeys(["old.w", "new.w"], "new.w")
        )
    tzopt.load_checkpoint(tmp_path, model, optimizer, names={"old.w": "new.w"})
    state = optimizer.state[model.new.w]
    assert [t.item() for t in (model.new.w, state["ema"], state["sum"])] == pytest.approx(
        [0.9, 0.9, 4]
    )
