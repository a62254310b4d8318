"""What `tzopt/tables/internals.py` relies on, and the kernels that a GPU would get."""

import pytest
import torch
from optional import need_torchrec
from recommender import SPARSE, Recommender, config_text, make_model

import tzopt
from tzopt.catalog.sparse import SPARSE as SPARSE_SPECS
from tzopt.catalog.sparse import is_row_state
from tzopt.diagnostics import Report, Source
from tzopt.inventory import Inventory
from tzopt.plan.facts import ModelFacts, TableFacts
from tzopt.plan.planner import make_plan
from tzopt.resolve.read import read
from tzopt.snapshot import Snapshot
from tzopt.tables import fused, internals, state

torchrec = need_torchrec()
META = torch.device("meta")


@pytest.mark.parametrize(
    ("lookup", "path"),
    [
        ("sum", "_embedding_bag_configs"),
        ("sum", "_is_weighted"),
        ("sequence", "_embedding_configs"),
        *[
            (lookup, path)
            for lookup in ("sum", "sequence")
            for path in ("_env.process_group", "_device", "_lookups.0._emb_modules.0.config")
        ],
        ("sum", "_lookups.0._emb_modules.0.emb_module.iter_cpu"),
    ],
)
def test_a_private_name_is_where_it_was(one_rank, lookup, path):
    model = make_model(tzopt.loads(config_text(SPARSE["sgd"])), "table_wise", lookup)
    found = model._dmp_wrapped_module.module.tables
    found = found[0] if lookup == "sequence" else found
    for name in path.split("."):
        assert name.isdigit() or hasattr(found, name), (
            f"TorchRec {torchrec.__version__} has moved `{path}`: update tzopt/tables/internals.py"
        )
        found = found[int(name)] if name.isdigit() else getattr(found, name)


def test_the_tags_are_those_of_apply_optimizer_in_backward():
    from torch.distributed.optim import _apply_optimizer_in_backward

    ours, theirs = (torch.nn.Parameter(torch.zeros(1)) for _ in range(2))
    internals.tag(ours, torch.optim.SGD, {"lr": 1}, "key")
    _apply_optimizer_in_backward(torch.optim.SGD, [theirs], {"lr": 1}, register_hook=False)
    assert vars(ours).keys() == vars(theirs).keys(), "update `tag` in tzopt/tables/internals.py"


def test_batch_keys_still_keep_kernels_apart(one_rank):
    rules = SPARSE["sgd"] + 'table_optimizers { table: "item" lr: 0.1 }'
    kernels = Inventory(make_model(tzopt.loads(config_text(rules)), "table_wise")).kernels
    assert sorted([t.name for t in kernel.tables] for kernel in kernels) == [
        ["item"],
        ["user", "tag"],
    ], "TorchRec no longer reads `_batch_key`: update tzopt/tables/internals.py"


