"""One small recommender in every placement, and what its weights must be after training."""

import random
from dataclasses import dataclass

import torch
import torch.distributed as dist
from optional import need_torchrec
from ranks import rank_and_size
from torch import nn, optim

import tzopt

ROWS = 12
DIMS = {"user": 8, "item": 8, "tag": 16}
FEATURES = {"user": ["u"], "item": ["seen", "shown"], "tag": ["t"]}
TABLE_OF = {feature: table for table, features in FEATURES.items() for feature in features}
CPU = torch.device("cpu")

SPARSE = {
    "sgd": "sgd_optimizer { lr: 0.1 }",
    "adagrad": "adagrad_optimizer { lr: 0.1 initial_accumulator_value: 0.01 }",
    "rowwise_adagrad": "rowwise_adagrad_optimizer { lr: 0.1 }",
    "adam": "adam_optimizer { lr: 0.05 beta2: 0.9 weight_decay: 0.1 eps: 1e-4 }",
    "partial_rowwise_adam": "partial_rowwise_adam_optimizer { lr: 0.05 weight_decay: 0.1 }",
    "lamb": "lamb_optimizer { lr: 0.05 beta1: 0.8 weight_decay: 0.1 eps: 1e-4 }",
    "partial_rowwise_lamb": "partial_rowwise_lamb_optimizer { lr: 0.05 weight_decay: 0.1 }",
    "lars_sgd": "lars_sgd_optimizer { lr: 0.1 eta: 0.3 weight_decay: 0.1 }",
    "adadelta": "adadelta_optimizer { lr: 0.9 eps: 1e-3 weight_decay: 0.1 }",
    "ftrl": "ftrl_optimizer { lr: 0.1 l1_reg: 0.2 l2_reg: 0.1 initial_accumulator_value: 0.1 }",
    "rmsprop": "rmsprop_optimizer { lr: 0.01 eps: 1e-4 weight_decay: 0.1 }",
}
HEAD_LR = 0.05


def lookups(kinds, placements):
    """Every pair that runs: FBGEMM's data-parallel CPU kernel cannot look up sequences."""
    pairs = [(kind, placement) for kind in kinds for placement in placements]
    return [pair for pair in pairs if pair != ("sequence", "data_parallel")]


def config_text(sparse, rest=""):
    head = f"dense_optimizer {{ sgd_optimizer {{ lr: {HEAD_LR} momentum: 0 }} }}"
    return f"sparse_optimizer {{ {sparse} }} {head} {rest}"


def start_weights():
    generator = torch.Generator().manual_seed(1)
    weights = {name: torch.randn(ROWS, dim, generator=generator) for name, dim in DIMS.items()}
    width = sum(DIMS[table] for table in TABLE_OF.values())
    return weights | {"head": torch.randn(1, width, generator=generator) / 4}


def make_batches(count, size=8):
    """A sample has a target and, for each feature, a bag of (id, weight). Some are empty."""
    rng = random.Random(2)

    def bag():
        return [(rng.randrange(ROWS - 2), rng.uniform(0.5, 2)) for _ in range(rng.randrange(4))]

    return [
        [{"target": rng.gauss(0, 1), **{f: bag() for f in TABLE_OF}} for _ in range(size)]
        for _ in range(count)
    ]


