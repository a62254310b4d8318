"""A run that switches to tzopt goes on as it would have without."""

import copy
import json

import dense
import pytest
import recommender
import torch
import torch.distributed.checkpoint as dcp
from dense import assert_same
from recommender import SPARSE
from torch import nn, optim
from torch.distributed.checkpoint import state_dict as helpers

import tzopt

BATCHES = dense.make_batches(6)
COSINE = "cosine_annealing_learning_rate { T_max: 10 }"
ADAM = "adam_optimizer { lr: 0.05 }"
PAIRS = {
    "sgd_optimizer { lr: 0.05 }": lambda p: optim.SGD(p, 0.05, momentum=0.9),
    "sgd_optimizer { lr: 0.05 dampening: 0.5 }": lambda p: optim.SGD(p, 0.05, 0.9, 0.5),
    "sgd_optimizer { lr: 0.05 momentum: 0 }": lambda p: optim.SGD(p, 0.05),
    "adagrad_optimizer { lr: 0.05 }": lambda p: optim.Adagrad(p, 0.05),
    "adam_optimizer { lr: 0.05 amsgrad: true }": lambda p: optim.Adam(p, 0.05, amsgrad=True),
    "adadelta_optimizer { lr: 0.05 rho: 0.9 eps: 1e-6 }": lambda p: optim.Adadelta(p, 0.05),
    "rmsprop_optimizer { lr: 0.05 alpha: 0.99 eps: 1e-8 }": lambda p: optim.RMSprop(p, 0.05),
    'custom_optimizer { type: "NAdam" lr: 0.05 }': lambda p: optim.NAdam(p, 0.05),
}


def fit(model, optimizer, batches, scheduler=None):
    rank, size = dense.rank_and_size()
    for batch in batches:
        optimizer.zero_grad()
        dense.loss_of(model, batch[rank::size]).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return dense.weights_of(model)


def after_three_steps(make=lambda parameters: optim.Adam(parameters, 0.05)):
    model = dense.make_model()
    fit(model, optimizer := make(model.parameters()), BATCHES[:3])
    return model, optimizer


def logged(caplog):
    return "\n".join(record.getMessage() for record in caplog.records if record.name == "tzopt")


@pytest.mark.parametrize("how", ["live", "dict", "helper", "folder", "helper's folder"])
@pytest.mark.parametrize("text", PAIRS)
def test_plain_torch_goes_on_unbroken(tmp_path, caplog, text, how):
    def plain_run(batches):
        model = dense.make_model()
        optimizer = PAIRS[text](model.parameters())
        fit(model, optimizer, batches, optim.lr_scheduler.CosineAnnealingLR(optimizer, 10))
        return model, optimizer

    model, plain = plain_run(BATCHES[:3])
    updates, state = 3 if text.startswith("sgd") else None, plain.state_dict()
    if "helper" in how:
        state = helpers.get_optimizer_state_dict(model, plain)
    if "folder" in how:
        dcp.save({"app": {"model": model.state_dict(), "optim": state}}, checkpoint_id=tmp_path)
        optimizer = dense.build(text + COSINE, model := dense.make_model())
        tzopt.import_checkpoint(tmp_path, model, optimizer, updates)
    else:
        optimizer = dense.build(text + COSINE, model)
        optimizer.import_state(plain if how == "live" else state, updates)
    assert optimizer.updates == 3 and logged(caplog) == ""
    assert_same(fit(model, optimizer, BATCHES[3:]), dense.weights_of(plain_run(BATCHES)[0]))


def test_a_plugin_brings_what_it_keeps_in_its_groups():
    prodigy = pytest.importorskip("prodigyopt").Prodigy
    tzopt.register_optimizer("ImportedProdigy")(prodigy)
    theirs, plain = after_three_steps(prodigy)
    ours = copy.deepcopy(theirs)
    optimizer = dense.build('custom_optimizer { type: "ImportedProdigy" lr: 1 }', ours)
    optimizer.import_state(plain.state_dict())
    assert_same(fit(ours, optimizer, BATCHES[3:]), fit(theirs, plain, BATCHES[3:]), 1e-9)


