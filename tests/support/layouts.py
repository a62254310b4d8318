"""One small network with experts, and each way of laying it out over ranks."""

import contextlib
from functools import cache

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, parallel
from torch.nn.parallel import DistributedDataParallel

import tzopt

LAYERS, WIDTH, EXPERTS, ROWS = 4, 4, 2, 8
# Each names the axes of its mesh, which have two ranks each.
ON_TWO = ["ddp", "fsdp", "tensor", "sequence", "pipeline", "interleaved", "experts"]
ON_FOUR = [
    *("copies+fsdp", "fsdp+tensor", "fsdp+sequence", "pipeline+ddp", "pipeline+fsdp"),
    *("pipeline+sequence", "pipeline+experts", "interleaved+fsdp"),
]


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, group):
        ctx.group = group
        dist.all_reduce(values := values.clone(), group=group)
        return values

    @staticmethod
    def backward(ctx, gradient):
        return SumOverRanks.apply(gradient, ctx.group), None


class Mixer(nn.Module):
    """A convolution, and experts that are stacked in one tensor."""

    gradient_placements = None

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv1d(WIDTH, 6, 2)
        self.experts = nn.Parameter(torch.randn(4, 6, WIDTH) / 3)

    def split(self, mesh, axis):
        self.experts = nn.Parameter(distribute_tensor(self.experts.detach(), mesh, [Shard(axis)]))

    def forward(self, x):
        experts = self.experts
        if hasattr(experts, "full_tensor"):
            experts = experts.full_tensor(grad_placements=self.gradient_placements)
        return (self.convolution(x.mT).mT.tanh() @ experts.unsqueeze(1)).tanh().mean(0)


class Block(nn.Module):
    expert_group = None

    def __init__(self, has_mixer):
        super().__init__()
        self.mixer = Mixer() if has_mixer else None
        self.norm, self.up, self.down = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 6),
            nn.Linear(6, WIDTH),
        )
        self.experts = nn.ModuleDict({str(i): nn.Linear(WIDTH, WIDTH) for i in range(EXPERTS)})

    def forward(self, x):
        if self.mixer:
            x = x + self.mixer(x)
        x = x + self.down(self.up(self.norm(x)).tanh())
        if (group := self.expert_group) is None:
            return x + sum(expert(x).tanh() for expert in self.experts.values())
        # Every rank's rows go to every expert, and come back summed.
        slot = torch.eye(group.size())[group.rank()].view(-1, 1, 1, 1)
        (expert,) = self.experts.values()
        results = expert(SumOverRanks.apply(slot * x, group)).tanh()
        return x + SumOverRanks.apply(results, group)[group.rank()]


class Network(nn.Module):
    """Some of its layers, under the names that they have in the whole."""

    def __init__(self, keep=range(LAYERS), has_mixers=False):
        super().__init__()
        torch.manual_seed(3)
        every = [Block(has_mixers) for _ in range(LAYERS)]
        self.layers = nn.ModuleDict({str(i): every[i] for i in keep})

    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x)
        return x


@cache
def mesh_of(size):
    return init_device_mesh("cpu", (2,) * size, mesh_dim_names=("outer", "inner")[:size])


def split_tensors(block, mesh, by_sequence):
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    if by_sequence:
        along = {"input_layouts": Replicate(), "desired_input_layouts": Shard(1)}
        parallel.parallelize_module(block.norm, mesh, parallel.PrepareModuleInput(**along))
        plan["norm"] = parallel.SequenceParallel()
        plan["up"] = parallel.ColwiseParallel(input_layouts=Shard(1))
    parallel.parallelize_module(block, mesh, plan)
    if block.mixer:  # FSDP2 then shards the experts a second time, or beside their rows
        block.mixer.split(mesh, 0 if by_sequence else 1)


def split_experts(stage, mesh):
    group = mesh.get_group()
    for block in stage.layers.values():
        del block.experts[str(1 - group.rank())]
        block.expert_group = group
        if block.mixer:
            block.mixer.split(mesh, 0)
            block.mixer.gradient_placements = [Partial()]
    ignored = {name: weight for name, weight in stage.named_parameters() if "experts" in name}
    for weight in ignored.values():  # DDP averages the others
        weight.register_hook(lambda gradient: gradient / group.size())
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(stage, list(ignored))


