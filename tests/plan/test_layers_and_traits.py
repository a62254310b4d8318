"""Rules by class and shape, layer decay, late starts, clamps, and clipping each tensor."""

import dense
import pytest
import recommender
import torch
import transformers
from dense import adam, assert_same, build, by_hand, make_model
from torch import nn

import tzopt

BATCHES = dense.make_batches(6)
SGD = "sgd_optimizer { lr: 1 momentum: 0 }"
ADAM = "adam_optimizer { lr: 0.1 }"
SMALL = {"num_hidden_layers": 2, "hidden_size": 4, "num_attention_heads": 1, "intermediate_size": 4}


def steps_of(model, inside):
    """How far one step of SGD on a gradient of ones moves each parameter."""
    optimizer = build(f"{SGD} {inside}", model)
    for weight in model.parameters():
        weight.data.zero_()
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    return {name: -weight.mean().item() for name, weight in model.named_parameters()}


def test_a_rule_takes_what_meets_all_its_conditions():
    rules = """part_optimizers { module: "decoder" module_type: "Linear" max_ndim: 1 lr: 2 }
               part_optimizers { module_type: ["LayerNorm"] lr: 3 }
               part_optimizers { module_type: "Module" min_ndim: 2 lr: 4 }"""
    assert list(steps_of(make_model(), rules).values()) == [4, 1, 3, 3, 4, 2]
    with pytest.warns(tzopt.ConfigWarning, match="nearest that do are `LayerNorm`"):
        steps_of(make_model(), 'part_optimizers { module_type: "Layernorm" lr: 3 }')


def test_also_adds_to_the_default_exemptions():
    text = 'adamw_optimizer { lr: 1 weight_decay: 0.1 } no_decay { also: "decoder.*" }'
    plan = build(text, make_model()).plan
    assert [a.name for a in plan.assignments if not a.no_decay] == ["encoder.weight"]


def bert():
    return transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=8, **SMALL)
    )


def vit():
    return transformers.ViTForImageClassification(transformers.ViTConfig(image_size=16, **SMALL))


def t5():
    config = transformers.T5Config(vocab_size=8, d_model=4, d_ff=4, num_layers=2, num_heads=1)
    return transformers.T5ForConditionalGeneration(config)


@pytest.mark.parametrize(
    ("make", "powers"),
    [
        (bert, {"bert.embeddings.": 3, "#0": 2, "#1": 1, "bert.pooler.": 0, "classifier.": 0}),
        (vit, {"vit.embeddings.": 3, "#0": 2, "#1": 1, "vit.layernorm.": 0, "classifier.": 0}),
        (
            t5,
            {"shared.": 5, "#0": 4, "#1": 3, "encoder.final": 2, "#2": 2, "#3": 1, "decoder.f": 0},
        ),
    ],
)
def test_layer_decay_on_the_real_classes(make, powers):
    model = make()
    every = [name for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    lists = [name for name in every if not any(name.startswith(f"{outer}.") for outer in every)]
    blocks = [f"{name}.{index}." for name in lists for index in range(2)]
    powers = {blocks[int(key[1])] if key[0] == "#" else key: power for key, power in powers.items()}
    for name, step in steps_of(model, f"layer_decay {{ decay: 0.5 layers: {lists} }}").items():
        assert [0.5**power for key, power in powers.items() if name.startswith(key)] == [step]
    with pytest.raises(tzopt.ConfigError, match=f"it has `{lists[0]}`"):
        steps_of(model, 'layer_decay { decay: 0.5 layers: "blocks" }')


def test_layer_decay_scales_whole_curves_and_survives_no_write():
    model = nn.ModuleDict({"blocks": nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))})
    decay = 'layer_decay { decay: 0.5 layers: "blocks" }'
    warmup = "constant_learning_rate { warmup_size: 2 warmup_learning_rate: 0.5 }"
    assert list(steps_of(model, f"{decay} {warmup}").values()) == [0.125, 0.125, 0.25, 0.25]
    optimizer = build(f"{SGD} {decay}", model)
    assert optimizer.learning_rates() == {"dense": 1}
    for group in optimizer.param_groups:
        group["lr"] = 0.1
    with pytest.warns(tzopt.ConfigWarning, match="over its `layer_decay`"):
        optimizer.step()


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("field", ["frozen_updates: 3", "frozen_epochs: 1"])
def test_a_late_start_is_a_parameter_without_a_gradient_until_then(field, window):
    steps = iter(range(len(BATCHES)))

    def freeze_and_clip(model):
        if next(steps) < 3:
            model.decoder.zero_grad()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    clip = 'grad_clipping { clipping_type: "norm" max_gradient: 0.1 }'
    text = f'{ADAM} part_optimizers {{ module: "decoder" {field} }}'
    optimizer = build(text, model := make_model(), f"{clip} gradient_accumulation_steps: {window}")
    for epoch in (BATCHES[:3], BATCHES[3:]):
        dense.train(model, optimizer, [part for batch in epoch for part in batch.chunk(window)])
        optimizer.end_epoch()
    assert_same(dense.weights_of(model), by_hand(adam, BATCHES, before_step=freeze_and_clip))


