"""A kernel whose tables come in any order of widths, against torch's own modules."""

import pytest
import torch
from optional import need_torchrec
from recommender import CPU, assert_same, local_shards_of, shard
from torch import nn
from torch.nn import functional

import tzopt

torchrec = need_torchrec()
pytestmark = pytest.mark.usefixtures("one_rank")
# Odd numbers of rows, so that a table starts at no multiple of its width.
SHAPES = {"a": (5, 4), "b": (7, 16), "c": (3, 4), "d": (9, 8), "e": (5, 16), "f": (3, 12)}
TABLE_OF = {"a": "a", "b": "b", "c1": "c", "c2": "c", "d": "d", "e": "e", "f": "f"}
ADAGRAD = "sparse_optimizer { adagrad_optimizer { lr: 0.1 eps: 1e-3 } update: AT_STEP }"


def sharded(placement, pooling):
    tables = [
        torchrec.EmbeddingBagConfig(
            *shape,
            name,
            feature_names=[feature for feature in TABLE_OF if TABLE_OF[feature] == name],
            pooling=torchrec.PoolingType.MEAN if pooling == "mean" else torchrec.PoolingType.SUM,
        )
        for name, shape in SHAPES.items()
    ]
    meta, config = torch.device("meta"), tzopt.loads(ADAGRAD)
    model = nn.Sequential(torchrec.EmbeddingBagCollection(tables, pooling == "weighted", meta))
    tzopt.attach(config, model, device=CPU)
    model = shard(model, placement)
    return model, tzopt.build(config, model)


def random_bags(sizes):
    lengths = {feature: torch.randint(4, [size]) for feature, size in sizes.items()}
    lengths["d"].mul_(torch.randint(2, ()))  # at times, a whole width has no lookup
    ids = {f: torch.randint(SHAPES[TABLE_OF[f]][0], [int(own.sum())]) for f, own in lengths.items()}
    return ids, lengths


@pytest.mark.parametrize(
    ("placement", "pooling", "is_variable"),
    [
        *(("table_wise", how, v) for how in ("sum", "mean", "weighted") for v in (False, True)),
        *(("data_parallel", how, False) for how in ("sum", "weighted")),
    ],
)
def test_the_weights_are_those_of_torchs_adagrad(placement, pooling, is_variable):
    model, optimizer = sharded(placement, pooling)
    ours = {name: tensor for name, _, tensor in local_shards_of(model)}
    theirs = {name: nn.Parameter(tensor.detach().clone()) for name, tensor in ours.items()}
    adagrad = torch.optim.Adagrad(theirs.values(), lr=0.1, eps=1e-3)
    for _ in range(6):
        sizes = {f: int(torch.randint(1, 5, ())) if is_variable else 4 for f in TABLE_OF}
        ids, lengths = random_bags(sizes)
        picks = torch.stack([torch.arange(4) % size for size in sizes.values()])
        factors = torch.rand(sum(map(len, ids.values())), requires_grad=True)
        twins = factors.detach().requires_grad_()
        variable = {
            "stride_per_key_per_rank": [[size] for size in sizes.values()],
            "inverse_indices": (list(sizes), picks),
        }
        batch = torchrec.KeyedJaggedTensor(
            list(sizes),
            torch.cat(list(ids.values())),
            factors if pooling == "weighted" else None,
            torch.cat(list(lengths.values())),
            **variable if is_variable else {},
        )
        (model(batch).values() - 1).square().sum().backward()
        for f, pick, own in zip(sizes, picks, twins.split([*map(len, ids.values())]), strict=True):
            pooled = functional.embedding_bag(
                ids[f],
                theirs[TABLE_OF[f]],
                lengths[f].cumsum(0) - lengths[f],
                mode=pooling.replace("weighted", "sum"),
                per_sample_weights=own if pooling == "weighted" else None,
            )
            (pooled[pick] - 1).square().sum().backward(retain_graph=True)
        if (pooling, placement) == ("weighted", "table_wise"):
            assert_same(factors.grad, twins.grad, 1e-4)
        for each in optimizer, adagrad:
            each.step()
            each.zero_grad()
    assert_same(ours, theirs, 1e-4)
