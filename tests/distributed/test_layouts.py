"""What one layout needs beyond `test_any_layout.py`: declarations, refusals, and the net."""

import contextlib
import warnings

import layouts
import pytest
import torch
import torch.distributed as dist
from dense import assert_same, build, make_batches, make_model, ones, train, wrap
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

import tzopt
from tzopt.torch_internals import dtensor

SGD = "sgd_optimizer { lr: 1 momentum: 0 }"
ADAM = "adam_optimizer { lr: 0.1 }"
CLIP = 'grad_clipping { clipping_type: "norm" max_gradient: 1 }'
BATCHES = make_batches(4)


def step_with_ones(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()


def undeclared(inside, rest):
    model = layouts.Network()
    with pytest.raises(tzopt.ConfigError, match=r"(?s)1 of the 2 ranks.*split_over"):
        step_with_ones(model, build(f"{SGD} {inside}", model, rest))
    assert_same(list(model.parameters()), list(layouts.Network().parameters()), 0)
    step_with_ones(model, optimizer := build(f"{SGD} {inside}", model, rest, split_over=()))
    return optimizer.updates


@pytest.mark.parametrize(
    ("inside", "rest"), [("", CLIP), ('layer_decay { decay: 0.5 layers: "layers" }', "")]
)
def test_ranks_that_nothing_accounts_for_must_be_declared(two_ranks, inside, rest):
    assert two_ranks(undeclared, inside, rest) == [1, 1]


def test_a_declaration_that_means_nothing_is_refused():
    for wrong, words in (("pp", "cannot take 'pp'"), ({nn.ReLU(): ()}, "no module of the model")):
        with pytest.raises(tzopt.ConfigError, match=words):
            build(SGD, make_model(), split_over=wrong)


def declared_experts():
    rank, model = dist.get_rank(), nn.ModuleDict({"shared": ones(1), "expert": ones(1)})
    optimizer = build(SGD, model, CLIP, split_over={model.expert: layouts.mesh_of(1)})
    model.shared.w.grad, model.expert.w.grad = torch.tensor([[3.0], [(4.0, 12.0)[rank]]])
    optimizer.step()
    return optimizer.metrics()["grad_norm"]


def test_declared_experts_all_count_in_the_norm(two_ranks):
    assert two_ranks(declared_experts) == [pytest.approx(13)] * 2


def factors_of_renumbered_stages():
    stages = [nn.ModuleDict({"layers": nn.ModuleList([ones(1)])}) for _ in range(2)]
    text = f'{SGD} layer_decay {{ decay: 0.5 layers: "layers" }}'
    optimizer = build(text, stages[0], split_over=dist.group.WORLD)
    step_with_ones(stages[0], optimizer)
    return 1 - stages[0].layers[0].w.item()


def test_layer_decay_counts_stages_that_each_number_their_layers_from_0(two_ranks):
    assert two_ranks(factors_of_renumbered_stages) == [0.25, 0.5]


def rule_of_a_pipeline(module):
    text = f'{SGD} part_optimizers {{ module: "{module}" lr_scale: 2 }}'
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        build(text, layouts.Network([dist.get_rank()]), split_over=dist.group.WORLD)
    return [warning.message.diagnostic.code for warning in caught]


def test_a_rule_warns_only_if_no_stage_has_what_it_selects(two_ranks):
    assert two_ranks(rule_of_a_pipeline, "layers.1") == [[], []]
    assert two_ranks(rule_of_a_pipeline, "layers.2") == [["no-match"]] * 2


def sharding_over_unlike_ranks():
    model = ones(2)
    nn.init.constant_(model.w, dist.get_rank())
    optimizer = build(f"{SGD} enable_state_sharding: true", model)
    with pytest.raises(tzopt.ConfigError, match=r"(?s)would overwrite `w`.*split_over"):
        step_with_ones(model, optimizer)
    return model.w[0].item()


def test_state_sharding_never_copies_between_weights_that_differ(two_ranks):
    assert two_ranks(sharding_over_unlike_ranks) == [0, 1]


def outside_scaler_in_a_pipeline():
    optimizer = build(SGD, model := ones(1), split_over=dist.group.WORLD)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model.w.sum()).backward()
    with pytest.raises(RuntimeError, match="would disagree"):
        scaler.step(optimizer)


def test_torchs_scaler_is_refused_where_ranks_would_skip_alone(two_ranks):
    two_ranks(outside_scaler_in_a_pipeline)


ALLOW = 'allow: ["unlikely-value", "no-effect"]'


def drifting(layout, rest=""):
    """One value on one rank changes behind the optimizer's back, after update 2. No other moves."""
    job, said = (
        layouts.Job(f"dense_optimizer {{ sgd_optimizer {{ lr: 0 }} }} {rest} {ALLOW}", layout),
        [],
    )
    for batch in layouts.make_batches(5):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            job.step(batch)
        said += [
            (job.optimizer.updates, str(w.message)) for w in caught if "drift" in str(w.message)
        ]
        if job.optimizer.updates == 2 and dist.get_rank() == 1:
            weight = job.optimizer.params["layers.2.norm.weight"].detach()
            (weight.to_local() if layout == "sequence" else weight)[0] += 1e-6
    return said


