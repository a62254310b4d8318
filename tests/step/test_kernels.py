"""The fused kernel that `build` chooses never changes a result."""

import copy

import pytest
import torch
from dense import assert_same, build, ones, push
from torch import nn

import tzopt

FUSED = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adagrad": torch.optim.Adagrad}
SGD = "sgd_optimizer { lr: 0.25 momentum: 0 %s } half_precision: NATIVE"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_it_is_chosen_again_when_the_model_is_cast(dtype):
    optimizer = build(SGD % "", model := ones(64))
    push(optimizer, model.w, 1.0)
    saved = copy.deepcopy(optimizer.state_dict())
    model.to(dtype)
    push(optimizer, model.w, 1.0)
    optimizer.load_state_dict(saved)
    push(optimizer, model.w, 1.0)
    assert (model.w == 0.25).all()
    model.float()
    push(optimizer, model.w, 1.0)
    assert optimizer.param_groups[0]["fused"] and (model.w == 0).all()


@pytest.mark.parametrize(
    "text",
    [
        SGD % "fused: true",
        'custom_optimizer { type: "SGD" lr: 1 params: "fused=True" } half_precision: NATIVE',
    ],
)
def test_a_wrong_kernel_that_the_file_asks_for_is_refused(text):
    with pytest.raises(tzopt.ConfigError, match="remove `fused`"):
        build(text, ones(64, dtype=torch.bfloat16))
    optimizer = build(text, model := ones(64))
    with pytest.raises(tzopt.ConfigError, match="remove `fused`"):
        push(optimizer, model.bfloat16().w, 1.0)


def test_so_is_one_for_a_weight_with_gaps():
    model = nn.ParameterDict({"w": nn.Parameter(torch.ones(4, 4)[:, ::2])})
    with pytest.raises(tzopt.ConfigError, match="gaps"):
        build("adam_optimizer { lr: 1 fused: true }", model)


@pytest.mark.parametrize("rest", ["", "gradient_accumulation_steps: 2"])
@pytest.mark.parametrize("layout", ["transposed", "expanded", "sparse"])
@pytest.mark.parametrize("name", FUSED)
def test_a_gradient_may_have_any_layout(name, layout, rest):
    gradient = {
        "transposed": torch.randn(3, 4).t(),
        "expanded": torch.randn(4, 1).expand(4, 3),
        "sparse": torch.randn(4, 3).to_sparse(),
    }[layout]
    ours, theirs = ones(4, 3), ones(4, 3)
    optimizer = build(f"{name}_optimizer {{ lr: 0.1 }}", ours, rest)
    while not optimizer.updates:
        ours.w.grad = gradient
        optimizer.step()
    theirs.w.grad = gradient.to_dense().contiguous()
    FUSED[name](theirs.parameters(), 0.1).step()
    assert_same(ours.w, theirs.w)


@pytest.mark.parametrize("name", [*FUSED, "adabelief", "adafactor"])
def test_autograd_sees_the_update(name):
    model, x = ones(4, 4), torch.ones(4, requires_grad=True)
    optimizer = build(f"{name}_optimizer {{ lr: 0.5 }}", model)
    loss = (model.w * x).sum()
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