def lay_out(stage, axes):
    if (mesh := axes.get("tensor") or axes.get("sequence")) is not None:
        for block in stage.layers.values():
            split_tensors(block, mesh, "sequence" in axes)
    if "fsdp" in axes:
        for module in (*stage.layers.values(), stage):
            fully_shard(module, mesh=mesh_of(2) if "copies" in axes else axes["fsdp"])
    if "experts" in axes:
        split_experts(stage, axes["experts"])
    if (mesh := axes.get("ddp") or axes.get("experts")) is not None:
        return DistributedDataParallel(stage, process_group=mesh.get_group())
    return stage


class Job:
    """The network in a layout, or with None in one process, and its optimizer."""

    def __init__(self, text, layout=None, is_weighted=False):
        names = layout.split("+") if layout else []
        mesh = mesh_of(len(names)) if names else None
        self.axes = axes = {name: mesh[mesh.mesh_dim_names[i]] for i, name in enumerate(names)}
        self.pipeline = axes.get("pipeline") or axes.get("interleaved")
        self.count = 1 if self.pipeline is None else 4 if "interleaved" in axes else 2
        first, size = self.pipeline.get_local_rank() if self.pipeline else 0, LAYERS // self.count
        self.numbers = range(first, self.count, 2)
        kept = (range(n * size, (n + 1) * size) for n in self.numbers)
        self.stages = [lay_out(Network(layers, "mixer" in text), axes) for layers in kept]
        split_over = self.pipeline if layout else ()
        self.optimizer = tzopt.build(tzopt.loads(text), self.stages, split_over=split_over)
        self.is_weighted, self.weight = is_weighted, None
        self.schedule = self.pipeline and self._schedule()

    def _schedule(self):
        group, cpu = self.pipeline.get_group(), torch.device("cpu")
        example = torch.zeros(len(self.share(torch.zeros(ROWS))) // 2, 2, WIDTH, requires_grad=True)
        stages = [
            pipelining.PipelineStage(
                stage, n, self.count, cpu, example if n else example.detach(), example, group=group
            )
            for stage, n in zip(self.stages, self.numbers, strict=True)
        ]
        options = {"loss_fn": self.loss, "scale_grads": not self.is_weighted}
        if len(stages) > 1:
            return pipelining.ScheduleInterleaved1F1B(stages, 2, **options)
        return pipelining.ScheduleGPipe(stages[0], 2, **options)

    def share(self, rows):
        for name in ("copies", "ddp", "fsdp", "experts"):
            if name in self.axes:
                rows = rows.chunk(2)[self.axes[name].get_local_rank()]
        return rows

    def loss(self, output, target):
        loss = (output - target).square().mean()
        return self.optimizer.scale(loss, self.weight if self.is_weighted else None)

    def step(self, batch, weight=1, syncs=True):
        inputs, targets = self.share(batch[0]), self.share(batch[1])
        # Each row has `weight` tokens, and a pipeline has two losses in each step.
        self.weight = weight and weight * len(inputs) / (2 if self.schedule else 1)
        model = self.stages[0]
        self.optimizer.zero_grad()
        if self.schedule:
            given = [inputs] if 0 in self.numbers else []
            self.schedule.step(*given, target=targets if self.count - 1 in self.numbers else None)
        else:
            if "fsdp" in self.axes:
                model.set_requires_gradient_sync(syncs)
            is_quiet = isinstance(model, DistributedDataParallel) and not syncs
            with model.no_sync() if is_quiet else contextlib.nullcontext():
                self.loss(model(inputs), targets).backward()
        self.optimizer.step()

    def weights(self):
        """This rank's, each whole, by name."""
        named = (pair for s in self.stages for pair in getattr(s, "module", s).named_parameters())
        return {
            name: (p.full_tensor() if hasattr(p, "full_tensor") else p).detach().clone()
            for name, p in named
        }


def make_batches(count):
    return list(torch.randn(count, 2, ROWS, 2, WIDTH, generator=torch.Generator().manual_seed(4)))
