"""Muon, Lion, LAMB, LARS, FTRL and TensorFlow's Adam: against torch, or their formulas in fp64."""

import math

import dense
import pytest
import torch
from dense import assert_same
from torch import nn

import tzopt

SHAPES = [(6, 4), (6, 4), (3, 700), (600, 500), (5,), (), (2, 3, 4), (0, 3)]


def ratio(a, b):
    return a / b if a > 0 and b > 0 else 1


def lion(w, g, s, k):
    direction = (0.9 * s["m"] + 0.1 * g).sign()
    s["m"] = 0.99 * s["m"] + 0.01 * g
    return (1 - 0.1 * 0.3) * w - 0.1 * direction


def adam_moments(g, s):
    s["m"], s["v"] = 0.9 * s["m"] + 0.1 * g, 0.999 * s["v"] + 0.001 * g * g


def lamb(w, g, s, k, decay=0.3, adapts=True):
    adam_moments(g, s)
    u = s["m"] / (1 - 0.9**k) / ((s["v"] / (1 - 0.999**k)).sqrt() + 1e-6) + decay * w
    return w - 0.1 * (ratio(w.norm(), u.norm()) if adapts else 1) * u


def lars(w, g, s, k, decay=0.3, adapts=True):
    g = g + decay * w
    s["m"] = 0.9 * s["m"] + 0.1 * (ratio(0.5 * w.norm(), g.norm()) if adapts else 1) * g
    return w - s["m"]


def ftrl(w, g, s, k, power=0.5):
    n = s["v"] + 0.2
    s["m"] = s["m"] + g - ((n + g * g) ** power - n**power) * w / 0.1
    s["v"] = s["v"] + g * g
    return (s["m"].clamp(-0.4, 0.4) - s["m"]) / ((1 + (n + g * g) ** power) / 0.1 + 0.3)


def tensorflow_adam(w, g, s, k, penalty=0.0, decay=0.0):
    adam_moments(g + penalty * w, s)
    s["most"] = torch.maximum(s["most"], s["v"])
    rate = 0.1 * math.sqrt(1 - 0.999**k) / (1 - 0.9**k)
    return (1 - 0.1 * decay) * w - rate * s["m"] / (s["most"].sqrt() + 0.01)


FTRL = "ftrl_beta: 1 l1_reg: 0.4 l2_reg: 0.3 initial_accumulator_value: 0.2"
TENSORFLOW = "eps: 0.01 eps_style: TENSORFLOW amsgrad: true weight_decay: 0.3"
CASES = [
    ("lion", "weight_decay: 0.3", lion, {}),
    ("lamb", "weight_decay: 0.3", lamb, {}),
    ("lamb", "", lamb, {"decay": 0, "adapts": False}),
    ("lamb", "always_adapt: true", lamb, {"decay": 0}),
    ("lars", "eta: 0.5 weight_decay: 0.3", lars, {}),
    ("lars", "", lars, {"decay": 0, "adapts": False}),
    ("lars", "eta: 0.5 always_adapt: true", lars, {"decay": 0}),
    ("ftrl", FTRL, ftrl, {}),
    ("ftrl", f"{FTRL} learning_rate_power: -0.7", ftrl, {"power": 0.7}),
    ("adam", TENSORFLOW, tensorflow_adam, {"penalty": 0.3}),
    ("adamw", TENSORFLOW, tensorflow_adam, {"decay": 0.3}),
]


@pytest.mark.parametrize(("name", "fields", "formula", "options"), CASES)
def test_each_follows_its_formula(name, fields, formula, options):
    model = nn.ParameterList(torch.randn(shape, dtype=torch.float64) for shape in SHAPES)
    model[1].data.zero_()  # which has no norm to scale by
    optimizer = dense.build(f"{name}_optimizer {{ lr: 0.1 {fields} }}", model)
    expected = dense.weights_of(model)
    states = [dict.fromkeys(("m", "v", "most"), 0 * weight) for weight in expected]
    counts = [0] * len(SHAPES)
    for step in range(4):
        for index, weight in enumerate(model):
            weight.grad = None if (step, index) == (1, 0) else torch.randn_like(weight)
            if weight.grad is not None:
                counts[index] += 1
                operands = expected[index], weight.grad, states[index], counts[index]
                expected[index] = formula(*operands, **options)
        optimizer.step()
    assert_same(dense.weights_of(model), expected, 1e-9)


def test_ftrl_leaves_what_never_had_a_gradient_and_holds_small_weights_at_0():
    model = dense.ones(3)
    optimizer = dense.build("ftrl_optimizer { lr: 1 l1_reg: 0.5 }", model)
    dense.push(optimizer, model.w, torch.tensor([0.0, -0.2, -2.0]))
    assert model.w.tolist() == [1, 0, 1.75]


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize("adjust", ["ORIGINAL", "MATCH_RMS_ADAMW"])
def test_muon_is_torchs(adjust, nesterov):
    shapes = [(16, 8), (16, 8), (8, 24), (1, 5), (5, 1)]
    ours = nn.ParameterList(torch.randn(shape) for shape in shapes)
    theirs = [weight.requires_grad_() for weight in dense.weights_of(ours)]
    fields = f"lr: 0.02 weight_decay: 0.1 adjust_lr: {adjust} nesterov: {str(nesterov).lower()}"
    optimizers = [
        dense.build(f"muon_optimizer {{ {fields} }}", ours),
        torch.optim.Muon(theirs, 0.02, 0.1, nesterov=nesterov, adjust_lr_fn=adjust.lower()),
    ]
    for _ in range(5):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = other.grad = torch.randn_like(mine)
        for optimizer in optimizers:
            optimizer.step()
    assert_same(dense.weights_of(ours), theirs)


def test_muon_on_a_vector_shows_the_selector_to_add():
    rule = 'part_optimizers { module: "encoder" muon_optimizer { lr: 0.1 } }'
    with pytest.raises(tzopt.ConfigError, match=r"(?s)`encoder.bias`.*add `min_ndim: 2`"):
        dense.build(f"sgd_optimizer {{ lr: 0.1 }} {rule}", dense.make_model())


def trained(host, inside, rest):
    model = dense.wrap(dense.make_model(), host)
    return dense.train(model, dense.build(inside, model, rest), dense.make_batches(4))


@pytest.mark.parametrize("name", ["muon", "lamb", "lars"])
def test_norms_are_of_the_whole_tensor_under_fsdp(two_ranks, name):
    rule = f"part_optimizers {{ min_ndim: 2 {name}_optimizer {{ lr: 0.05 weight_decay: 0.1 }} }}"
    clip = 'grad_clipping { clipping_type: "norm" max_gradient: 0.1 per_tensor: true }'
    inside = f"sgd_optimizer {{ lr: 0.1 }} {rule}"
    for weights in two_ranks(trained, "fsdp", inside, clip):
        assert_same(weights, trained(None, inside, clip))
