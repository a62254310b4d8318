"""Under a config that names no safety option, a table trains the same whoever updates it."""

import copy
import math

import pytest
import recommender
import torch
from dense import assert_same
from optional import need_torchrec
from ranks import rank_and_size
from recommender import SPARSE, config_text, make_batches, make_model, train, weights_of
from torch import nn

import tzopt

torchrec = need_torchrec()
pytestmark = pytest.mark.usefixtures("one_rank")
BATCHES = make_batches(4)


def built(sparse, placement, rest="", lookup="sum"):
    config = tzopt.loads(config_text(sparse, rest))
    model = make_model(config, placement, lookup)
    return model, tzopt.build(config, model)


def modes(optimizer):
    return {assignment.update for assignment in optimizer.plan.assignments} - {None}


def with_a_bad_batch(name, placement):
    bad = copy.deepcopy(BATCHES[0])
    for sample in bad:
        sample["target"] = math.nan
    model, optimizer = built(SPARSE[name], placement)
    with pytest.warns(tzopt.ConfigWarning, match="nonfinite"):
        train(model, optimizer, [*BATCHES[:2], bad, *BATCHES[2:]])
    return weights_of(model), modes(optimizer), optimizer.updates


def without(name):
    train(*(pair := built(SPARSE[name], "plain")), BATCHES)
    return weights_of(pair[0])


@pytest.mark.parametrize("placement", ["plain", "table_wise", "data_parallel"])
@pytest.mark.parametrize("name", SPARSE)
def test_a_bad_batch_leaves_no_trace_and_a_kernel_stays(name, placement):
    weights, found, updates = with_a_bad_batch(name, placement)
    assert_same(weights, without(name))
    is_fused = placement == "table_wise" and name in ("sgd", "adagrad", "rowwise_adagrad")
    assert (found, updates) == ({"IN_BACKWARD" if is_fused else "AT_STEP"}, 4)


def bad_gradient_of_one_ranks_table(name):
    model, optimizer = built(SPARSE[name], "table_wise", 'allow: "nonfinite"')
    rank, size = rank_and_size()
    before = weights_of(model)

    def spoil(_, __, output):
        output.values().register_hook(lambda gradient: gradient * math.nan)

    if rank == 1:
        model.module.tables.register_forward_hook(spoil)
    model(BATCHES[0][rank::size]).backward()
    optimizer.step()
    assert_same(weights_of(model), before, 0)
    return optimizer.updates


@pytest.mark.parametrize("name", ["adagrad", "adam"])
def test_every_rank_skips_when_only_a_table_on_another_has_a_nan(two_ranks, name):
    assert two_ranks(bad_gradient_of_one_ranks_table, name) == [0, 0]


class TestTwoLookups:
    @staticmethod
    def step(model, optimizer):
        (model(BATCHES[0]) + model(BATCHES[1])).backward()
        optimizer.step()
        return weights_of(model)

    @pytest.mark.parametrize("name", ["adagrad", "rowwise_adagrad"])
    def test_a_kernel_with_state_refuses_and_the_advice_works(self, name):
        with pytest.raises(tzopt.ConfigError, match=r"(?s)second gradient.*update: AT_STEP"):
            self.step(*built(SPARSE[name], "table_wise"))
        at_step = self.step(*built(f"{SPARSE[name]} update: AT_STEP", "table_wise"))
        assert_same(at_step, self.step(*built(SPARSE[name], "plain")))

    def test_plain_sgd_needs_nothing(self):
        fused = self.step(*built(SPARSE["sgd"], "table_wise"))
        assert_same(fused, self.step(*built(SPARSE["sgd"], "plain")))

    def test_weighted_losses_are_refused_before_a_kernel_takes_the_second(self):
        model, optimizer = built(SPARSE["sgd"], "table_wise")
        optimizer.scale(model(BATCHES[0]), weight=1).backward()
        with pytest.raises(RuntimeError, match="AT_STEP"):
            optimizer.scale(model(BATCHES[1]), weight=3).backward()


@pytest.mark.parametrize("name", ["adagrad", "rowwise_adagrad", "adam", "lamb", "rmsprop"])
def test_without_eps_a_zero_gradient_changes_nothing(name):
    model, optimizer = built(f"{name}_optimizer {{ lr: 0.1 eps: 0 }}", "table_wise")
    before = weights_of(model)
    (0 * model(BATCHES[0])).backward()
    optimizer.step()
    assert_same(weights_of(model), before, 0)