@pytest.mark.parametrize("layout", ["ddp", "tensor", "sequence", "experts"])
def test_copies_that_have_parted_are_named_at_the_next_power_of_two(two_ranks, layout):
    for ((update, message),) in two_ranks(drifting, layout):
        assert update == 4 and "the same `layers.2.norm.weight`, but" in message
    assert two_ranks(drifting, layout, 'allow: "drift"') == [[], []]


def offloaded(text, dtype):
    """As `CPUOffloadPolicy` keeps shards, beside a group that like NCCL takes no CPU tensor."""
    mesh = DeviceMesh.from_group(dist.new_group(backend="cuda:gloo"), "cpu")
    weight, gradient = torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(0)).to(dtype)
    ends = []
    for is_sharded in (True, False):

        def placed(whole, is_sharded=is_sharded):
            shard = whole.chunk(2)[dist.get_rank()].clone()
            return dtensor(shard, mesh, [Shard(0)], whole) if is_sharded else whole.clone()

        model = nn.ParameterDict({"w": nn.Parameter(placed(weight))})
        optimizer = build(text, model, CLIP, split_over=None if is_sharded else ())
        model.w.grad = placed(gradient)
        optimizer.step()
        ends.append(model.w.to_local() if is_sharded else model.w.chunk(2)[dist.get_rank()])
    assert_same(*ends)


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        ("adamw_optimizer { lr: 0.1 } ema {}", torch.float32),
        ("lamb_optimizer { lr: 0.1 weight_decay: 0.1 }", torch.float32),
        ("adafactor_optimizer { lr: 0.1 }", torch.float32),
        ("adamw_optimizer { lr: 0.1 }", torch.bfloat16),
        ("adamw_optimizer { lr: 0.1 } half_precision: STOCHASTIC", torch.bfloat16),
    ],
)
def test_offloaded_shards_train_as_the_whole_does(two_ranks, text, dtype):
    two_ranks(offloaded, text, dtype)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.side = ones(2), ones(2)
        self.table = nn.Embedding.from_pretrained(torch.ones(2, 2), freeze=False, sparse=True)

    def forward(self, uses_all):
        others = self.side.w.sum() + self.table(torch.tensor([0])).sum() if uses_all else 0
        return self.trunk.w.sum() + others


def only_the_unsynced_pass_uses_all(rule):
    model = DistributedDataParallel(Branches(), find_unused_parameters=True)
    rest = "gradient_accumulation_steps: 2 sparse_optimizer { sgd_optimizer { lr: 1 } }"
    optimizer = build(f"{SGD} {rule}", model, rest)
    for is_first in (True, False):
        with model.no_sync() if is_first else contextlib.nullcontext():
            model(is_first).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [weight.flatten()[0].item() for weight in model.parameters()]


@pytest.mark.parametrize(
    ("rule", "side"), [("", 0.5), ('part_optimizers { module: "side" frozen: true }', 1)]
)
def test_no_sync_with_a_branch_that_the_last_pass_leaves_unused(one_rank, two_ranks, rule, side):
    assert only_the_unsynced_pass_uses_all(rule) == [0, side, 0.5]
    assert two_ranks(only_the_unsynced_pass_uses_all, rule) == [[0, side, 0.5]] * 2


def unlike_pair(value, host):
    """The ranks have the same names, and other values."""
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    for tensor in (*model.parameters(), model[1].running_mean):
        nn.init.constant_(tensor, value)
    if host == "ddp":
        model._ddp_params_and_buffers_to_ignore = ["0.weight", "0.bias"]
        model = wrap(model, "ddp")
        nn.init.constant_(model.module[1].running_mean, value)
    return model, build("adam_optimizer { lr: 0.5 }", model)


def saved_and_loaded_unlike(folder, host):
    rank = dist.get_rank()
    model, optimizer = unlike_pair(1.0 + rank, host)
    for weight in model.parameters():
        weight.grad = torch.full_like(weight, 1.0 + rank * (weight.ndim == 2))
    optimizer.step()
    tzopt.save_checkpoint(folder, model, optimizer, {"rank": rank})
    fresh, resumed = unlike_pair(9.0, host)
    assert tzopt.load_checkpoint(folder, fresh, resumed) == {"rank": rank}
    assert_same(list(fresh.parameters()), list(model.parameters()), 0)
    assert_same(list(resumed.state.values()), list(optimizer.state.values()), 0)
    return next(fresh.buffers())[0].item()