class Recommender(nn.Module):
    """`lookup` is sum, mean, weighted or sequence. With no `device`, its tables are plain."""

    def __init__(self, lookup="sum", device=None, dtype="FP32"):
        super().__init__()
        self.lookup, self.is_plain = lookup, device is None
        self.head = nn.Linear(start_weights()["head"].shape[1], 1, bias=False)
        if self.is_plain:
            for name, dim in DIMS.items():
                mode = {} if lookup == "sequence" else {"mode": lookup.replace("weighted", "sum")}
                cls = nn.Embedding if lookup == "sequence" else nn.EmbeddingBag
                self.add_module(name, cls(ROWS, dim, sparse=True, **mode))
            return
        torchrec = need_torchrec()

        def config(cls, name, **more):
            data_type = torchrec.DataType[dtype]
            return cls(ROWS, DIMS[name], name, data_type, list(FEATURES[name]), **more)

        if lookup == "sequence":  # one collection has one width
            self.tables = nn.ModuleList(
                torchrec.EmbeddingCollection(
                    [config(torchrec.EmbeddingConfig, name) for name in names], device=device
                )
                for names in (["user", "item"], ["tag"])
            )
        else:
            pooling = torchrec.PoolingType.MEAN if lookup == "mean" else torchrec.PoolingType.SUM
            configs = [config(torchrec.EmbeddingBagConfig, name, pooling=pooling) for name in DIMS]
            self.tables = torchrec.EmbeddingBagCollection(configs, lookup == "weighted", device)

    @property
    def device(self):
        return self.head.weight.device

    def forward(self, samples):
        pooled = self._plain(samples) if self.is_plain else self._collections(samples)
        inputs = torch.cat([pooled[feature] for feature in TABLE_OF], dim=1).float()
        targets = torch.tensor([sample["target"] for sample in samples]).to(self.device)
        return (self.head(inputs)[:, 0] - targets).square().mean()

    def _plain(self, samples):
        pooled = {}
        for feature, table in TABLE_OF.items():
            ids, lengths, weights = (t.to(self.device) for t in flatten(samples, [feature]))
            if self.lookup == "sequence":
                pooled[feature] = sum_bags(getattr(self, table)(ids), lengths)
            else:
                weights = weights if self.lookup == "weighted" else None
                pooled[feature] = getattr(self, table)(ids, lengths.cumsum(0) - lengths, weights)
        return pooled

    def _collections(self, samples):
        features = jagged(samples, self.lookup == "weighted").to(self.device)
        if self.lookup != "sequence":
            return self.tables(features).to_dict()
        found = [collection(features) for collection in self.tables]
        return {f: sum_bags(rows.values(), rows.lengths()) for x in found for f, rows in x.items()}


def flatten(samples, features):
    bags = [sample[feature] for feature in features for sample in samples]
    ids = torch.tensor([i for bag in bags for i, _ in bag], dtype=torch.long)
    weights = torch.tensor([weight for bag in bags for _, weight in bag])
    return ids, torch.tensor([len(bag) for bag in bags]), weights


def jagged(samples, weighted=False):
    from torchrec import KeyedJaggedTensor

    ids, lengths, weights = flatten(samples, TABLE_OF)
    keys = list(TABLE_OF)
    return KeyedJaggedTensor.from_lengths_sync(keys, ids, lengths, weights if weighted else None)


def sum_bags(rows, lengths):
    return torch.stack([bag.sum(0) for bag in rows.split(lengths.tolist())])


def shard(model, placement, device=CPU, **arguments):
    """`placement` is a sharding type, or one for each table. Table-wise ones are all on rank 0."""
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.types import ShardingPlan

    size = dist.get_world_size()
    kinds = {
        "table_wise": lambda: sharding_plan.table_wise(rank=0),
        "column_wise": lambda: sharding_plan.column_wise(ranks=[0, size - 1]),
        "row_wise": sharding_plan.row_wise,
        "data_parallel": sharding_plan.data_parallel,
    }
    plan = {}
    for path, module in model.named_modules():
        if type(module).__name__ in ("EmbeddingBagCollection", "EmbeddingCollection"):
            names = [name.split(".")[1] for name, _ in module.named_parameters()]
            how = placement if isinstance(placement, dict) else dict.fromkeys(names, placement)
            plan[path] = sharding_plan.construct_module_sharding_plan(
                module, {name: kinds[how[name]]() for name in names}, None, size, size, device.type
            )
    return DistributedModelParallel(model, device=device, plan=ShardingPlan(plan), **arguments)


