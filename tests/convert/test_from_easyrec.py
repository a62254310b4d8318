"""A converted EasyRec pipeline follows EasyRec's and TensorFlow's formulas."""

import json
import math

import pytest
import torch
from converting import convert
from torch import nn

import tzopt

CONSTANT = "learning_rate { constant_learning_rate { learning_rate: 0.1 } }"


def pipeline(optimizer, rest=""):
    return f'model_dir: "a"\ntrain_config {{\noptimizer_config: {{\n{optimizer}\n}}\n{rest}\n}}'


def cosine(t, hold):
    if t < 4:
        return 0.2 + 0.8 * t / 4
    return (1 + math.cos(math.pi * min(max(t - 4 - hold, 0) / (16 - hold), 1))) / 2


DECAY = "initial_learning_rate: 1 decay_steps: 3 decay_factor: 0.5 min_learning_rate: 0.05"
POINTS = "initial_learning_rate: 0.1 schedule { step: 4 learning_rate: 0.5 } schedule { step: 9 }"
COSINE = "learning_rate_base: 1 total_steps: 20 warmup_steps: 4 warmup_learning_rate: 0.2"
NOAM = "learning_rate_base: 2 hidden_size: 64 warmup_steps: 6"
CURVES = [
    ("exponential_decay", DECAY, lambda t: max(0.5 ** (t // 3), 0.05)),
    ("exponential_decay", f"{DECAY} staircase: false", lambda t: max(0.5 ** (t / 3), 0.05)),
    (
        "exponential_decay",
        f"{DECAY} burnin_steps: 4",
        lambda t: max(0.5 ** (max(t - 4, 0) // 3), 0.05),
    ),
    (
        "exponential_decay",
        f"{DECAY} burnin_steps: 4 burnin_learning_rate: 0.2",
        lambda t: 0.2 + 0.2 * t if t < 4 else max(0.5 ** ((t - 4) // 3), 0.05),
    ),
    ("manual_step", POINTS, lambda t: 0.1 if t < 4 else 0.5 if t < 9 else 0.002),
    ("manual_step", f"{POINTS} warmup: true", lambda t: min(0.1 + t / 10, 0.5) if t < 9 else 0.002),
    ("cosine_decay", COSINE, lambda t: cosine(t, 0)),
    ("cosine_decay", f"{COSINE} hold_base_rate_steps: 5", lambda t: cosine(t, 5)),
    (
        "poly_decay",
        "learning_rate_base: 1 total_steps: 20 power: 3 end_learning_rate: 0.1",
        lambda t: 0.1 + 0.9 * (1 - min(t, 20) / 20) ** 3,
    ),
    ("transformer", NOAM, lambda t: 2 / 8 * min((t + 1) * 6**-1.5, (t + 1) ** -0.5)),
    (
        "transformer",
        f"{NOAM} step_scaling_rate: 0.5",
        lambda t: 2 / 8 * min((t / 2 + 1) * 3**-1.5, (t / 2 + 1) ** -0.5),
    ),
]


@pytest.mark.filterwarnings("ignore:(?s).*no-match")
@pytest.mark.parametrize(("kind", "fields", "formula"), CURVES)
def test_the_rates(kind, fields, formula):
    rate = f"learning_rate {{ {kind}_learning_rate {{ {fields} }} }}"
    converted = convert(pipeline(f"adagrad_optimizer {{ {rate} }}"))
    assert converted.found == []
    assert converted.rates(24) == pytest.approx([formula(t) for t in range(24)], abs=1e-12)


def adam(w, g, state, step, decay=0.0):
    state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    state["v"] = 0.999 * state.get("v", 0) + 0.001 * g * g
    rate = 0.1 * math.sqrt(1 - 0.999**step) / (1 - 0.9**step)
    return w * (1 - decay) - rate * state["m"] / (state["v"].sqrt() + 1e-8)


def adagrad(w, g, state, step):
    state["n"] = state.get("n", 0.1) + g * g
    return w - 0.1 * g / state["n"].sqrt()


def ftrl(w, g, state, step):
    old = torch.as_tensor(state.get("n", 0.1), dtype=g.dtype)
    n = state["n"] = old + g * g
    z = state["z"] = state.get("z", 0) + g - (n.sqrt() - old.sqrt()) / 0.1 * w
    return torch.where(z.abs() > 0.01, (0.01 * z.sign() - z) / (n.sqrt() / 0.1 + 2 * 0.5), 0)


@pytest.mark.parametrize(
    ("name", "fields", "formula", "size"),
    [
        ("adam", "", adam, 1e-7),  # gradients so small that the place of `eps` shows
        ("adamw", "weight_decay: 0.02", lambda *a: adam(*a, decay=0.02), 1e-7),
        ("adagrad", "", adagrad, 1),
        ("ftrl", "l1_reg: 0.01 l2_reg: 0.5", ftrl, 1),
    ],
)
def test_the_weights(name, fields, formula, size):
    config = convert(pipeline(f"{name}_optimizer {{ {CONSTANT} {fields} }}")).config
    model = nn.ModuleList([nn.Linear(4, 3, bias=False), nn.Embedding(3, 4, sparse=True)])
    optimizer, (dense, table) = tzopt.build(config, model), model
    wanted, states = [part.weight.detach().double() for part in model], ({}, {})
    for step in range(1, 6):
        slopes = size * torch.randn(3, 4), torch.randn(3, 4)
        optimizer.zero_grad()
        ((dense.weight * slopes[0]).sum() + (table(torch.arange(3)) * slopes[1]).sum()).backward()
        optimizer.step()
        wanted = [formula(wanted[i], slopes[i].double(), states[i], step) for i in range(2)]
    torch.testing.assert_close([p.weight.double() for p in model], wanted, rtol=0, atol=1e-5)


def test_two_optimizers_clipping_and_the_length():
    second = f"optimizer_config {{ momentum_optimizer {{ {CONSTANT} }} use_moving_average: true }}"
    first = f"adagrad_optimizer {{ {CONSTANT} }} embedding_learning_rate_multiplier: 2"
    text = pipeline(first, f"{second} gradient_clipping_by_norm: 5 num_steps: 900000")
    assert convert(text).config == tzopt.loads("""
        sparse_optimizer { adagrad_optimizer { lr: 0.1 initial_accumulator_value: 0.025 eps: 0 } }
        dense_optimizer {
          sgd_optimizer { lr: 0.1 momentum: 0.9 }
          ema { decay: 0.9999 buffers: false start: INITIAL_WEIGHTS }
        }
        grad_clipping { clipping_type: "norm" max_gradient: 5 include_tables: true }
        num_steps: 900000""")
    assert convert(text, "--steps", "1e6", "--from", "easyrec").config.num_steps == 1_000_000


def test_json_converts_as_text_does():
    rate = {"learningRate": {"constantLearningRate": {"learningRate": 0.1}}}
    text = json.dumps({"trainConfig": {"optimizerConfig": [{"adagradOptimizer": rate}]}})
    assert convert(text) == convert(pipeline(f"adagrad_optimizer {{ {CONSTANT} }}"))


def test_that_tensorflows_adam_moves_every_row_is_a_warning():
    for name, is_said in ("adam", True), ("lazy_adam", False):
        converted = convert(pipeline(f"{name}_optimizer {{ {CONSTANT} }}"))
        assert converted.found == [(4, "inexact")]
        assert ("every row" in converted.stderr) == ("every row" in converted.text) == is_said


@pytest.mark.parametrize(
    ("optimizer", "rest", "line"),
    [
        (f"momentum_optimizer {{ {CONSTANT} }}", "", 4),
        (f"rms_prop_optimizer {{ {CONSTANT} }}", "", 4),
        (f"ftrl_optimizer {{ {CONSTANT} l2_shrinkage_reg: 1 }}", "", 4),
        (f"adagrad_optimizer {{ {CONSTANT} epsilon: 1 }}", "", 4),
        (f"adagrad_optimizer {{ {CONSTANT} }}", 'freeze_gradient: "input_layer"', 6),
    ],
)
def test_another_recipe_is_refused(optimizer, rest, line):
    converted = convert(pipeline(optimizer, rest))
    assert (converted.status, converted.found) == (1, [(line, "unsupported")])