@pytest.mark.parametrize(("host", "means"), [("ddp", [1, 1]), (None, [1, 2])])
def test_each_rank_gets_its_own_back_and_no_other_number_of_ranks_gets_any(
    two_ranks, tmp_path, caplog, host, means
):
    assert two_ranks(saved_and_loaded_unlike, tmp_path, host) == means
    model, optimizer = unlike_pair(9.0, None)
    with pytest.raises(tzopt.CheckpointError, match=r"`0\.weight`.*each of 2 ranks saved its own"):
        tzopt.load_checkpoint(tmp_path, model, optimizer)
    assert tzopt.load_checkpoint(tmp_path, model, optimizer, reset_mismatched=True) == {"rank": 0}
    assert (model[0].weight == 9).all() and (model[1].running_mean == 1).all()
    assert "rank 0's `extra`" in caplog.text


def renumbered_and_sharded(folder):
    mesh = layouts.mesh_of(2)

    def stage(seed):
        torch.manual_seed(seed)
        model = torch.distributed.fsdp.fully_shard(nn.Linear(4, 4), mesh=mesh["inner"])
        return model, build("adam_optimizer { lr: 0.1 }", model)

    saved, fresh = stage(mesh["outer"].get_local_rank()), stage(5)
    step_with_ones(*saved)
    tzopt.save_checkpoint(folder, *saved)
    tzopt.load_checkpoint(folder, *fresh)
    assert torch.equal(fresh[0].weight.to_local(), saved[0].weight.to_local())


def test_sharded_stages_with_the_same_names_each_get_their_own_back(four_ranks, tmp_path):
    four_ranks(renumbered_and_sharded, tmp_path)


def saved_with_an_added_group(folder):
    model = nn.ModuleDict({f"{part}{dist.get_rank()}": ones(1) for part in ("early", "late")})
    late = model[f"late{dist.get_rank()}"].w.requires_grad_(False)
    optimizer = build(SGD, model, split_over=dist.group.WORLD)
    optimizer.add_param_group({"params": [late.requires_grad_()], "lr": 0.25})
    tzopt.save_checkpoint(folder, model, optimizer)


def test_groups_that_stages_have_added_come_back_on_another_layout(two_ranks, tmp_path):
    two_ranks(saved_with_an_added_group, tmp_path)
    model = nn.ModuleDict({name: ones(1) for name in ("early0", "late0", "early1", "late1")})
    optimizer = build(SGD, model)
    tzopt.load_checkpoint(tmp_path, model, optimizer)
    step_with_ones(model, optimizer)
    assert [weight.item() for weight in model.parameters()] == [0, 0.75, 0, 0.75]


def saved_with_a_layer_on_each_stage(folder):
    model = nn.ModuleDict({str(dist.get_rank()): ones(1)})
    optimizer = build(ADAM, model, split_over=dist.group.WORLD)
    step_with_ones(model, optimizer)
    tzopt.save_checkpoint(folder, model, optimizer)


def test_another_layout_may_freeze_or_lack_all_that_a_stage_trained(two_ranks, tmp_path, caplog):
    two_ranks(saved_with_a_layer_on_each_stage, tmp_path)
    model = nn.ModuleDict({"0": ones(1), "1": ones(1)})
    optimizer = build(f'{ADAM} part_optimizers {{ module: "1" frozen: true }}', model)
    tzopt.load_checkpoint(tmp_path, model, optimizer)
    assert "`1.w`, which are frozen now" in caplog.text
    del model["1"]
    with pytest.raises(tzopt.CheckpointError, match=r"`1\.w`: in the checkpoint, but not"):
        tzopt.load_checkpoint(tmp_path, model, build(ADAM, model))


def trained_after_a_resume_of_renumbered_stages(folder):
    def stage():
        model = nn.Sequential(ones(1), ones(1))
        model[0].requires_grad_(dist.get_rank() == 1)
        return model, build(ADAM, model, split_over=dist.group.WORLD)

    tzopt.save_checkpoint(folder, *stage())
    tzopt.load_checkpoint(folder, *(resumed := stage()))
    return list(resumed[1].params)


def test_a_frozen_layer_is_not_taken_for_another_stages_of_its_name(two_ranks, tmp_path):
    trained = two_ranks(trained_after_a_resume_of_renumbered_stages, tmp_path)
    assert trained == [["1.w"], ["0.w", "1.w"]]


def resumed_under_ddp(way, folder):
    """DDP regroups its buckets after its first pass, unless it looks for unused parameters."""

    def pair():
        model = DistributedDataParallel(make_model(64), find_unused_parameters=way == "unused")
        return model, build("adam_optimizer { lr: 0.1 }", model)

    first, second = pair(), pair()
    train(*first, BATCHES[:2])
    tzopt.save_checkpoint(folder, *first)
    if way == "a pass first":
        second[0](BATCHES[0][:, :4]).sum().backward()
    tzopt.load_checkpoint(folder, *second)
    assert_same(train(*second, BATCHES[2:]), train(*first, BATCHES[2:]), 0)


@pytest.mark.parametrize("way", ["unused", "a pass first"])
def test_the_two_ways_to_an_exact_resume_under_ddp_on_many_ranks(four_ranks, way, tmp_path):
    four_ranks(resumed_under_ddp, way, tmp_path)