def make_model(config, placement, lookup="sum", dtype="FP32", wrap=lambda model: model, device=CPU):
    """`placement` is plain, unsharded or as for `shard`. On two ranks, DDP wraps the first two."""
    if placement in ("plain", "unsharded"):
        model = Recommender(lookup, None if placement == "plain" else CPU, dtype).to(device)
        model = nn.parallel.DistributedDataParallel(model) if rank_and_size()[1] > 1 else model
    else:
        model = wrap(Recommender(lookup, torch.device("meta"), dtype))
        tzopt.attach(config, model, device=device)
        model = shard(model, placement, device)
    start = start_weights()
    with torch.no_grad():
        for name, (row, column), tensor in local_shards_of(model):
            tensor.copy_(start[name][row:, column:][: tensor.shape[0], : tensor.shape[1]])
    return model


def hand_wired(name, placement, head=lambda p: optim.SGD(p, HEAD_LR)):
    """TorchRec's own way, with fused tables and `head` for the rest."""
    torchrec = need_torchrec()
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.optim.optimizers import in_backward_optimizer_filter

    model = Recommender("sum", torch.device("meta"))
    cls = {"adagrad": optim.Adagrad, "rowwise_adagrad": torchrec.optim.RowWiseAdagrad}[name]
    _apply_optimizer_in_backward(cls, model.tables.parameters(), {"lr": 0.1})
    model, start = shard(model, placement), start_weights()
    for table, (row, column), tensor in local_shards_of(model):
        tensor.detach().copy_(start[table][row:, column:][: tensor.shape[0], : tensor.shape[1]])
    parameters = dict(in_backward_optimizer_filter(model.named_parameters()))
    rest = torchrec.optim.KeyedOptimizerWrapper(parameters, head)
    optimizer = torchrec.optim.CombinedOptimizer([model.fused_optimizer, rest])
    optimizer.scale = lambda loss: loss
    return model, optimizer


def local_shards_of(model):
    for key, value in model.state_dict().items():
        name = key.split(".")[-2]
        if hasattr(value, "local_shards"):
            yield from ((name, s.metadata.shard_offsets, s.tensor) for s in value.local_shards())
        else:
            yield name, (0, 0), value


def weights_of(model):
    """Whole, on every rank."""
    found = [
        [(name, tuple(at), tensor.float().cpu()) for name, at, tensor in local_shards_of(model)]
    ]
    if (size := rank_and_size()[1]) > 1:
        mine, found = found[0], [None] * size
        dist.all_gather_object(found, mine)
    whole = {name: torch.full_like(weight, torch.nan) for name, weight in start_weights().items()}
    for name, (row, column), tensor in (shard for shards in found for shard in shards):
        whole[name][row:, column:][: tensor.shape[0], : tensor.shape[1]] = tensor
    return whole


def train(model, optimizer, batches):
    rank, size = rank_and_size()
    for batch in batches:
        optimizer.zero_grad()
        optimizer.scale(model(batch[rank::size])).backward()
        optimizer.step()


def trained(text, placement, batches, lookup="sum", dtype="FP32"):
    config = tzopt.loads(text)
    model = make_model(config, placement, lookup, dtype)
    train(model, tzopt.build(config, model), batches)
    return weights_of(model)


def assert_same(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, check_dtype=False)