def cuda_kernel(text):
    """FBGEMM's own CUDA module, with the arguments that sharding would pass, but with no memory."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
    from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise

    model, config = Recommender(device=META), tzopt.loads(config_text(text))
    tzopt.attach(config, model, device="cuda")
    plan = construct_module_sharding_plan(
        model.tables, {name: table_wise(0) for name in ("user", "item", "tag")}, None, 1, 1, "cuda"
    )
    sharded = torchrec.distributed.embeddingbag.ShardedEmbeddingBagCollection
    infos = sharded.create_grouped_sharding_infos(model.tables, plan, "embedding_bags.", None)
    arguments = infos["table_wise"][0].fused_params
    del arguments["_batch_key"]
    spec = (12, 8, fbgemm.EmbeddingLocation.DEVICE, fbgemm.ComputeDevice.CUDA)
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen([spec], device=META, **arguments)
    return module, model


COMMON = "lr: 0.25 gradient_clipping: true max_gradient: 0.5"
MOMENTS = {"beta1": 0.7, "beta2": 0.8, "weight_decay": 0.3, "eps": 0.01}


@pytest.mark.parametrize(
    ("name", "kernel", "settings"),
    [
        ("sgd", "EXACT_SGD", {}),
        ("adagrad", "EXACT_ADAGRAD", {"eps": 0.01}),
        ("rowwise_adagrad", "EXACT_ROWWISE_ADAGRAD", {"weight_decay": 0.3, "weight_decay_mode": 2}),
        ("adam", "ADAM", MOMENTS),
        ("lamb", "LAMB", MOMENTS),
        ("partial_rowwise_adam", "PARTIAL_ROWWISE_ADAM", MOMENTS),
        ("partial_rowwise_lamb", "PARTIAL_ROWWISE_LAMB", MOMENTS),
    ],
)
def test_cuda_kernels_get_exactly_the_configs_arguments(name, kernel, settings):
    text = f"{name}_optimizer {{ {COMMON} {' '.join(f'{k}: {v}' for k, v in settings.items())} }}"
    module, _ = cuda_kernel(text)
    wanted = {"gradient_clipping": True, "max_gradient": 0.5, "max_norm": 0, **settings}
    assert {key: getattr(module.optimizer_args, key) for key in wanted} == wanted
    assert (module.optimizer.name, module.get_learning_rate()) == (kernel, 0.25)
    widths = [1 if is_row_state(state) else 8 for state in SPARSE_SPECS[name].state]
    states = module.split_optimizer_states()
    assert [t.numel() // 12 for tensors in states for t in tensors] == widths


@pytest.mark.parametrize("name", ["lars_sgd", "adadelta", "rmsprop"])
def test_what_has_no_cuda_kernel_gets_an_idle_one(name):
    module, _ = cuda_kernel(SPARSE[name])
    assert (module.optimizer.name, module.get_learning_rate()) == ("EXACT_SGD", 0)


def test_a_kernels_step_count_is_that_of_the_updates_whatever_the_lookups(one_rank):
    """On a CPU only row-wise Adagrad counts steps, by the code that Adam shares on a GPU."""
    from recommender import make_batches

    config = tzopt.loads(config_text(SPARSE["rowwise_adagrad"]))
    model, (batch,) = make_model(config, "table_wise"), make_batches(1)
    (kernel,) = Inventory(model).kernels
    updater = fused.FusedKernel(tzopt.build(config, model).plan.rules[0], kernel, lambda: 0.1, True)
    updater.settle()
    updater.spec = SPARSE_SPECS["adam"]
    updater.set_steps(dict.fromkeys(kernel.tables, 41))
    for step in (42, 43):
        with torch.no_grad():
            for _ in range(5):
                model(batch)
        model(batch)
        assert int(kernel.module.iter_cpu) == step
        updater.update({}, None)
    assert {*updater.steps.values()} == {43}


def test_a_table_that_starts_afresh_leaves_no_old_step_count_in_its_kernel(one_rank):
    config = tzopt.loads(config_text(SPARSE["sgd"]))
    model = make_model(config, "table_wise")
    (kernel,) = Inventory(model).kernels
    updater = fused.FusedKernel(tzopt.build(config, model).plan.rules[0], kernel, lambda: 0.1, True)
    updater.spec = SPARSE_SPECS["adam"]
    updater.set_steps(dict.fromkeys(kernel.tables, 100))
    snapshot = Snapshot(entries={table.facts.parameter: {"step": 5} for table in kernel.tables[1:]})
    state.load([updater], kernel.tables, snapshot)
    assert {*updater.steps.values()} == {5}


def test_a_cached_table_is_refused_by_name_where_it_would_be_updated_at_step():
    table = TableFacts(
        ("big",),
        "big.weight",
        (9, 4),
        4,
        "cuda",
        "sharded",
        needs_kernel="it is cached",
        is_off_device=True,
    )

    def plan(text):
        return make_plan(read(Source("test", text)).recipe, ModelFacts(tables=[table]), Report())

    assert plan(f"sparse_optimizer {{ {SPARSE['adam']} }}").assignments[0].update == "IN_BACKWARD"
    with pytest.raises(
        tzopt.ConfigError, match=r'(?s)`big`.*it is cached.*compute_kernels=\["fused"\]'
    ):
        plan(config_text(SPARSE["adam"], "grad_scaler {}"))
