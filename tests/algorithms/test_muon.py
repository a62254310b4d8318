"""Muon beyond plain matrices, and nanochat's additions: against torch's Muon, or a formula."""

import copy
import math
from pathlib import Path

import dense
import pytest
import torch
from dense import assert_same
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.utils import parametrize

import tzopt

CONFIGS = Path(__file__).parents[2] / "configs"
NANOCHAT = """equalize_rows: true polar_express: true renormalize: true neuron_beta2: 0.9
  cautious_decay: true adjust_decay: true weight_decay: 0.5"""
needs_torchs = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")


def muon(model, fields="", more="", rest=""):
    return dense.build(f"muon_optimizer {{ lr: 0.1 {fields} }} {more}", model, rest)


def holding(*shape):
    return nn.ParameterList([torch.randn(shape)])


def by_output_channel(weight, groups):
    """A transposed convolution's: what each output channel takes from its group's inputs."""
    per_group = weight.chunk(groups)
    return torch.stack([own[:, out].flatten() for own in per_group for out in range(own.shape[1])])


@needs_torchs
@pytest.mark.parametrize(
    ("make", "fields", "matrices_of"),
    [
        (lambda: holding(2, 3, 6, 4), "", lambda w: [*w[0], *w[1]]),
        (lambda: holding(2, 96, 64), "", list),
        (lambda: holding(3, 2, 50_000), "", list),  # more than is taken at once
        (lambda: holding(18, 4), "row_blocks: [8, 2, 2]", lambda w: w.split([12, 3, 3])),
        (lambda: holding(2, 9, 4), "row_blocks: [1, 2]", lambda w: [*w[:, :3], *w[:, 3:]]),
        (lambda: nn.Conv1d(2, 8, 3, bias=False), "", lambda w: [w.flatten(1)]),
        (
            lambda: nn.Conv2d(2, 6, 2, bias=False).to(memory_format=torch.channels_last),
            "row_blocks: [1, 1]",
            lambda w: w.flatten(1).chunk(2),
        ),
        (lambda: nn.ConvTranspose2d(2, 9, 2, bias=False), "", lambda w: [by_output_channel(w, 1)]),
        (
            lambda: nn.ConvTranspose1d(4, 6, 2, groups=2, bias=False),
            "row_blocks: [2, 1]",
            lambda w: by_output_channel(w, 2).split([4, 2]),
        ),
    ],
)
def test_each_matrix_moves_as_under_torchs_muon(make, fields, matrices_of):
    model = make()
    (weight,) = model.parameters()
    start = [matrix.clone() for matrix in matrices_of(weight.detach())]
    theirs = [nn.Parameter(matrix.clone()) for matrix in start]
    optimizers = muon(model, f"weight_decay: 0.1 {fields}"), torch.optim.Muon(theirs, 0.1, 0.1)
    for _ in range(3):
        weight.grad = torch.randn(weight.shape)
        for matrix, gradient in zip(theirs, matrices_of(weight.grad), strict=True):
            matrix.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    for first, ours, right in zip(start, matrices_of(weight), theirs, strict=True):
        assert torch.dist(ours, right) < 0.02 * torch.dist(first, right)  # both round to bf16


@needs_torchs
def test_a_stack_and_a_convolution_of_one_shape_are_told_apart():
    model = nn.ModuleList([holding(4, 3, 2), nn.Conv1d(3, 4, 2, bias=False)])
    gradient, start = torch.randn(4, 3, 2), dense.weights_of(model)
    optimizer = muon(model)
    theirs = [nn.Parameter(matrix.clone()) for matrix in (*start[0], start[1].flatten(1))]
    for weight, own in zip(theirs, (*gradient, gradient.flatten(1)), strict=True):
        weight.grad = own.clone()
    for weight in model.parameters():
        weight.grad = gradient
    optimizer.step()
    torch.optim.Muon(theirs, 0.1, 0).step()
    assert_same(dense.weights_of(model), [torch.stack(theirs[:4]), theirs[4].view(4, 3, 2)], 2e-3)


def test_a_parametrized_convolution_is_still_one():
    model = nn.ConvTranspose1d(4, 6, 2, groups=2, bias=False)
    twin = copy.deepcopy(model)
    parametrize.register_parametrization(twin, "weight", nn.Identity())
    assert_same(train(twin, muon(twin), [0]), train(model, muon(model), [0]), 0)


def test_a_programs_group_of_convolutions_and_matrices_stays_one():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Conv1d(2, 2, 2, bias=False))
    groups = [{"params": list(model.parameters())}]
    assert len(dense.build("muon_optimizer { lr: 0.1 }", model, params=groups).param_groups) == 1


