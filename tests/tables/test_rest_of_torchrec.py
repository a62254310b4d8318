"""Managed collisions, pipelines, sharders, modules that train themselves, paths, and `detach`."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from optional import need_torchrec
from recommender import (
    CPU,
    SPARSE,
    Recommender,
    assert_same,
    config_text,
    expected,
    make_batches,
    make_model,
    shard,
    train,
    weights_of,
)
from torch import nn

import tzopt

torchrec = need_torchrec()
BATCHES = make_batches(4)
SGD = "sgd_optimizer { lr: 0.1 }"


def one_table(rows=8):
    return [torchrec.EmbeddingBagConfig(rows, 4, "t", feature_names=["f"], init_fn=nn.init.zeros_)]


def ids(*values):
    return torchrec.KeyedJaggedTensor(
        ["f"], torch.tensor(values), None, torch.tensor([len(values)])
    )


class Managed(nn.Module):
    def __init__(self, device):
        from torchrec.modules import mc_embedding_modules, mc_modules

        super().__init__()
        remap = mc_modules.MCHManagedCollisionModule(8, device, mc_modules.LRU_EvictionPolicy(), 2)
        self.tables = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(
            torchrec.EmbeddingBagCollection(one_table(), device=device),
            mc_modules.ManagedCollisionCollection({"t": remap}, one_table()),
            return_remapped_features=True,
        )


def sharded_managed(config):
    from torchrec.distributed import DistributedModelParallel, sharding_plan, types

    model, size = Managed(torch.device("meta")), dist.get_world_size()
    tzopt.attach(config, model, CPU)
    plan = sharding_plan.construct_module_sharding_plan(
        model.tables, {"t": sharding_plan.row_wise()}, None, size, size, "cpu"
    )
    return DistributedModelParallel(model, device=CPU, plan=types.ShardingPlan({"tables": plan}))


def managed_and_by_hand(is_sharded, update, window):
    """Adagrad by hand, on the rows that TorchRec reports, with every id's row told by its id."""
    text = f"adagrad_optimizer {{ lr: 1 initial_accumulator_value: 3 }} update: {update}"
    config = tzopt.loads(f"sparse_optimizer {{ {text} }} gradient_accumulation_steps: {window}")
    model, size = sharded_managed(config) if is_sharded else Managed(CPU), dist.get_world_size()
    optimizer, tables = tzopt.build(config, model), (model.module if is_sharded else model).tables
    assert optimizer.plan.assignments[0].update == update
    (remap,) = tables._managed_collision_collection._managed_collision_modules.values()
    weights, sums, pending, evictions = torch.zeros(8), torch.full((8,), 3.0), torch.zeros(8), 0
    for step in range(12):
        before = dict(
            zip(
                *(t.tolist() for t in (remap._mch_remapped_ids_mapping, remap._mch_sorted_raw_ids)),
                strict=True,
            )
        )
        optimizer.zero_grad()
        pooled, rows = tables(ids(*range(1000 + step // 2 * 3, 1004 + step // 2 * 3)))
        pooled.values().sum().backward()
        after = zip(
            *(t.tolist() for t in (remap._mch_remapped_ids_mapping, remap._mch_sorted_raw_ids)),
            strict=True,
        )
        moved = [None] * size
        dist.all_gather_object(moved, [row for row, raw in after if before[row] != raw])
        moved = [row for of_rank in moved for row in of_rank]
        evictions += int((sums[moved] > 3).sum())
        sums[moved], pending[moved] = 3, 0
        if is_sharded:  # only then does TorchRec draw new weights
            weights[moved] = 0
        pending += rows.values().bincount(minlength=8) / window
        optimizer.step()
        if (step + 1) % window == 0:
            sums += pending**2
            weights, pending = weights - pending / sums.sqrt(), torch.zeros(8)
    assert evictions > 2
    actual = next(value for key, value in model.state_dict().items() if key.endswith("t.weight"))
    own = actual.local_shards()[0].tensor if is_sharded else actual
    assert_same(own[:, 0], weights.chunk(size)[dist.get_rank()])


@pytest.mark.parametrize(("update", "window"), [("AT_STEP", 1), ("AT_STEP", 3), ("IN_BACKWARD", 1)])
def test_an_evicted_row_starts_afresh_on_two_ranks(two_ranks, update, window):
    two_ranks(managed_and_by_hand, True, update, window)


@pytest.mark.parametrize("window", [1, 3])
def test_an_evicted_row_starts_afresh_unsharded(one_rank, window):
    managed_and_by_hand(False, "AT_STEP", window)


def test_a_frozen_table_whose_rows_are_drawn_anew_is_reported(one_rank):
    frozen = 'sparse_optimizer { table_optimizers { table: "t" frozen: true } }'
    config = tzopt.loads(f"{frozen} dense_optimizer {{ {SGD} }}")
    model = nn.Sequential(sharded_managed(config), nn.Linear(4, 1))
    with pytest.warns(tzopt.ConfigWarning, match="draws its evicted rows anew"):
        tzopt.build(config, model)


def test_a_copy_of_a_managed_model_still_evicts_and_knows_no_optimizer():
    tzopt.build(tzopt.loads(f"sparse_optimizer {{ {SGD} }}"), model := Managed(CPU))
    assert copy.deepcopy(model).tables._managed_collision_collection.evict() == {"t": None}


class Batch(list, torchrec.streamable.Pipelineable):
    def to(self, *args, **kwargs):
        return self

    def record_stream(self, stream):
        pass


class Step(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.scale = inner, lambda loss: loss

    def forward(self, batch):
        loss = self.inner(batch)
        return self.scale(loss), loss.detach()


@pytest.mark.parametrize("scales_itself", [False, True])
def test_the_loss_is_scaled_in_a_pipeline(one_rank, scales_itself):
    config = tzopt.loads(config_text(SPARSE["adagrad"], "grad_scaler { growth_interval: 2 }"))
    model = make_model(config, "table_wise", wrap=Step)
    optimizer, batches = tzopt.build(config, model), map(Batch, BATCHES)
    if scales_itself:
        model.module.scale = optimizer.scale
    pipeline = torchrec.distributed.TrainPipelineBase(model, optimizer, CPU)
    for _ in BATCHES:
        pipeline.progress(batches)
    assert optimizer.metrics()["loss_scale"] == 2**18
    assert_same(weights_of(model), expected(SPARSE["adagrad"], BATCHES))


def test_outside_a_pipeline_the_loop_must_scale():
    config = tzopt.loads(config_text(SGD, "grad_scaler {}"))
    optimizer = tzopt.build(config, model := Step(make_model(config, "plain")))
    model(BATCHES[0])[0].backward()
    with pytest.raises(RuntimeError, match="was not scaled"):
        optimizer.step()


def test_a_module_that_trains_itself_is_reported_and_no_rule_may_select_it():
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    tables = FusedEmbeddingBagCollection(one_table(), torch.optim.SGD, {"lr": 0.1}, device=CPU)
    model = nn.ModuleDict({"tables": tables, "head": nn.Linear(1, 1), "other": nn.Linear(1, 1)})
    _apply_optimizer_in_backward(torch.optim.SGD, [model.head.bias], {"lr": 0.1})
    with pytest.warns(tzopt.ConfigWarning) as said:
        tzopt.build(tzopt.loads(f"dense_optimizer {{ {SGD} }}"), model)
    assert sorted(str(w.message).split("`")[1] for w in said) == ["head.bias", "tables"]
    for rule in ('module: "tables" frozen: true', 'module: "head" lr: 1'):
        config = tzopt.loads(f"dense_optimizer {{ {SGD} part_optimizers {{ {rule} }} }}")
        with pytest.raises(tzopt.ConfigError, match="cannot reach it"):
            tzopt.build(config, model)
    with pytest.raises(tzopt.ConfigError, match="cannot reach it"):
        rule = 'table_optimizers { table: "t" frozen: true }'
        tzopt.build(tzopt.loads(config_text(f"{SGD} {rule}")), model)


@pytest.mark.parametrize("placement", ["unsharded", "table_wise", "data_parallel"])
def test_a_table_that_torcheasyrec_marks_as_not_trainable_stays(one_rank, placement):
    def marked(model):
        model.tables.embedding_bag_configs()[0].trainable = False
        return model

    config = tzopt.loads(config_text(SGD))
    model = make_model(config, placement, wrap=marked)
    model = marked(model) if placement == "unsharded" else model
    train(model, tzopt.build(config, model), BATCHES)
    assert_same(weights_of(model), expected({"user": None, "item": SGD, "tag": SGD}, BATCHES))


def test_fused_params_that_the_config_overrules_are_reported(one_rank):
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

    def build(more="", **fused_params):
        config = tzopt.loads(config_text(f"{SPARSE['adagrad']} {more}"))
        tzopt.attach(config, model := Recommender("sum", torch.device("meta")), CPU)
        sharders = [EmbeddingBagCollectionSharder(fused_params=fused_params)]
        return tzopt.build(config, shard(model, "table_wise", sharders=sharders))

    assert build(learning_rate=0.1, cache_load_factor=0.5).plan.diagnostics == ()
    with pytest.warns(tzopt.ConfigWarning, match="overrules `learning_rate`, `eps` in"):
        build(learning_rate=0.5, eps=0.1)
    with pytest.warns(tzopt.ConfigWarning, match="has no field for `max_norm`"):
        build("update: AT_STEP", max_norm=1.0)


@pytest.mark.parametrize("path", ["b.t", "b.embedding_bags.t"])
def test_a_path_tells_apart_two_tables_of_one_name(path):
    model = nn.ModuleDict({n: torchrec.EmbeddingBagCollection(one_table()) for n in "ab"})
    rules = f'table_optimizers {{ table: "{path}" lr: 2 }} table_optimizers {{ table: "t" lr: 1 }}'
    optimizer = tzopt.build(tzopt.loads(f"sparse_optimizer {{ {SGD} {rules} }}"), model)
    sum(tables(ids(0)).values().sum() for tables in model.values()).backward()
    optimizer.step()
    assert [weight[0, 0].item() for weight in model.parameters()] == [-1, -2]


def test_a_rule_has_its_own_update(one_rank):
    rule = 'table_optimizers { table: "tag" update: AT_STEP }'
    config = tzopt.loads(config_text(f"{SGD} update: IN_BACKWARD {rule}"))
    optimizer = tzopt.build(config, model := make_model(config, "table_wise"))
    train(model, optimizer, BATCHES)
    updates = [assignment.update for assignment in optimizer.plan.assignments[:3]]
    assert updates == ["IN_BACKWARD", "IN_BACKWARD", "AT_STEP"]
    assert_same(weights_of(model), expected(SGD, BATCHES))


@pytest.mark.filterwarnings("ignore:.*TorchScript|`torch.jit.trace")
def test_a_detached_model_scripts_traces_and_pickles_as_if_new():
    clipped = "sgd_optimizer { lr: 0.1 gradient_clipping: true }"
    config = tzopt.loads(f"sparse_optimizer {{ {clipped} }} grad_scaler {{}}")
    model = nn.ModuleDict({"plain": nn.Embedding(2, 2, sparse=True)})
    model["tables"] = torchrec.EmbeddingBagCollection(one_table())
    tzopt.attach(config, model, CPU)
    optimizer = tzopt.build(config, model)
    tzopt.build(config, managed := Managed(CPU))
    tzopt.detach(managed)
    assert "evict" not in vars(managed.tables._managed_collision_collection)
    tzopt.detach(model)
    torch.save(model, file := io.BytesIO())
    assert b"tzopt" not in file.getvalue()
    assert torch.jit.script(model.tables)(ids(0)).values().shape == (1, 4)
    assert torch.jit.trace(model.plain, torch.tensor([0]))(torch.tensor([1])).shape == (1, 2)
    with pytest.raises(RuntimeError, match=r"tzopt\.detach"):
        optimizer.scale(torch.ones(()))
        optimizer.step()


def test_a_detached_sharded_model_can_be_built_for_again(one_rank):
    config = tzopt.loads(config_text(f"{SGD} update: AT_STEP"))
    optimizer = tzopt.build(config, model := make_model(config, "table_wise"))
    train(model, optimizer, BATCHES[:2])
    tzopt.detach(model)
    assert not any(kernel.module._forward_hooks for kernel in optimizer._run.inventory.kernels)
    train(model, tzopt.build(config, model), BATCHES[2:])
    assert_same(weights_of(model), expected(SGD, BATCHES))
