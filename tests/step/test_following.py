"""The optimizer follows a model that changes after the build."""

import copy
import math
from collections import defaultdict
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from dense import (
    BUILT_IN,
    adam,
    assert_same,
    build,
    loss_of,
    make_batches,
    make_model,
    ones,
    optimizer_text,
    train,
    weights_of,
    wrap,
)
from optional import need_torchrec
from ranks import rank_and_size
from torch import nn
from torch.nn.utils import parametrize, prune

import tzopt

ADAM = "adam_optimizer { lr: 0.1 }"
EVERY = {name: optimizer_text(name, "lr: 0.05") for name in BUILT_IN}
EVERY["plugin"] = 'custom_optimizer { type: "NAdam" lr: 0.05 }'
BATCHES = make_batches(6)
FIRST, LATER = BATCHES[:2], BATCHES[2:]


def with_frozen_encoder(host=None):
    model = make_model()
    model.encoder.requires_grad_(False)
    return wrap(model, host)


def thawed_run(text, rest="", host=None, is_frozen_at_build=True):
    model = with_frozen_encoder(host) if is_frozen_at_build else make_model()
    optimizer, inner = (
        build(text, model, f'{rest} allow: "no-match"'),
        getattr(model, "module", model),
    )
    inner.encoder.requires_grad_(False)
    train(model, optimizer, FIRST)
    inner.encoder.requires_grad_(True)
    weights = train(model, optimizer, LATER)
    with optimizer.averaged_weights():
        return weights + weights_of(model)


def by_torch(model, optimizer, batches, scheduler=None):
    for batch in batches:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return weights_of(model)


@pytest.mark.parametrize("text", EVERY.values(), ids=EVERY)
def test_a_thawed_layer_trains_as_one_that_had_only_lacked_gradients(text):
    text += ' part_optimizers { module: "encoder" lr_scale: 0.5 } ema { decay: 0.5 }'
    assert_same(thawed_run(text), thawed_run(text, is_frozen_at_build=False), 1e-6)


@pytest.mark.parametrize(
    ("host", "inside", "rest"),
    [
        ("ddp", "", ""),
        ("ddp", "enable_state_sharding: true", "gradient_accumulation_steps: 2"),
        ("fsdp", "", 'grad_clipping { clipping_type: "norm" max_gradient: 0.1 }'),
    ],
)
def test_on_two_ranks_it_trains_as_on_one(two_ranks, host, inside, rest):
    text = "sgd_optimizer { lr: 0.1 } ema { decay: 0.5 }"
    for weights in two_ranks(thawed_run, f"{text} {inside}", rest, host):
        assert_same(weights, thawed_run(text, rest))


def test_a_group_that_a_thaw_brings_about_joins_the_users_scheduler_where_that_is():
    ends = []
    for make in (
        lambda m: build(
            f'{ADAM} part_optimizers {{ module: "encoder" lr_scale: 1 }}', m, 'allow: "no-match"'
        ),
        adam,
    ):
        optimizer = make(model := with_frozen_encoder())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        by_torch(model, optimizer, FIRST, scheduler)
        model.encoder.requires_grad_(True)
        ends.append(by_torch(model, optimizer, LATER, scheduler))
    assert_same(*ends)


@pytest.mark.parametrize("remedy", ["frozen after the build", "a new scheduler"])
def test_a_scheduler_with_a_list_by_group_can_go_on_after_a_thaw(remedy):
    def halving(optimizer, last_epoch=-1):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 0.5**t, last_epoch)

    text = f'{ADAM} part_optimizers {{ module: "encoder" lr_scale: 1 }}'
    ends = []
    for make in (lambda m: build(text, m, 'allow: "no-match"'), adam):
        model = with_frozen_encoder() if remedy == "a new scheduler" else make_model()
        scheduler = halving(optimizer := make(model))
        model.encoder.requires_grad_(False)
        by_torch(model, optimizer, FIRST, scheduler)
        model.encoder.requires_grad_(True)
        if remedy == "a new scheduler":
            by_torch(model, optimizer, LATER[:1])
            scheduler = halving(optimizer, scheduler.last_epoch)
        ends.append(by_torch(model, optimizer, LATER[1:], scheduler))
    assert_same(*ends)