def test_transformers_adafactor_and_an_fp32_state_for_master_weights():
    adafactor = pytest.importorskip("transformers").Adafactor
    theirs, plain = after_three_steps(lambda p: adafactor(p, 0.05, relative_step=False))
    optimizer = dense.build(
        "adafactor_optimizer { lr: 0.05 scale_parameter: true }", ours := copy.deepcopy(theirs)
    )
    optimizer.import_state(plain.state_dict())
    assert_same(fit(ours, optimizer, BATCHES[3:]), fit(theirs, plain, BATCHES[3:]))

    theirs, plain = after_three_steps()
    optimizer = dense.build(f"{ADAM} half_precision: MASTER_WEIGHTS", ours.bfloat16())
    optimizer.import_state(plain.state_dict())
    assert_same(
        optimizer.state[ours.norm.bias]["exp_avg"], plain.state[theirs.norm.bias]["exp_avg"], 0
    )


def test_groups_need_names_and_a_parameter_that_never_had_a_gradient_needs_no_state():
    theirs = dense.make_model()
    theirs.unused = nn.Parameter(torch.ones(2))
    names = sorted(dict(theirs.named_parameters()), key=lambda name: "bias" in name)
    ordered = [theirs.get_parameter(name) for name in names]
    plain = optim.Adam([{"params": ordered[:4]}, {"params": ordered[4:]}], 0.05)
    fit(theirs, plain, BATCHES[:3])
    optimizer = dense.build(ADAM, ours := copy.deepcopy(theirs))
    with pytest.raises(tzopt.CheckpointError, match="Give `names`"):
        optimizer.import_state(plain.state_dict())
    optimizer.import_state(plain.state_dict(), names=[f"module.{name}" for name in names])
    assert_same(fit(ours, optimizer, BATCHES[3:]), fit(theirs, plain, BATCHES[3:]))


def of_another_width():
    model = dense.make_model(width=6)
    fit(model, optimizer := dense.adam(model), BATCHES[:1])
    return optimizer.state_dict()


@pytest.mark.parametrize(
    ("make_source", "updates", "words"),
    [
        (lambda: after_three_steps()[1], None, "other tensors than the model's"),
        (lambda: after_three_steps(optim.RMSprop)[1].state_dict(), None, "square_avg.*adam keeps"),
        (lambda: after_three_steps(optim.SGD)[1].state_dict(), 3, "has no state"),
        (lambda: after_three_steps(optim.SGD)[1].state_dict(), None, "give `updates`"),
        (lambda: after_three_steps()[1].state_dict(), -1, "`updates` is -1"),
        (of_another_width, None, r"`encoder.weight`: its `exp_avg` has the shape \[6, 4\]"),
        (lambda: dense.build(ADAM, dense.make_model()), None, "tzopt's own"),
        (lambda: dense.make_model().state_dict(), None, "expected a torch optimizer"),
    ],
)
def test_an_import_is_all_or_nothing(make_source, updates, words):
    optimizer = dense.build(ADAM, dense.make_model())
    with pytest.raises(tzopt.CheckpointError, match=words):
        optimizer.import_state(make_source(), updates)
    assert not any(t.any() for entry in optimizer.state.values() for t in entry.values())


def test_each_wrong_door_points_to_the_right_one(tmp_path):
    model, plain = after_three_steps()
    optimizer = dense.build(ADAM, model)
    dcp.save({"model": model, "optimizer": plain.state_dict()}, checkpoint_id=tmp_path / "plain")
    tzopt.save_checkpoint(tmp_path / "ours", model, optimizer)
    with pytest.raises(tzopt.CheckpointError, match="import_state"):
        optimizer.load_state_dict(plain.state_dict())
    with pytest.raises(tzopt.CheckpointError, match="import_checkpoint"):
        tzopt.load_checkpoint(tmp_path / "plain", model, optimizer)
    with pytest.raises(tzopt.CheckpointError, match="load_checkpoint"):
        tzopt.import_checkpoint(tmp_path / "ours", model, optimizer, updates=3)


def test_settings_that_differ_are_logged(caplog):
    model, plain = after_three_steps(lambda p: optim.AdamW(p, 0.01, betas=(0.9, 0.95)))
    dense.build(ADAM, model).import_state(plain)
    for words in ("AdamW -> Adam", "next rate: 0.01 -> 0.05", "0.95) -> (0.9, 0.999)"):
        assert words in logged(caplog)