@pytest.mark.parametrize(
    ("sparse", "is_at_step"),
    [
        ("adam_optimizer { lr: 0.1 }", False),
        ("adam_optimizer { lr: 0.1 eps: 0 }", True),
        ("lamb_optimizer { lr: 0.1 }", True),
        ("partial_rowwise_lamb_optimizer { lr: 0.1 }", True),
        ("lamb_optimizer { lr: 0.1 weight_decay: 0.1 }", False),
        ("lamb_optimizer { lr: 0.1 } update: IN_BACKWARD", False),
    ],
)
def test_on_cuda_no_kernel_that_would_divide_by_zero_is_chosen(sparse, is_at_step):
    model = recommender.Recommender(device=torch.device("meta"))
    assert bool(tzopt.attach(tzopt.loads(config_text(sparse)), model, "cuda")) == is_at_step


def test_a_tables_gradient_clipping_holds_in_a_last_window_that_is_not_full():
    text = "sparse_optimizer { sgd_optimizer { lr: 1 gradient_clipping: true max_gradient: 0.25 } }"
    table = nn.Embedding.from_pretrained(torch.ones(1, 1), freeze=False, sparse=True)
    optimizer = tzopt.build(tzopt.loads(f"{text} gradient_accumulation_steps: 4"), table, 5)
    for _ in range(5):
        (9 * table(torch.tensor([0]))).sum().backward()
        optimizer.step()
    # Each lookup's share of the mean gradient is clipped.
    assert table.weight.item() == 1 - 4 * 0.25 - 0.25


def test_a_replaced_table_keeps_its_state():
    model, optimizer = built(SPARSE["adam"], "plain")
    train(model, optimizer, BATCHES[:2])
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    train(model, optimizer, BATCHES[2:])
    assert_same(weights_of(model), without("adam"), 0)


def plain_tables(names):
    tables = {name: torch.zeros(2, 1) for name in names}
    return nn.ModuleDict(
        {n: nn.Embedding.from_pretrained(w, freeze=False, sparse=True) for n, w in tables.items()}
    )


@pytest.mark.parametrize("are_frozen", [False, True])
def test_tables_whose_lookups_are_added_are_each_unscaled_once(are_frozen):
    model, ids = plain_tables("abc"), torch.tensor([0])
    for name in "ab":
        model[name].requires_grad_(not are_frozen)
    optimizer = tzopt.build(tzopt.loads("sparse_optimizer { sgd_optimizer { lr: 1 } }"), model)
    model.requires_grad_()
    optimizer.step()
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    scaler.scale(((model.a(ids) + model.b(ids)) * 3).sum()).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert [model[name].weight[0].item() for name in "ab"] == [-3, -3]


def test_a_table_that_is_cast_to_float64_is_updated_in_it():
    model = plain_tables("a")
    config = tzopt.loads("sparse_optimizer { adagrad_optimizer { lr: 0.5 eps: 1 } }")
    optimizer = tzopt.build(config, model)
    (model.double().a(torch.tensor([0])) / 3).sum().backward()
    optimizer.step()
    assert model.a.weight[0].item() == pytest.approx(-0.5 * (1 / 3) / (1 / 3 + 1), abs=1e-15)
    assert optimizer.state[model.a.weight]["sum"][0].item() == pytest.approx(1 / 9, abs=1e-15)


class TestLearntPerSampleWeights:
    @staticmethod
    def gradient(sparse, rest=""):
        model, _ = built(sparse, "table_wise", rest, "weighted")
        features = recommender.jagged(BATCHES[0], weighted=True)
        weights = features.weights().requires_grad_()
        model.module.tables(features).values().sum().backward()
        return weights.grad

    REORDERED = f'{SPARSE["sgd"]} table_optimizers {{ table: "item" {SPARSE["adagrad"]} }}'

    def test_they_get_a_gradient_while_the_features_stay_in_order(self):
        assert self.gradient(SPARSE["sgd"]).all()

    def test_losing_it_is_an_error_unless_that_is_allowed(self):
        with pytest.raises(tzopt.ConfigError, match=r"per-sample weights.*need a gradient"):
            self.gradient(self.REORDERED)
        assert self.gradient(self.REORDERED, 'allow: "upstream-fault"') is None
