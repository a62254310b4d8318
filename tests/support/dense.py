"""A small dense model and its data, for comparing with optimizers wired by hand."""

from collections import OrderedDict

import torch
from ranks import rank_and_size
from torch import nn

import tzopt
from tzopt.catalog.dense import DENSE

BUILT_IN = [name for name, spec in DENSE.items() if not spec.is_plugin]


def optimizer_text(name, fields):
    """For a block over any model. Muon takes only matrices, so it stands in a rule."""
    text = f"{name}_optimizer {{ {fields} }}"
    if name == "muon":
        return f"sgd_optimizer {{ {fields} }} part_optimizers {{ min_ndim: 2 max_ndim: 2 {text} }}"
    return text


def make_model(width=5):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        layers = OrderedDict(
            encoder=nn.Linear(4, width), norm=nn.LayerNorm(width), decoder=nn.Linear(width, 1)
        )
        return nn.Sequential(layers)


def build(inside, model, rest="", **arguments):
    return tzopt.build(tzopt.loads(f"dense_optimizer {{ {inside} }} {rest}"), model, **arguments)


def ones(*shape, dtype=torch.float32):
    """A model whose only parameter, `w`, is all ones."""
    return nn.ParameterDict({"w": nn.Parameter(torch.ones(*shape, dtype=dtype))})


def push(optimizer, weight, gradient, times=1):
    """Steps in which `weight` has this gradient."""
    for _ in range(times):
        optimizer.zero_grad()
        optimizer.scale((weight.float() * gradient).sum()).backward()
        optimizer.step()


def make_batches(count, size=8):
    return list(torch.randn(count, size, 5, generator=torch.Generator().manual_seed(2)))


def loss_of(model, batch):
    inputs = batch[:, :4].to(next(model.parameters()).dtype)
    return (model(inputs) - batch[:, 4:]).square().mean()


def train(model, optimizer, batches):
    rank, size = rank_and_size()
    for batch in batches:
        optimizer.zero_grad()
        optimizer.scale(loss_of(model, batch[rank::size])).backward()
        optimizer.step()
    return weights_of(model)


def by_hand(make_optimizer, batches, rates=None, before_step=lambda model: None):
    model = make_model()
    optimizer = make_optimizer(model)
    for step, batch in enumerate(batches):
        for group in optimizer.param_groups if rates else ():
            group["lr"] = rates[step]
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        before_step(model)
        optimizer.step()
    return weights_of(model)


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.1)


def weights_of(model):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return [parameter.detach().clone() for parameter in whole]


def wrap(model, host):
    if host == "fsdp":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh("cpu", (rank_and_size()[1],))
        fully_shard(model.encoder, mesh=mesh)
        return fully_shard(model, mesh=mesh)
    return nn.parallel.DistributedDataParallel(model) if host == "ddp" else model


def assert_same(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
