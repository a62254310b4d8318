"""Who owns which parameter, judged by the weights and told by the Plan."""

import dataclasses
import json
import logging
import random
import re
from pathlib import Path

import pytest
import torch
import transformers
from dense import assert_same, by_hand, make_batches, make_model, train, weights_of
from torch import nn

import tzopt
from tzopt.resolve.name_index import NameIndex

BATCHES = make_batches(4)
SGD = "sgd_optimizer { lr: 0.1 }"


def build(inside, model=None, **arguments):
    config = tzopt.loads(f"dense_optimizer {{ {inside} }}")
    return tzopt.build(config, make_model() if model is None else model, **arguments)


def trained(inside):
    model = make_model()
    return train(model, build(inside, model), BATCHES)


def owners(optimizer):
    return {assignment.name: assignment.rule.name for assignment in optimizer.plan.assignments}


def test_a_rule_inherits_unless_it_names_an_optimizer():
    actual = trained(
        """sgd_optimizer { lr: 0.1 momentum: 0.5 weight_decay: 0.2 }
        part_optimizers { regex_pattern: ".*bias" lr: 0.03 weight_decay: 0 }
        part_optimizers { module: "encoder" sgd_optimizer { lr: 0.2 } lr_scale: 0.1 }
        part_optimizers { module: "norm" frozen: true }"""
    )

    def wired(model):
        biases = [model.encoder.bias, model.norm.bias, model.decoder.bias]
        groups = [
            {"params": biases, "lr": 0.03, "momentum": 0.5},
            {"params": model.encoder.weight, "lr": 0.02, "momentum": 0.9},
            {"params": model.decoder.weight, "lr": 0.1, "momentum": 0.5, "weight_decay": 0.2},
        ]
        return torch.optim.SGD(groups)

    assert_same(actual, by_hand(wired, BATCHES))
    assert torch.equal(actual[2], make_model().norm.weight)


def test_lr_scale_multiplies_the_floor_and_the_warmup_too():
    optimizer = build(
        f"""{SGD} part_optimizers {{ module: "norm" lr_scale: 0.5 }}
        linear_decay_learning_rate {{
          warmup_size: 1 warmup_learning_rate: 0.02 decay_size: 1 min_learning_rate: 0.04 }}"""
    )
    for rate in (0.02, 0.1, 0.04):
        assert optimizer.learning_rates() == pytest.approx({"dense": rate, "dense/norm": rate / 2})
        optimizer.step()


def test_multi_adam_equals_optax():
    case = json.loads((Path(__file__).parents[1] / "data/optax.json").read_text())["multi_adam"]
    params = {name: nn.Parameter(torch.tensor(value)) for name, value in case["weights"].items()}
    model = nn.ModuleDict(
        {n.split(".")[0]: nn.ParameterDict({"weight": p}) for n, p in params.items()}
    )
    optimizer = tzopt.build(tzopt.loads(case["config"]), model)
    for gradients in case["gradients"]:
        for name, gradient in gradients.items():
            params[name].grad = torch.tensor(gradient)
        optimizer.step()
    assert_same(params, {name: torch.tensor(value) for name, value in case["expected"].items()})


def test_a_module_is_a_whole_dotted_prefix():
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(11)))
    found = owners(build(f'{SGD} part_optimizers {{ module: "1" lr: 1 }}', model))
    assert [name for name, rule in found.items() if rule == "dense/1"] == ["1.weight", "1.bias"]


def test_names_are_the_authors_through_any_wrapper(one_rank):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = nn.ModuleDict(
        {"module": checkpoint_wrapper(torch.compile(nn.Linear(1, 1, bias=False)))}
    )
    wrapped = torch.compile(nn.parallel.DistributedDataParallel(model))
    assert list(owners(build(SGD, wrapped))) == ["module.weight"]


@pytest.mark.parametrize(
    ("selector", "advice"),
    [
        ('module: "encodr"', "nearest names are `encoder`"),
        ('module: "module.encoder"', "nearest names are `encoder`"),
        ('module: ["norm", "decodr"]', "nearest names are `decoder`"),
        ('regex_pattern: "bias"', "whole name.*`decoder.bias`"),
        ('regex_pattern: "LayerNorm.weight"', "`norm.weight`"),
    ],
)
def test_a_rule_that_matches_nothing_shows_real_names(selector, advice):
    text = f"{SGD} part_optimizers {{ {selector} lr: 1 }}"
    with pytest.warns(tzopt.ConfigWarning, match=advice):
        build(text)
    with pytest.raises(tzopt.ConfigError, match=advice):
        build(f"{text} strict_matching: true")


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ('module: "0.0" lr: 1', "selects only tables"),
        ('regex_pattern: "0.0.*" lr: 1', "selects only tables"),
        ('module: "0" frozen: true', r"does not freeze `0\.0\.weight`"),
    ],
)
def test_a_dense_rule_that_reaches_for_a_table_is_reported(rule, words):
    tower = nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Linear(2, 2))
    text = f"sparse_optimizer {{ {SGD} }} dense_optimizer {{ {SGD} part_optimizers {{ {rule} }} }}"
    with pytest.warns(tzopt.ConfigWarning, match=words):
        tzopt.build(tzopt.loads(text), nn.Sequential(tower, nn.Linear(2, 1)))