@pytest.mark.parametrize("joins", ["a thaw", "an added group", "a new instance"])
def test_a_new_group_of_a_schedule_free_optimizer_is_in_the_mode_of_the_run(joins):
    schedulefree = pytest.importorskip("schedulefree")
    free = 'custom_optimizer { type: "AdamWScheduleFree" library: "schedulefree" lr: 0.1 }'
    rule = free if joins == "a new instance" else "lr_scale: 1"
    text = f'{free} part_optimizers {{ module: "encoder" {rule} }}'
    model, twin = with_frozen_encoder(), make_model()
    ours = build(free if joins == "an added group" else text, model, 'allow: "no-match"')
    theirs = schedulefree.AdamWScheduleFree(twin[1:].parameters(), 0.1)
    ends = []
    for trained, optimizer in (model, ours), (twin, theirs):
        optimizer.train()
        by_torch(trained, optimizer, FIRST)
        trained.encoder.requires_grad_(True)
        if optimizer is theirs or joins == "an added group":
            optimizer.add_param_group({"params": trained.encoder.parameters()})
        optimizer.train()
        by_torch(trained, optimizer, LATER)
        optimizer.eval()
        ends.append(weights_of(trained))
    assert_same(*ends)


class Unchanged(nn.Module):
    def forward(self, weight):
        return weight