def test_another_optimizer_with_the_same_state_is_logged(caplog):
    model, plain = after_three_steps(lambda p: optim.RAdam(p, 0.05))
    dense.build(ADAM, model).import_state(plain.state_dict())
    assert "the old one had no `amsgrad`" in logged(caplog)


def test_of_several_copies_of_the_weights_only_the_model_is_taken(tmp_path):
    theirs, plain = after_three_steps()
    both = {"ema": dense.make_model().state_dict(), "optimizer": plain.state_dict()}
    optimizer = dense.build(ADAM, ours := dense.make_model())
    dcp.save(both | {"net": theirs.state_dict()}, checkpoint_id=tmp_path / "unclear")
    with pytest.raises(tzopt.CheckpointError, match="several copies"):
        tzopt.import_checkpoint(tmp_path / "unclear", ours, optimizer)
    flat = theirs.state_dict() | {"optimizer": plain.state_dict(), "step": 3}
    for index, state in enumerate([{"app": both | {"model": theirs.state_dict()}}, flat]):
        dcp.save(state, checkpoint_id=tmp_path / str(index))
        optimizer = dense.build(ADAM, ours := dense.make_model())
        tzopt.import_checkpoint(tmp_path / str(index), ours, optimizer)
        assert_same(dense.weights_of(ours), dense.weights_of(theirs), 0)


def switches_under(host, text, folder):
    theirs = dense.wrap(dense.make_model(), "fsdp" if host == "fsdp" else "ddp")
    fit(theirs, plain := optim.Adam(theirs.parameters(), 0.05), BATCHES[:3])
    weights, state = helpers.get_state_dict(theirs, plain)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)
    ends = []
    for how in ("folder", "dict"):
        optimizer = dense.build(text, ours := dense.wrap(dense.make_model(), host))
        if how == "folder":
            tzopt.import_checkpoint(folder, ours, optimizer)
        else:
            tzopt.load_checkpoint(folder, ours, None)
            optimizer.import_state(plain.state_dict())
        ends.append(fit(ours, optimizer, BATCHES[3:]))
    assert_same(ends, [fit(theirs, plain, BATCHES[3:])] * 2)


@pytest.mark.parametrize(("host", "more"), [("fsdp", ""), ("ddp", "enable_state_sharding: true")])
def test_into_fsdp_and_sharded_state(two_ranks, tmp_path, host, more):
    two_ranks(switches_under, host, f"{ADAM} {more}", tmp_path)


ROW_BATCHES = recommender.make_batches(5)


def test_plain_tables_come_from_an_optimizer_of_their_own():
    config = tzopt.loads(recommender.config_text(SPARSE["adagrad"]))
    model = recommender.make_model(config, "plain")
    tables = [model.user.weight, model.item.weight, model.tag.weight]
    sparse = optim.Adagrad(tables, 0.1, initial_accumulator_value=0.01, eps=1e-8)
    plain = [sparse, optim.SGD([model.head.weight], recommender.HEAD_LR)]
    for batch in ROW_BATCHES[:3]:
        model.zero_grad()
        model(batch).backward()
        for optimizer in plain:
            optimizer.step()
    (optimizer := tzopt.build(config, model)).import_state(plain)
    recommender.train(model, optimizer, ROW_BATCHES[3:])
    expected = recommender.expected(SPARSE["adagrad"], ROW_BATCHES)
    recommender.assert_same(recommender.weights_of(model), expected)


def hand_wired(*arguments):
    model, optimizer = recommender.hand_wired(*arguments)
    recommender.train(model, optimizer, ROW_BATCHES[:3])
    return model, optimizer


def save_as_torcheasyrec(folder, **parts):
    for name, state in parts.items():
        dcp.save(state, checkpoint_id=folder / name)


