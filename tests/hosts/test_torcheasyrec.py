"""TorchEasyRec's daily job, against its trainer's wiring of TorchRec and its folders."""

import json
import re

import dense
import pytest
import recommender
import torch
import torch.distributed.checkpoint as dcp
from optional import need_torchrec
from recommender import assert_same, train, weights_of
from torch import nn, optim

import tzopt
from tzopt.hosts import torcheasyrec

BATCHES = recommender.make_batches(6)
HALVING = "exponential_decay_learning_rate { decay_size: 2 decay_factor: 0.5 }"


def pipeline(sparse="adagrad_optimizer { lr: 0.1 }", dense="", rest="", overrides=()):
    blocks = f"sparse_optimizer {{ {sparse} }}" if sparse else ""
    blocks += f" dense_optimizer {{ adam_optimizer {{ lr: 0.05 }} {dense} }}"
    return tzopt.loads(f"train_config {{ {blocks} {rest} }}", overrides)


def port(config, placement):
    model = recommender.make_model(config, placement)
    return model, torcheasyrec.build(config, model)


def stock(name, placement):
    return recommender.hand_wired(name, placement, lambda p: optim.Adam(p, 0.05))


def save(folder, model, optimizer):
    dcp.save(model.state_dict(), checkpoint_id=folder / "model")
    dcp.save(optimizer.state_dict(), checkpoint_id=folder / "optimizer")
    if averages := getattr(optimizer, "dense_ema", None):
        dcp.save(averages.state_dict(), checkpoint_id=folder / "dense_ema")
    return str(folder)


def goes_there_and_back(name, placement, folder):
    theirs, plain = stock(name, placement)
    train(theirs, plain, BATCHES[:2])
    ours, optimizer = port(pipeline(f"{name}_optimizer {{ lr: 0.1 }}"), placement)
    optimizer.restore(save(folder / "model.ckpt-1", theirs, plain), fine_tune=False)
    train(ours, optimizer, BATCHES[2:4])
    save(folder / "model.ckpt-3", ours, optimizer)

    back, plain_again = stock(name, placement)
    train(back, plain_again, BATCHES[:1])  # as the trainer does, to have state to load into
    for part, holder in (("model", back), ("optimizer", plain_again)):
        dcp.load(state := holder.state_dict(), checkpoint_id=folder / "model.ckpt-3" / part)
        holder.load_state_dict(state)
    train(back, plain_again, BATCHES[4:])
    train(theirs, plain, BATCHES[2:])
    assert_same(weights_of(back), weights_of(theirs))


@pytest.mark.parametrize(
    ("name", "placement"),
    [
        ("adagrad", "table_wise"),
        ("rowwise_adagrad", "row_wise"),
        ("rowwise_adagrad", "column_wise"),
    ],
)
def test_a_run_goes_from_stock_to_the_port_and_back(two_ranks, tmp_path, name, placement):
    two_ranks(goes_there_and_back, name, placement, tmp_path)


def resumes_in_mid_window(name, folder):
    placement = {"user": "table_wise", "item": "row_wise", "tag": "data_parallel"}
    text = recommender.config_text(recommender.SPARSE[name], "gradient_accumulation_steps: 3")
    model, optimizer = port(config := tzopt.loads(text), placement)
    train(model, optimizer, BATCHES[:4])
    path = save(folder / "model.ckpt-3", model, optimizer)
    model, optimizer = port(config, placement)
    optimizer.restore(path, fine_tune=False)
    train(model, optimizer, BATCHES[4:])
    windows = [[sample for batch in BATCHES[at : at + 3] for sample in batch] for at in (0, 3)]
    assert_same(weights_of(model), recommender.expected(recommender.SPARSE[name], windows))


@pytest.mark.parametrize("name", ["adagrad", "partial_rowwise_adam"])
def test_a_stop_in_mid_window_loses_nothing(two_ranks, tmp_path, name):
    two_ranks(resumes_in_mid_window, name, tmp_path)