@pytest.mark.parametrize("placement", ["plain", "table_wise"])
def test_a_table_starts_late_with_no_moments_and_no_count(one_rank, placement):
    sparse, batches = recommender.SPARSE["adam"], recommender.make_batches(4)
    late = f'{sparse} table_optimizers {{ regex_pattern: ".*" frozen_updates: 2 }}'
    still = "dense_optimizer { sgd_optimizer { lr: 0 } }"
    assert_same(
        recommender.trained(f"sparse_optimizer {{ {late} }} {still}", placement, batches),
        recommender.trained(f"sparse_optimizer {{ {sparse} }} {still}", placement, batches[2:]),
    )


@pytest.mark.parametrize("half_precision", ["NATIVE", "MASTER_WEIGHTS", "STOCHASTIC"])
def test_a_clamp_holds_the_weights_and_their_master_copy(half_precision):
    model, rule = dense.ones(2, dtype=torch.bfloat16), 'module: "w" clamp { min: 0 max: 2 }'
    optimizer = build(f"{SGD} part_optimizers {{ {rule} }} half_precision: {half_precision}", model)
    dense.push(optimizer, model.w, torch.tensor([4.0, -4.0]))
    assert model.w.tolist() == [0, 2]
    dense.push(optimizer, model.w, torch.tensor([-0.5, 0.5]))
    assert model.w.tolist() == [0.5, 1.5]


@pytest.mark.parametrize("rest", ["", "grad_scaler {} gradient_accumulation_steps: 2"])
@pytest.mark.parametrize("order", [2, "inf"])
def test_each_tensor_is_clipped_by_its_own_norm(order, rest):
    def clip_each(model):
        for weight in model.parameters():
            nn.utils.clip_grad_norm_(weight, 0.3, order)

    clip = f'grad_clipping {{ clipping_type: "norm" max_gradient: 0.3 norm_type: {order}'
    optimizer = build(SGD, model := make_model(), f"{clip} per_tensor: true }} {rest}")
    parts = [part for batch in BATCHES[:3] for part in batch.chunk(2 if rest else 1)]
    expected = by_hand(lambda m: torch.optim.SGD(m.parameters(), 1), BATCHES[:3], None, clip_each)
    assert_same(dense.train(model, optimizer, parts), expected)


def test_an_allowed_warning_is_silent_in_load_and_build_and_no_other_is():
    text = 'sgd_optimizer { lr: 24 } part_optimizers { module: "nothing" lr: 1 }'
    assert build(text, make_model(), 'allow: ["unlikely-value", "no-match"]').plan.diagnostics == ()
    with pytest.warns(tzopt.ConfigWarning, match="no-match"):
        build(text, make_model(), 'allow: "unlikely-value"')