CHANGES = {
    "assigned": lambda m: m.load_state_dict(copy.deepcopy(m.state_dict()), assign=True),
    "pruned": lambda m: prune.identity(m.decoder, "weight"),
    "parametrized": lambda m: parametrize.register_parametrization(
        m.decoder, "weight", Unchanged()
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("text", EVERY.values(), ids=EVERY)
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_replaced_or_renamed_weight_keeps_its_rule_and_state_in_mid_window(change, text, dtype):
    text += ' part_optimizers { regex_pattern: "decoder.weight" lr_scale: 0.5 } ema { decay: 0.5 }'
    ends = []
    for edit in (change, lambda model: None):
        model = make_model().to(dtype)
        optimizer = build(
            text, model, 'gradient_accumulation_steps: 2 allow: ["no-match", "hidden-rule"]'
        )
        train(model, optimizer, BATCHES[:3])
        edit(model)
        train(model, optimizer, BATCHES[3:])
        with optimizer.averaged_weights():
            ends.append(loss_of(model, BATCHES[0]))
    assert_same(*ends, 0)


def test_a_layer_that_is_added_or_resized_trains_from_fresh_state():
    model, twin = make_model(), make_model()
    train(model, optimizer := build(ADAM, model), FIRST)
    by_torch(twin, theirs := adam(twin), FIRST)
    for changed in model, twin:
        changed.append(nn.PReLU())
        changed.decoder.weight.data = changed.decoder.weight.data.repeat(2, 1)
        changed.decoder.bias = None
        changed.zero_grad()
    theirs.add_param_group({"params": twin[3].parameters()})
    del theirs.state[twin.decoder.weight]
    assert_same(train(model, optimizer, LATER), by_torch(twin, theirs, LATER))


def sharded_after_the_build():
    optimizer = build(ADAM, model := make_model())
    return train(wrap(model, "fsdp"), optimizer, BATCHES)


def test_fsdp2_may_come_after_the_build(two_ranks):
    assert_same(
        two_ranks(sharded_after_the_build)[0], by_torch(m := make_model(), adam(m), BATCHES)
    )


def torch_adam(model):
    return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.1)


class TestAddedGroups:
    @staticmethod
    def added(make, folder=None):
        optimizer = make(model := with_frozen_encoder())
        by_torch(model, optimizer, FIRST)
        model.encoder.requires_grad_(True)
        optimizer.add_param_group(
            {"params": model.encoder.parameters(), "lr": 0.01, "betas": (0.5, 0.6)}
        )
        by_torch(model, optimizer, LATER[:2])
        if folder:
            tzopt.save_checkpoint(folder, model, optimizer)
            tzopt.load_checkpoint(folder, model := with_frozen_encoder(), optimizer := make(model))
            model.encoder.requires_grad_(True)
        return by_torch(model, optimizer, LATER[2:])

    @pytest.mark.parametrize("resumes", [False, True])
    def test_they_train_as_under_torch(self, tmp_path, resumes):
        theirs = self.added(lambda m: torch.optim.Adam(m[1:].parameters(), 0.1))
        assert_same(self.added(lambda m: build(ADAM, m), resumes and tmp_path), theirs)

    @pytest.mark.parametrize("how", ["folder", "state_dict"])
    @pytest.mark.parametrize("is_frozen", [False, True])
    def test_a_refused_load_adds_none(self, tmp_path, how, is_frozen):
        saved = build(ADAM, other := with_frozen_encoder().append(nn.Linear(1, 1)))
        saved.add_param_group({"params": other.encoder.requires_grad_().parameters(), "lr": 7.0})
        tzopt.save_checkpoint(tmp_path, other, saved)

        ends = []
        for make in (partial(build, ADAM), torch_adam):
            optimizer = make(model := with_frozen_encoder() if is_frozen else make_model())
            by_torch(model, optimizer, FIRST)
            if make is not torch_adam:
                with pytest.raises(tzopt.CheckpointError, match="does not fit"):
                    if how == "folder":
                        tzopt.load_checkpoint(tmp_path, model, optimizer)
                    else:
                        optimizer.load_state_dict(saved.state_dict())
                assert len(optimizer.param_groups) == 1
                assert optimizer.learning_rates() == {"dense": 0.1}
            if is_frozen:
                encoder = model.encoder.requires_grad_()
                optimizer.add_param_group({"params": encoder.parameters(), "lr": 0.01})
            ends.append(by_torch(model, optimizer, LATER))
        assert_same(*ends)

    def test_they_may_follow_a_replacement_of_the_groups(self):
        ends = []
        for make in (partial(build, ADAM), lambda m: torch.optim.Adam(m[1:].parameters(), 0.1)):
            set_groups(optimizer := make(model := with_frozen_encoder()))
            optimizer.add_param_group({"params": model.encoder.requires_grad_().parameters()})
            ends.append(by_torch(model, optimizer, FIRST))
        assert_same(*ends)

    def test_one_may_need_more_state_than_its_parameters_have(self):
        ends = []
        for make in (partial(build, ADAM), lambda m: torch.optim.Adam(m[1:].parameters(), 0.1)):
            optimizer = make(model := make_model())
            optimizer.add_param_group({"params": model.encoder.parameters(), "amsgrad": True})
            ends.append(by_torch(model, optimizer, BATCHES))
        assert_same(*ends)

    def test_a_stranger_is_refused_and_nothing_changes(self):
        optimizer = build(ADAM, make_model())
        with pytest.raises(tzopt.ConfigError, match="not the model's"):
            optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
        assert len(optimizer.param_groups) == 1


def saved_with_a_group(text, host=None):
    """Of a longer model, so that a load adds the group and then refuses."""
    model = make_model().append(nn.Linear(1, 1))
    optimizer = build(text, wrap(model, host), 'allow: "no-match"')
    optimizer.add_param_group({"params": model.encoder.parameters(), "lr": 7.0})
    return optimizer.state_dict()


def refuse(optimizer, state):
    with pytest.raises(tzopt.CheckpointError, match="does not fit"):
        optimizer.load_state_dict(state)


def sharded_after_a_refusal():
    text = f"{ADAM} enable_state_sharding: true"
    optimizer = build(text, model := with_frozen_encoder("ddp"))
    refuse(optimizer, saved_with_a_group(text, "ddp"))
    return train(model, optimizer, BATCHES)


@tzopt.register_optimizer("Fussy")
class Fussy(torch.optim.Adam):
    def add_param_group(self, group):
        if group.get("eps") == 1:
            raise ValueError("not that one")
        super().add_param_group(group)


class TestRefusals:
    def test_a_weight_keeps_the_state_of_another_class(self):
        text = f'{ADAM} part_optimizers {{ module: "encoder" rmsprop_optimizer {{ lr: 0.1 }} }}'
        ends = []
        for loads in (True, False):
            optimizer = build(text, model := make_model(), 'allow: "no-match"')
            train(model, optimizer, FIRST)
            if loads:
                refuse(optimizer, saved_with_a_group(text))
            ends.append(train(model, optimizer, LATER))
        assert_same(*ends, 0)

    def test_an_average_starts_as_it_would_have(self):
        text = f"{ADAM} ema {{ decay: 0.5 }}"
        optimizer = build(text, model := with_frozen_encoder())
        refuse(optimizer, saved_with_a_group(text))
        train(model, optimizer, FIRST)
        model.encoder.requires_grad_(True)
        weights = train(model, optimizer, LATER)
        with optimizer.averaged_weights():
            assert_same(weights + weights_of(model), thawed_run(text), 0)

    def test_no_warning_of_the_build_comes_again(self):
        text = f'{ADAM} part_optimizers {{ module: "encoder" lr_scale: 0.5 }}'
        with pytest.warns(tzopt.ConfigWarning, match="no-match"):
            optimizer = build(text, with_frozen_encoder())
        saved = build(text, make_model().append(nn.Linear(1, 1)))
        refuse(optimizer, saved.state_dict())

    def test_state_sharding_goes_on(self, two_ranks):
        model = with_frozen_encoder()
        assert_same(two_ranks(sharded_after_a_refusal)[0], by_torch(model, adam(model), BATCHES))

    def test_a_group_that_a_plugin_refuses_is_not_added(self):
        ends = []
        for make in (partial(build, 'custom_optimizer { type: "Fussy" lr: 0.1 }'), adam):
            by_torch(model := make_model(), optimizer := make(model), FIRST)
            with pytest.raises(ValueError, match="not that one" if make is not adam else None):
                optimizer.add_param_group({"params": model.encoder.parameters(), "eps": 1})
            ends.append(by_torch(model, optimizer, LATER))
        assert_same(*ends)


class TestThawedTables:
    SPARSE = 'sparse_optimizer { adagrad_optimizer { lr: 0.5 } } allow: "no-match"'

    def built(self, table, is_frozen):
        model = nn.ModuleDict({"table": table, "offset": ones(1, 4)})
        for parameter in table.parameters():
            nn.init.ones_(parameter).requires_grad_(not is_frozen)
        return model, build("sgd_optimizer { lr: 0.5 momentum: 0 }", model, self.SPARSE)

    def test_a_refused_load_leaves_one_frozen(self):
        _, saved = self.built(nn.Embedding(2, 4, sparse=True), is_frozen=False)
        _, optimizer = self.built(nn.Embedding(3, 4, sparse=True), is_frozen=True)
        refuse(optimizer, saved.state_dict())
        assert optimizer.learning_rates() == {"dense": 0.5}

    @pytest.mark.parametrize("by", ["a load", "a step"])
    def test_its_gradient_is_its_own(self, by):
        model, optimizer = self.built(nn.Embedding(1, 4, sparse=True), is_frozen=True)
        if by == "a load":
            _, saved = self.built(nn.Embedding(1, 4, sparse=True), is_frozen=False)
            optimizer.load_state_dict(saved.state_dict())
        model.requires_grad_(True)
        optimizer.step()
        model.table(torch.tensor([0])).backward(of_another_layer := torch.ones(1, 4))
        model.table.weight.grad._values().div_(2)  # as DDP does
        assert_same(of_another_layer, torch.ones(1, 4))

    def test_its_first_gradient_is_clipped(self):
        model = nn.Embedding.from_pretrained(torch.zeros(1, 1), sparse=True)
        sparse = "sgd_optimizer { lr: 1 gradient_clipping: true max_gradient: 0.5 }"
        rest = f'sparse_optimizer {{ {sparse} }} allow: "no-match"'
        optimizer = build(ADAM, nn.ModuleList([model, ones(1)]), rest)
        model.requires_grad_(True)
        for update in (1, 2):
            (3 * model(torch.tensor([0, 0]))).sum().backward()
            optimizer.step()
            assert model.weight.item() == -2 * 0.5 * update

    def test_a_collection_resumes_before_the_loop_thaws_it(self):
        torchrec = need_torchrec()
        table = torchrec.EmbeddingBagConfig(1, 4, name="item", feature_names=["item"])
        (_, saved), (model, optimizer) = (
            self.built(torchrec.EmbeddingBagCollection([table]), is_frozen)
            for is_frozen in (False, True)
        )
        optimizer.load_state_dict(saved.state_dict())
        (weight,) = model.table.parameters()
        assert not weight.requires_grad
        weight.requires_grad_(True)
        ids = torchrec.KeyedJaggedTensor(["item"], torch.tensor([0]), lengths=torch.tensor([1]))
        model.table(ids).values().sum().backward()
        optimizer.step()
        assert_same(weight.detach(), torch.full((1, 4), 1 - 0.5))


class TestLoading:
    @pytest.mark.parametrize("how", ["folder", "state_dict"])
    @pytest.mark.parametrize("stop", [2, 4])
    def test_a_run_that_thaws_resumes_exactly_before_or_after(self, tmp_path, stop, how):
        text = f"{ADAM} ema {{ decay: 0.5 }}"
        optimizer = build(text, model := with_frozen_encoder())
        for step, batch in enumerate(BATCHES):
            if step == stop:
                weights, state = model.state_dict(), optimizer.state_dict()
                tzopt.save_checkpoint(tmp_path, model, optimizer)
                # The one has not thawed yet, and the other has from the start.
                model = make_model() if stop == 2 else with_frozen_encoder()
                optimizer = build(text, model)
                if how == "folder":
                    tzopt.load_checkpoint(tmp_path, model, optimizer)
                else:
                    model.load_state_dict(weights)
                    optimizer.load_state_dict(state)
            model.encoder.requires_grad_(step >= 2)
            weights = train(model, optimizer, [batch])
        with optimizer.averaged_weights():
            assert_same(weights + weights_of(model), thawed_run(text), 0)

    def test_a_rule_may_freeze_what_had_trained(self, caplog):
        train(model := make_model(), old := build(ADAM, model), FIRST)
        new = build(f'{ADAM} part_optimizers {{ module: "norm" frozen: true }}', model)
        new.load_state_dict(old.state_dict())
        assert new.updates == 2 and "`norm.weight`, `norm.bias`, which are frozen" in caplog.text

    def test_a_run_that_was_pruned_resumes_in_a_model_that_is(self, tmp_path):
        train(model := make_model(), optimizer := build(ADAM, model), FIRST)
        CHANGES["pruned"](model), CHANGES["pruned"](fresh := make_model())
        tzopt.save_checkpoint(tmp_path, model, optimizer)
        tzopt.load_checkpoint(tmp_path, fresh, resumed := build(ADAM, fresh))
        assert_same(train(fresh, resumed, LATER), train(model, optimizer, LATER), 0)


def test_frozen_weights_that_are_swapped_cost_no_new_plan_until_they_thaw():
    optimizer = build(ADAM, model := with_frozen_encoder())
    plan, model.encoder.bias = optimizer.plan, nn.Parameter(torch.zeros(5), requires_grad=False)
    train(model, optimizer, FIRST)
    assert optimizer.plan is plan
    model.encoder.bias.requires_grad = True
    train(model, optimizer, FIRST)
    assert model.encoder.bias.all()


def test_a_rule_that_starts_to_train_late_has_had_its_plateaus_cuts():
    rule = 'part_optimizers { module: "encoder" lr_scale: 0.5 }'
    text = f"{ADAM} plateau_learning_rate {{ factor: 0.1 patience: 0 }} {rule}"
    model = with_frozen_encoder()
    first, resumed = (build(text, model, 'allow: "no-match"') for _ in range(2))
    for _ in range(2):
        first.report(1.0)
    resumed.load_state_dict(first.state_dict())
    model.encoder.requires_grad_(True)
    for optimizer in first, resumed:
        train(model, optimizer, FIRST)
        assert optimizer.learning_rates() == pytest.approx({"dense": 0.01, "dense/encoder": 0.005})


def test_heads_that_take_turns_each_keep_their_own_state():
    ends = []
    for is_ours in (True, False):
        model, other = make_model(), make_model().decoder
        heads = [model.decoder, other]
        every = [*model.parameters(), *other.parameters()]
        optimizer = build(ADAM, model) if is_ours else torch.optim.Adam(every, 0.1)
        for step, batch in enumerate(BATCHES):
            model.decoder = heads[step % 2]
            by_torch(model, optimizer, [batch])
        ends.append(every)
    assert_same(*ends)


def thawed_and_clipped(host, wraps_anew=False):
    """The loop clips before `step()`. With a new wrapper, it also saves all-reduces."""
    model = wrap(inner := with_frozen_encoder(), host)
    rest = "gradient_accumulation_steps: 2" if wraps_anew else ""
    optimizer, (rank, size) = build("sgd_optimizer { lr: 0.1 }", model, rest), rank_and_size()
    for step, batch in enumerate(BATCHES):
        if step == 2:
            inner.requires_grad_(True)
            model = wrap(inner, host) if wraps_anew else model
        optimizer.zero_grad()
        with model.no_sync() if host and wraps_anew and step % 2 == 0 else nullcontext():
            loss_of(model, batch[rank::size]).backward()
        if not wraps_anew:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return weights_of(model)


@pytest.mark.parametrize("wraps_anew", [False, True])
def test_a_thaw_under_ddp_is_right_in_a_loop_that_clips_or_wraps_anew(two_ranks, wraps_anew):
    for weights in two_ranks(thawed_and_clipped, "ddp", wraps_anew):
        assert_same(weights, thawed_and_clipped(None, wraps_anew))


def weighted_and_sharded_late():
    optimizer, (rank, size) = build(ADAM, model := make_model()), rank_and_size()
    model = wrap(model, "fsdp" if size > 1 else None)
    for batch in BATCHES:
        rows = batch.split([2, 6])[rank] if size > 1 else batch
        optimizer.zero_grad()
        optimizer.scale(loss_of(model, rows), len(rows)).backward()
        optimizer.step()
    return weights_of(model)


def test_a_loss_is_weighed_over_the_ranks_of_a_later_fsdp2(two_ranks):
    assert_same(two_ranks(weighted_and_sharded_late)[0], weighted_and_sharded_late())


def with_uneven_batches(make):
    optimizer = make(model := wrap(make_model(), "ddp"))
    with model.join():
        by_torch(model, optimizer, BATCHES[: 3 + 2 * rank_and_size()[0]])
    return weights_of(model)


def test_ranks_may_run_out_under_ddps_join(two_ranks):
    ours, theirs = (two_ranks(with_uneven_batches, m) for m in (partial(build, ADAM), adam))
    assert_same(ours, theirs)
    with pytest.raises(AssertionError, match="under DDP's `join"):
        two_ranks(with_uneven_batches, partial(build, f"{ADAM} enable_state_sharding: true"))


def set_groups(optimizer):
    optimizer.param_groups = [group | {"lr": 0.5} for group in optimizer.param_groups]


def first_of(optimizer):
    return optimizer.param_groups[0]["params"][0]


WRITES = {
    "new state": lambda o: setattr(o, "state", defaultdict(dict)),
    "cleared state": lambda o: o.state.clear(),
    "cleared entry": lambda o: o.state[first_of(o)].clear(),
    "deleted entry": lambda o: o.state.pop(first_of(o)),
    "new entry": lambda o: o.state.update(
        {first_of(o): {key: 2 * value for key, value in o.state[first_of(o)].items()}}
    ),
    "written back": lambda o: [entry.update(dict(entry)) for entry in o.state.values()],
    "new groups": set_groups,
    "new group": lambda o: o.param_groups.__setitem__(0, o.param_groups[0] | {"lr": 0.5}),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_to_state_or_groups_does_what_it_does_to_torchs(write):
    ends = []
    for make in (partial(build, f"{ADAM} ema {{}}"), adam):
        by_torch(model := make_model(), optimizer := make(model), FIRST)
        write(optimizer)
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        ends.append(by_torch(model, optimizer, LATER))
    assert_same(*ends)


class TestStatistics:
    BAD = BATCHES[0] * math.nan

    @staticmethod
    def make(rest=""):
        model = make_model()
        model.norm = nn.BatchNorm1d(5)
        nn.utils.spectral_norm(model.decoder)
        model.append(torch.ao.quantization.FakeQuantize())
        return model, build("sgd_optimizer { lr: 0.01 }", model, f"on_nonfinite: SKIP {rest}")

    def test_a_bad_batch_just_after_a_load_or_a_change_leaves_them_as_they_were(self):
        (old, optimizer), (model, fresh) = self.make(), self.make()
        train(old, optimizer, FIRST)
        model.load_state_dict(old.state_dict())
        model.append(nn.BatchNorm1d(1))
        model[-2].disable_fake_quant()
        train(model, fresh, [self.BAD])
        assert_same(model.norm.running_var, old.norm.running_var, 0)
        assert_same(model[3].scale, old[3].scale, 0)
        assert model[-1].running_var.item() == 1

    def test_a_window_that_will_be_skipped_resumes(self, tmp_path):
        (old, optimizer), (new, resumed) = (
            self.make("gradient_accumulation_steps: 2") for _ in "12"
        )
        old[3] = new[3] = nn.Identity()
        train(old, optimizer, [*FIRST, self.BAD])
        tzopt.save_checkpoint(tmp_path, old, optimizer)
        tzopt.load_checkpoint(tmp_path, new, resumed)
        assert_same(train(new, resumed, LATER), train(old, optimizer, LATER), 0)
        assert_same(new.norm.running_mean, old.norm.running_mean, 0)