def test_the_warning_of_a_data_parallel_table_has_the_rule_that_keeps_its_training(one_rank):
    need_torchrec()
    placement = {"user": "table_wise", "item": "table_wise", "tag": "data_parallel"}
    with pytest.warns(tzopt.ConfigWarning, match="data-parallel `tag`") as caught:
        port(pipeline(dense=HALVING), placement)
    rule = re.search(r"`table_optimizers (.*)`", str(caught.pop(tzopt.ConfigWarning).message))[1]
    config = pipeline(dense=HALVING, overrides=[f"sparse_optimizer.table_optimizers[0]={rule}"])
    ours, optimizer = port(config, placement)
    theirs, plain = stock("adagrad", placement)
    for batch in range(4):  # the same rows each time, since torch's Adam moves the others too
        plain.param_groups[-1]["lr"] = 0.05 * 0.5 ** (batch // 2)
        train(theirs, plain, BATCHES[:1])
        train(ours, optimizer, BATCHES[:1])
    assert_same(weights_of(ours), weights_of(theirs), 1e-4)


def small(table="item", rows=4, width=1, sparse="rowwise_adagrad_optimizer { lr: 0.1 }", **more):
    torch.manual_seed(rows + width + len(table))
    model = nn.ModuleDict({table: nn.Embedding(rows, 2, sparse=True), "head": nn.Linear(2, width)})
    return model, torcheasyrec.build(pipeline(sparse, **more), model)


def fit(model, optimizer, times):
    table, head = model.values()
    for _ in range(times):
        optimizer.zero_grad()
        head(table(torch.tensor([0, 3]))).square().sum().backward()
        optimizer.step()


def param_map(folder, text):
    (folder / "map").write_text(text)
    return str(folder / "map")


def test_a_table_that_grew_under_a_new_name_trains_on_with_its_state(tmp_path):
    old, optimizer = small()
    fit(old, optimizer, 2)
    path = save(tmp_path / "model.ckpt-1", old, optimizer)
    fit(old, optimizer, 2)
    new, optimizer = small("goods", rows=6)
    added = new["goods"].weight[4:].clone()
    optimizer.restore(path, param_map(tmp_path, "goods.weight item.weight\n"), fine_tune=True)
    fit(new, optimizer, 2)
    assert_same(new["goods"].weight, torch.cat([old["item"].weight, added]), 0)


def test_a_later_resume_does_not_apply_the_map_again(tmp_path):
    old, optimizer = small("goods")
    path = save(tmp_path / "model.ckpt-0", old, optimizer)
    new, optimizer = small("goods")
    nn.init.zeros_(new["goods"].weight)
    optimizer.restore(path, param_map(tmp_path, "goods.weight item.weight"), fine_tune=False)
    assert_same(new["goods"].weight, old["goods"].weight, 0)


def test_a_map_that_is_wrong_is_refused_or_reported(tmp_path, caplog):
    model, optimizer = small()
    path = save(tmp_path / "model.ckpt-0", model, optimizer)
    with pytest.raises(tzopt.CheckpointError, match="map:2: write a weight's name"):
        optimizer.restore(path, param_map(tmp_path, "\nitem.weight"), fine_tune=True)
    with pytest.raises(tzopt.CheckpointError, match="`fine_tune_ckpt_param_map` cannot be read"):
        optimizer.restore(path, str(tmp_path / "absent"), fine_tune=True)
    optimizer.restore(path, param_map(tmp_path, "item.weight itme.weight"), fine_tune=True)
    assert "the checkpoint has no `itme.weight`" in caplog.text


def test_a_wider_layer_starts_from_what_fits_of_the_saved_one(tmp_path, caplog):
    old, optimizer = small()
    path = save(tmp_path / "model.ckpt-0", old, optimizer)
    new, optimizer = small(width=3)
    added = new["head"].weight[1:].clone()
    optimizer.restore(path, fine_tune=True)
    assert_same(new["head"].weight, torch.cat([old["head"].weight, added]), 0)
    assert "as fits in `head.weight`, `head.bias`" in caplog.text


@pytest.mark.parametrize("ignore_optimizer", [False, True])
@pytest.mark.parametrize(("fine_tune", "rate"), [(False, 0.0125), (True, 0.05)])
def test_the_averages_always_load_and_only_fine_tuning_restarts_the_schedules(
    tmp_path, caplog, fine_tune, rate, ignore_optimizer
):
    old, optimizer = small(dense=f"{HALVING} ema {{ decay: 0.5 }}")
    average = None
    for _ in range(4):
        fit(old, optimizer, 1)
        weight = old["head"].weight.detach().clone()
        average = weight if average is None else (average + weight) / 2
    path = save(tmp_path / "model.ckpt-3", old, optimizer)
    new, optimizer = small(dense=f"{HALVING} ema {{ decay: 0.5 }}")
    optimizer.restore(path, fine_tune=fine_tune, ignore_optimizer=ignore_optimizer)
    assert optimizer.learning_rates()["dense"] == rate and "next rate" not in caplog.text
    assert optimizer.state[new["head"].weight]["exp_avg"].any() != ignore_optimizer
    assert optimizer.dense_ema.state_dict()["__n_averaged__"] == 4
    with optimizer.dense_ema.average_parameters():
        assert_same(new["head"].weight, average)


def test_a_stock_folder_without_a_step_count_resumes_at_the_batch_in_its_name(tmp_path):
    model = dense.make_model()
    dcp.save(model.state_dict(), checkpoint_id=tmp_path / "model.ckpt-5" / "model")
    state = {name: {"momentum_buffer": torch.ones_like(p)} for name, p in model.named_parameters()}
    dcp.save({"state": state}, checkpoint_id=tmp_path / "model.ckpt-5" / "optimizer")
    block = f"dense_optimizer {{ sgd_optimizer {{ lr: 1 }} {HALVING} }}"
    config = tzopt.loads(f"train_config {{ {block} gradient_accumulation_steps: 2 }}")
    optimizer = torcheasyrec.build(config, model)
    optimizer.restore(str(tmp_path / "model.ckpt-5"), fine_tune=False)
    assert (optimizer.updates, optimizer.learning_rates()) == (3, {"dense": 0.5 ** (7 // 2)})


def test_an_epoch_that_ended_after_the_save_counts(tmp_path):
    model, optimizer = small()
    path = save(tmp_path, model, optimizer)
    (tmp_path / "dataloader_state.json").write_text(json.dumps({"__epochs_completed__": 1}))
    optimizer.restore(path, fine_tune=False)
    assert optimizer.epoch == 1


@pytest.mark.parametrize("accumulation", [1, 2])
def test_summaries_after_a_step_see_its_gradients(accumulation):
    model, optimizer = small(rest=f"gradient_accumulation_steps: {accumulation}")
    model["head"](torch.tensor([2.0, 3.0])).backward()
    optimizer.step()
    assert optimizer.params.keys() == {"item.weight", "head.weight", "head.bias"}
    assert optimizer.params["head.weight"].grad.tolist() == [[2, 3]]