def test_the_bare_class_must_be_told_what_a_tensor_is():
    config = tzopt.loads("dense_optimizer { muon_optimizer { lr: 0.1 } }")
    cls, arguments = tzopt.create_dense_optimizer(config.dense_optimizer)
    model, twin = (nn.Conv1d(2, 4, 3, bias=False) for _ in range(2))
    twin.load_state_dict(model.state_dict())
    with pytest.raises(ValueError, match=r"cannot tell .* \(4, 2, 3\) .* `tensor_kind`"):
        cls(model.parameters(), **arguments)
    model.weight.grad = twin.weight.grad = torch.randn(4, 2, 3)
    cls([{"params": [model.weight], "tensor_kind": "convolution"}], **arguments).step()
    muon(twin).step()
    assert torch.equal(model.weight, twin.weight)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ("row_blocks: [1, 2]", r"(?s)cannot split the rows of `0`.*has 4"),
        ("row_blocks: [1, 0]", "out-of-range"),
        ("polar_express: true ns_steps: 6", "only 5 iterations"),
    ],
)
def test_what_cannot_be_done_is_refused(fields, said):
    with pytest.raises(tzopt.ConfigError, match=said):
        muon(holding(3, 4, 6), fields)


@pytest.mark.parametrize("fields", ["row_blocks: 3", "cautious_decay: true", "adjust_decay: true"])
def test_what_does_nothing_is_reported(fields):
    with pytest.warns(tzopt.ConfigWarning, match="no-effect"):
        muon(holding(3, 4), fields)


POLAR_EXPRESS = [
    (8.156554525, -22.48329293, 15.87876992),
    (4.042929935, -2.808917466, 0.5000178451),
    (3.891667802, -2.772484153, 0.5060648179),
    (3.285753658, -2.368129493, 0.4644902423),
    (2.346541326, -1.709782838, 0.4232355117),
]


def nanochats_update(w, g, state):
    """For one matrix, by its singular values."""
    rows, columns = w.shape
    state["m"] = 0.95 * state["m"] + 0.05 * g
    x = 0.95 * state["m"] + 0.05 * g
    x = x / x.norm(dim=1, keepdim=True) * x.norm() / math.sqrt(rows)
    left, s, right = torch.linalg.svd(x / (1.01 * x.norm() + 1e-6), full_matrices=False)
    for a, b, c in POLAR_EXPRESS:
        s = a * s + b * s**3 + c * s**5
    u = left * (s / s.norm() * math.sqrt(len(s))) @ right
    state["v"] = 0.9 * state["v"] + 0.1 * u.square().mean(int(rows >= columns), keepdim=True)
    u = u / state["v"].sqrt()
    u = u / u.norm() * math.sqrt(len(s))
    return w - 0.1 * math.sqrt(max(1, rows / columns)) * (u + 0.5 * w * (u * w >= 0))


def test_nanochats_variant_follows_its_formula():
    """The blocks are tall, square and wide."""
    model = holding(2, 14, 4).double()
    optimizer = muon(model, f"{NANOCHAT} full_precision: true row_blocks: [4, 2, 1]")

    def cut(tensor):
        return [block for matrix in tensor.detach().clone() for block in matrix.split([8, 4, 2])]

    expected, states = cut(model[0]), [{"m": 0, "v": 0} for _ in range(6)]
    for _ in range(4):
        model[0].grad = torch.randn_like(model[0])
        expected = list(map(nanochats_update, expected, cut(model[0].grad), states))
        optimizer.step()
    assert_same(cut(model[0]), expected, 1e-7)


def mixed_model():
    torch.manual_seed(0)
    convolutions = nn.Conv1d(2, 6, 2, bias=False), nn.ConvTranspose1d(4, 6, 2, groups=2, bias=False)
    return nn.ModuleList([holding(3, 6, 5), holding(3, 6, 5), holding(9, 4), *convolutions])


