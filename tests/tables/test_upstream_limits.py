"""What TorchRec, FBGEMM or NCCL cannot do is refused early, and the advice works."""

import pytest
import torch
import torch.distributed as dist
from optional import need_torchrec
from recommender import (
    SPARSE,
    Recommender,
    assert_same,
    config_text,
    expected,
    make_batches,
    make_model,
    train,
    weights_of,
)
from torch.nn.parallel import DistributedDataParallel

import tzopt

torchrec = need_torchrec()
pytestmark = pytest.mark.usefixtures("one_rank")
BATCHES = make_batches(2)
META = torch.device("meta")


class TestNccl:
    CONFIG = tzopt.loads(config_text(SPARSE["adam"]))
    REFUSAL = r"(?s)NCCL cannot reduce the sparse gradients of `user`.*TorchRec collection"

    @pytest.fixture(autouse=True)
    def default_group_is_nccl(self, monkeypatch):
        """This torch has no NCCL, so the default group only goes by its name."""
        real = dist.get_backend_config
        monkeypatch.setattr(
            dist,
            "get_backend_config",
            lambda group=None: "cpu:nccl" if group in (None, dist.group.WORLD) else real(group),
        )

    def test_plain_tables_in_ddp_are_refused_at_the_build(self):
        with pytest.raises(tzopt.ConfigError, match=self.REFUSAL):
            tzopt.build(self.CONFIG, DistributedDataParallel(make_model(self.CONFIG, "plain")))

    def test_or_in_the_first_backward_pass_if_ddp_comes_later(self):
        optimizer = tzopt.build(self.CONFIG, model := make_model(self.CONFIG, "plain"))
        with pytest.raises(tzopt.ConfigError, match=self.REFUSAL):
            train(DistributedDataParallel(model), optimizer, BATCHES)

    @pytest.mark.parametrize("advice", ["collection", "gloo", "no DDP"])
    def test_the_advice_works(self, advice):
        model = make_model(self.CONFIG, "unsharded" if advice == "collection" else "plain")
        if advice != "no DDP":
            ranks = dist.new_group(backend="gloo") if advice == "gloo" else None
            model = DistributedDataParallel(model, process_group=ranks)
        train(model, tzopt.build(self.CONFIG, model), BATCHES)
        assert_same(weights_of(model), expected(SPARSE["adam"], BATCHES))


@pytest.mark.parametrize("placement", ["table_wise", "data_parallel"])
def test_a_lookup_on_another_stream_is_refused_before_any_row_is_written(placement):
    config = tzopt.loads(config_text(SPARSE["adam"]))
    optimizer = tzopt.build(config, model := make_model(config, placement))
    with torch.cpu.stream(torch.cpu.Stream()):
        loss = model(BATCHES[0])
    loss.backward()
    with pytest.raises(RuntimeError, match='emb_lookup_stream="current"'):
        optimizer.step()
    with torch.cpu.stream(torch.cpu.Stream()):
        train(model, optimizer, BATCHES)
    assert_same(weights_of(model), expected(SPARSE["adam"], BATCHES))


def variable_batch():
    keys = ["u", "seen", "shown", "t"]
    return torchrec.KeyedJaggedTensor(
        keys,
        values=torch.arange(5),
        lengths=torch.ones(5, dtype=torch.long),
        stride_per_key_per_rank=[[2], [1], [1], [1]],
        inverse_indices=(keys, torch.tensor([[0, 1], [0, 0], [0, 0], [0, 0]])),
    )


@pytest.mark.parametrize("update", ["IN_BACKWARD", "AT_STEP"])
def test_variable_batches_across_kernels_are_refused_with_the_remedy(update):
    rule = 'table_optimizers { table: "tag" lr: 0.5 }'
    config = tzopt.loads(config_text(f"{SPARSE['sgd']} {rule} update: {update}"))
    tzopt.build(config, model := make_model(config, "table_wise"))
    with pytest.raises(NotImplementedError, match="collections of their own"):
        model.module.tables(variable_batch()).values()


@pytest.mark.parametrize("name", ["sgd", "rowwise_adagrad", "adagrad"])
def test_variable_batches_are_refused_where_the_kernel_would_assert(name):
    config, features = tzopt.loads(config_text(SPARSE[name])), variable_batch()
    tzopt.build(config, model := make_model(config, "table_wise"))
    if name == "adagrad":
        with pytest.raises(tzopt.ConfigError, match=r"(?s)adagrad kernel.*`update: AT_STEP`"):
            model.module.tables(features).values()
    else:
        assert model.module.tables(features).values().shape == (2, 40)


def planned(text, kind="EmbeddingBag", rows=10**8, constrain=True, **options):
    """The planner's choice for one table of 128 columns, on two devices of 80 GB."""
    from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
    from torchrec.distributed.sharding_plan import get_default_sharders

    table = getattr(torchrec, f"{kind}Config")(rows, 128, "big", feature_names=["f"], **options)
    model = torch.nn.Sequential(getattr(torchrec, f"{kind}Collection")([table], device=META))
    constraints = tzopt.attach(tzopt.loads(f"sparse_optimizer {{ {text} }}"), model, "cuda")
    topology = Topology(2, "cuda", hbm_cap=80 * 10**9, ddr_cap=10**12)
    planner = EmbeddingShardingPlanner(topology, constraints=constraints if constrain else None)
    planner.plan(model, get_default_sharders())
    return planner._best_plan[0]


def test_the_constraints_of_attach_keep_an_at_step_table_on_the_device():
    from torchrec.distributed.planner.types import PlannerError

    at_step = f"{SPARSE['adam']} update: AT_STEP"
    assert planned(SPARSE["adam"]).compute_kernel.startswith("fused_uvm")
    assert planned(at_step, constrain=False).compute_kernel.startswith("fused_uvm")
    assert planned(at_step, rows=5 * 10**7).compute_kernel == "fused"
    with pytest.raises(PlannerError):  # it says so before anything is allocated
        planned(at_step)


@pytest.mark.parametrize("kind", ["EmbeddingBag", "Embedding"])
@pytest.mark.parametrize(
    ("text", "data_type", "bytes_a_weight"),
    [
        (f"{SPARSE['sgd']} update: AT_STEP", "FP32", 4),
        (SPARSE["rmsprop"], "FP32", 8),
        (SPARSE["adadelta"], "FP32", 12),
        (SPARSE["lamb"], "FP32", 12),
        (SPARSE["adagrad"], "FP16", 6),
    ],
)
def test_the_planner_counts_the_state(kind, text, data_type, bytes_a_weight):
    choice = planned(text, kind, 10**7, data_type=torchrec.DataType[data_type])
    assert choice.total_storage.hbm / (128 * 10**7) == pytest.approx(bytes_a_weight, rel=0.05)


def test_a_model_without_collections_needs_no_constraints():
    assert tzopt.attach(tzopt.loads(config_text(SPARSE["adam"])), Recommender(), "cuda") == {}