def test_overlap_is_first_come_or_under_strict_matching_an_error():
    text = f"""{SGD} part_optimizers {{ regex_pattern: ".*bias" lr: 1 }}
        part_optimizers {{ module: "norm" lr: 2 }}"""
    assert owners(build(text))["norm.bias"] == "dense/.*bias"
    with pytest.raises(
        tzopt.ConfigError, match=r"`norm\.bias` matches `dense/\.\*bias`, `dense/norm`"
    ):
        build(f"{text} strict_matching: true")
    with pytest.warns(tzopt.ConfigWarning, match="other rules take all"):
        build(text.replace('module: "norm"', 'module: "norm.bias"'))


def test_parameters_with_no_owner_are_named():
    with pytest.raises(tzopt.ConfigError, match=r"nothing trains the parameters `decoder\.weight`"):
        build(f'part_optimizers {{ module: ["encoder", "norm"] {SGD} }}')


def test_a_misspelt_rule_is_named_beside_the_parameters_that_it_left_unowned():
    with pytest.raises(tzopt.ConfigError, match=r"(?s)nothing trains.*`decodr`.*are `decoder`"):
        build(f'part_optimizers {{ module: ["encoder", "norm", "decodr"] {SGD} }}')


def test_a_decay_that_no_decay_cancels_is_reported():
    with pytest.warns(tzopt.ConfigWarning, match="`dense/norm` does nothing"):
        build(SGD + 'no_decay {} part_optimizers { module: "norm" weight_decay: 0.5 }')


def transformer(name):
    configs = {
        "t5": (transformers.T5ForConditionalGeneration, transformers.T5Config),
        "bert": (transformers.BertForMaskedLM, transformers.BertConfig),
        "gpt2": (transformers.GPT2LMHeadModel, transformers.GPT2Config),
    }
    cls, config = configs[name]
    small = {"vocab_size": 16, "hidden_size": 24, "intermediate_size": 8, "d_ff": 8, "d_kv": 2}
    return cls(config(**small))


class TestTiedWeights:
    def rules(self, *modules):
        text = "".join(f'part_optimizers {{ module: "{m}" lr: 1 }}' for m in modules)
        return owners(build(SGD + text, transformer("t5")))

    def test_any_name_selects_it(self):
        found = self.rules("lm_head")
        assert found["shared.weight"] == "dense/lm_head" and "lm_head.weight" not in found

    def test_the_first_registered_name_settles_a_dispute(self):
        assert self.rules("encoder", "decoder", "shared")["shared.weight"] == "dense/shared"

    def test_an_open_dispute_shows_the_rule_to_add(self):
        with pytest.raises(tzopt.ConfigError, match=r'part_optimizers { module: "shared\.weight"'):
            self.rules("encoder", "decoder")


@pytest.mark.parametrize(("name", "norms"), [("t5", 32), ("bert", 26), ("gpt2", 25)])
def test_no_decay_takes_exactly_the_biases_and_norms(name, norms):
    model = transformer(name)
    norm_modules = [m for m in model.modules() if "LayerNorm" in type(m).__name__]
    exempt = {p for module in norm_modules for p in module.parameters()}
    exempt |= {p for name, p in model.named_parameters() if name.endswith(".bias")}
    for parameter in model.parameters():
        parameter.data.fill_(1)
        parameter.grad = torch.zeros_like(parameter)
    build("adamw_optimizer { lr: 0.5 weight_decay: 1 } no_decay {}", model).step()
    assert len(norm_modules) == norms
    assert all((p == (1 if p in exempt else 0.5)).all() for p in model.parameters())


def test_no_decay_takes_a_wide_norm_and_patterns_replace_the_default():
    model = nn.Sequential(nn.LayerNorm((2, 2)), nn.Linear(2, 2))

    def exempt(fields):
        plan = build(
            f"adamw_optimizer {{ lr: 1 weight_decay: 1 }} no_decay {{ {fields} }}", model
        ).plan
        return [assignment.name for assignment in plan.assignments if assignment.no_decay]

    assert exempt("") == ["0.weight", "0.bias", "1.bias"]
    assert exempt('regex_pattern: "1.w.*"') == ["1.weight"]
    with pytest.warns(tzopt.ConfigWarning, match="`no_decay` matches no parameter"):
        exempt('regex_pattern: "gamma"')


