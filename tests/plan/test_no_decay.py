"""What `no_decay {}` exempts in models whose biases and norms are not all vectors."""

import pytest
import torch
import transformers
from dense import assert_same, build, push
from torch import nn

import tzopt
from tzopt.compiler import preview, recipe_of

SGD = "sgd_optimizer { lr: 0.5 momentum: 0 weight_decay: 0.5 }"
LAYER = {"num_hidden_layers": 1}


def exempt_in(model, inside=""):
    _, recipe = recipe_of(tzopt.loads(f"dense_optimizer {{ {SGD} no_decay {{ {inside} }} }}"))
    plan = preview(recipe, model, "cpu")
    return {assignment.name for assignment in plan.assignments if assignment.no_decay}


@pytest.mark.parametrize(
    ("kind", "options", "only_here", "only_in_trainer"),
    [
        ("cohere", LAYER | {"use_qk_norm": True}, (), ()),
        ("gpt_oss", LAYER, ("sinks",), ()),
        ("xlnet", {"n_layer": 1}, (), ()),
        ("swin", {"depths": [1], "num_heads": [3]}, (), ()),
        ("convnextv2", {"depths": [1, 1, 1, 1]}, ("grn.weight",), ()),
        ("t5", {"num_layers": 1}, (), ("relative_attention_bias.weight",)),
    ],
)
def test_it_is_trainers_choice_but_for_these(kind, options, only_here, only_in_trainer):
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(kind, **options)
        )
    names = dict(model.named_parameters()).keys()
    trainers = names - set(transformers.Trainer.get_decay_parameter_names(None, model))
    assert exempt_in(model, "like_trainer: true") == trainers
    expected = {n for n in names if n.endswith(only_here) or n in trainers}
    assert exempt_in(model) == {n for n in expected if not n.endswith(only_in_trainer)}


class HeadNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.gate = nn.Parameter(torch.ones(2, 3)), nn.Linear(3, 3, bias=False)


class ConvNorm(nn.Conv1d):
    pass


def odd_model():
    model = nn.ModuleDict({"heads": HeadNorm(), "conv": ConvNorm(2, 2, 1)})
    model.expert_biases = nn.ParameterList([torch.ones(2, 3)])
    model.q_norm = nn.ParameterDict({"scale": torch.ones(2, 3)})
    model.unbiased, model.bias_net_weight = (nn.Parameter(torch.ones(2, 2)) for _ in "12")
    return model


def test_a_matrix_is_not_exempt_for_being_near_a_norm_or_a_bias():
    assert exempt_in(odd_model()) == {"heads.gain", "conv.bias", "expert_biases.0", "q_norm.scale"}


def test_a_pattern_takes_the_name_that_a_parametrized_weight_had():
    model = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)))
    assert exempt_in(model, 'regex_pattern: "0.weight"') == {"0.parametrizations.weight.original"}


def test_a_run_that_decayed_them_resumes_without_decay():
    old = build(f'{SGD} no_decay {{ regex_pattern: "conv.bias" }}', odd_model())
    new = build(f"{SGD} no_decay {{}}", model := odd_model())
    new.load_state_dict(old.state_dict())
    for weight, expected in ((model.expert_biases[0], 1), (model.unbiased, 0.75)):
        push(new, weight, 0)
        assert_same(weight.detach(), torch.full_like(weight, expected))