@dataclass
class Row:
    """FBGEMM's formulas for one row, or one column shard of it, written as plainly as can be."""

    m: object = 0.0
    v: object = 0.0

    def update(self, name, s, w, g, lr, t):
        decay = getattr(s, "weight_decay", 0)
        if name == "sgd":
            return w - lr * g
        if name == "adagrad":
            self.v = self.v + g * g
            return w - lr * g / ((self.v + s.initial_accumulator_value).sqrt() + s.eps)
        if name == "rowwise_adagrad":
            mode = ("NONE", "L2", "DECOUPLE")[s.weight_decay_mode]
            self.v = self.v + ((g + decay * w if mode == "L2" else g) ** 2).mean()
            k = lr / (self.v.sqrt() + s.eps)
            return {"NONE": 1, "L2": 1 - k * decay, "DECOUPLE": 1 - lr * decay}[mode] * w - k * g
        if name == "ftrl":
            before, self.v = self.v + s.initial_accumulator_value, self.v + g * g
            root = (self.v + s.initial_accumulator_value) ** 0.5
            self.m = self.m + g - (root - before**0.5) * w / lr
            return (self.m.clamp(-s.l1_reg, s.l1_reg) - self.m) / (root / lr + s.l2_reg)
        if name == "lars_sgd":
            ratio = lr * s.eta * w.norm() / (g.norm() + decay * w.norm())
            self.m = s.momentum * self.m + ratio * (g + decay * w)
            return w - self.m
        if name in ("rmsprop", "adadelta"):
            return self._as_torch(name, s, w, g, lr)
        self.m = s.beta1 * self.m + (1 - s.beta1) * g
        self.v = s.beta2 * self.v + (1 - s.beta2) * ((g * g).mean() if "row" in name else g * g)
        u = self.m / (1 - s.beta1**t) / ((self.v / (1 - s.beta2**t)).sqrt() + s.eps) + decay * w
        return w - lr * (w.norm() / u.norm() if "lamb" in name else 1) * u

    def _as_torch(self, name, s, w, g, lr):
        if not isinstance(self.m, torch.optim.Optimizer):
            own = {"alpha": s.alpha} if name == "rmsprop" else {"rho": s.rho}
            cls = torch.optim.RMSprop if name == "rmsprop" else torch.optim.Adadelta
            self.v = w.clone()
            self.m = cls([self.v], eps=s.eps, weight_decay=s.weight_decay, **own)
        self.v.grad, self.m.param_groups[0]["lr"] = g, lr
        self.m.step()
        return self.v


def expected(optimizers, batches, lookup="sum", column_shards=1, rates=None, max_norm=None):
    """The weights by autograd and the formulas, in float64.

    `optimizers` is one optimizer's text, or one for each table, with None for a frozen one.
    `rates` maps a table to its rate at each update.
    """
    texts = optimizers if isinstance(optimizers, dict) else dict.fromkeys(DIMS, optimizers)
    weights = {name: weight.double().requires_grad_() for name, weight in start_weights().items()}
    rows = {}
    for t, batch in enumerate(batches, 1):
        settings = {table: _parse(text) for table, text in texts.items() if text}
        gradients = _gradients(weights, batch, lookup, settings)
        if max_norm:
            norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm()
            gradients = {n: g * min(1, max_norm / (norm + 1e-6)) for n, g in gradients.items()}
        with torch.no_grad():
            weights["head"] -= HEAD_LR * gradients["head"]
            for table, (name, s) in settings.items():
                lr = rates[table][t - 1] if rates and table in rates else s.lr
                for i in flatten(batch, FEATURES[table])[0].unique().tolist():
                    parts = (x[table][i].chunk(column_shards) for x in (weights, gradients))
                    for part, (w, g) in enumerate(zip(*parts, strict=True)):
                        row = rows.setdefault((table, i, part), Row())
                        w.copy_(row.update(name, s, w, g, lr, t))
    return {name: weight.detach() for name, weight in weights.items()}


def _parse(text):
    block = tzopt.loads(f"sparse_optimizer {{ {text} }}").sparse_optimizer
    field = block.WhichOneof("optimizer")
    return field.removesuffix("_optimizer"), getattr(block, field)


def _gradients(weights, batch, lookup, settings):
    def pool(table, bag):
        total = torch.zeros(DIMS[table], dtype=torch.float64) + 0 * weights[table][0]
        for i, weight in bag:
            share = {"weighted": weight, "mean": 1 / len(bag)}.get(lookup, 1)
            total = total + share * weights[table][i]
        if table in settings and (s := settings[table][1]).gradient_clipping:
            total.register_hook(lambda g: g.clamp(-s.max_gradient, s.max_gradient))
        return total

    loss = 0
    for sample in batch:
        inputs = torch.cat([pool(table, sample[feature]) for feature, table in TABLE_OF.items()])
        loss = loss + (weights["head"][0] @ inputs - sample["target"]) ** 2 / len(batch)
    return dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))