def train(model, optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        for weight in model.parameters():
            gradient = torch.randn(weight.shape).to(weight.dtype)
            if hasattr(weight, "placements"):
                spread = weight.device_mesh, weight.placements
                gradient = distribute_tensor(gradient, *spread, src_data_rank=None)
            weight.grad = gradient
        optimizer.step()
    return dense.weights_of(model)


EVERYTHING = f"{NANOCHAT} row_blocks: [2, 1]"


def test_the_dispatcher_tells_the_class_what_each_tensor_is():
    config = tzopt.loads(f"dense_optimizer {{ muon_optimizer {{ lr: 0.1 {EVERYTHING} }} }}")
    model, twin = mixed_model(), mixed_model()
    cls, arguments = tzopt.create_dense_optimizer(config.dense_optimizer, model)
    right = train(twin, muon(twin, EVERYTHING), [0, 1])
    assert_same(train(model, cls(**arguments), [0, 1]), right, 0)


def test_the_plan_has_the_size_of_the_state():
    optimizer = muon(model := mixed_model(), EVERYTHING)
    train(model, optimizer, [0])
    values = 2 * (90 + 3 * (5 + 5)) + (36 + 6 + 4) + 2 * (24 + 4 + 4)
    held = sum(value.nbytes for state in optimizer.state.values() for value in state.values())
    assert optimizer.plan.state_bytes == held == 4 * values + 5 * 8


@pytest.mark.parametrize("mode", ["MASTER_WEIGHTS", "STOCHASTIC", "NATIVE"])
def test_half_precision_follows_fp32_and_resumes(mode, tmp_path):
    halves, resumed = mixed_model().bfloat16(), mixed_model().bfloat16()
    first, second = (muon(m, EVERYTHING, f"half_precision: {mode}") for m in (halves, resumed))
    train(halves, first, [0])
    tzopt.save_checkpoint(tmp_path, halves, first)
    tzopt.load_checkpoint(tmp_path, resumed, second)
    assert_same(train(resumed, second, [1, 2]), found := train(halves, first, [1, 2]), 0)
    wide = mixed_model().bfloat16().float()
    start, right = dense.weights_of(wide), train(wide, muon(wide, EVERYTHING), range(3))
    for weights in zip(found, right, start, strict=True):
        assert torch.dist(*weights[:2]) < 0.15 * torch.dist(*weights[1:])


def sharded(model, placements):
    mesh = init_device_mesh("cpu", (2,) * len(placements))
    for name, weight in list(model.named_parameters()):
        own = [Replicate() if axis >= weight.ndim else Shard(axis) for axis in placements]
        holder, _, last = name.rpartition(".")
        spread = nn.Parameter(distribute_tensor(weight.detach(), mesh, own))
        model.get_submodule(holder).register_parameter(last, spread)
    return model


def resumed_on_other_axes(before, after, folder):
    fields = f"{EVERYTHING} full_precision: true"
    model, resumed = sharded(mixed_model(), before), sharded(mixed_model(), after)
    first, second = muon(model, fields), muon(resumed, fields)
    train(model, first, [0, 1])
    tzopt.save_checkpoint(folder, model, first)
    tzopt.load_checkpoint(folder, resumed, second)
    return train(resumed, second, [2, 3])


@pytest.mark.parametrize(("before", "after"), [([0], [1]), ([2], [0])])
def test_shards_along_any_axis_train_as_the_whole(two_ranks, tmp_path, before, after):
    whole = mixed_model()
    right = train(whole, muon(whole, f"{EVERYTHING} full_precision: true"), range(4))
    for weights in two_ranks(resumed_on_other_axes, before, after, tmp_path):
        assert_same(weights, right, 1e-4)


def collectives_in_a_step(experts, axis):
    model = sharded(holding(experts, 6, 4), [axis])
    optimizer = muon(model, EVERYTHING, rest="on_nonfinite: APPLY")
    train(model, optimizer, [0, 1])  # after the next update, no copies are compared
    with CommDebugMode() as seen:
        optimizer.step()
    return seen.get_total_counts()


def test_a_stack_that_is_split_by_expert_needs_no_communication(two_ranks):
    assert two_ranks(collectives_in_a_step, 3, 0) == [0, 0]
    assert two_ranks(collectives_in_a_step, 1, 0) == [0, 0]  # one rank has none
    assert two_ranks(collectives_in_a_step, 3, 1) == [1, 1]


def tiny_mixtral():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_local_experts": 3, "vocab_size": 9}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(num_hidden_layers=1, **sizes, **heads)
    model, ids = transformers.MixtralForCausalLM(config), torch.randint(9, (2, 8))
    return model, lambda: model(ids, labels=ids).loss


def tiny_autoencoder():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.ConvTranspose2d(4, 1, 3)
    model, images = nn.ModuleDict({"layers": nn.Sequential(*layers)}), torch.randn(2, 1, 6, 6)
    return model, lambda: (model.layers(images) - images).square().mean()


@pytest.mark.parametrize("make", [tiny_mixtral, tiny_autoencoder])
def test_the_shipped_config_trains_real_models(make):
    model, loss = make()
    optimizer, first = tzopt.build(tzopt.load(CONFIGS / "muon.config"), model, 20), loss().item()
    for name, weight in model.named_parameters():
        is_hidden = weight.ndim > 1 and not ("embed" in name or "lm_head" in name)
        assert ("momentum_buffer" in optimizer.state[weight]) == is_hidden
    for _ in range(20):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    assert loss() < 0.95 * first