def switches_from_torchrec(name, before, after, how, folder):
    theirs, plain = hand_wired(name, before)
    save_as_torcheasyrec(folder, model=theirs.state_dict(), optimizer=plain.state_dict())
    config = tzopt.loads(recommender.config_text(f"{name}_optimizer {{ lr: 0.1 }}"))
    optimizer = tzopt.build(config, ours := recommender.make_model(config, after))
    if how == "folder":
        tzopt.import_checkpoint(folder, ours, optimizer, updates=3)
    else:
        tzopt.load_checkpoint(folder, ours, None)
        optimizer.import_state(plain if how == "live" else plain.state_dict(), updates=3)
    recommender.train(ours, optimizer, ROW_BATCHES[3:])
    recommender.train(theirs, plain, ROW_BATCHES[3:])
    recommender.assert_same(recommender.weights_of(ours), recommender.weights_of(theirs))


@pytest.mark.parametrize("how", ["folder", "live", "dict"])
@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("adagrad", "table_wise", "column_wise"),
        ("adagrad", "column_wise", "row_wise"),
        ("adagrad", "row_wise", "data_parallel"),
        ("rowwise_adagrad", "row_wise", "table_wise"),
        ("rowwise_adagrad", "table_wise", "row_wise"),
        ("rowwise_adagrad", "column_wise", "column_wise"),
        ("rowwise_adagrad", "row_wise", "unsharded"),
    ],
)
def test_hand_wired_torchrec_goes_on_under_any_sharding(
    two_ranks, tmp_path, name, before, after, how
):
    two_ranks(switches_from_torchrec, name, before, after, how, tmp_path)


@pytest.mark.parametrize("second", ["momentum2", "exp_avg_sq"])
@pytest.mark.parametrize("name", ["adam", "partial_rowwise_lamb"])
def test_the_moments_of_kernels_that_only_a_gpu_has(name, second):
    """Under TorchRec's keys, in its shapes, and with no step count."""
    config = tzopt.loads(recommender.config_text(SPARSE[name]))
    model = recommender.make_model(config, "plain")
    recommender.train(model, first := tzopt.build(config, model), ROW_BATCHES[:3])
    state = {}
    for table in recommender.DIMS:
        first_moment, second_moment, _ = first.state[getattr(model, table).weight].values()
        moments = {"momentum1": first_moment, second: second_moment.squeeze(1)}
        state[f"{table}.weight"] = {f"{table}.{key}": value for key, value in moments.items()}
    (optimizer := tzopt.build(config, model)).import_state({"state": state}, updates=3)
    recommender.train(model, optimizer, ROW_BATCHES[3:])
    assert optimizer.state[model.user.weight]["step"] == 5
    expected = recommender.expected(SPARSE[name], ROW_BATCHES)
    recommender.assert_same(recommender.weights_of(model), expected)


def switches_with_a_table_that_the_dense_optimizer_had():
    placement = {"user": "table_wise", "item": "table_wise", "tag": "data_parallel"}
    _, plain = hand_wired("adagrad", placement, optim.Adam)
    config = tzopt.loads(f"sparse_optimizer {{ {SPARSE['adagrad']} }} dense_optimizer {{ {ADAM} }}")
    optimizer = tzopt.build(config, recommender.make_model(config, placement))
    with pytest.raises(tzopt.CheckpointError, match=r"(?s)tag\.weight.*data-parallel.*reset_mis"):
        optimizer.import_state(plain)
    optimizer.import_state(plain, reset_mismatched=True)
    return optimizer.updates


def test_a_table_that_the_dense_optimizer_had_starts_afresh_only_when_asked(two_ranks):
    assert two_ranks(switches_with_a_table_that_the_dense_optimizer_had) == [3, 3]


def test_torcheasyrecs_averages_and_epochs_come_along(tmp_path):
    theirs, plain = after_three_steps()
    averages = {name: weight.detach() / 2 for name, weight in theirs.named_parameters()}
    save_as_torcheasyrec(
        tmp_path,
        model=theirs.state_dict(),
        optimizer={"state": helpers.get_optimizer_state_dict(theirs, plain)["state"]},
        dense_ema=averages | {"__n_averaged__": torch.tensor(3)},
    )
    (tmp_path / "dataloader_state.json").write_text(json.dumps({"__epochs_completed__": 2}))
    optimizer = dense.build(f"{ADAM} ema {{}}", ours := dense.make_model())
    tzopt.import_checkpoint(tmp_path, ours, optimizer)
    assert (optimizer.updates, optimizer.epoch) == (3, 2)
    with optimizer.averaged_weights():
        assert_same(dense.weights_of(ours), list(averages.values()), 0)