class TestOwnGroups:
    @staticmethod
    def groups(model):
        rest = [*model.norm.parameters(), *model.decoder.parameters()]
        return [
            {"params": model.encoder.parameters(), "lr": 0.02, "betas": (0.5, 0.6)},
            {"params": rest},
        ]

    def test_they_train_as_torch_trains_them_under_the_schedule(self):
        model = make_model()
        text = "adam_optimizer { lr: 0.1 } constant_learning_rate { warmup_size: 1 }"
        actual = train(model, build(text, model, params=self.groups(model)), BATCHES)

        def wired(model):
            optimizer = torch.optim.Adam(self.groups(model), lr=0.1)
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min(t, 1))
            optimizer.register_step_post_hook(lambda *_: scheduler.step())
            return optimizer

        assert_same(actual, by_hand(wired, BATCHES))

    def test_what_would_be_lost_is_reported(self):
        model = make_model()
        with pytest.raises(tzopt.ConfigError, match="keep one"):
            build(
                SGD + 'part_optimizers { module: "norm" lr: 1 }', model, params=self.groups(model)
            )
        with pytest.raises(tzopt.ConfigError, match=r"leaves out .*`norm\.weight`"):
            build(SGD, model, params=model.encoder.parameters())
        with pytest.warns(tzopt.ConfigWarning, match="`SGD` ignores `betas`"):
            build(SGD, model, params=self.groups(model))
        listed = "piecewise_constant_learning_rate { boundaries: 1 learning_rates: [1, 2] }"
        with pytest.raises(tzopt.ConfigError, match="group 0 of `params` would be ignored"):
            build("adam_optimizer {}" + listed, model, params=self.groups(model))


class TestPlan:
    def test_it_is_logged_once_and_cannot_be_changed(self, caplog):
        with caplog.at_level(logging.INFO, "tzopt"):
            plan = build(
                "adam_optimizer { lr: 0.1 } constant_learning_rate { warmup_size: 9 }"
            ).plan
        assert caplog.messages == [str(plan)]
        assert "torch.optim.Adam(lr=0.1, beta1=0.9" in str(plan) and "for 9 updates" in str(plan)
        assert plan.state_bytes == 2 * 4 * sum(p.numel() for p in weights_of(make_model())) + 6 * 4
        with pytest.raises(dataclasses.FrozenInstanceError):
            plan.rules[0].lr = 1

    def test_it_counts_each_kind_of_state_and_has_a_short_repr(self):
        text = "gradient_accumulation_steps: 2 dense_optimizer { sgd_optimizer { lr: 1 } ema {} }"
        plan = tzopt.build(tzopt.loads(text), nn.Linear(9, 10)).plan
        assert plan.bytes_by_kind == {"moments": 400, "averages": 400, "accumulation": 400}
        assert repr(plan) == "<Plan: 1 rules for 2 tensors>"

    @pytest.mark.parametrize(
        ("text", "dtype", "fused"),
        [
            ("adamw_optimizer { lr: 1 }", torch.float32, True),
            ("adamw_optimizer { lr: 1 fused: false }", torch.float32, False),
            ("adamw_optimizer { lr: 1 } half_precision: NATIVE", torch.bfloat16, None),
            ("adamw_optimizer { lr: 1 } half_precision: MASTER_WEIGHTS", torch.bfloat16, True),
            ("sgd_optimizer { lr: 1 dampening: 0.5 }", torch.float32, None),
        ],
    )
    def test_it_says_where_the_fused_kernel_is_used(self, text, dtype, fused):
        optimizer = build(text, make_model().to(dtype))
        assert optimizer.plan.rules[0].settings.get("fused") is fused
        assert optimizer.param_groups[0]["fused"] is fused


def test_looking_only_at_likely_names_misses_none_that_a_pattern_matches():
    draw = random.Random(0)
    names = sorted({"".join(draw.choices("ab.", k=draw.randint(1, 5))) for _ in range(300)})
    pieces = ["a", "b", ".", "[.]", r"\.", "[ab]", "(a|b)"]
    repeats = ["", "", "", "*", "+", "?", "{0,2}"]
    index = NameIndex(names)
    for _ in range(1000):
        pattern = "".join(draw.choice(pieces) + draw.choice(repeats) for _ in range(4))
        pattern = draw.choice(["", ".*"]) + pattern
        assert index.matching(pattern) == [n for n in names if re.fullmatch(pattern, n)], pattern


@pytest.mark.filterwarnings("ignore:(?s).*ignores `depth`")
def test_a_group_that_turns_a_setting_off_may_have_keys_of_its_own():
    def groups(model):
        return [{"params": list(model.parameters()), "momentum": 0, "name": "all", "depth": 1}]

    model, batches = make_model(), make_batches(3)
    optimizer = build("rmsprop_optimizer { lr: 0.1 momentum: 0.9 }", model, params=groups(model))
    expected = by_hand(lambda model: torch.optim.RMSprop(groups(model), 0.1), batches)
    assert_same(train(model, optimizer, batches), expected)
    assert optimizer.param_groups[0]["name"] == "all"
